"""Lightning's hooks and callbacks behave as in any LightningModule, or are rejected by name."""

import csv
import signal
from contextlib import nullcontext

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, EMAWeightAveraging, LearningRateMonitor, ModelCheckpoint

import sppcls
from sppcls.tasks import TASKS
from sppcls.tasks.base import Metric
from sppcls.tasks.classification.single_label import SingleLabelTask
from sppcls.training.cross_fitting import estimate_best_epoch_score
from tests.commands.test_resume import assert_same_run
from tests.helpers import load_metrics, make_classes

KEYS = {
    "model": {"name": "shallow_resnet", "pretrained": False},
    "sampler.sizes": [32],
    "augment.flip": False,
    "data.batch_size": 4,
    "trainer.accelerator": "cpu",
    "trainer.precision": 32,
    "trainer.max_epochs": 3,
    "views": ["full"],
    "logger": "csv",
}
VALIDATION_HOOKS = [f"on_validation_{name}" for name in "start epoch_start batch_start batch_end epoch_end end".split()]  # noqa: SIM905


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Three batches per epoch."""
    root = tmp_path_factory.mktemp("data")
    make_classes(root / "train", {"blue": 6, "red": 6}, shapes=[(40, 40)])
    make_classes(root / "val", {"blue": 4, "red": 4}, shapes=[(40, 40)])
    return root


def train(root, output_dir, *callbacks, **keys):
    keys = {name.replace("__", "."): value for name, value in keys.items()}
    return sppcls.train(root, output_dir=output_dir, callbacks=callbacks, **KEYS | keys).metrics


def read_logged_values(output_dir, name):
    with (output_dir / "csv/version_0/metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


class HookRecorder(pl.Callback):
    def __init__(self):
        self.calls, self.epoch_metrics, self.batches, self.learning_rates, self.weights = [], [], [], [], []
        for name in VALIDATION_HOOKS:
            setattr(self, name, lambda trainer, *_, name=name: self.calls.append((trainer.current_epoch, name)))

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.batches.append(batch)
        self.learning_rates.append(trainer.optimizers[0].param_groups[0]["lr"])
        self.weights.append(module.network.classifier.weight.detach().clone())

    def on_train_epoch_end(self, trainer, module):
        self.epoch_metrics.append({name: float(value) for name, value in trainer.callback_metrics.items()})


class SignalInValidation(pl.Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_validation_start(self, trainer, module):
        if trainer.current_epoch == self.epoch:
            signal.raise_signal(signal.SIGTERM)


@pytest.fixture(scope="module")
def recorded(root, tmp_path_factory):
    """The output directory and the HookRecorder of a run with a LearningRateMonitor."""
    output_dir, recorder = tmp_path_factory.mktemp("recorded"), HookRecorder()
    train(root, output_dir, LearningRateMonitor("step"), recorder, trainer__log_every_n_steps=1)
    return output_dir, recorder


def test_every_validation_hook_runs_in_every_epoch(recorded):
    assert recorded[1].calls == [(epoch, name) for epoch in range(3) for name in VALIDATION_HOOKS]


def test_on_train_epoch_end_sees_the_metrics_of_its_epoch(recorded):
    output_dir, recorder = recorded
    for metrics, record in zip(recorder.epoch_metrics, load_metrics(output_dir)["epochs"], strict=True):
        assert (metrics["train/loss"], metrics["val/loss"]) == (record["loss"], record["val/loss"])
        assert metrics["val/full/top1"] == record["views"]["full"]["top1"]


def test_the_validation_loss_is_the_uncalibrated_cross_entropy(recorded, root):
    output_dir, _ = recorded
    losses = [record["val/loss"] for record in load_metrics(output_dir)["epochs"]]
    assert read_logged_values(output_dir, "val/loss") == losses
    model, paths = sppcls.load(output_dir / "last.ckpt"), sorted(root.glob("val/*/*.png"))
    model.network.calibration = type(model.calibration)()
    scores = [{x["label"]: x["score"] for x in line["top"]} for line in model.predict(paths, precision="32-true")]
    expected = -np.mean([np.log(row[path.parent.name]) for row, path in zip(scores, paths, strict=True)])
    assert losses[-1] == pytest.approx(expected, rel=0.01, abs=1e-4)


def test_batches_hold_inputs_targets_and_indices(recorded):
    inputs, targets, indices = map(torch.cat, zip(*recorded[1].batches[:3], strict=True))
    assert inputs.shape == (12, 3, 32, 32) and sorted(indices.tolist()) == list(range(12))
    assert torch.equal(targets, indices // 6)


def test_learning_rate_monitor_logs_the_rate_of_each_step(recorded):
    output_dir, recorder = recorded
    assert read_logged_values(output_dir, "lr-MuonAdamW/pg1") == recorder.learning_rates


@pytest.mark.parametrize(("keys", "epochs"), [({}, [1, 2]), ({"trainer__max_steps": 2}, [0])])
def test_the_last_weights_are_validated_in_the_loop_whatever_the_interval(root, tmp_path, keys, epochs):
    metrics = train(root, tmp_path, recorder := HookRecorder(), trainer__check_val_every_n_epoch=2, **keys)
    assert [epoch for epoch, name in recorder.calls if name == "on_validation_end"] == epochs
    assert [record["epoch"] for record in metrics["epochs"] if "val/loss" in record] == epochs


@pytest.mark.parametrize(("period", "epoch_count"), [(1, 3), (2, 6)])
def test_early_stopping_counts_each_validation_once_across_an_interruption(root, tmp_path, period, epoch_count):
    keys = {"trainer__max_epochs": 9, "trainer__check_val_every_n_epoch": period, "resume": True}
    with pytest.raises(InterruptedError):
        callbacks = EarlyStopping("val/loss", min_delta=100, patience=2), SignalInValidation(2 * period - 1)
        train(root, tmp_path, *callbacks, **keys)
    metrics = train(root, tmp_path, EarlyStopping("val/loss", min_delta=100, patience=2), **keys)
    assert ["views" in record for record in metrics["epochs"]] == [(i + 1) % period == 0 for i in range(epoch_count)]


@pytest.mark.parametrize("period", [1, 2])
def test_model_checkpoint_saves_a_loadable_model_of_the_best_epoch(root, tmp_path, period):
    callback, recorder = ModelCheckpoint(tmp_path / "top", monitor="val/loss", mode="max"), HookRecorder()
    metrics = train(root, tmp_path / "run", callback, recorder, trainer__check_val_every_n_epoch=period)
    loss, epoch = max((record["val/loss"], record["epoch"]) for record in metrics["epochs"] if "views" in record)
    assert float(callback.best_model_score) == loss and f"epoch={epoch}" in callback.best_model_path
    assert torch.equal(sppcls.load(callback.best_model_path).classifier.weight, recorder.weights[3 * epoch + 2])


def test_ema_weights_reach_both_checkpoints_and_resume_exactly(root, tmp_path):
    metrics = train(root, tmp_path / "whole", recorder := HookRecorder(), EMAWeightAveraging(decay=0.5))
    averages = [recorder.weights[0]]
    for weight in recorder.weights[1:]:
        averages.append((averages[-1] + weight) / 2)
    for name, epoch in (("best", metrics["best"]["epoch"]), ("last", 2)):
        actual = sppcls.load(tmp_path / f"whole/{name}.ckpt").classifier.weight
        torch.testing.assert_close(actual, averages[3 * epoch + 2])
    for callbacks in ([SignalInValidation(1)], [], []):  # the third invocation has no step left
        with pytest.raises(InterruptedError) if callbacks else nullcontext():
            train(root, tmp_path / "resumed", EMAWeightAveraging(decay=0.5), *callbacks, resume=True)
        if not callbacks:
            assert_same_run(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.parametrize(
    "callback",
    [
        pl.callbacks.StochasticWeightAveraging(0.01),
        pl.callbacks.LearningRateFinder(),
        pl.callbacks.BatchSizeFinder(),
        pl.callbacks.GradientAccumulationScheduler({1: 2}),
        pl.callbacks.BackboneFinetuning(),
    ],
    ids=lambda callback: type(callback).__name__,
)
def test_a_callback_that_controls_the_optimizer_is_rejected_by_name(root, tmp_path, callback):
    with pytest.raises(ValueError, match=f"{type(callback).__name__} is not supported.*Use "):
        train(root, tmp_path / "run", callback)
    assert not (tmp_path / "run").exists()


class ScriptedErrorTask(SingleLabelTask):
    """Its monitored metric is the test's `error`, whatever the predictions."""

    metrics = SingleLabelTask.metrics | {"error": Metric("error", higher_is_better=False, format_spec=".2f")}
    monitor, error = "error", None

    def compute_metrics(self, predictions, targets):
        return super().compute_metrics(predictions, targets) | {"error": self.error}


def test_a_metric_to_minimize_selects_the_best_epoch_and_stops_early(root, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(TASKS, "scripted", f"{__name__}:ScriptedErrorTask")
    errors, recorder = [5.0, 2.0, 3.0, 4.0, 1.0], HookRecorder()
    script = pl.callbacks.LambdaCallback(
        on_train_epoch_start=lambda trainer, _: monkeypatch.setattr(
            ScriptedErrorTask, "error", errors[trainer.current_epoch]
        )
    )
    metrics = train(root, tmp_path, script, recorder, data__task="scripted", early_stopping=2, trainer__max_epochs=5)
    assert [record["views"]["full"]["error"] for record in metrics["epochs"]] == errors[:4]
    best = torch.load(tmp_path / "best.ckpt")
    assert (best["epoch"], best["score"], estimate_best_epoch_score(metrics["epochs"])) == (1, 2, 2)
    assert torch.equal(best["state_dict"]["classifier.weight"], recorder.weights[5])
    assert "full 2.00" in capsys.readouterr().err
