import errno
import os
import shutil
import signal

import pytest
import torch
from filelock import FileLock

from sppcls.inference.views import ClassifierEnsemble
from sppcls.tasks.classification.module import ClassificationModule
from tests.helpers import WITH_DROPOUT, assert_same_weights, load_metrics, run_command, run_expecting_error
from tests.training.processes import start_command, wait_until

posix = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


@pytest.fixture(scope="module")
def arguments(photos):
    return [*WITH_DROPOUT, f"data.root={photos}", "trainer.max_epochs=3", "trainer.deterministic=true", "resume=true"]


@pytest.fixture(scope="module")
def uninterrupted(arguments, tmp_path_factory):
    output_dir = tmp_path_factory.mktemp("whole")
    run_command("train", *arguments, f"output_dir={output_dir}")
    return output_dir


def interrupt(*arguments, signal_number=signal.SIGTERM, call, method=(ClassificationModule, "training_step")):
    """Run `train`, and signal this process during the given call of `method`."""
    original, calls = getattr(*method), iter(range(1, 10**6))

    def raise_signal_once(*inputs):
        if next(calls) == call:
            signal.raise_signal(signal_number)
        return original(*inputs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*method, raise_signal_once)
        return run_command("train", *arguments, status=128 + signal_number)


def assert_same_run(first, second):
    for name in ("last.ckpt", "best.ckpt"):
        assert_same_weights(first / name, second / name)
    first_metrics, second_metrics = load_metrics(first), load_metrics(second)
    assert first_metrics["views"] == second_metrics["views"]
    for record, other in zip(first_metrics["epochs"], second_metrics["epochs"], strict=True):
        assert all(record.get(key) == other.get(key) for key in ("size", "images", "loss", "views", "val/loss"))


def load_position(output_dir):
    progress = torch.load(output_dir / "last.ckpt")["progress"]
    return progress["epoch"], progress["batch"]


def test_a_signal_at_any_step_saves_and_resumes_exactly(arguments, uninterrupted, tmp_path):
    arguments, handler = [*arguments, f"output_dir={tmp_path}"], signal.getsignal(signal.SIGTERM)
    # Six batches per epoch: the first, an epoch's last (before its validation), the next, two mid-epoch, the final.
    for call, expected in [(1, (0, 1)), (5, (0, 6)), (1, (1, 1)), (7, (2, 2)), (2, (2, 4)), (2, (2, 6))]:
        assert "resume=true" in interrupt(
            *arguments, call=call, signal_number=signal.SIGINT if call == 1 else signal.SIGTERM
        )
        assert load_position(tmp_path) == expected
    run_command("train", *arguments)
    assert_same_run(tmp_path, uninterrupted)
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_signal_during_validation_resumes_exactly(arguments, uninterrupted, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sppcls.inference.evaluator.get_chunk_size", lambda *_: 4)
        interrupt(*arguments, f"output_dir={tmp_path}", call=1, method=(ClassifierEnsemble, "compute_scores"))
    assert torch.load(tmp_path / "last.ckpt")["progress"]["owes_validation"]
    assert "Resuming at epoch 1, validation" in run_command("train", *arguments, f"output_dir={tmp_path}")
    assert_same_run(tmp_path, uninterrupted)


def test_a_validation_that_an_earlier_release_deferred_runs_first(arguments, uninterrupted, tmp_path):
    """Up to 0.6.0, a signal during validation was saved after the epoch's record, which then had no metrics."""
    interrupt(*arguments, f"output_dir={tmp_path}", call=1, method=(ClassificationModule, "on_train_epoch_end"))
    last = torch.load(tmp_path / "last.ckpt")
    last["progress"]["owes_validation"] = True
    del last["progress"]["epochs"][0]["views"], last["progress"]["epochs"][0]["val/loss"]
    torch.save(last, tmp_path / "last.ckpt")
    (tmp_path / "best.ckpt").unlink()
    run_command("train", *arguments, f"output_dir={tmp_path}")
    assert_same_run(tmp_path, uninterrupted)


def test_a_run_with_max_steps_resumes_exactly_at_each_boundary(arguments, tmp_path):
    arguments = [*arguments, "trainer.max_steps=14", "recipe.average=0.5", "recipe.optimizer=sgd"]
    run_command("train", *arguments, f"output_dir={tmp_path}/whole")
    arguments.append(f"output_dir={tmp_path}/resumed")
    for hook, call, expected in [
        ("on_train_epoch_end", 1, (1, 0)),
        ("training_step", 6, (1, 6)),
        ("training_step", 2, (2, 2)),
    ]:
        interrupt(*arguments, call=call, method=(ClassificationModule, hook))
        assert load_position(tmp_path / "resumed") == expected
    run_command("train", *arguments)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def test_accumulation_aspect_batches_and_sgd_resume_exactly(arguments, tmp_path):
    arguments = [*arguments, "trainer.accumulate_grad_batches=3", "sampler.keep_aspect=true", "recipe.optimizer=sgd"]
    arguments += ["sampler.sizes=[56,64]", "trainer.max_epochs=2"]
    run_command("train", *arguments, f"output_dir={tmp_path}/whole")
    interrupt(*arguments, f"output_dir={tmp_path}/resumed", call=2)
    assert load_position(tmp_path / "resumed") == (0, 3)
    run_command("train", *arguments, f"output_dir={tmp_path}/resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


@posix
def test_sigkill_during_a_save_resumes_exactly(arguments, uninterrupted, tmp_path):
    process = start_command(tmp_path, "train", *arguments, f"output_dir={tmp_path}", "save_every=0")
    wait_until(
        lambda: all((tmp_path / name).exists() for name in ("best.ckpt", ".last.ckpt.partial")), process.is_alive
    )
    process.kill()
    process.join()
    run_command("train", *arguments, f"output_dir={tmp_path}")
    assert_same_run(tmp_path, uninterrupted)


@posix
def test_slurm_requeues_into_the_same_directory(arguments, uninterrupted, tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > "{tmp_path}/arguments"\n')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name, value in {"JOB_ID": 77, "NTASKS": 8, "NNODES": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.chdir(tmp_path)  # as in a batch script without srun, which is one process
    interrupt(*arguments, call=8, signal_number=signal.SIGUSR1)
    assert (tmp_path / "arguments").read_text() == "requeue 77\n"
    assert "Resuming at epoch 2, batch 3" in run_command("train", *arguments)
    assert_same_run(tmp_path / "outputs/slurm-77", uninterrupted)


def test_short_epochs_are_saved_once_and_long_ones_on_a_timer(arguments, tmp_path, monkeypatch):
    saves, save = [], torch.save
    monkeypatch.setattr(torch, "save", lambda content, file: saves.append("progress" in content) or save(content, file))
    run_command("train", *arguments, f"output_dir={tmp_path}/short")
    assert saves == [False, True]
    saves.clear()
    run_command("train", *arguments, f"output_dir={tmp_path}/long", "save_every=0", "trainer.max_epochs=1")
    assert sum(saves) == 6


def test_a_full_disk_leaves_the_last_good_checkpoint(arguments, uninterrupted, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    interrupt(*arguments, f"output_dir={tmp_path}", call=2)
    with monkeypatch.context() as patch:
        patch.setattr(
            ClassificationModule, "on_train_epoch_start", lambda self: patch.setattr(os, "fsync", raise_disk_full)
        )
        assert "No space left" in run_expecting_error("train", *arguments, f"output_dir={tmp_path}")
    assert load_position(tmp_path) == (0, 2) and not list(tmp_path.glob(".*.partial"))
    run_command("train", *arguments, f"output_dir={tmp_path}")
    assert_same_run(tmp_path, uninterrupted)


def test_added_epochs_continue_the_size_schedule(arguments, uninterrupted, tmp_path):
    shutil.copytree(uninterrupted, tmp_path, dirs_exist_ok=True)
    run_command("train", *arguments, f"output_dir={tmp_path}", "trainer.max_epochs=4")
    assert [epoch["size"] for epoch in load_metrics(tmp_path)["epochs"]] == [64, 48, 64, 48]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.name=test_convnext", "model.name was shallow_resnet and is now test_convnext"),
        ("spp.levels=[1]", "spp.levels was [1, 2]"),
        ("recipe.lr=0.1", "recipe.lr was 0.02"),
        ("data.batch_size=4", "global_batch_size was 8 and is now 4"),
        ("data.root={photos}/train", "train_data was 48 images"),
        ("trainer.max_epochs=2", "trainer.max_epochs"),
        ("resume=false", "already holds last.ckpt"),
    ],
)
def test_a_different_run_is_rejected_and_overwrites_nothing(arguments, uninterrupted, photos, change, message):
    before = {path: path.read_bytes() for path in uninterrupted.glob("[!.]*.*")}
    assert message in run_expecting_error(
        "train", *arguments, f"output_dir={uninterrupted}", change.format(photos=photos)
    )
    assert {path: path.read_bytes() for path in uninterrupted.glob("[!.]*.*")} == before


def test_two_jobs_cannot_share_an_output_directory(arguments, tmp_path):
    with FileLock(tmp_path / ".lock"):
        assert "Another job" in run_expecting_error("train", *arguments, f"output_dir={tmp_path}")
