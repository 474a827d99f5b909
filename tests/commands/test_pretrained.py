"""Starting from trained weights: cached features, fitted heads and source models."""

import shutil

import numpy as np
import pytest
import timm
import torch
import yaml

import sppcls as package
from sppcls.data import packed
from sppcls.features import feature_cache
from sppcls.features.loader import crop_random_window, sample_stratified_locations
from tests.commands.test_after_training import evaluate
from tests.commands.test_resume import assert_same_run, interrupt
from tests.helpers import TINY_RESNET, assert_same_weights, load_metrics, make_classes, run_command, run_expecting_error


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weights")
    for name in ("test_vit", "test_resnet"):
        torch.manual_seed(0)
        torch.save(timm.create_model(name).state_dict(), directory / name)
    return directory


@pytest.fixture(scope="module")
def arguments(weights, photos):
    model = ["model=pretrained", "model.name=test_vit", f"model.weights={weights}/test_vit", "sampler.sizes=[64]"]
    return [*model, "logger=csv", "trainer.accelerator=cpu", "trainer.precision=32", f"data.root={photos}"]


@pytest.fixture(scope="module")
def tuned(arguments, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tuned")
    run_command("train", *arguments, f"output_dir={directory}", f"cache_dir={directory}/cache")
    return directory


def find_changed_blocks(run, weights):
    before, after = torch.load(weights / "test_vit"), torch.load(run / "last.ckpt")["state_dict"]
    names = [
        name for name in before if not torch.equal(before[name], after.get(f"backbone.model.{name}", before[name]))
    ]
    return {name.split(".")[1] if name.startswith("blocks") else name.split(".")[0] for name in names}


def test_only_the_top_blocks_train_and_the_result_is_an_ordinary_checkpoint(tuned, weights, photos, tmp_path):
    assert find_changed_blocks(tuned, weights) == {"4", "5", "norm"}
    assert yaml.safe_load((tuned / "config.yaml").read_text())["recipe"]["name"] == "top"
    training_metrics, eval_metrics = (
        load_metrics(tuned)["views"]["full"],
        evaluate(tuned / "last.ckpt", photos, tmp_path)["views"]["full"],
    )
    assert training_metrics["per_class"] == eval_metrics["per_class"] and training_metrics["top1"] == 1
    assert training_metrics["ece"] == pytest.approx(eval_metrics["ece"], abs=0.002)
    run_command("export", f"checkpoint={tuned}/best.ckpt", f"output_dir={tmp_path}")


@pytest.mark.parametrize(("recipe", "blocks"), [("quick", 0), ("finetune", 6)])
def test_one_setting_trains_no_block_and_another_all(arguments, weights, tmp_path, recipe, blocks):
    run_command("train", *arguments, f"recipe={recipe}", "trainer.max_epochs=1", f"output_dir={tmp_path}")
    assert sum(map(str.isdecimal, find_changed_blocks(tmp_path, weights))) == blocks
    assert load_metrics(tmp_path)["views"]["full"]["top1"] == 1


def test_frozen_layers_run_once_per_image_and_never_in_a_later_run(arguments, tmp_path, monkeypatch):
    batch_sizes, compute = [], feature_cache.compute_frozen_features
    monkeypatch.setattr(
        feature_cache, "compute_frozen_features", lambda *a: batch_sizes.append(len(a[1])) or compute(*a)
    )
    for run in ("first", "second"):
        run_command(
            "train", *arguments, "trainer.max_epochs=2", f"output_dir={tmp_path / run}", f"cache_dir={tmp_path}/cache"
        )
        assert sum(batch_sizes) == 48 + 21


def test_a_full_disk_changes_the_time_and_not_the_result(arguments, tuned, tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "DISK_RESERVE", 2**62)
    assert "nearly full" in run_command("train", *arguments, f"output_dir={tmp_path}", f"cache_dir={tmp_path}/cache")
    assert not list(tmp_path.glob("cache/stores/*-maps/*.bin"))
    losses = ([epoch["loss"] for epoch in load_metrics(run)["epochs"]] for run in (tmp_path, tuned))
    assert next(losses) == pytest.approx(next(losses), rel=0.02)


def test_a_run_on_cached_features_resumes_exactly(arguments, tuned, tmp_path):
    arguments = [*arguments, f"output_dir={tmp_path}", f"cache_dir={tuned}/cache", "resume=true"]
    interrupt(*arguments, call=9)
    run_command("train", *arguments)
    assert_same_run(tmp_path, tuned)


def test_multi_label_training_with_five_images_per_class_on_a_convolutional_network(arguments, weights, tmp_path):
    root = make_classes(tmp_path / "data", {"red": 7, "blue": 7, "magenta": 7}, shapes=[(40, 40), (40, 70)])
    rows = [
        f"{name}/{i}.png,{int(name != 'blue')},{int(name != 'red')},{'train' if i < 5 else 'val'}"
        for name in ("red", "blue", "magenta")
        for i in range(7)
    ]
    (root / "labels.csv").write_text("\n".join(["image,warm,cold,split", *rows]))
    model = ["model.name=test_resnet", f"model.weights={weights}/test_resnet", "sampler.sizes=[200]"]
    run_command(
        "train", *arguments, *model, f"data.root={root}", f"data.labels={root}/labels.csv", f"output_dir={tmp_path}/run"
    )
    assert load_metrics(tmp_path / "run")["views"]["full"]["map"] == 1
    assert package.load(tmp_path / "run/best.ckpt").spec.short_side == 112  # and not five times the images' own


def test_a_pretrained_network_is_accurate_before_its_first_step(weights, photos, tmp_path):
    model = [
        *TINY_RESNET,
        "model.pretrained=true",
        f"model.weights={weights}/test_resnet",
        "recipe.lr=0",
        "recipe.head_lr=0",
    ]
    run_command("train", *model, "trainer.max_epochs=4", f"data.root={photos}", f"output_dir={tmp_path}")
    metrics = load_metrics(tmp_path)
    assert metrics["views"]["full"]["top1"] == 1
    assert ["views" in epoch for epoch in metrics["epochs"]] == [False, True, False, True]


def test_more_blocks_than_the_backbone_has_are_rejected(arguments):
    assert "has 6 separate blocks" in run_expecting_error("train", *arguments, "recipe.blocks=7")
    assert "recipe=finetune trains every layer" in run_expecting_error("train", *arguments, "recipe.blocks=null")


@pytest.mark.parametrize("seed", range(5))
def test_patch_dropout_preserves_the_spatial_layout(seed):
    feature_maps, generator = torch.from_numpy(np.indices((9, 20)))[None], np.random.default_rng(seed)
    rows, columns = sample_stratified_locations(feature_maps, (3, 5), generator)[0]
    assert torch.equal(torch.stack([rows // 3, columns // 4]), torch.from_numpy(np.indices((3, 5))))
    (window,) = crop_random_window(feature_maps, (3, 5), generator)
    assert torch.equal(window - window[:, :1, :1], torch.from_numpy(np.indices((3, 5))))


def test_init_matches_classes_by_name_and_never_scores_what_was_trained_on(trained, photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "data", ignore=shutil.ignore_patterns("green"))
    make_classes(root / "train", {"black": 16})
    make_classes(root / "val", {"black": 7})
    (root / "train/red/0.png").rename(root / "val/red/moved.png")
    keys = [f"init={trained}/best.ckpt", f"data.root={root}", "logger=csv", "trainer.max_epochs=1"]
    frozen = ["recipe.lr=0", "recipe.head_lr=0", "recipe.fit_head=false"]
    run_command("train", *keys, *frozen, f"output_dir={tmp_path}/kept")
    old, new = (package.load(run / "best.ckpt") for run in (trained, tmp_path / "kept"))
    assert new.classes == ["black", "blue", "red"] and (new.spec.levels, new.spec.crop_size) == ((1, 2), 64)
    assert torch.equal(new.classifier.weight[1:], old.classifier.weight[[0, 2]])
    torch.testing.assert_close(new.hidden.state_dict(), old.hidden.state_dict())
    run_command("train", *keys, f"output_dir={tmp_path}/run")
    metrics = load_metrics(tmp_path / "run")["views"]["full"]
    assert (metrics["top1"], metrics["images"]) == (1, 21)
    assert len(torch.load(tmp_path / "run/best.ckpt")["trained_on"]) == 48 + 16
    assert "comes from that checkpoint" in run_expecting_error("train", *keys, "spp.levels=[3]")
    assert run_expecting_error("train", "init=nowhere.ckpt").endswith("nowhere.ckpt is not a file.")


def test_init_continues_on_cached_features_and_resumes(tuned, photos, tmp_path):
    keys = [f"init={tuned}/best.ckpt", f"data.root={photos}", "logger=csv", "trainer.max_epochs=1", "resume=true"]
    assert "recipe top" in run_command("train", *keys, f"output_dir={tmp_path}/whole")
    interrupt(*keys, f"output_dir={tmp_path}/resumed", call=2)
    run_command("train", *keys, f"output_dir={tmp_path}/resumed")
    assert_same_weights(tmp_path / "whole/last.ckpt", tmp_path / "resumed/last.ckpt")


def test_early_stopping_leaves_finalized_checkpoints(photos, tmp_path):
    keys = [*TINY_RESNET, "early_stopping=2", "trainer.max_epochs=30", f"data.root={photos}", f"output_dir={tmp_path}"]
    assert "Stopping early" in run_command("train", *keys)
    scores = [epoch["views"]["full"]["mean_per_class"] for epoch in load_metrics(tmp_path)["epochs"]]
    assert scores.index(max(scores)) == len(scores) - 3
    assert all(package.load(tmp_path / name).calibration.familiar_from for name in ("last.ckpt", "best.ckpt"))


def test_a_run_from_before_a_key_existed_resumes_as_it_began(weights, photos, tmp_path):
    keys = [
        *TINY_RESNET,
        "model.pretrained=true",
        f"model.weights={weights}/test_vit",
        "model.name=test_vit",
        "resume=true",
    ]
    keys += [f"data.root={photos}", "trainer.max_epochs=null"]
    legacy_keys = ["model.summary=false", "recipe.fit_head=false", "recipe.layer_decay=1", "recipe.epochs=5"]
    run_command("train", *keys, *legacy_keys, f"output_dir={tmp_path}/whole")
    interrupt(*keys, *legacy_keys, f"output_dir={tmp_path}/resumed", call=3)
    last = torch.load(tmp_path / "resumed/last.ckpt")
    for key in ("model.summary", "recipe.fit_head", "recipe.layer_decay"):
        del last["identity"][key]
    torch.save(last, tmp_path / "resumed/last.ckpt")
    run_command("train", *keys, f"output_dir={tmp_path}/resumed")
    assert_same_weights(tmp_path / "whole/last.ckpt", tmp_path / "resumed/last.ckpt")
