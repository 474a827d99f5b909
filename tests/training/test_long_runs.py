"""The regularization of long runs."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import yaml
from PIL import Image, ImageEnhance

import sppcls as package
from sppcls import MultiSizeSampler
from sppcls.ops.crop import adjust_saturation
from sppcls.training.mixing import mix_images
from sppcls.training.regularization import get_default_regularization
from tests.commands.test_python import RESNET
from tests.commands.test_resume import assert_same_run, interrupt
from tests.helpers import TINY_RESNET, load_metrics, run_command


def test_the_label_weight_of_mixing_is_the_pixel_fraction():
    torch.manual_seed(0)
    images, kinds = torch.tensor([0.0, 1.0]).view(2, 1, 1, 1).expand(2, 3, 30, 50), []
    for _ in range(400):
        (dark, light), fraction = mix_images(images, 0.6)
        assert torch.isclose(dark.mean(), fraction) and torch.allclose(light, 1 - dark) and fraction <= 0.52
        kinds.append("none" if fraction == 0 else "pasted" if dark.max() == 1 else "blended")
        if kinds[-1] == "pasted":
            assert torch.equal(dark[0], torch.outer(dark[0].amax(dim=1), dark[0].amax(dim=0)))
    assert [kinds.count(kind) for kind in ("none", "pasted", "blended")] == pytest.approx([160, 120, 120], abs=30)


@pytest.mark.parametrize("factor", [0.0, 0.5, 1.0, 1.6])
def test_saturation_changes_as_in_pillow(factor):
    color = (113, 134, 143)  # its mean is within 2 of its luma
    expected = np.asarray(ImageEnhance.Color(Image.new("RGB", (1, 1), color)).enhance(factor))[0, 0]
    actual = adjust_saturation(torch.tensor(color).view(1, 3, 1, 1) / 255, torch.tensor([factor]))
    assert (255 * actual.flatten()).tolist() == pytest.approx(expected.tolist(), abs=2.5)


def test_only_runs_long_in_both_epochs_and_steps_are_regularized():
    runs = [(5, 10**6), (200, 400), (20, 1480), (80, 6000), (500, 10**6)]
    assert [get_default_regularization(*run).mix for run in runs] == [0, 0, 0.33, 1, 1]
    assert [get_default_regularization(*run).dropout for run in runs] == [0.2, 0.5, 0.5, 0.5, 0.5]


def test_sizes_grow_and_end_at_the_largest():
    sampler = MultiSizeSampler(10, 5, (128, 224), schedule="grow", epochs=5)
    assert list(map(sampler.get_size, range(7))) == [128, 152, 176, 200, 224, 224, 224]
    assert MultiSizeSampler(10, 5, (128, 224), schedule="grow", epochs=1).get_size(0) == 224
    with pytest.raises(ValueError, match="with epochs"):
        MultiSizeSampler(10, 5, schedule="grow")


def test_a_run_ends_with_the_mean_of_its_last_weights(photos, tmp_path):
    class WeightRecorder(pl.Callback):
        snapshots = []  # noqa: RUF012

        def on_train_batch_start(self, _, module, *__):
            self.snapshots.append({name: x.clone() for name, x in module.network.state_dict().items()})

    keys = RESNET | {"trainer.max_epochs": 2, "recipe.average": 0.25}
    package.train(photos, output_dir=tmp_path, callbacks=[WeightRecorder()], **keys)
    last = torch.load(tmp_path / "last.ckpt")["state_dict"]
    for name in ("classifier.weight", "backbone.model.bn1.running_var"):
        torch.testing.assert_close(
            last[name], torch.stack([step[name] for step in WeightRecorder.snapshots[-3:]]).mean(dim=0)
        )


def test_a_regularized_run_learns_and_resumes_exactly(photos, tmp_path, monkeypatch):
    regularization = get_default_regularization(80, 10**6)
    monkeypatch.setattr("sppcls.tasks.classification.training.get_default_regularization", lambda *_: regularization)
    keys = [*TINY_RESNET, "trainer.max_epochs=4", "sampler.schedule=grow", f"data.root={photos}", "resume=true"]
    run_command("train", *keys, f"output_dir={tmp_path}/whole")
    config = yaml.safe_load((tmp_path / "whole/config.yaml").read_text())
    assert (config["recipe"]["mix"], config["recipe"]["average"], config["augment"]["saturation"]) == (1, 0.3, 0.6)
    assert load_metrics(tmp_path / "whole")["views"]["full"]["top1"] == 1
    interrupt(*keys, f"output_dir={tmp_path}/resumed", call=21)
    assert torch.load(tmp_path / "resumed/last.ckpt")["average"]["count"] > 0
    run_command("train", *keys, f"output_dir={tmp_path}/resumed")
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
