"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019), sampled on the device so that a step can be captured."""

import torch
from torch import Tensor


def mix_images(images: Tensor, probability: float) -> tuple[Tensor, Tensor]:
    """With `probability`, blend or paste `images.flip(0)` into the (N, 3, H, W) `images`.

    Returns the mixed images, and the fraction of each that comes from its partner.
    """
    draw, strength, *box_origin = torch.rand(4, device=images.device)
    box_size = (strength / 2).sqrt()  # the pasted box covers up to half of the image
    rows, columns = (
        (((torch.arange(length, device=images.device) + 0.5) / length - start * (1 - box_size)) / box_size).floor() == 0
        for length, start in zip(images.shape[2:], box_origin, strict=True)
    )
    blend_weight = strength**3 / 2  # mostly small, as under mixup's usual Beta(0.2, 0.2)
    mask = torch.where(draw < probability / 2, rows[:, None] & columns, blend_weight) * (draw < probability)
    return images.lerp(images.flip(0), mask), mask.mean()
