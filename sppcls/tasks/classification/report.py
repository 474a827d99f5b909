"""A classifier's results, for the terminal, for report.html and for W&B."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from sppcls.data.split import Split
from sppcls.inference.heat_maps import compute_heat_map
from sppcls.inference.views import CENTER, get_square_rois
from sppcls.models.sppnet import ClassifierSpec, SPPNet
from sppcls.reporting.drawing import draw_heat_map
from sppcls.reporting.report import Report
from sppcls.reporting.spreadsheet import open_csv
from sppcls.reporting.terminal import VIEW_NAMES
from sppcls.tasks.base import Metrics
from sppcls.tasks.classification import reliability
from sppcls.tasks.classification.task import ClassificationTask, PredictionResults, TopKPredictions

EXAMPLE_COUNT = 12  # per gallery
THUMBNAIL_SIZE = 256  # pixels
MAX_TABLE_CLASSES = 25  # with more classes, the confusion matrix is an image
MAX_MATRIX_SIZE = 1000  # pixels; with more classes, they share pixels


class Example(NamedTuple):
    image: Image.Image
    file: str
    label: str
    predicted: str
    score: float
    heat_map: Image.Image | None  # `image` overlaid with the evidence for the incorrectly predicted class


class ClassificationReport(Report):
    """`predictions_by_split` has the predictions for `splits` by split name and view. The details describe the first.

    `ensemble_task` replaces `network.task` where `network` is the first member of an ensemble.
    """

    template = "classifier.html.jinja"
    task: ClassificationTask
    spec: ClassifierSpec

    def __init__(
        self,
        metrics: Metrics,
        splits: Mapping[str, Split],
        predictions_by_split: Mapping[str, Mapping[str, TopKPredictions]],
        network: SPPNet,
        ensemble_task: ClassificationTask | None = None,
    ) -> None:
        super().__init__(metrics, ensemble_task or network.task, network.spec)
        self.splits, self.predictions_by_split, self.network = splits, predictions_by_split, network
        split_name, self.predictions = next(iter(predictions_by_split.items()))
        self.split = splits[split_name]

    @property
    def view(self) -> str:
        default_view = self.network.calibration.view
        return default_view if default_view in self.predictions else next(iter(self.predictions))

    def describe_table(self) -> str:
        return f"{len(self.split):,} images"

    def format_headline(self) -> list[str]:
        values, (lead,) = self.get_views(self.metrics)[self.view], super().format_headline()
        if self.task.monitor == "mean_per_class" and "splits" not in self.metrics:
            rows = [(row["recall"], row["images"]) for row in values["per_class"].values() if row["images"]]
            low, high = reliability.compute_balanced_accuracy_interval(*np.array(rows).T)
            lead = f"{lead.removesuffix('.')} (95% interval {low:.1%} to {high:.1%})."
        f1_title = "cross-validated macro F1" if "cross_validated" in self.metrics else "macro F1"
        secondary = {"top1": "top-1 accuracy {:.1%}", "f1": f1_title + " {:.1%}", "ece": "calibration error {:.3f}"}
        details = ", ".join(text.format(values[key]) for key, text in secondary.items() if key in values)
        return [
            lead,
            f"{details[0].upper()}{details[1:]}.",
            *self.format_worst_class(values, lambda name: f"on {values['per_class'][name]['images']:,} images"),
        ]

    def list_remarks(self) -> list[str]:
        lines, default_view = [], self.network.calibration.view
        if difference := self.metrics.get("full_minus_center"):
            negation = "" if difference["p_value"] < reliability.SIGNIFICANCE_LEVEL else "not "
            lines.append(
                f"Full image minus center crop: {100 * difference['top1']:+.1f} points of top-1 accuracy "
                f"({difference['gained']:,} gained, {difference['lost']:,} lost; "
                f"McNemar's p = {difference['p_value']:.2g}), which is {negation}statistically significant."
            )
        if baseline := self.metrics.get("majority_baseline"):
            best = max(values["mean_per_class"] for values in self.metrics["views"].values())
            if best <= baseline["mean_per_class"] < 1:
                lines.append("The balanced accuracy is no better than that of always predicting the majority class.")
        if default_view != "full":
            lines.append(f"This model's default view is the {VIEW_NAMES[default_view]}.")
        if (best_view := self.metrics.get("best", {}).get("default_view", default_view)) != default_view:
            lines.append(f"best.ckpt has other weights, and their default view is the {VIEW_NAMES[best_view]}.")
        if "cross_validated" in self.metrics:
            lines.append(
                "Validation F1 is cross-validated: each image is scored with thresholds tuned on other images. "
                "Per-class precision and recall use the checkpoint's thresholds, which were tuned on all of them."
            )
        return lines + super().list_remarks()

    def write_details(self, output_dir: Path) -> None:
        """Write scored.csv to `output_dir`, with a row for each evaluated image."""
        header = ["path", "split", "truth", "label", "score", "right", "unfamiliar"]
        with open_csv(output_dir / "scored.csv", header) as write_row:
            for name, by_view in self.predictions_by_split.items():
                split, predictions = self.splits[name], by_view[self.view]
                targets = self.task.get_targets(split)
                results, scores = self.task.compare_to_targets(predictions, targets), predictions.scores[:, 0].tolist()
                for index, flags in enumerate(zip(results.correct, predictions.ood_margin < 0, strict=True)):
                    labels = ("; ".join(self.task.get_class_names(x[index])) for x in (targets, results.predicted))
                    write_row([str(split.get_path(index)), name, *labels, scores[index], *flags])

    def get_template_context(self) -> dict[str, Any]:
        return {"view_names": VIEW_NAMES, "confusion": self._build_confusion_matrix()}

    def build_panels(self, with_images: bool) -> dict[str, Any]:
        import wandb

        classes, rows = self.task.classes, self.metrics["views"][self.view]["per_class"]
        by_class = wandb.Table(["class", *rows[classes[0]]], [[name, *row.values()] for name, row in rows.items()])
        panels = super().build_panels(with_images)
        panels["per_class"] = wandb.plot.bar(by_class, "class", "recall", title="Recall by class")
        if pairs := [[classes[a], classes[b], count] for (a, b), count in self._confusions.most_common(10_000)]:
            fields = {name: name for name in ("Actual", "Predicted", "nPredictions")}
            table = wandb.Table(list(fields), pairs)
            panels["confusion"] = wandb.plot_table("wandb/confusion_matrix/v1", table, fields, {"title": "Confusion"})
        if with_images:
            for name, examples in (("mistakes", self.confident_errors), ("full_beats_crop", self.crop_only_errors)):
                example_rows = [[wandb.Image(example.image), *example[1:5]] for example in examples]
                panels[name] = wandb.Table(["image", "file", "label", "predicted", "score"], example_rows)
        return panels

    @cached_property
    def confident_errors(self) -> list[Example]:
        """The misclassified images with the highest confidence."""
        results = self._compare_view(self.view)
        return self._build_examples(results, ~results.correct, outline_crop=False)

    @cached_property
    def crop_only_errors(self) -> list[Example]:
        """Images that are correct as full images and misclassified as center crops, with the crop outlined."""
        if not {"full", "center"} <= self.predictions.keys():
            return []
        center = self._compare_view("center")
        return self._build_examples(center, self._compare_view("full").correct & ~center.correct, outline_crop=True)

    @cached_property
    def _targets(self) -> np.ndarray:
        return self.task.get_targets(self.split)

    @cached_property
    def _confusions(self) -> Counter[tuple[int, int]]:
        return self.task.count_confusions(self.predictions[self.view], self._targets)

    def _compare_view(self, view: str) -> PredictionResults:
        return self.task.compare_to_targets(self.predictions[view], self._targets)

    def _build_examples(self, results: PredictionResults, mask: np.ndarray, outline_crop: bool) -> list[Example]:
        """Return the most confident of the images in the (N,) `mask`, with a crop outline or else a heat map."""
        candidates, examples = np.flatnonzero(mask), []
        for index in candidates[np.argsort(-results.confidence[candidates], kind="stable")][:EXAMPLE_COUNT]:
            pixels = self.split.read_full(index, self.spec.short_side)
            image, heat_map = Image.fromarray(pixels), None
            image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
            shape = image.height, image.width
            actual, predicted = (self.task.get_class_names(x[index]) for x in (self._targets, results.predicted))
            if outline_crop:
                (crop,) = get_square_rois(shape, self.spec.get_crop_size(min(shape)), CENTER)
                ImageDraw.Draw(image).rectangle(crop, outline="#ffd400", width=3)
            elif false_positives := [name for name in predicted if name not in actual]:
                class_index = self.task.class_to_index[false_positives[0]]
                heat_map = draw_heat_map(image, compute_heat_map(self.network, pixels, shape, class_index))
            label, prediction = (" + ".join(names) or "no label" for names in (actual, predicted))
            file = self.split.samples[index].file
            examples.append(Example(image, file, label, prediction, float(results.confidence[index]), heat_map))
        return examples

    def _build_confusion_matrix(self) -> dict[str, Any] | None:
        """Return a `table` of (count, fraction of the row), or else an `image` and the `most_confused` pairs."""
        classes, pairs = self.task.classes, self._confusions
        if not pairs:
            return None
        totals = np.bincount(self._targets, minlength=len(classes))
        if len(classes) <= MAX_TABLE_CLASSES:
            indices = range(len(classes))
            return {"table": [[(pairs[a, b], pairs[a, b] / max(1, totals[a])) for b in indices] for a in indices]}
        size = min(len(classes), MAX_MATRIX_SIZE)
        fractions = np.zeros((size, size))
        for (a, b), count in pairs.items():
            cell = a * size // len(classes), b * size // len(classes)
            fractions[cell] = max(fractions[cell], count / totals[a])
        opacity = np.where(fractions > 0, 0.3 + 0.7 * fractions, 0)[..., None]  # a single error stays visible
        color = np.where(np.eye(size, dtype=bool)[..., None], [31, 95, 191], [200, 50, 30])
        errors = [(classes[a], classes[b], n, n / totals[a]) for (a, b), n in pairs.most_common() if a != b]
        return {
            "image": Image.fromarray((255 + opacity * (color - 255)).astype(np.uint8)),
            "most_confused": errors[:15],
        }
