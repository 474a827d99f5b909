"""Training and using a model from Python."""

import io
import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import hydra
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image
from torch import nn

import sppcls
from sppcls.inference.model import Model
from sppcls.models.sppnet import ClassifierSpec, SPPNet
from tests import helpers
from tests.helpers import TINY_RESNET, assert_same_weights, load_metrics, make_noise

KEYS = {"sampler": {"sizes": (48, 64)}, "trainer": {"accelerator": "cpu", "max_epochs": 1}, "logger": "csv"}
RESNET = {"model": {"name": "shallow_resnet", "pretrained": False}, **KEYS}


def get_global_state():
    loggers = [logging.getLogger(name) for name in (None, "sppcls", "pytorch_lightning")]
    return (
        [(log.level, log.propagate, list(log.handlers)) for log in loggers],
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        os.getcwd(),  # noqa: PTH109
        torch.get_rng_state().tolist(),
        torch.are_deterministic_algorithms_enabled(),
    )


def test_train_matches_the_command_is_repeatable_and_preserves_global_state(photos, tmp_path):
    class StepCounter(pl.Callback):
        steps = 0

        def on_train_batch_end(self, *_):
            self.steps += 1

    helpers.run_command("train", *TINY_RESNET, f"data.root={photos}", f"output_dir={tmp_path}/cli")
    before, counter = get_global_state(), StepCounter()
    with hydra.initialize(version_base="1.3"):  # the caller may use Hydra too
        for name in ("first ${x}", "second"):
            keys = RESNET | {"trainer.deterministic": True}
            run = sppcls.train(photos, output_dir=tmp_path / name, callbacks=[counter], **keys)
            assert run.output_dir == tmp_path / name and run.metrics == load_metrics(run.output_dir)
            assert_same_weights(run.output_dir / "last.ckpt", tmp_path / "cli/last.ckpt")
        assert hydra.compose(overrides=["+a=1"]).a == 1
    assert counter.steps == 12 and run.model.classes == ["blue", "green", "red"]
    assert sppcls.evaluate(run.output_dir / "last.ckpt", photos, logger="csv")["views"] == run.metrics["views"]
    assert get_global_state() == before


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"trainer": {"max_epoch": 3}}, "no key trainer.max_epoch"),
        ({"epochs": 3}, "no key epochs"),
        ({"recipe": "slow"}, "recipe=slow is not one of"),
        ({"model": "resnet_18"}, "Close names: resnet18"),
        ({"model": nn.Flatten()}, "must return feature maps"),
    ],
)
def test_invalid_arguments_raise_value_errors(photos, keys, message):
    with pytest.raises(ValueError, match=message):
        sppcls.train(photos, **keys)


def test_sigint_saves_and_raises_and_the_run_resumes(photos, tmp_path):
    class RaiseSigint(pl.Callback):
        def on_train_batch_start(self, *_):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        sppcls.train(photos, output_dir=tmp_path, callbacks=[RaiseSigint()], **RESNET)
    assert sppcls.train(photos, output_dir=tmp_path, resume=True, **RESNET).metrics["epochs"][0]["images"] == 48


def test_a_custom_backbone_trains_and_is_required_for_loading(photos, tmp_path):
    def build_backbone():
        return nn.Sequential(nn.Conv2d(3, 8, 5, 4), nn.ReLU(), nn.Conv2d(8, 8, 3, 2))

    backbone = build_backbone()
    initial_weight = backbone[0].weight.clone()
    run = sppcls.train(photos, model=backbone, output_dir=tmp_path, **KEYS)
    assert (
        run.metrics["views"]["full"]["top1"] == 1 and run.model.predict(photos / "val/red/0.png")[0]["label"] == "red"
    )
    assert torch.equal(backbone[0].weight, initial_weight) and not torch.equal(
        run.model.backbone.model[0].weight, initial_weight
    )
    assert sppcls.evaluate(tmp_path / "last.ckpt", photos, backbone=build_backbone(), logger="csv")["score"] == 1
    with pytest.raises(ValueError, match="backbone="):
        sppcls.load(tmp_path / "best.ckpt")
    with pytest.raises(ValueError, match="do not fit"):
        sppcls.load(tmp_path / "best.ckpt", backbone=nn.Conv2d(3, 8, 3))


def test_every_image_input_type_gives_the_same_outputs(trained, tmp_path):
    model, pixels = sppcls.load(trained / "best.ckpt"), make_noise((50, 70))
    Image.fromarray(pixels).save(path := tmp_path / "a.png")
    tensor, data = torch.from_numpy(pixels).permute(2, 0, 1), path.read_bytes()
    inputs = [
        str(path),
        Image.open(io.BytesIO(data)),
        data,
        pixels,
        pixels / 255,
        pixels.astype(int),
        tensor,
        tensor / 255,
    ]
    (expected,), heat_map = model.predict(path), model.heat_map(path)
    for image in inputs:
        assert model.predict(image)[0] | {"path": str(path)} == expected
        assert torch.equal(model.embed(image), model.embed(path)) and np.array_equal(model.heat_map(image), heat_map)
    assert model.embed(torch.stack([tensor] * 3)).shape == model.embed(np.array([path] * 3)).shape == (3, 32)
    assert model.embed([]).shape == (0, 32)
    errors = [prediction["error"] for prediction in model.predict([b"", b"text", np.zeros((5, 6, 7)), 3])]
    assert all(map(str.__contains__, errors, ["empty", "not an image", "(5, 6, 7)", "not a path"]))
    with pytest.raises(ValueError, match=r"missing\.png"):
        model.embed([path, tmp_path / "missing.png"])


def test_threads_can_share_a_model_with_block_statistics():
    model = Model(SPPNet(ClassifierSpec("timm", "test_vit", ("a", "b"), (1,), summary=True, textures=(1, 3)))).eval()
    images = [torch.rand(1, 3, 48, 48 + 16 * (i % 3)) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(model, images)), list(map(model, images)))
