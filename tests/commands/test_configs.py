"""The printed config is the one that runs, and Hydra's and Lightning's standard features work."""

import os
import signal
import subprocess
import sys

import pytest
import timm
import torch
import yaml
from hydra._internal.callbacks import Callbacks
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sppcls.config.composition import compose
from sppcls.jobs import builders
from sppcls.runtime import resources
from tests.commands.test_resume import interrupt
from tests.helpers import (
    CHECKOUT,
    SMALL,
    TINY_RESNET,
    load_metrics,
    load_predictions,
    make_classes,
    run_command,
    run_expecting_error,
)


def load_printed_config(*arguments):
    return yaml.safe_load(run_command("train", *arguments, "--cfg", "job"))


@pytest.mark.parametrize(
    ("model", "recipe"),
    [(["model=zf"], "fast"), (["model=timm"], "finetune"), (["model=timm", "model.pretrained=false"], "fast")],
)
def test_the_automatic_recipe_is_printed_resolved(model, recipe):
    assert load_printed_config(*model, "recipe.lr=0.5") == load_printed_config(
        *model, f"recipe={recipe}", "recipe.lr=0.5"
    )
    assert OmegaConf.to_container(compose("train", model), resolve=True)["recipe"]["name"] == recipe


def test_a_config_file_selects_the_recipe_and_a_saved_config_reproduces_the_run(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(timm.create_model("test_convnext").state_dict(), "weights.pth")
    (tmp_path / "custom.yaml").write_text("defaults: [train, override model: timm, override recipe: paper, _self_]")
    assert load_printed_config("--config-path", ".", "--config-name", "custom")["recipe"]["name"] == "paper"
    model = ["model=timm", "model.name=test_convnext", "model.weights=weights.pth", "logger=csv"]
    run_command("train", *SMALL, *model, f"data.root={photos}", "output_dir=first")
    run_command("train", "--config-path=first", "--config-name=config", "output_dir=second")
    first, second = ((tmp_path / run / "config.yaml").read_text() for run in ("first", "second"))
    assert first == second and "name: finetune" in first and "flip: true" in first
    assert (
        load_metrics(tmp_path / "first")["epochs"][0]["loss"] == load_metrics(tmp_path / "second")["epochs"][0]["loss"]
    )


def test_a_run_resumes_under_a_release_with_more_keys(photos, tmp_path):
    arguments = [*TINY_RESNET, f"data.root={photos}", f"output_dir={tmp_path}", "resume=true"]
    interrupt(*arguments, call=2)
    last = torch.load(tmp_path / "last.ckpt")
    del last["identity"]["recipe.patience"]
    torch.save(last, tmp_path / "last.ckpt")
    assert "Resuming" in run_command("train", *arguments)


def test_max_time_restarts_on_resume(photos, tmp_path):
    arguments = [
        "train",
        *TINY_RESNET,
        f"data.root={photos}",
        f"output_dir={tmp_path}",
        "resume=true",
        "trainer.max_epochs=2",
    ]
    run_command(*arguments, "trainer.max_epochs=1", "trainer.max_time=00:01:00:00")
    last = torch.load(tmp_path / "last.ckpt")
    last["callbacks"]["Timer"]["time_elapsed"]["train"] = 3601.0
    torch.save(last, tmp_path / "last.ckpt")
    run_command(*arguments, "trainer.max_time=00:01:00:00")
    assert [epoch["images"] for epoch in load_metrics(tmp_path)["epochs"]] == [48, 48]


def test_a_launcher_gets_a_persistent_sweep_directory_and_each_jobs_score(photos, tmp_path, monkeypatch):
    job_returns = []
    monkeypatch.setattr(Callbacks, "on_job_end", lambda _, config, job_return: job_returns.append(job_return))
    run_command("train", *TINY_RESNET, f"data.root={photos}", f"output_dir={tmp_path}", "seed=0,1", "-m")
    scores = [load_metrics(tmp_path / job)["views"]["full"]["mean_per_class"] for job in "01"]
    assert [job.return_value for job in job_returns] == scores and (tmp_path / "multirun.yaml").exists()


def test_lightnings_callbacks_and_loggers(photos, tmp_path):
    stopping = (
        "{_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val/full/top1,mode:max,patience:1,min_delta:2}"
    )
    saving = "{_target_:pytorch_lightning.callbacks.ModelCheckpoint,monitor:train/loss}"
    keys = [f"trainer.callbacks=[{stopping},{saving}]", "logger=tensorboard", "trainer.max_epochs=9"]
    run_command("train", *TINY_RESNET, *keys, f"data.root={photos}", f"output_dir={tmp_path}")
    events = EventAccumulator(str(tmp_path / "tensorboard/version_0")).Reload()
    scores = [epoch["views"]["full"]["top1"] for epoch in load_metrics(tmp_path)["epochs"]]
    assert [event.value for event in events.Scalars("val/full/top1")] == pytest.approx(scores) and len(scores) == 2
    assert "cross_fitting" in load_metrics(tmp_path)["epochs"][-1]
    assert events.Scalars("score")[-1].value == pytest.approx(load_metrics(tmp_path)["score"])
    assert list(tmp_path.glob("tensorboard/version_0/checkpoints/*.ckpt"))
    assert "Cannot build trainer.callbacks" in run_expecting_error(
        "train", *TINY_RESNET, "trainer.callbacks=[{_target_:no.Such}]"
    )


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
def test_slurms_warning_before_training_requeues_one_task_of_an_array(photos, tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command))
    monkeypatch.setattr(builders, "load_dataset", lambda *_, **__: signal.raise_signal(signal.SIGUSR1))
    for name, value in {"JOB_ID": "70", "ARRAY_JOB_ID": "70", "ARRAY_TASK_ID": "4"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    run_command("train", *TINY_RESNET, f"data.root={photos}", f"output_dir={tmp_path}", status=128 + signal.SIGUSR1)
    assert commands == [["scontrol", "requeue", "70_4"]]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max", "cpu.max": "50000 100000"}),
        (
            "4:memory:/docker/x\n3:cpu,cpuacct:/docker/x",
            {
                "memory/memory.limit_in_bytes": "4096",
                "cpu,cpuacct/cpu.cfs_quota_us": "9",
                "cpu,cpuacct/cpu.cfs_period_us": "9",
            },
        ),
    ],
)
def test_cgroup_limits_are_respected(tmp_path, monkeypatch, membership, files):
    for name, content in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    assert (resources.get_cpu_count(), resources.get_memory_limit()) == (1, 4096)


def test_predictions_are_written_despite_an_ascii_console_and_a_closed_pipe(trained, tmp_path):
    source = make_classes(tmp_path / "照片", {"red": 2})
    command = [sys.executable, "-u", "-m", "sppcls", "predict", f"checkpoint={trained}/best.ckpt", f"input={source}"]
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = subprocess.run(
        [*command, f"output_dir={tmp_path}/run"], stdout=writer, env=environment, cwd=CHECKOUT, check=False
    )
    os.close(writer)
    assert process.returncode == 0 and len(load_predictions(tmp_path / "run")) == 2
