"""Gradient-based class activation maps."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sppcls.data.decoding.resize import Shape
from sppcls.models.backbones.base import eval_mode
from sppcls.models.sppnet import SPPNet
from sppcls.ops.projection import FeatureAxis
from sppcls.runtime import hardware


@torch.inference_mode(False)
def compute_heat_map(network: SPPNet, pixels: np.ndarray, shape: Shape, label: int | None = None) -> np.ndarray:
    """Return the heat map in [0, 1], resized to `shape` (H, W), of class index `label` in the image `pixels` (h, w, 3).

    A location's value is the first-order decrease in `network`'s class evidence if its features were replaced with the
    spatial mean. A class token reads the patch tokens through attention, so for such a model they are taken one block
    earlier. `label` defaults to the top class.
    """
    backbone = network.backbone
    depth = int(network.spec.summary and backbone.has_class_token and bool(backbone.blocks))
    images = torch.tensor(pixels, device=network.device)[None].permute(0, 3, 1, 2) / 255
    with eval_mode(network):
        with hardware.enter_inference_mode("auto", network.device):
            features = backbone.forward_frozen(network.normalize_images(images), depth).to(network.device)
        with torch.enable_grad():
            maps = features.maps.detach().requires_grad_()
            pooled = network.pool(backbone.forward_trainable(features._replace(maps=maps), depth))
            logits = network.classify(network.forward_pre_logits(pooled))
            evidence = network.task.compute_evidence(logits, int(logits.argmax()) if label is None else label)
            (gradient,) = torch.autograd.grad(evidence.sum(), maps)
    saliency = (gradient * (maps - maps.mean(dim=(2, 3), keepdim=True))).detach().sum(dim=1, keepdim=True).cpu()
    saliency = saliency.clamp(min=0)
    saliency = F.avg_pool2d(saliency, 3, stride=1, padding=1) + saliency / 9  # max pooling gives sparse gradients
    rows, columns = (
        _build_interpolation_matrix(backbone.get_axis(input_size, count), input_size, output_size)
        for input_size, count, output_size in zip(pixels.shape[:2], saliency.shape[2:], shape, strict=True)
    )
    heat_map = rows @ saliency[0, 0] @ columns.T
    return (heat_map / heat_map.max().clamp(min=1e-20)).numpy()


def _build_interpolation_matrix(axis: FeatureAxis, input_size: int, output_size: int) -> Tensor:
    """Return the (`output_size`, locations) linear interpolation weights for `axis`, of `input_size` pixels."""
    count, stride, offset = axis
    input_pixels = (torch.arange(output_size) + 0.5) * input_size / output_size - 0.5
    positions = ((input_pixels - offset) / stride).clamp(0, count - 1)
    return (1 - (positions[:, None] - torch.arange(count)).abs()).clamp(min=0)
