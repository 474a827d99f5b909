"""SPP-net: image classification at any size and shape.

The public names load on first use, so that the command line starts without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sppcls.api import evaluate, load, train
    from sppcls.data.decoding.decoder import read_image
    from sppcls.data.sampler import MultiSizeSampler
    from sppcls.ops.pyramid import SpatialPyramidPool, pool_windows, spatial_pyramid_pool

__all__ = [
    "MultiSizeSampler",
    "SpatialPyramidPool",
    "evaluate",
    "load",
    "pool_windows",
    "read_image",
    "spatial_pyramid_pool",
    "train",
]

_MODULE_BY_NAME = {
    "MultiSizeSampler": "data.sampler",
    "SpatialPyramidPool": "ops.pyramid",
    "evaluate": "api",
    "load": "api",
    "pool_windows": "ops.pyramid",
    "read_image": "data.decoding.decoder",
    "spatial_pyramid_pool": "ops.pyramid",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
