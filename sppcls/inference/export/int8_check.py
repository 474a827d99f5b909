"""Quantization to int8, with a check of the accuracy on held-out images."""

import logging
from typing import TYPE_CHECKING

from sppcls.data.dataset import Dataset
from sppcls.data.splitting import draw_balanced_sample
from sppcls.errors import UserError
from sppcls.inference.export.exporter import Exporter
from sppcls.inference.export.int8 import quantize
from sppcls.runtime.console import escape_line

if TYPE_CHECKING:
    from sppcls.tasks.base import Metrics, Task

log = logging.getLogger(__name__)

MAX_CALIBRATION_IMAGES, MAX_SCORED_IMAGES = 64, 2_000  # both samples are class-balanced


def quantize_and_check(exporter: Exporter, model: bytes, data: Dataset, max_drop: float) -> bytes:
    """Return the float32 `model` in int8, calibrated on `data.train`.

    Raises UserError if the task's monitored metric on `data.scored` gets worse by more than `max_drop`.
    """
    calibration_split = data.train.select(draw_balanced_sample(data.train, data.classes, MAX_CALIBRATION_IMAGES))
    quantized = quantize(model, list(exporter.iterate_inputs(calibration_split)))
    task = exporter.network.task
    held_out = data.scored.select(draw_balanced_sample(data.scored, data.classes, MAX_SCORED_IMAGES))
    before, after = exporter.evaluate_models([model, quantized], held_out)
    values = [task.format_metric(task.monitor, metrics[task.monitor]) for metrics in (before, after)]
    title, class_summary = task.metrics[task.monitor].title, _describe_class_scores(task, before, after)
    outcome = f"On {len(held_out):,} held-out images, {title} is {values[0]} in float32 and {values[1]} in int8"
    if task.get_selection_score(before) - task.get_selection_score(after) > max_drop + 1e-9:
        remedy = f"Export in float32, or raise max_drop={max_drop:g}."
        raise UserError(f"{outcome}, so nothing was written.{class_summary} {remedy}")
    log.info(f"{outcome}, which is {before['seconds'] / after['seconds']:.1f} times as fast here.{class_summary}")
    return quantized


def _describe_class_scores(task: "Task", float_metrics: "Metrics", int8_metrics: "Metrics") -> str:
    """Return a sentence on the worst class in `int8_metrics`, and one on the class that drops most if it is another."""
    if not (worst_class := task.find_worst_class(int8_metrics)):
        return ""
    before, after = task.get_class_scores(float_metrics), task.get_class_scores(int8_metrics)
    titles = {worst_class[0]: "Worst class"}
    most_degraded = max(after, key=lambda name: before[name] - after[name])
    if after[most_degraded] < before[most_degraded]:
        titles.setdefault(most_degraded, "Largest drop")
    return "".join(
        f" {title}: {escape_line(name)}, with {task.class_metric_name} {before[name]:.1%} in float32 "
        f"and {after[name]:.1%} in int8."
        for name, title in titles.items()
    )
