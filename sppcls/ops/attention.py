"""Attention as chunked matrix products, for the CPUs on which this is faster than PyTorch's fused kernel.

The fused kernel uses bfloat16 instructions only through Intel's AMX. On other CPUs it runs at float32
speed, and dominates the run time of a vision transformer on a large image.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

MAX_SCORES_PER_CHUNK = 2**21  # keeps memory linear in the token count, not quadratic


def compute_chunked_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return `scaled_dot_product_attention(query, key, value)`, all (N, heads, tokens, D), without mask or dropout."""
    inputs = [x.flatten(0, 1) for x in (query * query.shape[3] ** -0.5, key.mT, value)]
    rows_per_chunk = max(1, MAX_SCORES_PER_CHUNK // key.shape[2])
    heads_per_chunk = max(1, rows_per_chunk // query.shape[2])
    outputs = [
        torch.cat([(chunk @ k).softmax(dim=2) @ v for chunk in q.split(rows_per_chunk, dim=1)], dim=1)
        for q, k, v in zip(*(x.split(heads_per_chunk) for x in inputs), strict=True)
    ]
    return torch.cat(outputs).unflatten(0, query.shape[:2])


class _ChunkedAttentionMode(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) == 3 and args[0].ndim == 4:
            has_default_options = not any(isinstance(option, Tensor) or option for option in kwargs.values())
            if has_default_options and args[0].dtype == torch.bfloat16:
                return compute_chunked_attention(*args)
        return func(*args, **kwargs)


def select_attention_backend(images: Tensor) -> AbstractContextManager[object]:
    """Return the context in which to run a backbone on `images`.

    It enables chunked attention for autocast inference on a CPU without AMX, and is a no-op otherwise.
    """
    is_inference = images.is_cpu and torch.is_autocast_enabled("cpu") and not torch.is_grad_enabled()
    return _ChunkedAttentionMode() if is_inference and not torch.cpu._is_amx_tile_supported() else nullcontext()
