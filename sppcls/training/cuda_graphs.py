"""A cache of CUDA graphs. A capture, successful or not, has no side effects."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class CudaGraphCache:
    """Replays functions whose only side effects are changes to the tensors that `iterate_state` yields.

    That lets their graphs share a memory pool. They also share a cuBLAS workspace, which torch
    frees along with any one of them, so they are only released together.
    """

    def __init__(self, iterate_state: Callable[[], Iterable[Tensor]], device: torch.device) -> None:
        self._iterate_state, self._device = iterate_state, device
        self._stream, self._memory_pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self.error: str | None = None  # of the capture that failed, if any

    def run(self, key: Hashable, function: Callable[[], None]) -> None:
        """Replay the graph of `function` under `key`, capturing it first. Call `function` if any capture has failed."""
        if key not in self._graphs and not self.error:
            try:
                with self._preserve_state():
                    self._graphs[key] = self._capture(function)
            except Exception as error:  # an error of `function` itself recurs in the eager call
                self.error = str(error).partition("\n")[0] or type(error).__name__
                self._graphs.clear()
        (function if self.error else self._graphs[key].replay)()

    def _capture(self, function: Callable[[], None]) -> torch.cuda.CUDAGraph:
        main_stream, graph, mode = torch.cuda.current_stream(), torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(self._stream):  # `torch.cuda.graph` does not leave its stream when it fails
                function()  # compiles the kernels, tunes cuDNN, and creates the optimizer's state
                torch.cuda.set_sync_debug_mode("error")  # synchronizing is safer to detect here than in a capture
                function()
                torch.cuda.set_sync_debug_mode(mode)
                # thread_local: other threads keep pinning memory for the next batches.
                with torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local"):
                    function()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize()
        return graph

    @contextmanager
    def _preserve_state(self) -> Iterator[None]:
        """Restore the state and the RNG on exit. New state is zeroed, which is an optimizer's initial value."""
        saved_state = {tensor: tensor.detach().clone() for tensor in self._iterate_state()}
        generator = torch.cuda.default_generators[self._device.index]
        saved_generator = generator.clone_state()
        try:
            with torch.random.fork_rng(devices=[]):
                yield
        except BaseException:
            generator.graphsafe_set_state(
                saved_generator
            )  # torch 2.11 leaves the generator's own state marked as capturing
            raise
        else:
            generator.set_state(saved_generator.get_state())
        finally:
            for tensor in self._iterate_state():
                tensor.detach().copy_(saved_state[tensor]) if tensor in saved_state else tensor.zero_()
