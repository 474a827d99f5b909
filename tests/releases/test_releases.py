"""Files that earlier releases wrote, with their predictions and the losses of their uninterrupted runs."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageOps

import sppcls as package
from tests.helpers import load_metrics, run_command
from tests.releases.inputs import RUNS

RELEASES = Path(__file__).parent
UNFINISHED = [name for name in RUNS if not name.endswith("probe")]


def load_expected(name):
    release, kind = name.split("/")
    return json.loads((RELEASES / release / "expected.json").read_bytes())[kind]


def get_losses(run_directory):
    return [epoch["loss"] for epoch in load_metrics(run_directory)["epochs"]]


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_predicts_as_it_did(tmp_path, name):
    image = min(RUNS[name][0](tmp_path / "data").rglob("*.ppm"))
    (line,) = package.load(RELEASES / name / "last.ckpt").predict(image, precision="32-true")
    for actual, expected in zip(line.get("top") or line["detections"][:3], load_expected(name)["top"], strict=True):
        assert (actual["label"], actual["score"]) == (expected["label"], pytest.approx(expected["score"], abs=1e-4))
        assert actual.get("box") == pytest.approx(expected.get("box"), abs=0.05)


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_run_resumes_with_its_split_and_ends_as_it_would_have(tmp_path, name):
    (write_data, arguments), run = RUNS[name], shutil.copytree(RELEASES / name, tmp_path / "run")
    output = run_command(*arguments, f"data.root={write_data(tmp_path / 'data')}", f"output_dir={run}")
    assert "Resuming at epoch 2, batch 2" in output
    assert torch.equal(*(torch.load(directory / "last.ckpt")["trained_on"] for directory in (run, RELEASES / name)))
    assert get_losses(run) == pytest.approx(load_expected(name)["losses"], rel=1e-3)


@pytest.mark.parametrize("name", [name for name in RUNS if (RELEASES / name / "config.yaml").exists()])
def test_a_saved_config_still_runs(tmp_path, name):
    write_data, (command, *_) = RUNS[name]
    paths = [f"data.root={write_data(tmp_path / 'data')}", f"output_dir={tmp_path}/run", f"cache_dir={tmp_path}/cache"]
    run_command(command, "--config-path", RELEASES / name, "--config-name", "config", *paths)
    assert len(load_metrics(tmp_path / "run")["epochs"]) == 2


@pytest.mark.parametrize("name", [name for name in UNFINISHED if name.startswith("0.5.0")])
def test_a_run_resumes_from_its_own_config_and_then_from_its_command(tmp_path, name):
    (write_data, arguments), run = RUNS[name], shutil.copytree(RELEASES / name, tmp_path / "run")
    paths = [f"data.root={write_data(tmp_path / 'data')}", f"output_dir={run}", f"cache_dir={tmp_path}/cache"]
    run_command(arguments[0], "--config-path", run, "--config-name", "config", "resume=true", *paths)
    assert get_losses(run) == pytest.approx(load_expected(name)["losses"], rel=1e-3)
    assert "no epochs left" in run_command(*arguments, *paths)


def test_a_checkpoint_that_holds_its_signatures_still_recognizes_duplicates(tmp_path):
    root = RUNS["0.5.0/probe"][0](tmp_path / "data")
    for file in list(root.glob("*/*")):
        ImageOps.mirror(Image.open(file)).save(file)
    checkpoint = RELEASES / "0.5.0/probe/last.ckpt"
    run_command("eval", f"checkpoint={checkpoint}", f"data.root={root}", f"output_dir={tmp_path}/out", "logger=csv")
    assert load_metrics(tmp_path / "out")["trained_on"]["images"] == len(torch.load(checkpoint)["signatures"])
