"""The commands keep each tensor on the right device, and give the CPU's results there."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch

from sppcls import load
from sppcls.config.composition import flatten
from sppcls.inference.evaluator import Evaluator
from sppcls.inference.views import ClassifierEnsemble, MultiViewInference
from sppcls.runtime import hardware
from sppcls.runtime.distributed import DistributedContext
from tests.detection.synthetic import TINY_DETECTOR, write_coco
from tests.fake_cuda import DEVICE_KINDS, enable_fake_cuda, open_cuda_device
from tests.helpers import (
    build_test_dataset,
    load_metrics,
    load_predictions,
    make_classes,
    make_noise,
    run_command,
    run_expecting_error,
)
from tests.training.processes import run_python


@pytest.fixture(params=DEVICE_KINDS)
def device_kind(request):
    return request.param


def run_on_both_devices(device_kind, directory, *arguments):
    """Return the output directories of a command on the CUDA device of `device_kind` and on the CPU."""
    with open_cuda_device(device_kind) as gpu:
        run_command(*arguments, "trainer.accelerator=auto", "trainer.precision=32", f"output_dir={directory}/gpu")
    assert gpu.sync_count > 1  # more than the check of the device
    run_command(*arguments, "trainer.accelerator=cpu", "trainer.precision=32", f"output_dir={directory}/cpu")
    return directory / "gpu", directory / "cpu"


def get_loss_tolerance(device_kind):
    """A real device draws other random numbers than the CPU."""
    return 0.3 if device_kind == "real" else 0.01


def test_a_gpu_without_compiled_kernels_is_reported(device_kind, trained, photos, monkeypatch):
    with open_cuda_device(device_kind):
        monkeypatch.setattr(torch.Tensor, "add", Mock(side_effect=RuntimeError("CUDA error: no kernel image\nDetails")))
        message = run_expecting_error("predict", f"checkpoint={trained}/best.ckpt", f"input={photos}")
    assert "no kernel image. Install a build" in message and "trainer.accelerator=cpu" in message


def test_validation_synchronizes_once_and_uploads_its_images_once(device_kind, trained, tmp_path, monkeypatch):
    root = make_classes(tmp_path / "data", {"red": 30}, shapes=[(73, 80 + i) for i in range(30)])
    split = build_test_dataset(root, "score", 73, classes=["red"]).scored
    with open_cuda_device(device_kind) as gpu:
        ensemble = ClassifierEnsemble([load(trained / "last.ckpt", "cuda").network], "32-true")
        evaluator = Evaluator(ensemble, split, ["center", "full"], DistributedContext(), True)
        before = gpu.sync_count
        first = evaluator.predict_top_k()
        assert gpu.sync_count - before == 1
        monkeypatch.delattr(hardware, "to_device")
        np.testing.assert_array_equal(evaluator.predict_top_k()["full"].scores, first["full"].scores)


@pytest.mark.parametrize(("free_memory", "passes"), [(2**30, [12]), (20.1 * 2**20, [5, 5, 2])])
def test_batch_sizes_follow_from_free_memory(trained, free_memory, passes):
    with enable_fake_cuda(free_memory):  # on which an image takes 1 MiB
        (batches,) = MultiViewInference(load(trained / "last.ckpt", "cuda").network).prepare_batches(
            [{73: make_noise((73, 73))}] * 12, "full"
        )
    assert list(map(len, batches.tensors)) == passes


@pytest.mark.parametrize("view", ["full", "multi_view"])
def test_predict_matches_the_cpu(device_kind, trained, photos, tmp_path, view):
    arguments = [f"checkpoint={trained}/best.ckpt", f"input={photos}/val/red", f"view={view}"]
    gpu, cpu = (
        [line["score"] for line in load_predictions(run)]
        for run in run_on_both_devices(device_kind, tmp_path, "predict", *arguments)
    )
    assert gpu == pytest.approx(cpu, abs=1e-4)


@pytest.mark.parametrize("command", [["eval"], ["probe", "c=1", "keep_maps=true"]])
def test_eval_and_probe_match_the_cpu(device_kind, trained, photos, tmp_path, command):
    gpu, cpu = run_on_both_devices(
        device_kind, tmp_path, *command, f"checkpoint={trained}/best.ckpt", f"data.root={photos}", "logger=csv"
    )
    actual, expected = (flatten(load_metrics(output_dir)["views"]) for output_dir in (gpu, cpu))
    if device_kind == "real":
        expected = {key: pytest.approx(x, abs=1e-3) if isinstance(x, float) else x for key, x in expected.items()}
    assert actual == expected


def test_cached_features_regularization_and_the_audit_match_the_cpu(device_kind, photos, tmp_path):
    torch.save(timm.create_model("shallow_vit").state_dict(), tmp_path / "weights")
    model = ["model=pretrained", "model.name=shallow_vit", f"model.weights={tmp_path}/weights", f"data.root={photos}"]
    keys = ["train", *model, "sampler.sizes=[32]", "trainer.max_epochs=1", "logger=csv", "data.batch_size=24"]
    regularization = [
        "recipe=fast",
        "recipe.optimizer=sgd",
        "recipe.mix=1",
        "recipe.average=1",
        "augment.saturation=0.5",
    ]
    for name, arguments in (("top", keys), ("regularized", [*keys, *regularization, "data.batch_size=16"])):
        gpu, cpu = (
            load_metrics(run)["epochs"][0]["loss"]
            for run in run_on_both_devices(device_kind, tmp_path / name, *arguments)
        )
        assert gpu == pytest.approx(cpu, rel=get_loss_tolerance(device_kind))
    gpu, cpu = (
        json.loads((x / "audit.json").read_bytes())
        for x in run_on_both_devices(device_kind, tmp_path, "audit", *model, "short_side=32")
    )
    assert [x["path"] for x in gpu["outliers"]] == [x["path"] for x in cpu["outliers"]]


@pytest.mark.parametrize("stages", [["recipe.scoring=svm", "recipe.regressor=ridge"], []], ids=["search", "learned"])
def test_every_detector_stage_matches_the_cpu(device_kind, tmp_path, stages):
    write_coco(tmp_path / "data/annotations/instances_train.json", tmp_path / "data/train", range(8))
    write_coco(tmp_path / "data/annotations/instances_val.json", tmp_path / "data/val", range(8, 11))
    runs = run_on_both_devices(
        device_kind,
        tmp_path,
        "train-detector",
        *TINY_DETECTOR,
        *stages,
        "trainer.max_epochs=2",
        f"data.root={tmp_path}/data",
    )
    gpu, cpu = ([epoch["loss"] for epoch in load_metrics(run)["epochs"]] for run in runs)
    assert gpu == pytest.approx(cpu, rel=get_loss_tolerance(device_kind))
    assert load_metrics(runs[0])["map"] == pytest.approx(
        load_metrics(runs[1])["map"], abs=5 * get_loss_tolerance(device_kind)
    )


def test_the_gpu_benchmark_passes_every_check(tmp_path):
    pytest.importorskip("triton")
    table = run_python(tmp_path, "-m", "benchmarks", "gpu")
    assert table.count("| ok |") >= 8 and "FAILED" not in table
