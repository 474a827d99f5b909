"""Post-training int8 quantization of an ONNX model. The pyramid and the classifier stay in float32."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import numpy_helper
from onnxruntime import quantization
from torch import Tensor
from tqdm import tqdm

from sppcls.inference.export.exporter import open_session
from sppcls.inference.export.gptq import round_weights

LEVEL_COUNT = 64  # per sign. With 127, accumulators overflow on CPUs without VNNI, which gives wrong outputs
MAX_DYNAMIC_RANGE = 128  # input range / median standard deviation; above it, 256 levels are too coarse
ROWS_PER_IMAGE, ROWS_PER_UPDATE, MAX_COLUMNS = 128, 2_048, 5_000  # limits on the input matrix of GPTQ
STATIC_OP_TYPES = {"Conv", "Add", "Relu", "MaxPool"}  # ONNX Runtime runs these without dequantizing


@dataclass
class LayerObserver:
    """A convolution or a matrix product with constant weights, and the statistics of its calibration inputs."""

    node: onnx.NodeProto
    weights: onnx.TensorProto
    dynamic_ranges: list[float] = field(default_factory=list)  # one per image, for spatial inputs
    _pending_rows: list[Tensor] = field(default_factory=list)
    _gram: Tensor | None = None

    def observe(self, inputs: Tensor) -> None:
        """Record the statistics of one image's `inputs`. Non-spatial inputs and grouped convolutions are skipped."""
        if inputs.ndim < 3:
            return
        if self.node.op_type == "Conv":
            attributes = {x.name: onnx.helper.get_attribute_value(x) for x in self.node.attribute}
            if attributes["group"] > 1:
                return
            window = (self.weights.dims[2:], attributes["dilations"], attributes["pads"][:2], attributes["strides"])
            inputs = F.unfold(inputs, *window).mT
        rows = inputs.flatten(0, -2)
        self.dynamic_ranges.append(float((rows.max() - rows.min()) / rows.std(dim=1).median()))
        if rows.shape[1] <= MAX_COLUMNS:
            indices = torch.linspace(0, len(rows) - 1, min(len(rows), ROWS_PER_IMAGE)).long()
            self._pending_rows.append(rows[indices])
            if sum(map(len, self._pending_rows)) >= ROWS_PER_UPDATE:
                self._update_gram()

    def apply_gptq(self) -> None:
        """Round the weights in place, if any inputs were recorded."""
        self._update_gram()
        if self._gram is not None:
            weights = torch.tensor(numpy_helper.to_array(self.weights))
            if self.node.op_type == "Conv":
                rounded = round_weights(weights.flatten(1), self._gram, LEVEL_COUNT).reshape(weights.shape)
            else:
                rounded = round_weights(weights.T, self._gram, LEVEL_COUNT).T
            self.weights.CopyFrom(numpy_helper.from_array(rounded.numpy(), self.weights.name))

    def _update_gram(self) -> None:
        if self._pending_rows:
            rows, self._pending_rows = torch.cat(self._pending_rows), []
            self._gram = rows.T @ rows if self._gram is None else self._gram.addmm_(rows.T, rows)


class _ImageReader(quantization.CalibrationDataReader):
    def __init__(self, images: Sequence[np.ndarray]) -> None:
        self._inputs = ({"images": image} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def quantize(exported: bytes, images: Sequence[np.ndarray]) -> bytes:
    """Return the serialized model `exported` in int8, calibrated on `images`, each (1, 3, H, W).

    Convolutions are quantized statically, so that their feature maps stay in int8 between layers. Matrix products
    are quantized dynamically, as transformers require. A backbone gets the mode that covers most of its weights.
    """
    model = onnx.load_from_string(exported)
    nodes, initializers = list(model.graph.node), {tensor.name: tensor for tensor in model.graph.initializer}
    layers = [LayerObserver(x, initializers[x.input[1]]) for x in nodes if x.input[1:] and x.input[1] in initializers]
    convolutions, matmuls, gemms = ([x for x in layers if x.node.op_type == op] for op in ("Conv", "MatMul", "Gemm"))
    _calibrate(model, convolutions + matmuls, images)
    matmuls = [x for x in matmuls if x.dynamic_ranges and np.median(x.dynamic_ranges) < MAX_DYNAMIC_RANGE]
    is_convolutional = _count_weights(convolutions) > _count_weights(matmuls)
    for layer in tqdm(convolutions if is_convolutional else matmuls, "Rounding", leave=False, disable=None):
        layer.apply_gptq()
    # The quantizer converts each Gemm to a MatMul with this name.
    dynamic_nodes = [f"{layer.node.name}_MatMul" for layer in gemms if ".hidden." in layer.weights.name]
    dynamic_nodes += [] if is_convolutional else [layer.node.name for layer in matmuls]
    options = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
    with TemporaryDirectory() as directory, _suppress_root_logging():
        path = Path(directory, "model.onnx")
        onnx.save(model, path)
        if dynamic_nodes:
            quantization.quantize_dynamic(path, path, ["MatMul"], nodes_to_quantize=dynamic_nodes, **options)
        if is_convolutional:
            span = nodes[nodes.index(convolutions[0].node) : nodes.index(convolutions[-1].node) + 1]
            static_nodes = [node.name for node in span if node.op_type in STATIC_OP_TYPES]
            options |= {"activation_type": quantization.QuantType.QUInt8, "op_types_to_quantize": STATIC_OP_TYPES}
            quantization.quantize_static(path, path, _ImageReader(images), nodes_to_quantize=static_nodes, **options)
        quantized = onnx.load(path)
    onnx.helper.set_model_props(quantized, {x.key: x.value for x in model.metadata_props})  # only JSON values
    return bytes(quantized.SerializeToString())


def _count_weights(layers: Sequence[LayerObserver]) -> int:
    return sum(int(np.prod(layer.weights.dims)) for layer in layers)


def _calibrate(model: onnx.ModelProto, layers: Sequence[LayerObserver], images: Sequence[np.ndarray]) -> None:
    names, output_count = list(dict.fromkeys(layer.node.input[0] for layer in layers)), len(model.graph.output)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = open_session(model.SerializeToString())
    del model.graph.output[output_count:]
    for image in tqdm(images, "Calibrating", leave=False, disable=None):
        inputs = dict(zip(names, session.run(names, {"images": image}), strict=True))
        for layer in layers:
            layer.observe(torch.from_numpy(inputs[layer.node.input[0]]))


@contextmanager
def _suppress_root_logging() -> Iterator[None]:
    """Suppress the quantizer's advice to preprocess the model, which torch's exporter has already done.

    It is logged through the root logger, which would install a default handler if it had none.
    """
    root, null_handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(null_handler)
    try:
        yield
    finally:
        root.removeHandler(null_handler)
