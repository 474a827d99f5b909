"""A new task is one file and one registry line, and no other module asks which task it has."""

import ast
from typing import ClassVar

import numpy as np
import pytest
import torch

import sppcls
from sppcls.tasks import TASKS
from sppcls.tasks.base import Metric
from sppcls.tasks.classification.single_label import SingleLabelTask
from tests.helpers import CHECKOUT, TINY_RESNET, load_metrics, load_predictions, run_command

TASK_NAMES = {*TASKS, "classifier", "detector"}
TASK_COMMANDS = {"train", "train_detector", "probe", "audit", "ablate"}  # each is the entry point of one task


class GradeTask(SingleLabelTask):
    """Classes are ordered grades, with a loss, a metric to minimize and a prediction of their own."""

    description = "grading"
    metrics: ClassVar = {"mae": Metric("mean absolute error", higher_is_better=False, format_spec=".2f")}
    headlines, monitor = ("mae",), "mae"

    def compute_loss(self, logits, targets, class_weights, smoothing):
        distances = (torch.arange(len(self.classes)) - targets[:, None]).abs()
        return (logits.softmax(dim=1) * distances).sum()

    def compute_metrics(self, predictions, targets):
        mae = np.abs(predictions.classes[:, 0] - targets).mean()
        return super().compute_metrics(predictions, targets) | {"mae": float(mae)}

    def build_predictions(self, scores, top_k):
        return [x | {"grade": self.class_to_index[x["label"]]} for x in super().build_predictions(scores, top_k)]

    def format_prediction(self, prediction):
        return f"grade {prediction['grade']}"


def test_a_toy_task_goes_through_train_eval_and_predict(photos, tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "grade", f"{__name__}:GradeTask")
    keys = [*TINY_RESNET, "trainer.max_epochs=4", "views=[full]", "data.task=grade", f"data.root={photos}"]
    keys.append("model.name=test_resnet")  # a shallower network makes no error even in its first epoch
    output = run_command("train", *keys, f"output_dir={tmp_path}/run")
    metrics, checkpoint = load_metrics(tmp_path / "run"), f"checkpoint={tmp_path}/run/best.ckpt"
    errors = [epoch["views"]["full"]["mae"] for epoch in metrics["epochs"]]
    assert metrics["best"]["views"]["full"]["mae"] == min(errors) < max(errors) and metrics["score"] == -errors[-1]
    assert "Task: grading" in output and f"Mean absolute error {errors[-1]:.2f}" in output

    run_command("eval", checkpoint, f"data.root={photos}", "logger=csv", f"output_dir={tmp_path}/eval")
    assert load_metrics(tmp_path / "eval")["views"]["full"]["mae"] == min(errors)

    assert ": grade " in run_command("predict", checkpoint, f"input={photos}/val", f"output_dir={tmp_path}/predict")
    predictions = load_predictions(tmp_path / "predict")
    assert np.abs([x["grade"] for x in predictions] - np.arange(21) // 7).mean() == pytest.approx(min(errors))
    assert sppcls.load(tmp_path / "run/best.ckpt").predict(photos / "val") == predictions


def find_task_queries(source):
    """Return the line numbers at which `source` compares a task or its name, or imports a concrete task."""
    lines = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.MatchValue):
            operands = [node.value] if isinstance(node, ast.MatchValue) else [node.left, *node.comparators]
            constants = {x.value for operand in operands for x in ast.walk(operand) if isinstance(x, ast.Constant)}
            names = {getattr(operand, "attr", getattr(operand, "id", None)) for operand in operands}
            lines += [node.lineno] * bool(constants & TASK_NAMES or ("task" in names and None not in constants))
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("sppcls.tasks."):
            lines += [node.lineno] * (node.module != "sppcls.tasks.base" and not is_type_only(source, node))
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "isinstance":
            names = {x.id for x in ast.walk(node.args[1]) if isinstance(x, ast.Name)}
            lines += [node.lineno] * any(name.endswith(("Task", "Spec", "Detector", "SPPNet")) for name in names)
    return lines


def is_type_only(source, node):
    blocks = [x for x in ast.parse(source).body if isinstance(x, ast.If) and ast.unparse(x.test) == "TYPE_CHECKING"]
    return any(block.lineno < node.lineno <= block.end_lineno for block in blocks)


@pytest.mark.parametrize(
    ("source", "is_query"),
    [
        ("data.task == name", True),
        ("kind in ('boxes', 'x')", True),
        ("checkpoint['kind'] == 'detector'", True),
        ("isinstance(spec, ClassifierSpec)", True),
        ("from sppcls.tasks.detection.task import DetectionTask", True),
        ("options.task is None", False),
        ("from sppcls.tasks.base import Task", False),
        ("if TYPE_CHECKING:\n    from sppcls.tasks.classification.task import ClassificationTask", False),
    ],
)
def test_task_queries_are_recognized(source, is_query):
    assert bool(find_task_queries(source)) == is_query


def test_no_module_outside_tasks_asks_which_task_it_has():
    queries = {}
    for path in (CHECKOUT / "sppcls").rglob("*.py"):
        package, source = path.relative_to(CHECKOUT / "sppcls").parts[0], path.read_text(encoding="utf-8")
        if package == "commands" and path.stem in TASK_COMMANDS:
            assert not any(isinstance(x, ast.FunctionDef | ast.ClassDef) for x in ast.parse(source).body), path
        elif package != "tasks" and path.name != "migrations.py":  # old formats had no task's name
            queries |= {str(path): lines} if (lines := find_task_queries(source)) else {}
    assert not queries
