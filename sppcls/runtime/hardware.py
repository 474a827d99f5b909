"""Hardware-dependent settings: device, precision and memory allocation."""

import ctypes
import gc
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from sppcls.errors import UserError

PRECISIONS = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def get_default_device() -> torch.device:
    """Return the available accelerator, or the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def check_device(device: torch.device) -> None:
    """Raise UserError if torch cannot run on `device`. A torch build also lists GPUs for which it has no kernels."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        raise UserError(
            f"torch {torch.__version__} cannot run on {device}: {str(error).splitlines()[0]}. Install a build of "
            "torch that supports this GPU and its driver, or set trainer.accelerator=cpu."
        ) from error


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy from the host to CUDA is asynchronous."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def resolve_precision(precision: str, device: torch.device) -> str:
    """Return a key of PRECISIONS: `precision` itself or, for "auto", the fastest that `device` supports."""
    if precision != "auto":
        return precision
    if has_bf16(device):
        return "bf16-mixed"
    return "16-mixed" if device.type == "cuda" else "32-true"


def autocast(precision: str, device: torch.device) -> AbstractContextManager[object]:
    """Return the autocast context for `precision` on `device`, which is a no-op for float32."""
    dtype = PRECISIONS[resolve_precision(precision, device)]
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


@contextmanager
def disable_tf32(precision: str) -> Iterator[None]:
    """If `precision` is "32-true", disable TF32 convolutions, which cuDNN enables by default."""
    was_allowed = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = was_allowed and precision != "32-true"
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = was_allowed


@contextmanager
def enter_inference_mode(precision: str, device: torch.device) -> Iterator[None]:
    """Disable gradients and cuDNN autotuning, and apply `precision` on `device`, for inputs of many shapes."""
    benchmark = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = False  # it would autotune each of hundreds of shapes
    try:
        with torch.no_grad(), autocast(precision, device), disable_tf32(precision):
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark


@contextmanager
def preserve_torch_settings() -> Iterator[None]:
    """Restore torch's thread count, CPU RNG state, cuDNN autotuning and determinism settings on exit."""
    thread_count, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(thread_count)
        torch.backends.cudnn.benchmark = benchmark
        torch.use_deterministic_algorithms(is_deterministic, warn_only=warn_only)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an allocation failure. The CPU, MPS, cuDNN and cuBLAS show that only in the message."""
    pattern = "out of memory|can't allocate memory|not enough memory|ALLOC_FAILED|Invalid buffer size"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(re.search(pattern, str(error)))


def release_memory() -> None:
    """Free memory between runs. A Trainer and its module form a reference cycle, so they outlive their run."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def keep_freed_memory() -> None:
    """Make glibc reuse large freed blocks for the rest of this process.

    By default it unmaps every large tensor, and the kernel zeroes the same pages again on the
    next step. That takes a third of the time of a training step on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
