"""Triton kernels. Each is used only after it has compiled and matched its PyTorch reference on the current device."""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

DEVICE_TYPES = {"cuda"}
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}

# The failure of each verified variant, or None if it passed. Triton compiles every variant separately.
verification_results: dict[tuple[str, Hashable], str | None] = {}


@dataclass(frozen=True)
class Kernel:
    """An operation that runs in Triton where that is verified, and falls back to plain PyTorch elsewhere.

    Its first argument is a floating-point tensor, and the only one that can receive gradients.
    """

    name: str  # MODULE.FUNCTION in this package
    reference: Callable[..., Tensor]
    make_example: Callable[..., tuple[Any, ...]]  # maps real arguments to small ones of the same variant

    def __call__(self, x: Tensor, *arguments: Any) -> Tensor:
        if _get_disable_reason(x.device) or torch.compiler.is_compiling() or x.dtype not in TOLERANCES or not x.numel():
            return self.reference(x, *arguments)
        options = tuple(argument for argument in arguments if not isinstance(argument, Tensor))
        variant = (self.name, (x.device, x.dtype, x.shape[1], options))
        if variant not in verification_results:
            verification_results[variant] = self.verify(x, *arguments)
        return (self.reference if verification_results[variant] else self._run_triton)(x, *arguments)

    def verify(self, *arguments: Any) -> str | None:
        """Compare the kernel with the reference, forward and backward, on inputs like `arguments`.

        Returns a description of the failure, or None if they match.
        """
        with torch.inference_mode(False), torch.enable_grad():
            inputs = self.make_example(*arguments)
            expected, tolerance = _compute_outputs_and_gradient(self.reference, *inputs), TOLERANCES[inputs[0].dtype]
            try:
                actual = _compute_outputs_and_gradient(self._run_triton, *inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # anything from a missing package to a C compiler error
                return f"{type(error).__name__}: {str(error).strip().rpartition('\n')[2][:120]}"
        is_close = all(torch.allclose(*pair, tolerance, tolerance) for pair in zip(actual, expected, strict=True))
        return None if is_close else "its values differ from PyTorch's"

    def _run_triton(self, *arguments: Any) -> Tensor:
        module, function = self.name.split(".")
        return getattr(import_module(f"{__name__}.{module}"), function)(*arguments)


def make_example_input(like: Tensor) -> Tensor:
    """Return small integers with the shape, dtype and device of `like`: exact in every dtype, with many tied maxima."""
    values = torch.randint(-4, 5, like.shape, generator=torch.Generator().manual_seed(0))
    return values.to(like.device, like.dtype).requires_grad_()


def describe_kernels(device: torch.device) -> str:
    """Return a description of the kernels that have run on `device` so far, with the reason for each fallback."""
    if reason := _get_disable_reason(device):
        return f"no Triton kernels ({reason})"
    errors = {name: error for (name, _), error in verification_results.items() if error}
    if not errors:
        return "Triton kernels (verified against PyTorch)"
    return "PyTorch fallbacks for Triton's " + ", ".join(f"{name} ({error})" for name, error in errors.items())


def _get_disable_reason(device: torch.device) -> str | None:
    if device.type not in DEVICE_TYPES:
        return "CUDA is required"
    return "SPPCLS_TRITON=0" if os.environ.get("SPPCLS_TRITON") == "0" else None


def _compute_outputs_and_gradient(function: Callable[..., Tensor], x: Tensor, *arguments: Any) -> list[Tensor]:
    """Run `function` both without and with gradients, since a kernel compiles to a different variant for each."""
    results = [function(x.detach(), *arguments)]
    if x.requires_grad:
        value = function(x, *arguments)
        results += [value, *torch.autograd.grad(value, x, make_example_input(value).detach())]
    return results
