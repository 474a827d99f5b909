"""A user-supplied module as a backbone."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from sppcls.errors import UserError
from sppcls.models.backbones.base import DUMMY_INPUT_SHAPE, Backbone, eval_mode

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class CustomBackbone(Backbone):
    """A copy of `module`, which maps ImageNet-normalized images (N, 3, H, W) to feature maps (N, C, h, w)."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.model, self.name = deepcopy(module).cpu(), type(module).__name__
        self.mean, self.std = IMAGENET_MEAN, IMAGENET_STD
        with eval_mode(self), torch.no_grad():
            output = self.model(torch.zeros(1, 3, *DUMMY_INPUT_SHAPE))
        if not isinstance(output, Tensor) or output.ndim != 4:
            actual = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise UserError(
                f"A backbone must return feature maps (N, C, h, w), but this {self.name} returns {actual}. "
                "Remove its global pooling and its classifier."
            )
        self.channels = output.shape[1]

    def forward_features(self, images: Tensor) -> Tensor:
        return self.model(images)
