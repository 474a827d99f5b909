"""Any timm model as a backbone."""

import difflib
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models._hub import load_model_config_from_path
from torch import Tensor, nn

from sppcls.data.decoding.resize import Shape
from sppcls.errors import UserError, format_truncated_list
from sppcls.models.backbones.base import DUMMY_INPUT_SHAPE, Backbone
from sppcls.ops.attention import select_attention_backend
from sppcls.ops.max_pool import use_fast_max_pooling
from sppcls.ops.projection import FeatureAxis

# The options that enable variable input sizes. Each timm family rejects the options of the others.
_SIZE_OPTIONS: tuple[dict[str, Any], ...] = (
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
)


class TimmBackbone(Backbone):
    """The timm model `name` without its head. `pretrained` and `max_stride` are as in `build_backbone`."""

    def __init__(self, name: str, pretrained: bool | Path, max_stride: int | None = None) -> None:
        super().__init__()
        self.model = _create_model(name, pretrained)
        self._stage: int | None = None  # the index of the last stage, if the model is truncated
        patch_embed: Any = getattr(self.model, "patch_embed", None)
        self.patch = patch_embed.patch_size[0] if hasattr(patch_embed, "dynamic_feat_size") else None
        use_fast_max_pooling(self.model)
        config = self.model.pretrained_cfg
        self.mean, self.std = tuple(config["mean"]), tuple(config["std"])
        self.name = config["architecture"] if ":" in name else name
        self.has_class_token = self.patch is not None and getattr(self.model, "global_pool", None) == "token"
        self._pads_input = getattr(patch_embed, "dynamic_img_pad", False)
        self._is_channels_last = str(getattr(self.model, "output_fmt", "")).endswith("NHWC")
        norms = (getattr(self.model, "fc_norm", None), getattr(getattr(self.model, "head", None), "norm", None))
        self._pooled_norms = [norm for norm in norms if isinstance(norm, nn.LayerNorm)]  # a list is no submodule
        self._remove_unused_layers(name, max_stride)

    @property
    def pooled_norm(self) -> nn.LayerNorm | None:
        norms = (x for x in self._pooled_norms if x.normalized_shape == (self.channels,) and x.bias is not None)
        return next(norms, None)

    def forward_features(self, images: Tensor) -> Tensor:
        with select_attention_backend(images):
            if self._stage is not None:
                options = {"indices": [self._stage], "stop_early": True, "intermediates_only": True}
                return self.model.forward_intermediates(images, **options)[0]
            return self.model.forward_features(images)

    def get_padded_shape(self, shape: Shape) -> Shape:
        step = self.patch if self.patch and self._pads_input else 1
        return shape[0] + -shape[0] % step, shape[1] + -shape[1] % step

    def get_grid_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return self.model.patch_embed.dynamic_feat_size(shape) if self.patch else ()

    def unpack(self, output: Tensor, grid: Sequence[int]) -> tuple[Tensor, Tensor]:
        if output.ndim == 3:  # class and register tokens first, then the patches row by row
            prefix_count = self.model.num_prefix_tokens
            return output[:, prefix_count:].unflatten(1, grid or (1, -1)).permute(0, 3, 1, 2), output[:, :prefix_count]
        is_nhwc = self._is_channels_last and self._stage is None
        return super().unpack(output.permute(0, 3, 1, 2) if is_nhwc else output, grid)

    def pack(self, feature_maps: Tensor, tokens: Tensor) -> Tensor:
        if self._is_channels_last:
            return feature_maps.permute(0, 2, 3, 1)
        return torch.cat([tokens, feature_maps.flatten(2).mT], dim=1) if self.patch else feature_maps

    def get_axis(self, pixel_count: int, location_count: int) -> FeatureAxis:
        if self.patch and location_count == math.ceil(pixel_count / self.patch):  # the last patch may be mostly padding
            return FeatureAxis(location_count, self.patch, (self.patch - 1) / 2)
        # Families pad and round differently, so the measured map is assumed to tile the image.
        return super().get_axis(pixel_count, location_count)

    def _find_last_stage(self, images: Tensor, max_stride: int) -> int | None:
        """Return the last stage of at most `max_stride`, or None if the whole model qualifies or no stage does."""
        min_width = images.shape[3] // max_stride
        if self(images).shape[3] >= min_width or not hasattr(self.model, "forward_intermediates"):
            return None
        stages = self.model.forward_intermediates(images, intermediates_only=True)
        return max((i for i, stage in enumerate(stages) if stage.shape[3] >= min_width), default=None)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _remove_unused_layers(self, name: str, max_stride: int | None) -> None:
        """Remove the layers that get no gradient, such as the head's, which would enlarge checkpoints and hang DDP."""
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        images = self.make_dummy_input(DUMMY_INPUT_SHAPE)
        try:
            self._stage = self.eval()._find_last_stage(images, max_stride) if max_stride else None
            features = self.eval()(images)
        except (AssertionError, AttributeError, RuntimeError) as error:
            raise UserError(
                f"model.name={name} gives no feature map for images of any size ({error}). "
                "Choose a convolutional network or a plain ViT."
            ) from error
        self.train()
        self.channels = features.shape[1]
        gradients = torch.autograd.grad(features.sum(), parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)
        for child_name, child in self.model.named_children():
            if list(child.parameters()) and not any(p.requires_grad for p in child.parameters()):
                setattr(self.model, child_name, nn.Identity())


def _has_model_arguments(name: str) -> bool:
    """Return whether the hub or local-directory model `name` has constructor arguments in its config."""
    source, path = timm.models.parse_model_name(name)
    if source is None:
        return False
    load_config = timm.models.load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path
    return bool(load_config(path)[2])


def _create_model(name: str, pretrained: bool | Path) -> Any:
    if ":" not in name and not timm.is_model(name):
        close_matches = difflib.get_close_matches(name.partition(".")[0], timm.list_models())
        hint = f" Close names: {format_truncated_list(close_matches)}." if close_matches else ""
        raise UserError(f"model.name={name} is not a timm model.{hint}")
    create_model = partial(timm.create_model, name, pretrained=bool(pretrained), num_classes=0)
    if isinstance(pretrained, Path):
        overlay = {"file": str(pretrained), "custom_load": pretrained.suffix == ".npz"}
        create_model = partial(create_model, pretrained_cfg_overlay=overlay)
    try:
        if _has_model_arguments(name):
            raise ValueError("its config changes the architecture, which a checkpoint could not rebuild.")
        for options in _SIZE_OPTIONS:
            with suppress(TypeError):
                return create_model(**options)
        return create_model()
    except Exception as error:  # an unknown pretrained tag, or any download error
        raise UserError(
            f"Cannot load model.name={name}: {error} Check the name and the connection to "
            "huggingface.co, or set model.pretrained=false."
        ) from error
