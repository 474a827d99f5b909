"""A detector as one ONNX file, from an image of any size to its final boxes."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from random import Random
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from onnx import compose, parser
from torch import Tensor

from sppcls.data.decoding import resize
from sppcls.data.demo import SHAPES, draw_scene
from sppcls.data.split import Split
from sppcls.errors import UserError
from sppcls.inference.export.exporter import CHECKED_PROPORTIONS, RESIZE_LIMITS, Exporter, open_session
from sppcls.ops.boxes import get_image_box
from sppcls.tasks.base import Metrics
from sppcls.tasks.detection.average_precision import Detections
from sppcls.tasks.detection.inference import DetectorInference
from sppcls.tasks.detection.network import Detector

COMPARED_COUNT = 10  # of the best proposals and detections, at each size
MIN_AGREEMENT = 0.8  # the fraction of them within a pixel of PyTorch's. Where scores nearly tie, NMS may keep another

# `get_full_shape` and `resize`, which torch cannot trace. Pillow rounds after the rows and after the columns.
_RESIZING = """
<ir_version: {ir_version}, opset_import: ["" : {opset}]>
resizing (float[1, 3, height, width] images) => (float[1, 3, h, w] resized, int64[2] new_shape, int64[2] shape)
<double side = {{{side}}}, double max_area = {{{max_area}}}, double max_aspect = {{{max_aspect}}},
 double min_side = {{{min_side}}}, float max_value = {{255}}, float half = {{0.5}}>
{{
    shape = Shape <start = 2> (images)
    sides = Cast <to = 11> (shape)
    longer = ReduceMax (sides)
    shorter = ReduceMin (sides)
    input_aspect = Div (longer, shorter)
    aspect = Min (input_aspect, max_aspect)
    area_ratio = Div (max_area, aspect)
    root = Sqrt (area_ratio)
    exact_short = Mul (side, root)
    rounded_short = Round (exact_short)
    short = Clip (rounded_short, min_side, side)
    exact_long = Mul (short, aspect)
    long = Round (exact_long)
    is_long = Greater (sides, shorter)
    new_sides = Where (is_long, long, short)
    new_shape = Cast <to = 7> (new_sides)
    new_height, new_width = Split <num_outputs = 2> (new_shape)

    pixels = Mul (images, max_value)
    horizontal = Resize <mode = "linear", antialias = 1, exclude_outside = 1, axes = [3]> (pixels, , , new_width)
    horizontal_shifted = Add (horizontal, half)
    rounded = Floor (horizontal_shifted)
    vertical = Resize <mode = "linear", antialias = 1, exclude_outside = 1, axes = [2]> (rounded, , , new_height)
    vertical_shifted = Add (vertical, half)
    vertical_rounded = Floor (vertical_shifted)
    resized = Div (vertical_rounded, max_value)
}}
"""


class _ExportedDetector(torch.nn.Module):
    """The part of `predict` that follows resizing."""

    def __init__(self, network: Detector) -> None:
        super().__init__()
        self.network, self._detect = network, network.spec.method.get_traceable_detect()

    def forward(self, resized: Tensor, new_shape: Tensor, shape: Tensor) -> tuple[Tensor, ...]:
        network, image_boxes = self.network, [F.pad(x.flip(0).float(), (2, 0)) for x in (new_shape, shape)]
        features = network.backbone.forward_frozen(network.normalize_images(resized), network.spec.blocks).to_bfloat16()
        detections, proposals = self._detect(DetectorInference(network), features, *image_boxes)
        return *detections, proposals


class DetectorExporter(Exporter):
    network: Detector

    def __init__(self, network: Detector, predictor: Any) -> None:
        super().__init__(network, predictor)
        self._inference: DetectorInference = predictor.ensemble.members[0]
        self._module = _ExportedDetector(network)
        if len(scales := list(self._inference.short_sides)) > 1:
            raise UserError(f"An ONNX file has one scale, and this detector has {scales}. Set scales=[SIZE].")
        (self._short_side,) = scales

    def export(self) -> bytes:
        shape = (self._short_side + 1, self._short_side * 4 // 3)
        inputs = {"resized": (torch.rand(1, 3, *shape), {2: "h", 3: "w"})}
        inputs |= {name: (torch.tensor(shape), {}) for name in ("new_shape", "shape")}
        output_names = ["boxes", "scores", "labels", "proposals"]
        core = self.trace(self._module, inputs, output_names, "detections")
        core.graph.output[-1].type.tensor_type.shape.dim[0].dim_param = "proposed"
        opset = next(entry.version for entry in core.opset_import if not entry.domain)
        text = _RESIZING.format(ir_version=core.ir_version, opset=opset, side=self._short_side, **RESIZE_LIMITS)
        resizing = compose.add_prefix(parser.parse_model(text), "resizing.", rename_inputs=False)
        model = compose.merge_models(resizing, core, [(f"resizing.{name}", name) for name in inputs])
        return self.serialize(model, short_side=self._short_side, threshold=self.network.calibration.threshold)

    def check(self, model: bytes) -> str:
        session, errors = open_session(model), []
        for index, (proportions, class_name) in enumerate(zip(CHECKED_PROPORTIONS, cycle(SHAPES))):
            shape = resize.get_full_shape(proportions, 150 + 53 * index)
            pixels = resize.resize(draw_scene(class_name, Random(index))[0], shape)
            detections, proposals = self._inference.detect(*self.predictor.read_input(pixels))
            outputs = self.run_session(session, _to_input(pixels))
            for expected, actual in ((detections.boxes, outputs[0]), (proposals, outputs[3])):
                actual = torch.cat([actual, torch.full((1, 4), torch.inf)])
                errors.append((expected[:COMPARED_COUNT, None] - actual).abs().amax(dim=2).amin(dim=1))
        agreement = float((torch.cat(errors) <= 1).float().mean())
        summary = f"At {index + 1} unseen sizes, {agreement:.0%} of the best boxes are within a pixel of PyTorch's"
        if not agreement >= MIN_AGREEMENT:
            raise UserError(f"{summary}, so the exported {self.network.spec.name} was not written.")
        return f"{summary}."

    def iterate_inputs(self, split: Split) -> Iterator[np.ndarray]:
        return (_to_input(split.read_full(index, self._short_side)) for index in range(len(split)))

    def compute_metrics(self, outputs: Sequence[list[Tensor]], split: Split) -> Metrics:
        detections = []
        for index, (boxes, scores, labels, _) in enumerate(outputs):
            original = split.get_original_shape(index)
            scale = get_image_box(original)[2:] / get_image_box(resize.get_full_shape(original, self._short_side))[2:]
            detections.append(Detections(boxes * scale.repeat(2), scores, labels))
        return self.network.task.compute_metrics(detections, self.network.task.get_targets(split))[0]


def _to_input(pixels: np.ndarray) -> np.ndarray:
    """Convert (H, W, 3) uint8 `pixels` to (1, 3, H, W) float32 in [0, 1]."""
    return pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C") / 255
