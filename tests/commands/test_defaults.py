"""Data-dependent defaults, and metrics that are free of leakage."""

import json
import shutil
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageOps

import sppcls
from sppcls.inference.views import MultiViewInference
from sppcls.jobs import builders
from sppcls.models.sppnet import ClassifierSpec, SPPNet, build_backbone
from sppcls.tasks.classification.single_label import SingleLabelTask
from sppcls.tasks.classification.task import TopKPredictions
from sppcls.tasks.classification.validator import choose_default_view
from sppcls.training.normalization import do_groups_predict_labels, freeze_norm
from tests.commands.test_after_training import TIMM, evaluate, predict
from tests.helpers import (
    TINY_RESNET,
    draw_shape_image,
    load_metrics,
    make_classes,
    make_noise,
    make_shape_classes,
    run_command,
    run_expecting_error,
    save_image,
)
from tests.training.processes import run_python


def test_flip_sensitive_classes_disable_flips(tmp_path):
    root = make_shape_classes(tmp_path / "data", 50, ["left", "right"])
    output = run_command(
        "train",
        *TINY_RESNET,
        "trainer.max_epochs=12",
        "views=[full,ten_crop]",
        f"data.root={root}",
        f"output_dir={tmp_path}/a",
    )
    assert "No flips: mirroring turns left into right" in output
    assert min(view["top1"] for view in load_metrics(tmp_path / "a")["views"].values()) >= 0.9
    (batches,) = MultiViewInference(sppcls.load(tmp_path / "a/last.ckpt").network).prepare_batches(
        [{73: make_noise((73, 73))}], "ten_crop"
    )
    assert not batches.flip


def test_eval_and_probe_exclude_near_duplicates_of_training_images(tmp_path):
    make_shape_classes(tmp_path / "data/train"), make_shape_classes(tmp_path / "data/val", 2)
    run_command("train", *TINY_RESNET, f"data.root={tmp_path}/data", f"output_dir={tmp_path}/run")
    other, last = tmp_path / "other", tmp_path / "run/last.ckpt"
    make_shape_classes(other / "train", 4), make_shape_classes(other / "val", 3)
    save_image(ImageOps.mirror(Image.open(tmp_path / "data/train/disc/disc0.jpg")), other / "val/disc/new.bmp")
    run_command("probe", f"checkpoint={last}", "logger=csv", f"data.root={other}", f"output_dir={tmp_path}/probe")
    scored = evaluate(last, other, tmp_path / "scored")
    for metrics, reason in (
        (scored, builders.EVAL_OVERLAP_REASON),
        (load_metrics(tmp_path / "probe"), builders.TRAINING_OVERLAP_REASON),
    ):
        assert metrics["views"]["full"]["images"] == 6
        assert metrics["skipped"] == [{"path": str(other / "val/disc/new.bmp"), "reason": reason}]
    assert "trained on all" in run_expecting_error("probe", f"checkpoint={last}", f"data.root={tmp_path}/data/train")


def test_the_caltech_protocol_scores_no_duplicate_of_a_training_image(tmp_path):
    for index in range(80):  # the labels are random
        for suffix in ("png", "bmp"):
            save_image(draw_shape_image(index), tmp_path / "data" / "ab"[index % 2] / f"{index}.{suffix}")
    keys = ["short_side=64", "protocol=caltech101", "splits=3", "c=100", f"data.root={tmp_path}/data"]
    run_command("probe", *TIMM, *keys, f"output_dir={tmp_path}/run")
    metrics = load_metrics(tmp_path / "run")["views"]["full"]
    assert metrics["top1"] < 0.65 and metrics["images"] < 80


def test_the_default_view_is_full_unless_it_is_significantly_worse(trained, photos, tmp_path):
    def choose_view(error_count):
        predicted = {"center": np.zeros(200, int), "full": (np.arange(200) < error_count).astype(int)}
        predictions = {
            name: TopKPredictions(classes[:, None], np.ones((200, 1)), np.ones(200))
            for name, classes in predicted.items()
        }
        return choose_default_view(SingleLabelTask(("a", "b")), predictions, np.zeros(200, int))

    assert [choose_view(error_count) for error_count in (0, 2, 12)] == ["full", "full", "center"]
    checkpoint = torch.load(trained / "best.ckpt")
    checkpoint["spec"]["view"] = "center"
    torch.save(checkpoint, tmp_path / "x.ckpt")
    by_default = predict(tmp_path / "x.ckpt", photos / "val/red", tmp_path / "a")
    assert by_default == predict(trained / "best.ckpt", photos / "val/red", tmp_path / "b", "view=center")
    assert by_default == sppcls.load(tmp_path / "x.ckpt").predict(photos / "val/red")


def test_the_default_view_stays_full_if_it_was_not_evaluated(photos, tmp_path):
    output = run_command("train", *TINY_RESNET, "views=[center]", f"data.root={photos}", f"output_dir={tmp_path}")
    best = torch.load(tmp_path / "best.ckpt")
    assert best["spec"]["view"] == "full" and "default view" not in output
    assert best["score"] == load_metrics(tmp_path)["views"]["center"]["mean_per_class"]


def test_aspect_ratio_batches_do_not_leak_labels_through_batch_norm(tmp_path):
    for name, shape in (("blue", (60, 120)), ("red", (120, 60))):
        make_classes(tmp_path / "data", {name: 40}, shapes=[shape])
    keys = ["sampler.keep_aspect=true", "trainer.max_epochs=4", f"data.root={tmp_path}/data"]
    run_command("train", *TINY_RESNET, *keys, f"output_dir={tmp_path}/run")
    assert load_metrics(tmp_path / "run")["views"]["center"]["top1"] == 1
    assert "freeze_norm: running" in (tmp_path / "run/config.yaml").read_text()


def test_running_statistics_cover_all_batches_and_are_used_in_training():
    layer = torch.nn.BatchNorm2d(3)
    freeze_norm(layer, "running")
    batches = [3 * torch.randn(4, 3, 5, 5) + 1, torch.randn(4, 3, 5, 5)]
    actual = [layer(batch) for batch in batches]
    with torch.no_grad():
        torch.testing.assert_close(actual[1], layer(batches[1]))
    torch.testing.assert_close(layer.running_var, torch.cat(batches).var(dim=(0, 2, 3), correction=0))


@pytest.mark.parametrize("groups", [1, 2, 12])
def test_random_groups_do_not_predict_labels(groups):
    random = np.random.default_rng(groups)
    labels = np.eye(4, dtype=bool)[random.integers(0, 4, 200)]
    assert not do_groups_predict_labels(np.array_split(random.permutation(200), groups), labels)
    assert do_groups_predict_labels(np.array_split(labels.argmax(1).argsort(), groups), labels) == (groups > 1)


@pytest.mark.parametrize("name", ["test_convnext", "eva02_tiny_patch14_224"])
def test_features_pass_through_the_norm_that_follows_timms_own_pooling(tmp_path, name):
    model = timm.create_model(name, num_classes=0).eval()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    backbone = build_backbone("timm", name, pretrained=tmp_path / "weights.pth")
    network = SPPNet(
        ClassifierSpec("timm", name, ("a",), (1,), "avg", bin_norm=backbone.pooled_norm.eps), backbone
    ).eval()
    images = torch.rand(1, 3, 224, 224)
    actual = network.forward_pre_logits(network.pool(network.forward_features(images)))
    torch.testing.assert_close(actual, model(network.normalize_images(images)), atol=1e-4, rtol=1e-4)


def test_a_local_directory_model_loads_without_it_and_a_transformer_defaults_to_pool_all(photos, tmp_path):
    model = timm.create_model("test_vit")
    (tmp_path / "model").mkdir()
    torch.save(model.state_dict(), tmp_path / "model/pytorch_model.bin")
    config = {"architecture": "test_vit", "pretrained_cfg": model.pretrained_cfg}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    keys = [f"model.name=local-dir:{tmp_path}/model", "short_side=64", "logger=csv", f"data.root={photos}"]
    run_command("probe", *keys, f"output_dir={tmp_path}/run")
    shutil.rmtree(tmp_path / "model")
    loaded = sppcls.load(tmp_path / "run/last.ckpt")
    assert (loaded.spec.name, loaded.spec.pool) == ("test_vit", "all")
    assert torch.equal(loaded.backbone.model.blocks[0].mlp.fc1.weight, model.blocks[0].mlp.fc1.weight)


def block_opencv():
    assert "cv2" not in sys.modules  # the fork server blocks it during its own imports
    sys.modules["cv2"] = None


def test_a_classifier_needs_no_opencv(photos, tmp_path):
    keys = [*TINY_RESNET, "data.store=jpeg", f"data.root={photos}", f"output_dir={tmp_path}"]
    run_python(tmp_path, "-m", "sppcls", "train", *keys, setup=block_opencv)
