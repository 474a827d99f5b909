import os
import shutil
import stat
import sys
import weakref
from unittest.mock import Mock

import pytest
import timm
import torch
import yaml

from sppcls import read_image
from sppcls.models.sppnet import SPPNet
from sppcls.tasks.classification.module import ClassificationModule
from tests.helpers import (
    SMALL,
    TINY_ZF,
    WITH_DROPOUT,
    assert_same_weights,
    load_metrics,
    make_classes,
    run_command,
    run_expecting_error,
)


@pytest.fixture
def network_inputs(monkeypatch):
    """(epoch, images) for each training batch, as the network receives it."""
    recorded, forward = [], ClassificationModule.forward
    monkeypatch.setattr(
        ClassificationModule, "forward", lambda self, x: recorded.append((self.current_epoch, x)) or forward(self, x)
    )
    return recorded


def train(root, output_dir, *overrides, model=WITH_DROPOUT):
    return run_command("train", *model, f"data.root={root}", f"output_dir={output_dir}", *overrides)


def test_a_run_learns_and_writes_the_documented_files(trained):
    metrics = load_metrics(trained)
    assert metrics["classes"] == ["blue", "green", "red"]
    assert [epoch["size"] for epoch in metrics["epochs"]] == [64, 48, 64, 48, 64]
    assert {epoch["images"] for epoch in metrics["epochs"]} == {48}
    assert all(view["top1"] > 0.9 and view["images"] == 21 for view in metrics["views"].values())
    assert yaml.safe_load((trained / "config.yaml").read_text())["data"]["batch_size"] == 8
    last, best = (torch.load(trained / name, weights_only=True) for name in ("last.ckpt", "best.ckpt"))
    assert last["format_version"] == best["format_version"] == 4 and last["kind"] == "classifier"
    assert "optimizer_states" in last and "optimizer_states" not in best


def test_the_network_sees_squares_of_alternating_size(photos, tmp_path, network_inputs):
    output = train(photos, tmp_path, "trainer.max_epochs=2")
    assert {(epoch, images.shape[1:]) for epoch, images in network_inputs} == {(0, (3, 48, 48)), (1, (3, 64, 64))}
    assert all(text in output for text in ("center crop", "full image", "majority-class baseline", "images/s"))
    assert "Triton" not in output and "CUDA" not in output


@pytest.mark.parametrize(("source", "limit", "count"), [("none", 49, 1), ("none", 48, 0), ("init", 49, 0)])
def test_training_from_scratch_on_a_small_set_suggests_pretrained_weights(
    photos, trained, tmp_path, monkeypatch, source, limit, count
):
    monkeypatch.setattr("sppcls.tasks.classification.training.SMALL_SET_SIZE", limit)
    model = WITH_DROPOUT if source == "none" else [f"init={trained}/best.ckpt", "logger=csv", "recipe.fit_head=false"]
    assert (
        train(photos, tmp_path, "trainer.max_steps=1", "views=[full]", model=model).count("model=pretrained") == count
    )


def test_the_small_input_is_the_large_one_resized(tmp_path, network_inputs):
    root = make_classes(tmp_path / "data", {"blue": 5, "red": 5}, shapes=[(12, 15)])
    for size in (48, 96):
        train(root, tmp_path / str(size), f"sampler.sizes=[{size}]")
    (_, small), (_, large) = network_inputs
    assert (torch.nn.functional.avg_pool2d(large, 2) - small).abs().mean() < 0.004 < (large[0] - large[1]).std()


def test_keep_aspect_shows_whole_frames_at_their_own_shape(tmp_path, network_inputs):
    root = make_classes(tmp_path / "data", {"blue": 9, "red": 9}, shapes=[(32, 128), (64, 64), (128, 32)])
    no_augmentation = ["augment.area=[1,1]", "augment.flip=false", "augment.brightness=0", "augment.contrast=0"]
    train(root, tmp_path / "run", "recipe=finetune", "sampler.sizes=[96]", *no_augmentation)
    assert {images.shape[2:] for _, images in network_inputs} == {(48, 192), (96, 96), (192, 48)}
    files = [read_image(path)[None] / 255 for path in root.glob("*/*.png")]
    for _, images in network_inputs:
        frames = torch.cat([torch.nn.functional.interpolate(x, images.shape[2:], mode="bilinear") for x in files])
        assert all((frames - image).abs().amax(dim=(1, 2, 3)).min() < 1e-3 for image in images)


@pytest.mark.parametrize(
    "overrides",
    [
        ["model=alexnet", "sampler.sizes=[67,80]", "sampler.schedule=random", "spp.pool=avg"],
        ["model=convnet", "sampler.sizes=[67]", "spp=small", "trainer.precision=32", "trainer.max_steps=2"],
        ["model=overfeat5", "recipe=paper", "trainer.accumulate_grad_batches=8", "trainer.gradient_clip_val=1"],
        ["model=overfeat7", "trainer.fast_dev_run=true", "trainer.num_sanity_val_steps=1", "views=[full]"],
        ["trainer.limit_train_batches=2", "trainer.limit_val_batches=1", "data.store=jpeg", "views=[ten_crop]"],
        ["trainer.limit_val_batches=0", "data.store=files", "spp.bins=caffe", "sampler.sizes=[80]"],
    ],
    ids=lambda overrides: overrides[0],
)
def test_other_settings_train_and_score_every_image(photos, tmp_path, overrides):
    train(
        photos,
        tmp_path,
        *overrides,
        model=[*TINY_ZF, "recipe.optimizer=sgd"] if "model=" in overrides[0] else WITH_DROPOUT,
    )
    assert {view["images"] for view in load_metrics(tmp_path)["views"].values()} == {21}
    assert (tmp_path / "last.ckpt").exists() and (tmp_path / "best.ckpt").exists()


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_efficientnet", "test_vit"])
def test_timm_families_train_at_both_sizes_and_score_full_images(photos, tmp_path, name):
    model = ["model=timm", f"model.name={name}", "model.pretrained=false", "logger=csv"]
    run_command("train", *SMALL, *model, "trainer.max_epochs=2", f"data.root={photos}", f"output_dir={tmp_path}")
    first, second = load_metrics(tmp_path)["epochs"]
    assert (first["size"], second["size"]) == (48, 64) and second["loss"] < first["loss"]
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["recipe"]["name"] == "fast"


def test_pretrained_weights_get_the_finetune_recipe_and_keep_their_statistics(photos, tmp_path, monkeypatch):
    create, pretrained_arguments = timm.create_model, []
    monkeypatch.setattr(
        timm, "create_model", lambda name, pretrained, **o: pretrained_arguments.append(pretrained) or create(name, **o)
    )
    model = ["model=timm", "model.name=test_resnet", "logger=csv", "recipe.lr=2e-4"]
    assert "model=pretrained" not in run_command(
        "train", *SMALL, *model, f"data.root={photos}", f"output_dir={tmp_path}"
    )
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert all(pretrained_arguments) and (config["recipe"]["name"], config["recipe"]["lr"]) == ("finetune", 2e-4)
    assert config["sampler"]["keep_aspect"]
    assert not torch.load(tmp_path / "last.ckpt")["state_dict"]["backbone.model.bn1.running_mean"].any()


def test_a_class_of_three_in_a_hundred_is_learned(tmp_path):
    make_classes(tmp_path / "data/train", {"darkgrey": 97, "rosybrown": 3}, shapes=[(60, 60)])
    make_classes(tmp_path / "data/val", {"darkgrey": 32, "rosybrown": 4}, shapes=[(60, 60)])
    train(tmp_path / "data", tmp_path / "run", "trainer.max_epochs=4")
    metrics = load_metrics(tmp_path / "run")
    assert metrics["majority_baseline"] == {"class": "darkgrey", "top1": 32 / 36, "mean_per_class": 0.5}
    assert metrics["views"]["full"]["mean_per_class"] > 0.9


def test_best_weights_are_those_of_the_best_epoch_and_the_test_split_selects_nothing(photos, tmp_path):
    root = tmp_path / "data"
    shutil.copytree(photos, root)
    shutil.copytree(root / "val", root / "test")
    for old, new in (("red", "x"), ("blue", "red"), ("x", "blue")):  # validation now gets worse with training
        (root / "val" / old).rename(root / "val" / new)
    shutil.rmtree(root / "val/green")
    train(root, tmp_path / "run", "trainer.max_epochs=3", "recipe.warmup=0.9", "recipe.lr=0.002", model=TINY_ZF)
    metrics = load_metrics(tmp_path / "run")
    scores = [epoch["views"]["full"]["mean_per_class"] for epoch in metrics["epochs"]]
    assert metrics["best"]["views"]["full"]["mean_per_class"] == max(scores) > scores[-1] == metrics["score"]
    for name, split, expected in (("best", "val", metrics["best"]), ("last", "test", metrics["test"])):
        options = [f"checkpoint={tmp_path}/run/{name}.ckpt", f"data.root={root}", f"data.split={split}", "logger=csv"]
        run_command("eval", *options, f"output_dir={tmp_path / name}")
        assert load_metrics(tmp_path / name)["views"] == expected["views"]


def test_special_characters_in_paths_work_and_read_only_data_is_untouched(tmp_path):
    root = make_classes(tmp_path / "照片 (1), [a]=b's ${x}", {"blue": 5, '<b>é, "x"': 5})
    (root / "blue/0.png").rename(
        root / "blue" / os.fsdecode(b"caf\xe9.png" if sys.platform == "linux" else b"cafe.png")
    )
    (root / "blue/broken.jpg").touch()
    for path in root.rglob("*"):
        path.chmod(stat.S_IRUSR | stat.S_IXUSR)
    before = {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]}
    train(root, tmp_path / "out (2), x=1")
    assert {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]} == before
    assert load_metrics(tmp_path / "out (2), x=1")["skipped"] == [
        {"path": str(root / "blue/broken.jpg"), "reason": "the file is empty"}
    ]
    assert '<b>é, "x"' not in (tmp_path / "out (2), x=1/report.html").read_text(encoding="utf-8")


def test_tiny_images_and_panoramas_train(tmp_path):
    root = make_classes(tmp_path / "data", {"blue": 10, "red": 10}, shapes=[(1, 1), (3, 900), (700, 20), (2, 3)])
    train(root, tmp_path / "run", "views=[center,full,multi_view]", "data.val_fraction=0.5")
    assert load_metrics(tmp_path / "run")["skipped"] == []


def test_the_seed_determines_the_weights(photos, tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        train(photos, tmp_path / name, f"seed={seed}", "trainer.deterministic=true")
    assert_same_weights(tmp_path / "a/last.ckpt", tmp_path / "b/last.ckpt")
    with pytest.raises(AssertionError):
        assert_same_weights(tmp_path / "a/last.ckpt", tmp_path / "c/last.ckpt")


def test_nan_stops_the_run_and_is_never_saved(photos, tmp_path):
    arguments = ["recipe.optimizer=sgd", "recipe.lr=1e30", "recipe.head_lr=1e30", "save_every=0"]
    message = run_expecting_error("train", *WITH_DROPOUT, f"data.root={photos}", f"output_dir={tmp_path}", *arguments)
    assert "NaN" in message and "recipe.lr" in message
    assert not (tmp_path / "metrics.json").exists()
    assert all(x.isfinite().all() for x in torch.load(tmp_path / "last.ckpt")["state_dict"].values())


@pytest.mark.parametrize(
    "step",
    [lambda *_: torch.empty(2**60, dtype=torch.uint8), Mock(side_effect=RuntimeError("MPS backend out of memory"))],
    ids=["cpu", "mps"],
)
def test_running_out_of_memory_names_the_key(photos, tmp_path, monkeypatch, step):
    monkeypatch.setattr(SPPNet, "forward_features", step)
    assert "Lower data.batch_size" in run_expecting_error(
        "train", *WITH_DROPOUT, f"data.root={photos}", f"output_dir={tmp_path}"
    )


def test_a_sweep_releases_each_run_before_the_next(photos, tmp_path, monkeypatch):
    runs, live_counts, start = [], [], ClassificationModule.on_train_start

    def record_call(self):
        live_counts.append(sum(run() is not None for run in runs))
        runs.append(weakref.ref(self.network))
        start(self)

    monkeypatch.setattr(ClassificationModule, "on_train_start", record_call)
    train(photos, tmp_path, "seed=0,1", "trainer.max_steps=1", "-m")
    assert live_counts == [0, 0]
