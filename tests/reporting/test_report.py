"""The base report takes the titles, formats and directions of metrics from the task."""

import csv
import json
from typing import ClassVar

import pytest
from omegaconf import OmegaConf

from sppcls.jobs.sweep_table import SweepTable, save_overrides
from sppcls.models.sppnet import ClassifierSpec
from sppcls.reporting.report import Report
from sppcls.reporting.terminal import format_mean_std
from sppcls.tasks.base import Metric
from sppcls.tasks.classification.single_label import SingleLabelTask


class ErrorTask(SingleLabelTask):
    metrics: ClassVar = {"mae": Metric("mean absolute error", False, ".3f"), "exact": Metric("exact match")}
    headlines = ("mae", "exact")
    monitor = "mae"


def build_report(error, has_views=True):
    values = {"mae": error, "exact": 0.5, "images": 1200}
    metrics = {"views": {"full": values}} if has_views else dict(values)
    metrics["epochs"] = [{"epoch": 0, "size": 64, "loss": 1.0, "views": {"full": values}}]
    return Report(metrics, ErrorTask(("a",)), ClassifierSpec("paper", "zf", ("a",), (1,), crop_size=56, short_side=64))


@pytest.mark.parametrize("has_views", [True, False])
def test_an_error_metric_is_printed_in_its_format_and_negated_in_the_score(has_views):
    report = build_report(2.5, has_views)
    assert report.format_headline() == ["Mean absolute error 2.500 on 1,200 images."]
    assert report.build_table() == [
        ["1,200 images", "mean absolute error", "exact match"],
        ["full image", "2.500", "50.0%"],
    ]
    assert report.get_logged_metrics() == {"final/full/mae": 2.5, "final/full/exact": 0.5, "score": -2.5}
    page = report.render_html()
    assert "Validation mean absolute error" in page and "<title>2.5</title>" in page
    assert format_mean_std({"mean": 2.5, "std": 0.25}, report.get_formats()["score"]) == "2.500 ± 0.250"


def test_the_sweep_table_lists_the_lowest_error_first(tmp_path, capsys):
    for job, error in enumerate([2.5, 1.25]):
        report, output_dir = build_report(error), tmp_path / str(job)
        output_dir.mkdir()
        metrics = {
            "headlines": report.get_headlines(),
            "score": report.compute_score(),
            "formats": report.get_formats(),
        }
        (output_dir / "metrics.json").write_text(json.dumps(metrics))
        save_overrides(output_dir, [f"seed={job}", "logger=csv"])
    SweepTable().on_multirun_end(OmegaConf.create({"hydra": {"sweep": {"dir": str(tmp_path)}}}))
    assert [line.split() for line in capsys.readouterr().out.strip().splitlines()[:3]] == [
        ["job", "seed", "full/mae", "full/exact", "score"],
        ["1", "1", "1.250", "50.0", "-1.250"],
        ["0", "0", "2.500", "50.0", "-2.500"],
    ]
    with (tmp_path / "sweep.csv").open(encoding="utf-8-sig") as file:
        assert [row["score"] for row in csv.DictReader(file)] == ["-1.25", "-2.5"]
