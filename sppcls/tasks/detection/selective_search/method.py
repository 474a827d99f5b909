"""Training and inference on the proposals of selective search."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from sppcls.data.dataset import Dataset
from sppcls.data.decoding.resize import Shape
from sppcls.errors import UserError
from sppcls.models import checkpoint as checkpoints
from sppcls.ops.boxes import get_image_box
from sppcls.tasks.detection.average_precision import Detections
from sppcls.tasks.detection.inference import DetectorInference
from sppcls.tasks.detection.network import Detector, DetectorSpec
from sppcls.tasks.detection.proposal_method import DetectionInputs, ProposalMethod
from sppcls.tasks.detection.selective_search import proposals, roi_pooling, sampling, search, stages

if TYPE_CHECKING:
    from sppcls.tasks.detection.module import DetectionModule


class SelectiveSearchMethod(ProposalMethod):
    density: int
    name, roi_count = "search", 128

    @property
    def short_sides(self) -> tuple[int, ...]:
        return (search.SEARCHES[self.density].short_side,)

    def propose(self, resized: dict[int, Any], original_shape: Shape) -> Tensor:
        return search.propose(resized[self.short_sides[0]], original_shape, search.SEARCHES[self.density])

    def open_source(self, spec: DetectorSpec, cache_dir: Path) -> proposals.ProposalCache:
        return proposals.ProposalCache(self.density, cache_dir, spec.pixel_range)

    def prepare_caches(self, data: Dataset, config: Any) -> dict[str, Any]:
        density = proposals.choose_density(config.proposals.density, data, config.cache_dir)
        cache = proposals.ProposalCache(density, config.cache_dir, data.pixel_range)
        return {"proposals": {name: cache.measure_recall(split, data.classes) for name, split in data.splits.items()}}

    def resolve_spec(self, initializer: Any, data: Dataset, config: Any) -> dict[str, Any]:
        return {"density": proposals.choose_density(config.proposals.density, data, config.cache_dir)}

    def fit_last_stages(self, module: "DetectionModule", path: Path) -> Detector:
        recipe, distributed = module.recipe, module.distributed
        if (recipe.scoring, recipe.regressor) == ("softmax", "head"):
            return module.network
        fitted = stages.fit_missing_stages(path, recipe, module.dataset) if distributed.is_rank_zero else {}
        return checkpoints.restore(distributed.gather(fitted)[0]).to(module.network.device)

    def sample_rois(self, module: "DetectionModule", indices: list[int]) -> tuple[Tensor, list[Tensor], float]:
        dataset, recipe, seeds = module.dataset, module.recipe, (module.seed, module.progress.epoch)
        images = [sampling.sample_image(dataset, i, recipe, np.random.default_rng([*seeds, i])) for i in indices]
        pooled, *targets = (torch.cat(column).to(module.network.device) for column in zip(*images, strict=True))
        return pooled, targets, 0.0

    def detect(self, inference: DetectorInference, inputs: DetectionInputs) -> tuple[Detections, Tensor]:
        rois = roi_pooling.pool_boxes(inference.network, inputs, inputs.proposals, inference.short_sides)
        scores, offsets = inference.run_head(rois.pooled)
        if inference.regression:  # proposals with the same RoI are regressed to the same box
            candidates = rois.boxes, scores, offsets
        else:
            candidates = inputs.proposals, scores[rois.inverse], offsets[rois.inverse]
        return inference.select_detections(*candidates, get_image_box(inputs.original_shape)), inputs.proposals

    def get_traceable_detect(self) -> NoReturn:
        raise UserError("This detector needs selective search, which ONNX lacks. Train with proposals.method=learned.")
