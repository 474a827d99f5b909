"""The GPU memory budget, shared by everything that stays on the device only for speed."""

import torch

DEVICE_FRACTION = 0.25  # of the free memory, per consumer; the rest is for activations and other consumers


def get_device_budget(device: torch.device, reserved_bytes: int | None = None) -> int:
    """Return the number of bytes that may be allocated on `device`, or 0 if it is not a CUDA device.

    By default this is DEVICE_FRACTION of the free memory. A caller that has measured its other requirements
    passes them as `reserved_bytes`, and may use all remaining free memory.
    """
    free_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
    return int(DEVICE_FRACTION * free_bytes) if reserved_bytes is None else max(0, free_bytes - reserved_bytes)
