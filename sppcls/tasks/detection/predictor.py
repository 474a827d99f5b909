"""Running trained detectors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from itertools import chain
from pathlib import Path

from sppcls.data.decoding.decoder import decode
from sppcls.data.decoding.image_input import ImageInput
from sppcls.data.split import Split
from sppcls.features.feature_cache import compute_frozen_features
from sppcls.inference.predictor import IMAGE_DIRECTORY, InferenceOptions, Predictor, read_resized_images
from sppcls.inference.views import ResizedImages, View
from sppcls.models.backbones.base import Features
from sppcls.reporting.drawing import draw_detections
from sppcls.reporting.images import MAX_OUTPUT_SHORT_SIDE, save_image
from sppcls.runtime.distributed import DistributedContext
from sppcls.tasks.base import Metrics, Prediction
from sppcls.tasks.detection.coco_results import FILE_NAME, open_coco_results, read_prediction_input
from sppcls.tasks.detection.evaluator import evaluate_detector
from sppcls.tasks.detection.inference import DetectorEnsemble, DetectorInference
from sppcls.tasks.detection.network import Detector
from sppcls.tasks.detection.proposal_method import DetectionInputs
from sppcls.tasks.detection.report import DetectionReport
from sppcls.tasks.detection.task import DetectionTask

DEFAULT_MIN_SCORE = 0.05  # unless the checkpoint's threshold is lower


class DetectorPredictor(Predictor):
    supported_options = ("scales", "scoring", "regression", "draw")
    output_files = (FILE_NAME,)
    chunk_size = 1
    task: DetectionTask

    def __init__(self, networks: Sequence[Detector], options: InferenceOptions) -> None:
        super().__init__(networks, options)
        settings = options.precision, options.scoring, options.regression, tuple(options.scales or ()) or None
        self.ensemble = DetectorEnsemble([DetectorInference(network, *settings) for network in networks])
        self.task = self.ensemble.task
        default = min(DEFAULT_MIN_SCORE, self.task.threshold)
        self._min_score = default if options.min_score is None else options.min_score

    def read_input(self, image: ImageInput) -> list[DetectionInputs]:
        """Return each member's inputs for `image`. Proposals are precomputed here, and features on demand."""
        members, methods = self.ensemble.members, [x.network.spec.method for x in self.ensemble.members]
        short_sides = set[int]().union(*(x.short_sides for x in methods), *(x.short_sides for x in members))
        resized, shape = read_resized_images(image, short_sides, self.spec.pixel_range)
        boxes = {method: method.propose(resized, shape) for method in set(methods)}
        features = [partial(_compute_features, member, resized) for member in members]
        return [DetectionInputs(shape, x, boxes[method]) for x, method in zip(features, methods, strict=True)]

    def predict_chunk(self, inputs: list[list[DetectionInputs]]) -> list[Prediction]:
        members = self.ensemble.members
        per_member = ([member.detect(x)[0] for member, x in zip(members, image, strict=True)] for image in inputs)
        return [self.task.build_prediction(self.ensemble.combine(x), self._min_score) for x in per_member]

    def evaluate(
        self, split: Split, summary: Metrics, views: Sequence[View], cache_dir: Path, distributed: DistributedContext
    ) -> DetectionReport:
        results = evaluate_detector(self.ensemble, split, cache_dir, distributed)
        results.metrics.update(summary)
        return DetectionReport(results)

    @contextmanager
    def open_predictions(self, input_path: Path, output_dir: Path) -> Iterator[Iterator[Prediction]]:
        """COCO's metrics need every detection, so `min_score` does not apply to coco_results.json."""
        source = read_prediction_input(input_path, output_dir, self.ensemble.spec)
        unfiltered = copy(self)
        unfiltered._min_score = 0

        def write_outputs(prediction: Prediction) -> Prediction:
            if "error" in prediction:
                return prediction
            write_coco_results(prediction)
            if self.options.draw:
                image = decode(prediction["path"], MAX_OUTPUT_SHORT_SIDE, self.spec.pixel_range)
                displayed = _filter_detections(prediction, self.task.threshold)["detections"]
                path = output_dir / IMAGE_DIRECTORY / source.get_name(prediction)
                save_image(draw_detections(image.pixels, image.original, displayed, self.spec.classes), path)
            return _filter_detections(prediction, self._min_score)

        with open_coco_results(output_dir, source) as write_coco_results:
            yield map(write_outputs, chain(source.missing, unfiltered.predict(source.images)))


def _compute_features(member: DetectorInference, resized: ResizedImages, short_side: int) -> Features:
    return compute_frozen_features(member.network, [resized[short_side]], member.precision, member.network.spec.blocks)


def _filter_detections(prediction: Prediction, min_score: float) -> Prediction:
    return prediction | {"detections": [x for x in prediction["detections"] if x["score"] >= min_score]}
