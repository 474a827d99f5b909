"""A classifier as one ONNX file, for any batch size, height and width."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from sppcls.data.decoding.resize import get_full_shape
from sppcls.data.split import Split
from sppcls.errors import UserError
from sppcls.inference.export.exporter import CHECKED_PROPORTIONS, Exporter, open_session
from sppcls.inference.views import MultiViewInference
from sppcls.models.sppnet import SPPNet
from sppcls.tasks.base import Metrics

TOLERANCE = 1e-3  # absolute, for logits up to 10; proportional for larger ones


class _ExportedClassifier(torch.nn.Module):
    def __init__(self, network: SPPNet) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        pooled = self.network.pool(self.network.forward_features(images))
        pre_logits = self.network.forward_pre_logits(pooled)
        return self.network.classify(pre_logits), self.network.compute_ood_margin(pooled, pre_logits) < 0


class ClassifierExporter(Exporter):
    network: SPPNet

    def export(self) -> bytes:
        spec, calibration = self.network.spec, self.network.calibration
        example = torch.rand(2, 3, spec.short_side + 1, spec.short_side * 4 // 3)
        inputs = {"images": (example, {0: "batch", 2: "height", 3: "width"})}
        return self.serialize(
            self.trace(_ExportedClassifier(self.network), inputs, ["logits", "unfamiliar"], "batch"),
            short_side=spec.short_side,
            crop_size=spec.crop_size,
            view=calibration.view,
            thresholds=calibration.thresholds,
            multi_label=self.network.task.annotation_kind == "multi_label",
        )

    def check(self, model: bytes) -> str:
        session, generator, spec, errors = open_session(model), torch.Generator().manual_seed(0), self.network.spec, []
        for index, proportions in enumerate(CHECKED_PROPORTIONS):
            height, width = get_full_shape(proportions, spec.short_side + 3 * index)
            images = torch.rand(1 if index else 3, 3, height, width, generator=generator)
            try:
                expected = self.network(images)
            except ValueError:  # spp.bins=caffe gives an empty bin at this shape
                continue
            errors.append(float((self.run_session(session, images.numpy())[0] - expected).abs().max()))
            if not errors[-1] <= TOLERANCE * max(1, expected.abs().max() / 10):
                raise UserError(f"The exported {spec.name} differs by {errors[-1]:.2g} at {height}×{width}.")
        if not errors:
            raise UserError("Caffe's bins fit none of the test shapes, so the export cannot be checked.")
        return f"At {len(errors)} unseen shapes, the float32 model is within {max(errors):.1e} of PyTorch."

    def iterate_inputs(self, split: Split) -> Iterator[np.ndarray]:
        inference, view = MultiViewInference(self.network), self.network.calibration.view
        for index in range(len(split)):
            image = {inference.short_side: split.read_full(index, inference.short_side)}
            (batches,) = inference.prepare_batches([image], view)
            yield (batches.tensors[0].permute(0, 3, 1, 2) / 255).contiguous().numpy()

    def compute_metrics(self, outputs: Sequence[list[Tensor]], split: Split) -> Metrics:
        task, logits = self.network.task, torch.cat([logits for logits, _ in outputs])
        return task.compute_metrics(task.rank_logits(logits), task.get_targets(split))
