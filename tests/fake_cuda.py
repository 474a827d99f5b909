"""A simulated CUDA device that computes on the CPU, and the same instrumentation for a real one.

Tensors on the simulated device cannot be combined with the host's or converted to arrays, each synchronization is
counted, and a graph replays the recorded operations on the recorded memory without Python. It does not simulate
Triton, cuDNN, streams or speed.
"""

import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from sppcls.runtime.hardware import has_bf16

DEVICE_KINDS = ["simulated", pytest.param("real", marks=pytest.mark.gpu)]  # for `open_cuda_device`

aten = torch.ops.aten
GPU = torch.device("cuda", 0)
PROPERTIES = {Tensor.device.__get__: GPU, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs their results, or their results' sizes.
SYNCHRONIZING = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount, aten._unique2}


def list_tensors(*values):
    """Return the tensors in nested `values`. Every operation calls this, and torch's pytrees are slower."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple, dict)):
            tensors += list_tensors(*(value.values() if isinstance(value, dict) else value))
    return tensors


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


class FakeGraph:
    def __init__(self):
        self.operations, self.replay_count = [], 0

    def replay(self):
        self.replay_count += 1
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
            for operation, args, kwargs, outputs in self.operations:
                for old, new in zip(outputs, list_tensors(operation(*args, **kwargs)), strict=True):
                    old.copy_(new)


class FakeDevice:
    tolerance = 0  # between the weights of two runs that compute the same

    def __init__(self):
        self.graphs, self.sync_count = [], 0
        self.sync_mode, self.recording, self.creating = 0, None, False

    def set_sync_debug_mode(self, mode):
        warnings.warn("Synchronization debug mode is a prototype feature", stacklevel=2)
        self.sync_mode = mode

    def synchronize(self, cause):
        self.sync_count += 1
        if self.recording or self.sync_mode == "error":
            raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")

    @contextmanager
    def capture(self, graph, *_, **__):
        """A capture has no side effects, so the inputs of its operations are restored afterward."""
        self.recording, self.saved_storages = graph, {}
        try:
            with torch.random.fork_rng(devices=[]):
                yield
        finally:
            self.recording = None
            with torch._C._DisableTorchDispatch():
                for storage, content in self.saved_storages.values():
                    storage.copy_(content)
        self.graphs.append(graph)


class _PlacementMode(TorchFunctionMode):
    """Reports a tensor's device, and transfers it."""

    def __init__(self, device):
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, device = dict(kwargs or {}), self.device
        is_on_device = any(map(is_on_gpu, list_tensors(args, kwargs)))
        if func in (Tensor.to, Tensor.cpu):
            return self._move(func, *args, **kwargs)
        if func is Tensor.pin_memory or kwargs.pop("pin_memory", False):
            return args[0] if func is Tensor.pin_memory else func(*args, **kwargs)
        if is_on_device and func in PROPERTIES:
            return PROPERTIES[func]
        if is_on_device and func in (Tensor.numpy, Tensor.__array__):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if target := kwargs.get("device"):
            is_on_device = torch.device(target).type == "cuda"
            kwargs["device"] = "cpu" if is_on_device else target
        from_lists = func in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and not list_tensors(args[-1])
        if is_on_device and (from_lists or func is Tensor.tolist):
            device.synchronize(func)
        device.creating = is_on_device
        try:
            result = func(*args, **kwargs)
        finally:
            device.creating = False
        if from_lists or func is Tensor.__deepcopy__:
            result.untyped_storage().on_gpu = is_on_device
        return result

    def _move(self, func, tensor, *args, copy=False, **kwargs):
        target, dtype, non_blocking, layout = torch._C._nn._parse_to(*args or ["cpu"] * (func is Tensor.cpu), **kwargs)
        is_on_device = any(map(is_on_gpu, list_tensors(args))) or (
            target.type == "cuda" if target else is_on_gpu(tensor)
        )
        is_transfer = is_on_device != is_on_gpu(tensor)
        if is_transfer and not non_blocking:
            self.device.synchronize("a blocking copy")
        result = tensor.to(
            dtype or tensor.dtype, copy=copy or is_transfer, memory_format=layout or torch.preserve_format
        )
        result.untyped_storage().on_gpu = is_on_device
        return result


class _DispatchMode(TorchDispatchMode):
    """Checks and records each operation and sets its device, also in backward passes and optimizers."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, device, name = kwargs or {}, self.device, func.overloadpacket
        inputs = list_tensors(args, kwargs)
        is_on_device = any(map(is_on_gpu, inputs)) if inputs else device.creating
        if not is_on_device or func.is_view or name is aten.set_:
            return func(*args, **kwargs)
        host_tensors = [tensor for tensor in inputs if tensor.ndim and not is_on_gpu(tensor)]
        only_indices = name in INDEXING and not _contains_any([args[0], args[2:]], host_tensors)
        if host_tensors and not (name is aten.copy_ or only_indices):
            raise AssertionError(f"{func} expected all tensors to be on the same device")
        if (
            host_tensors
            or name in SYNCHRONIZING
            or (name is aten.index and any(t.dtype == torch.bool for t in inputs[1:]))
        ):
            device.synchronize(func)
        if device.recording:
            for storage in (tensor.untyped_storage() for tensor in inputs):
                if id(storage) not in device.saved_storages:
                    device.saved_storages[id(storage)] = (storage, storage.clone())
        result = func(*args, **kwargs)
        for tensor in list_tensors(result):
            if not _contains_any(inputs, [tensor]):
                tensor.untyped_storage().on_gpu = True
        if device.recording:
            detached = tree_map_only(Tensor, Tensor.detach, (args, kwargs, list_tensors(result)))
            device.recording.operations.append((func, *detached))
        return result


def _contains_any(values, tensors):
    return any(value is tensor for value in list_tensors(values) for tensor in tensors)


def _redirect_to_cpu(function, position):
    """Return `function`, with the device type among its arguments call_on_cpu to the CPU's."""

    def call_on_cpu(*args, device_type=None, **kwargs):
        return function(*args[:position], "cpu", *args[position + (device_type is None) :], **kwargs)

    return call_on_cpu


def _group_by_device(lists, *args, group=torch._C._group_tensors_by_device_and_dtype):
    return {(GPU if is_on_gpu(part[0][0][0]) else cpu, kind): part for (cpu, kind), part in group(lists, *args).items()}


@contextmanager
def enable_fake_cuda(free_memory=2**36):
    device = FakeDevice()
    return_values = {
        "is_available": True,
        "is_bf16_supported": has_bf16(torch.device("cpu")),  # emulating it would take minutes
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (7, 0),
        "memory_allocated": 0,
        "max_memory_allocated": 2**20,
        "max_memory_reserved": 0,
        "mem_get_info": (free_memory, 2**36),
        "get_rng_state_all": [],
        "stream": nullcontext(),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in return_values.items():
            patch.setattr(torch.cuda, name, lambda *_, value=value, **__: value)
        for name in (
            "Stream",
            "current_stream",
            "graph_pool_handle",
            "set_device",
            "synchronize",
            "reset_peak_memory_stats",
        ):
            patch.setattr(torch.cuda, name, Mock())
        patch.setenv("SPPCLS_TRITON", "0")
        patch.setattr(torch.cuda, "default_generators", [Mock()])  # the CPU's generator does the work
        patch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
        patch.setattr(torch.cuda, "graph", device.capture)
        patch.setattr(torch.cuda, "get_sync_debug_mode", lambda: device.sync_mode)
        patch.setattr(torch.cuda, "set_sync_debug_mode", device.set_sync_debug_mode)
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: GPU)
        patch.setattr(torch.accelerator, "current_stream", lambda: Mock(is_capturing=lambda: bool(device.recording)))
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: bool(device.recording))
        patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", _group_by_device)
        patch.setattr(torch.autocast, "__init__", _redirect_to_cpu(torch.autocast.__init__, 1))
        for name in ("is_autocast_enabled", "get_autocast_dtype"):
            patch.setattr(torch, name, _redirect_to_cpu(getattr(torch, name), 0))
        # torch's modes are thread-local.
        patch.setattr("sppcls.data.batches.prefetch_map", lambda function, items, *_, **__: map(function, items))
        with _PlacementMode(device), _DispatchMode(device):
            yield device


@contextmanager
def instrument_real_cuda(free_memory=None):
    """Yield the `graphs` and the `sync_count` of the real device, which reports `free_memory` bytes if given."""
    device, capture = SimpleNamespace(graphs=[], sync_count=0, tolerance=1e-3), torch.cuda.graph

    class CountingGraph(torch.cuda.CUDAGraph):
        replay_count = 0

        def replay(self):
            self.replay_count += 1
            super().replay()

    @contextmanager
    def record_capture(graph, *args, **kwargs):
        with capture(graph, *args, **kwargs):
            yield
        device.graphs.append(graph)

    def count_synchronization(message, *_):
        device.sync_count += "synchronizing CUDA operation" in str(message)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr(torch.cuda, "CUDAGraph", CountingGraph)
        patch.setattr(torch.cuda, "graph", record_capture)
        if free_memory:
            patch.setattr(torch.cuda, "mem_get_info", lambda *_: (free_memory, 2**36))
        warnings.simplefilter("always")
        warnings.showwarning = count_synchronization
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield device
        finally:
            torch.cuda.set_sync_debug_mode("default")


def open_cuda_device(kind, *free_memory):
    """Return the context manager of the device of `kind`, one of DEVICE_KINDS."""
    return (instrument_real_cuda if kind == "real" else enable_fake_cuda)(*free_memory)
