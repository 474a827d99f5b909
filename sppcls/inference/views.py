"""Test-time views: center crop, full image, ten crops and multi-view testing (section 3.1 of the paper)."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sppcls.data.decoding.resize import Shape, resize
from sppcls.data.split import Split
from sppcls.features.feature_cache import FeatureCache
from sppcls.models.backbones.base import Features
from sppcls.models.sppnet import SPPNet, check_bins
from sppcls.ops.projection import project_boxes
from sppcls.runtime import hardware
from sppcls.runtime.memory import get_device_budget

View = Literal["center", "full", "ten_crop", "multi_view"]
ResizedImages = Mapping[int, np.ndarray]  # one whole image, (H, W, 3) uint8, at each short side that a view needs
Positions = Sequence[tuple[float, float]]  # (x, y) of square crops, from 0 (left, top) to 1 (right, bottom)
Box = tuple[int, int, int, int]

CENTER: Positions = [(0.5, 0.5)]
CENTER_AND_CORNERS: Positions = [*CENTER, (0, 0), (1, 0), (0, 1), (1, 1)]
GRID_3X3: Positions = [*CENTER_AND_CORNERS, (0.5, 0), (0, 0.5), (1, 0.5), (0.5, 1)]
CENTER_AND_ENDS: Positions = [*CENTER, (0, 0), (1, 1)]  # all distinct positions of a crop that spans the short side
MULTI_VIEW_SHORT_SIDES = (224, 256, 300, 360, 448, 560)  # for a crop size of 224; they scale with it
CPU_BATCH_PIXELS, MAX_CUDA_BATCH_PIXELS = 16 * 256**2, 512 * 256**2  # per forward pass


class ViewBatches(NamedTuple):
    """Input batches on the network's device. They are not padded, so an image's result is independent of its batch."""

    tensors: list[Tensor]  # each (n, H, W, 3) uint8
    order: Tensor  # the index of each input in the concatenated batches
    image_count: int  # the number of source images, each of which has equally many inputs
    flip: bool  # whether each input is also flipped horizontally
    get_rois: Callable[[Shape], Sequence[Box]] | None  # the RoIs for an input shape; None pools the whole input


class Scores(NamedTuple):
    probabilities: Tensor  # (N, classes)
    ood_margin: Tensor  # (N,): negative for an out-of-distribution image


def get_square_rois(shape: Shape, size: int, positions: Positions) -> list[Box]:
    """Return (x1, y1, x2, y2) in pixels of a square of `size` at each of `positions`, within an image of `shape`."""
    size = min(size, *shape)
    corners = [(int((shape[1] - size) * x), int((shape[0] - size) * y)) for x, y in positions]
    return [(x, y, x + size, y + size) for x, y in corners]


@dataclass(frozen=True)
class MultiViewInference:
    """Runs one network, in eval mode, on lists of differently shaped images."""

    network: SPPNet
    precision: str = "auto"
    size: int | None = None  # overrides the spec's short side; the crop size scales with it

    @property
    def short_side(self) -> int:
        return self.size or self.network.spec.short_side

    @property
    def crop_size(self) -> int:
        return self.network.spec.get_crop_size(self.short_side)

    def get_short_sides(self, view: View) -> list[int]:
        """Return the short sides, in pixels, at which `view` needs each image."""
        if view == "multi_view":
            return [round(short_side * self.crop_size / 224) for short_side in MULTI_VIEW_SHORT_SIDES]
        return [self.short_side]

    def enter_inference_mode(self) -> AbstractContextManager[None]:
        return hardware.enter_inference_mode(self.precision, self.network.device)

    def prepare_batches(self, images: Sequence[ResizedImages], view: View) -> list[ViewBatches]:
        """Return the inputs of `view` for `images`. This is host work, and the result is independent of the weights."""
        count, flip = len(images), self.network.spec.flip
        if view == "multi_view":
            return [
                self.build_batches([x[short_side] for x in images], count, flip, partial(self._get_rois, scale_index))
                for scale_index, short_side in reversed(list(enumerate(self.get_short_sides(view))))
            ]
        inputs = [image[self.short_side] for image in images]
        if view != "full":
            positions = CENTER if view == "center" else CENTER_AND_CORNERS
            inputs = [crop for image in inputs for crop in self._iterate_crops(image, positions)]
        return [self.build_batches(inputs, count, mirror=flip and view == "ten_crop")]

    def compute_scores(self, view_batches: Sequence[ViewBatches]) -> Scores:
        """Return the scores of `view_batches`, which come from `prepare_batches`."""
        with self.enter_inference_mode():
            return self.classify_pooled(torch.cat([self._pool(batches) for batches in view_batches], dim=1))

    def classify_pooled(self, pooled: Tensor) -> Scores:
        """Return the scores of `pooled` (N, K, D), averaged over the K crops or RoIs of each image."""
        network, rows = self.network, pooled.flatten(0, 1)
        with self.enter_inference_mode():
            pre_logits = network.forward_pre_logits(rows)
            probabilities = network.task.to_probabilities(network.classify(pre_logits))
            margins = network.compute_ood_margin(rows, pre_logits)
        return Scores(*(x.unflatten(0, pooled.shape[:2]).mean(dim=1) for x in (probabilities, margins)))

    def pool_full(self, images: Sequence[ResizedImages]) -> Tensor:
        """Return the pooled features (N, D) of the full `images`."""
        with self.enter_inference_mode():
            return self._pool(*self.prepare_batches(images, "full"))[:, 0]

    def pool_cached(self, feature_cache: FeatureCache, split: Split, indices: Sequence[int]) -> Tensor:
        """Return `pool_full` of the images of `split` at `indices`, computed from `feature_cache`."""
        rows: dict[int, Tensor] = {}
        with self.enter_inference_mode():
            for group, cached in feature_cache.iterate_batches(split, indices):
                features = self.network.backbone.forward_trainable(cached, feature_cache.depth)
                rows |= zip(group, self._pool_features(features), strict=True)
        return torch.stack([rows[index] for index in indices])

    def _iterate_crops(self, image: np.ndarray, positions: Positions) -> Iterator[np.ndarray]:
        shape = (image.shape[0], image.shape[1])
        size = round(min(shape) * self.crop_size / self.short_side)  # smaller for a panorama, which is downscaled
        for x1, y1, x2, y2 in get_square_rois(shape, size, positions):
            yield resize(image[y1:y2, x1:x2], (self.crop_size, self.crop_size))

    def _get_rois(self, scale_index: int, shape: Shape) -> list[Box]:
        squares = get_square_rois(shape, self.crop_size, GRID_3X3 if scale_index else CENTER_AND_ENDS)
        return [*squares, (0, 0, shape[1], shape[0])] if MULTI_VIEW_SHORT_SIDES[scale_index] == 256 else squares

    @cached_property
    def _max_batch_pixels(self) -> int:
        """The pixels per forward pass. On CUDA, the memory budget divided by one image's measured use per pixel."""
        device = self.network.device
        if device.type != "cuda":
            return CPU_BATCH_PIXELS
        torch.cuda.reset_peak_memory_stats(device)
        baseline_bytes = torch.cuda.memory_allocated(device)
        with self.enter_inference_mode():
            self.network.compute_feature_maps(torch.zeros(1, 3, self.short_side, self.short_side, device=device))
        bytes_per_pixel = max(1, torch.cuda.max_memory_allocated(device) - baseline_bytes) / self.short_side**2
        torch.cuda.empty_cache()
        return min(MAX_CUDA_BATCH_PIXELS, int(get_device_budget(device) / bytes_per_pixel))

    def build_batches(
        self,
        images: Sequence[np.ndarray],
        image_count: int,
        mirror: bool = False,
        get_rois: Callable[[Shape], Sequence[Box]] | None = None,
    ) -> ViewBatches:
        """Batch `images`, each (H, W, 3) uint8, by shape. The other parameters are the fields of `ViewBatches`."""
        by_shape, device = defaultdict(list), self.network.device
        for index, image in enumerate(images):
            by_shape[image.shape].append(index)
        groups = []
        for shape, indices in by_shape.items():
            batch_size = max(1, self._max_batch_pixels // (1 + mirror) // math.prod(shape[:2]))
            groups += [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
        # Largest first: a smaller batch can reuse the allocator's freed blocks, and a larger one cannot.
        groups.sort(key=lambda group: images[group[0]].size * len(group), reverse=True)
        passes = [hardware.to_device(torch.from_numpy(np.stack([images[i] for i in x])), device) for x in groups]
        order = hardware.to_device(torch.from_numpy(np.concatenate(groups).argsort()), device)
        return ViewBatches(passes, order, image_count, mirror, get_rois)

    def _pool(self, batches: ViewBatches) -> Tensor:
        """Return the pooled features (N, K, D) of the K crops or RoIs of each source image."""
        parts = []
        for images in batches.tensors:
            inputs = torch.stack([images, images.flip(2)], dim=1).flatten(0, 1) if batches.flip else images
            boxes = torch.tensor(batches.get_rois((images.shape[1], images.shape[2]))) if batches.get_rois else None
            parts.append(self._pool_batch(inputs, boxes).unflatten(0, (len(images), -1)))
        return torch.cat(parts)[batches.order].view(batches.image_count, -1, parts[0].shape[2])

    def _pool_batch(self, batch: Tensor, boxes: Tensor | None) -> Tensor:
        backbone, features = self.network.backbone, self.network.forward_features(batch.permute(0, 3, 1, 2) / 255)
        if boxes is None:
            return self._pool_features(features)
        axes = map(backbone.get_axis, batch.shape[1:3], features.maps.shape[2:])
        return self._pool_features(features, project_boxes(boxes, *axes))

    def _pool_features(self, features: Features, map_rois: Tensor | None = None) -> Tensor:
        """Pool the whole feature maps, or the same `map_rois` (R, 4), in map coordinates, of each."""
        network, (batch_size, _, height, width) = self.network, features.maps.shape
        shapes = [(height, width)] if map_rois is None else [(y2 - y1, x2 - x1) for x1, y1, x2, y2 in map_rois.tolist()]
        check_bins(shapes, network.spec.levels, network.spec.bins)
        if map_rois is None:
            return network.pool(features)
        batch_indices = torch.arange(batch_size).repeat_interleave(len(map_rois))
        return network.pool(features, torch.column_stack([batch_indices, map_rois.repeat(batch_size, 1)]))


class ClassifierEnsemble:
    """One or more `networks` with the same classes, whose probabilities and decision thresholds are averaged."""

    def __init__(self, networks: Sequence[SPPNet], precision: str = "auto", size: int | None = None) -> None:
        self.members = [MultiViewInference(network, precision, size) for network in networks]
        self.spec, self.device = networks[0].spec, networks[0].device
        thresholds = [network.task.effective_thresholds for network in networks]
        self.task = replace(networks[0].task, thresholds=tuple(np.mean(thresholds, axis=0).tolist()))

    def get_short_sides(self, views: Sequence[View]) -> set[int]:
        """Return the short sides, in pixels, at which any member needs an image for `views`."""
        return {size for member in self.members for view in views for size in member.get_short_sides(view)}

    def prepare_batches(self, images: Sequence[ResizedImages], view: View) -> list[list[ViewBatches]]:
        """Return each member's inputs of `view` for `images`."""
        return [member.prepare_batches(images, view) for member in self.members]

    def compute_scores(self, view_batches: Sequence[Sequence[ViewBatches]]) -> Scores:
        """Return the members' mean scores of `view_batches`, from `prepare_batches`, on the networks' device."""
        member_scores = [member.compute_scores(x) for member, x in zip(self.members, view_batches, strict=True)]
        return Scores(*(torch.stack(parts).mean(dim=0) for parts in zip(*member_scores, strict=True)))


def get_chunk_size(views: Sequence[View], device: torch.device) -> int:
    """Return the images per chunk for `views` on `device`: enough for efficient matrix products, in bounded memory."""
    chunk_size = 16 if "multi_view" in views else 64 if "ten_crop" in views else 256
    return 2 * chunk_size if device.type == "cuda" else chunk_size
