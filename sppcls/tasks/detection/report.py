"""A detector's results, for the terminal, for report.html and for W&B."""

from typing import Any

import numpy as np
from PIL import Image

from sppcls.reporting.drawing import draw_detections
from sppcls.reporting.report import Report
from sppcls.tasks.detection.average_precision import PrecisionRecallCurve
from sppcls.tasks.detection.error_analysis import DetectionError, find_worst_errors
from sppcls.tasks.detection.evaluator import DetectionResults
from sppcls.tasks.detection.proposal_recall import MIN_RECALL
from sppcls.tasks.detection.task import DetectionTask

ERROR_COUNT, EXAMPLE_COUNT = 6, 18  # images per gallery
THUMBNAIL_SHORT_SIDE = 256  # pixels
COCO_NAMES = {"coco_ap": "AP", "ap50": "AP50", "ap75": "AP75"} | {f"ap_{x}": x for x in ("small", "medium", "large")}
CURVE_POINTS = 101


class DetectionReport(Report):
    """The report of a detector's evaluation `results`."""

    template = "detector.html.jinja"
    headline_keys = ("map", "map_area", "coco_ap")
    task: DetectionTask

    def __init__(self, results: DetectionResults) -> None:
        super().__init__(results.metrics, DetectionTask(results.spec.classes), results.spec)
        self.results = results

    def format_headline(self) -> list[str]:
        metrics, (lead,) = self.metrics, super().format_headline()
        return [
            f"{lead.removesuffix('.')}; mAP at IoU 0.5 {metrics['map']:.1%}.",
            *self.format_worst_class(metrics, lambda name: f"at IoU 0.5 on {metrics['objects'][name]:,} objects"),
        ]

    def build_table(self) -> list[list[str]]:
        """Return a header, the means over classes, and a row for each class."""
        metrics, recall = self.metrics, self.metrics["proposals"]["recall_by_class"]
        means = {"mean": metrics} | ({"mean, test": metrics["test"]} if "test" in metrics else {})
        rows = [
            (name, sum(x["objects"].values()), x["map"], x["map_area"], x["proposals"]["recall"])
            for name, x in means.items()
        ]
        rows += [(c, n, metrics["ap"][c], metrics["ap_area"][c], recall[c]) for c, n in metrics["objects"].items()]
        header = [self.describe_table(), "objects", "AP, 11 points", "AP, area", "proposal recall"]
        return [header, *([name, f"{n:,}", *(f"{x:.1%}" for x in fractions)] for name, n, *fractions in rows)]

    def list_remarks(self) -> list[str]:
        metrics, proposals = self.metrics, self.metrics["proposals"]
        density = proposals["density"]
        coco = [f"{name} {metrics[key]:.1%}" for key, name in COCO_NAMES.items() if metrics[key] is not None]
        source = "The region proposal network" if density is None else f"Selective search at density {density}"
        lines = [
            f"COCO metrics: {', '.join(coco)}.",
            f"{source} gave {proposals['per_image']:,.0f} proposals per image.",
        ]
        if proposals["recall"] < MIN_RECALL:
            lines.append(f"The proposal recall is only {proposals['recall']:.0%}, which limits the detector's recall.")
        if best := self.get_earlier_best():
            lines.append(f"best.ckpt is from epoch {best['epoch'] + 1}, with a COCO AP of {best['coco_ap']:.1%}.")
        return lines + super().list_remarks()

    def estimate_early_stopping_score(self) -> float | None:
        """Return None if SVMs or ridge regressors were fitted after training: no epoch's metrics include them."""
        is_end_to_end = (self.results.spec.scoring, self.results.spec.regressor) == ("softmax", "head")
        return super().estimate_early_stopping_score() if is_end_to_end else None

    def get_validation_curves(self) -> dict[str, dict[str, dict[int, float]]]:
        validated = {x["epoch"]: x["views"]["full"] for x in self.metrics.get("epochs", []) if x.get("views")}
        series = {m.title: {epoch: x[key] for epoch, x in validated.items()} for key, m in self.task.metrics.items()}
        return {"Validation": series} if validated else {}

    def get_template_context(self) -> dict[str, Any]:
        false_negatives, false_positives = find_worst_errors(self.results, ERROR_COUNT)
        return {
            "curves": {name: _sample_curve(curve) for name, curve in self.results.curves.items()},
            "examples": self._draw_examples(),
            "false_negatives": list(map(self._draw_error, false_negatives)),
            "false_positives": list(map(self._draw_error, false_positives)),
        }

    def get_summary(self) -> dict[str, float]:
        return {
            f"{prefix}/{name}": (metrics | metrics["proposals"])[name]
            for prefix, metrics in self.get_evaluations().items()
            for name in (*self.headline_keys, "recall")
        }

    def build_panels(self, with_images: bool) -> dict[str, Any]:
        import wandb

        precisions = [[name, x, self.metrics["ap_area"][name]] for name, x in self.metrics["ap"].items()]
        points = [[name, *point] for name, curve in self.results.curves.items() for point in _sample_curve(curve)[::5]]
        by_class = wandb.Table(["class", "ap", "ap_area"], precisions)
        curves = wandb.Table(["class", "recall", "precision"], points)
        panels: dict[str, Any] = {
            "per_class": wandb.plot.bar(by_class, "class", "ap", title="Average precision by class"),
            "precision_recall": wandb.plot.line(curves, "recall", "precision", "class", title="Precision and recall"),
        }
        if with_images:
            rows = [[file, wandb.Image(image)] for file, image in self._draw_examples()]
            panels["detections"] = wandb.Table(["file", "image"], rows)
        return panels

    def _draw_examples(self) -> list[tuple[str, Image.Image]]:
        """Return (file name, image with detections) at evenly spaced indices, so that the selection is unbiased."""
        detections, threshold = self.results.detections, self.metrics["threshold"]
        return [
            self._draw(index, self.task.build_prediction(detections[index], threshold)["detections"])
            for index in np.linspace(0, len(detections) - 1, min(EXAMPLE_COUNT, len(detections)), dtype=int)
        ]

    def _draw_error(self, error: DetectionError) -> tuple[str, Image.Image]:
        label = self.results.spec.classes[error.label]
        return self._draw(error.image_index, [{"label": label, "score": error.score, "box": error.box}])

    def _draw(self, index: int, detections: list[dict[str, Any]]) -> tuple[str, Image.Image]:
        split, gt_boxes = self.results.split, self.results.truths[index].boxes.tolist()
        pixels, shape = split.read_full(index, THUMBNAIL_SHORT_SIDE), split.get_original_shape(index)
        return split.samples[index].file, draw_detections(pixels, shape, detections, self.task.classes, gt_boxes)


def _sample_curve(curve: PrecisionRecallCurve) -> list[tuple[float, float]]:
    """Return (recall, interpolated precision) of `curve` at evenly spaced recalls up to its maximum."""
    recall, precision = curve.compute_envelope()
    steps = np.linspace(0, recall.max(initial=0), CURVE_POINTS)
    values = np.pad(precision, (0, 1))[recall.searchsorted(steps)]
    return list(zip(steps.round(3).tolist(), values.round(3).tolist(), strict=True))
