"""Export of a network of any task to ONNX, for any input size."""

import json
import logging
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnxruntime
import torch
from tqdm import tqdm

from sppcls.data.decoding import resize
from sppcls.data.split import Split
from sppcls.errors import UserError

if TYPE_CHECKING:
    from sppcls.tasks.base import Metrics

# The height-to-width ratios at which an exported model is checked.
CHECKED_PROPORTIONS = [(1, 1), (3, 2), (2, 3), (9, 16), (1, 4), (12, 1), (5, 4), (7, 8), (5, 7), (21, 9)]
RESIZE_LIMITS = {"max_area": resize.MAX_AREA, "max_aspect": resize.MAX_ASPECT, "min_side": resize.MIN_SIDE}


class Exporter(ABC):
    """Exports `network`, which the task's `predictor` runs in float32 on the CPU."""

    def __init__(self, network: Any, predictor: Any) -> None:
        self.network, self.predictor = network, predictor

    @abstractmethod
    def export(self) -> bytes:
        """Return the serialized model, whose input `images` is RGB in [0, 1]. It is not yet checked."""

    @abstractmethod
    def check(self, model: bytes) -> str:
        """Compare `model` with PyTorch at sizes other than the traced one. Return a summary, or raise UserError."""

    @abstractmethod
    def iterate_inputs(self, split: Split) -> Iterator[np.ndarray]:
        """Yield the model's (1, 3, H, W) input for each image of `split`."""

    @abstractmethod
    def compute_metrics(self, outputs: Sequence[list[torch.Tensor]], split: Split) -> "Metrics":
        """Return the task's metrics of the model's `outputs` for `iterate_inputs(split)`."""

    def evaluate_models(self, models: Sequence[bytes], split: Split) -> list["Metrics"]:
        """Return the metrics of each of `models` on `split`, with its `seconds`. Their runs are interleaved."""
        sessions, seconds = list(map(open_session, models)), [0.0] * len(models)
        outputs: list[list[list[torch.Tensor]]] = [[] for _ in models]
        for images in tqdm(self.iterate_inputs(split), "Scoring", len(split), leave=False, disable=None):
            for index, session in enumerate(sessions):
                start = time.perf_counter()
                outputs[index].append(self.run_session(session, images))
                seconds[index] += time.perf_counter() - start
        return [self.compute_metrics(x, split) | {"seconds": total} for x, total in zip(outputs, seconds, strict=True)]

    def run_session(self, session: onnxruntime.InferenceSession, images: np.ndarray) -> list[torch.Tensor]:
        """Return the outputs of `session` for (N, 3, H, W) `images`."""
        try:
            return list(map(torch.from_numpy, session.run(None, {"images": images})))
        except Exception as error:  # ONNX Runtime's errors share no base class
            size = f"{images.shape[2]}×{images.shape[3]}"
            raise UserError(f"The exported {self.network.spec.name} fails at {size}: {error}") from error

    def trace(
        self,
        module: torch.nn.Module,
        inputs: dict[str, tuple[torch.Tensor, dict[int, str]]],
        output_names: list[str],
        output_axis: str,
    ) -> onnx.ModelProto:
        """Trace `module`. `inputs` has an example and the names of its dynamic axes; `output_axis` names axis 0."""
        examples, axes = zip(*inputs.values(), strict=True)
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            try:
                program = torch.onnx.export(
                    module.eval(), examples, input_names=list(inputs), output_names=output_names, verbose=False,
                    dynamic_shapes=tuple(dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC) for dynamic in axes),
                )  # fmt: skip
            except torch.onnx.OnnxExporterError as error:
                cause = str(error.__cause__ or error).strip().splitlines()[0]
                raise UserError(f"{self.network.spec.name} cannot be exported with dynamic sizes: {cause}") from error
        assert program is not None
        graph = (model := program.model_proto).graph
        for value, dynamic in [*zip(graph.input, axes, strict=True), *((x, {0: output_axis}) for x in graph.output)]:
            for axis, name in dynamic.items():
                value.type.tensor_type.shape.dim[axis].dim_param = name
        del graph.value_info[:]  # the traced shapes, under the old axis names
        for node in graph.node:
            del node.metadata_props[:]  # stack traces, which hold local paths
        return model

    def serialize(self, model: onnx.ModelProto, **metadata: Any) -> bytes:
        """Return `model` with the classes, the task, the preprocessing and `metadata` as JSON properties."""
        spec = self.network.spec
        metadata |= {"classes": spec.classes, "task": spec.task, "pixel_range": asdict(spec.pixel_range)}
        metadata |= RESIZE_LIMITS
        onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
        return bytes(model.SerializeToString())


def open_session(model: bytes) -> onnxruntime.InferenceSession:
    """Load `model` on as many threads as torch has. They do not spin, since other work runs between its calls."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
