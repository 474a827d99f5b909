"""The predictor of classifiers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from sppcls.data.decoding.decoder import decode
from sppcls.data.decoding.image_input import ImageInput
from sppcls.data.decoding.resize import get_full_shape, resize
from sppcls.data.split import Split
from sppcls.errors import UserError, format_truncated_list
from sppcls.inference.evaluator import Evaluator
from sppcls.inference.heat_maps import compute_heat_map
from sppcls.inference.predictor import (
    IMAGE_DIRECTORY,
    InferenceOptions,
    Predictor,
    list_input_images,
    read_resized_images,
)
from sppcls.inference.views import ClassifierEnsemble, ResizedImages, View, get_chunk_size
from sppcls.models.sppnet import SPPNet
from sppcls.reporting.drawing import draw_heat_map
from sppcls.reporting.images import MAX_OUTPUT_SHORT_SIDE, save_image
from sppcls.runtime.distributed import DistributedContext
from sppcls.tasks.base import Metrics, Prediction
from sppcls.tasks.classification.report import ClassificationReport
from sppcls.tasks.classification.task import ClassificationTask


class ClassifierPredictor(Predictor):
    """Averages the probabilities of `networks`. Embeddings and heat maps are those of the first network."""

    supported_options = ("short_side", "explain")
    task: ClassificationTask
    short_side: int

    def __init__(self, networks: Sequence[SPPNet], options: InferenceOptions) -> None:
        super().__init__(networks, options)
        if options.top_k < 1:
            raise UserError(f"top_k must be 1 or more; got {options.top_k}.")
        self.ensemble, self._network = ClassifierEnsemble(networks, options.precision, options.short_side), networks[0]
        self.task, self.short_side = self.ensemble.task, self.ensemble.members[0].short_side
        self._view = options.view or self._network.calibration.view
        self.chunk_size = get_chunk_size([self._view], self.ensemble.device)

    def read_input(self, image: ImageInput) -> ResizedImages:
        return read_resized_images(image, self.ensemble.get_short_sides([self._view]), self.spec.pixel_range)[0]

    def predict_chunk(self, inputs: list[ResizedImages]) -> list[Prediction]:
        try:
            probabilities, margins = self.ensemble.compute_scores(self.ensemble.prepare_batches(inputs, self._view))
        except UserError as error:  # spp.bins=caffe fails on some shape; retry singly, so that only that image fails
            return [self.predict_chunk([image])[0] for image in inputs] if inputs[1:] else [{"error": str(error)}]
        predictions = self.task.build_predictions(probabilities.cpu(), self.options.top_k)
        return [x | {"unfamiliar": margin < 0} for x, margin in zip(predictions, margins.tolist(), strict=True)]

    def evaluate(
        self, split: Split, summary: Metrics, views: Sequence[View], cache_dir: Path, distributed: DistributedContext
    ) -> ClassificationReport:
        predictions = Evaluator(self.ensemble, split, views, distributed).predict_top_k()
        (name,), targets = summary["data"]["images"], self.task.get_targets(split)
        metrics = self.task.compute_view_metrics(predictions, targets) | summary
        return ClassificationReport(metrics, {name: split}, {name: predictions}, self._network, self.task)

    @contextmanager
    def open_predictions(self, input_path: Path, output_dir: Path) -> Iterator[Iterator[Prediction]]:
        def save_heat_map(prediction: Prediction) -> Prediction:
            if self.options.explain and "error" not in prediction:
                image = decode(prediction["path"], MAX_OUTPUT_SHORT_SIDE, self.spec.pixel_range)
                pixels = resize(image.pixels, get_full_shape(image.original, self.short_side))
                label = self.task.class_to_index[prediction["label"]]
                heat_map = compute_heat_map(self._network, pixels, image.pixels.shape[:2], label)
                name = Path(prediction["path"]).relative_to(input_path if input_path.is_dir() else input_path.parent)
                save_image(draw_heat_map(Image.fromarray(image.pixels), heat_map), output_dir / IMAGE_DIRECTORY / name)
            return prediction

        yield map(save_heat_map, self.predict(list_input_images(input_path, output_dir)))

    def embed(self, images: ImageInput | Iterable[ImageInput]) -> torch.Tensor:
        inference = self.ensemble.members[0]
        embeddings = [torch.empty(0, self._network.classifier.in_features)]
        for chunk in self.read_chunks(self.read_input, images):
            with inference.enter_inference_mode():
                embeddings.append(self._network.forward_pre_logits(inference.pool_full(chunk)).cpu())
        return torch.cat(embeddings)

    def compute_heat_map(self, image: ImageInput, label: str | None) -> np.ndarray:
        if label is not None and label not in self.task.classes:
            raise UserError(f"The model has no class {label!r}. It has {format_truncated_list(self.task.classes, 20)}.")
        resized, original = read_resized_images(image, [self.short_side], self.spec.pixel_range)
        index = None if label is None else self.task.class_to_index[label]
        return compute_heat_map(self._network, resized[self.short_side], original, index)
