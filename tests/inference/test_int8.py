"""int8 quantization of ONNX exports."""

import functools
import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import sppcls
from sppcls.inference.export import int8, int8_check
from sppcls.inference.export.gptq import round_weights
from sppcls.tasks.classification.exporter import ClassifierExporter
from sppcls.tasks.classification.task import TopKPredictions
from tests.helpers import TINY_RESNET, make_classes, run_command, run_expecting_error

HIDDEN_WIDTHS = {"shallow_resnet": 256, "shallow_vit": 1536}  # so that quantizable layers hold most of the weights


@pytest.mark.parametrize("seed", range(4))
def test_gptq_weights_are_on_the_grid_with_less_error_than_nearest_rounding(seed):
    torch.manual_seed(seed)
    inputs, weights = torch.randn(2000, 20) @ torch.randn(20, 150) + 0.1 * torch.randn(2000, 150), torch.randn(9, 150)
    rounded = round_weights(weights, inputs.T @ inputs, 64)
    scales = rounded.abs().amax(dim=1, keepdim=True) / 64
    torch.testing.assert_close(rounded / scales, (rounded / scales).round(), atol=1e-3, rtol=0)
    nearest = (weights / scales).round() * scales
    assert (inputs @ (rounded - weights).T).norm() < 0.5 * (inputs @ (nearest - weights).T).norm()


@pytest.fixture(scope="module")
def get_checkpoint(photos, tmp_path_factory):
    """A function from a timm name to a checkpoint trained on `photos`. Each is trained once."""

    @functools.cache
    def train_model(name):
        output_directory = tmp_path_factory.mktemp(name)
        model = [
            f"model.name={name}",
            f"model.hidden=[{HIDDEN_WIDTHS[name]}]",
            "spp.levels=[1]",
            "trainer.max_epochs=3",
        ]
        run_command("train", *TINY_RESNET, *model, f"data.root={photos}", f"output_dir={output_directory}")
        return output_directory / "last.ckpt"

    return train_model


@pytest.fixture(scope="module", autouse=True)
def cached_float_exports():
    """Export each architecture to float32 ONNX once, since that takes most of the time of an int8 export."""
    models, export = {}, ClassifierExporter.export

    def export_once(exporter):
        if (name := exporter.network.spec.name) not in models:
            models[name] = export(exporter)
        return models[name]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ClassifierExporter, "export", export_once)
        yield


@pytest.mark.parametrize("name", ["shallow_resnet", "shallow_vit"])
def test_int8_calibrates_on_the_training_data_and_preserves_logits(photos, get_checkpoint, tmp_path, name):
    output = run_command("export", f"checkpoint={get_checkpoint(name)}", "precision=int8", f"output_dir={tmp_path}")
    assert "On 21 held-out images" in output
    initializers = onnx.load(tmp_path / "model.onnx").graph.initializer
    int8_count, float_count = (
        sum(np.prod(x.dims) for x in initializers if x.data_type == data_type)
        for data_type in (onnx.TensorProto.INT8, onnx.TensorProto.FLOAT)
    )
    assert int8_count > 4 * float_count
    session, network = onnxruntime.InferenceSession(tmp_path / "model.onnx"), sppcls.load(get_checkpoint(name))
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["classes"] == network.classes
    images = torch.stack([sppcls.read_image(path) for path in sorted(photos.glob("val/*/2.png"))]) / 255
    actual, expected = torch.from_numpy(session.run(["logits"], {"images": images.numpy()})[0]), network(images)
    assert (actual - expected).norm() < 0.1 * expected.norm()


def test_int8_export_fails_on_accuracy_loss_or_missing_calibration_data(photos, get_checkpoint, tmp_path, monkeypatch):
    copied_checkpoint = shutil.copy(get_checkpoint("shallow_resnet"), tmp_path)
    arguments = ["export", f"checkpoint={copied_checkpoint}", "precision=int8", f"output_dir={tmp_path}"]
    assert "data.root=DIRECTORY" in run_expecting_error(*arguments)
    monkeypatch.setattr(int8, "round_weights", lambda weights, *_: torch.zeros_like(weights))
    assert "33.3% in int8, so nothing was written" in run_expecting_error(*arguments, f"data.root={photos}")
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.parametrize(("degraded_class", "status"), [("red", 2), ("blue", 0)])
def test_the_int8_check_weights_a_rare_class_like_a_common_one(trained, tmp_path, monkeypatch, degraded_class, status):
    """One of 42 images is misclassified: 2.4 points of top-1, and 25 or 1.25 of balanced accuracy."""

    def score_models(exporter, models, split):
        task, targets = exporter.network.task, exporter.network.task.get_targets(split)
        degraded = targets.copy()
        degraded[np.argmax(targets == task.class_to_index[degraded_class])] = task.class_to_index["green"]
        predictions = [TopKPredictions(x[:, None], np.ones((len(x), 1)), np.ones(len(x))) for x in (targets, degraded)]
        return [task.compute_metrics(top_k, targets) | {"seconds": 1} for top_k in predictions]

    make_classes(tmp_path / "data/train", {"blue": 2, "green": 2, "red": 2}, shapes=[(40, 40)])
    make_classes(tmp_path / "data/val", {"blue": 40, "red": 2}, shapes=[(40, 40)])
    monkeypatch.setattr(ClassifierExporter, "export", lambda _: b"")
    monkeypatch.setattr(ClassifierExporter, "check", lambda *_: "")
    monkeypatch.setattr(ClassifierExporter, "evaluate_models", score_models)
    monkeypatch.setattr(int8_check, "quantize", lambda *_: b"")
    overrides = [f"checkpoint={trained}/best.ckpt", f"data.root={tmp_path}/data", f"output_dir={tmp_path}/export"]
    output = run_command(
        "export", *overrides, "precision=int8", "max_drop=0.02" if status == 0 else "max_drop=0.1", status=status
    )
    recall = 1 / 2 if degraded_class == "red" else 39 / 40
    assert f"balanced accuracy is 100.0% in float32 and {(1 + recall) / 2:.1%} in int8" in output
    assert f"Worst class: {degraded_class}, with recall 100.0% in float32 and {recall:.1%} in int8." in output
