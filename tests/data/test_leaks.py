"""Only proof excludes an image: identical pixels, or a pixel-level match with the same annotations."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from sppcls.data.quality.pixel_check import is_edited_duplicate
from sppcls.errors import UserError
from tests.data.helpers import EDITS, compress_jpeg, draw_scene
from tests.helpers import TINY_RESNET, build_test_dataset, get_labels, load_metrics, run_command, save_image


def add_mark(image, x, y, size=4):
    """Return `image` with a square that differs from its surroundings by 70 gray levels."""
    pixels = np.array(image).astype(int)
    patch = pixels[y : y + size, x : x + size]
    patch += 70 if patch.mean() < 128 else -70
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def add_noise(image, seed):
    noise = np.random.default_rng(seed).normal(0, 2, (image.height, image.width, 1))
    return Image.fromarray((image + noise).clip(0, 255).astype(np.uint8))


def write_scenes(root, count=12):
    """Write distinct training and validation images of the classes a and b."""
    for seed in range(count + 4):
        save_image(draw_scene(seed), root / ("train" if seed < count else "val") / "ab"[seed % 2] / f"{seed}.png")
    return root


def test_each_edit_of_a_training_image_is_excluded_from_validation(root):
    write_scenes(root, 2 * len(EDITS))
    for index, (name, edit) in enumerate(EDITS.items()):
        save_image(edit(draw_scene(2 * index)), root / f"val/a/{name}.png")
    data = build_test_dataset(root, short_side=96, max_skipped=1)
    assert sorted(data.duplicates) == sorted((f"train/a/{2 * i}.png", f"val/a/{x}.png") for i, x in enumerate(EDITS))


@pytest.mark.parametrize("position", [(0, 0), (124, 40), (50, 92), (60, 40)])
def test_a_small_mark_anywhere_makes_a_different_image(position):
    original = np.asarray(draw_scene(0))
    assert is_edited_duplicate(original, np.asarray(compress_jpeg(draw_scene(0), 90)))
    assert not is_edited_duplicate(original, np.asarray(compress_jpeg(add_mark(draw_scene(0), *position), 90)))


def test_parts_with_one_layout_and_different_faint_textures_are_different():
    def draw_part(seed):
        texture = Image.fromarray(np.random.default_rng(seed).normal(0, 3, (20, 20)).astype(np.float32))
        pixels = 150 + np.asarray(texture.resize((120, 120), Image.BICUBIC))
        pixels[:, 30:34] = pixels[:, 86:90] = pixels[:4] = 30
        return Image.fromarray(pixels.astype(np.uint8)).convert("RGB")

    assert is_edited_duplicate(np.asarray(draw_part(0)), np.asarray(compress_jpeg(draw_part(0), 90)))
    assert not is_edited_duplicate(np.asarray(draw_part(0)), np.asarray(draw_part(1)))


def test_a_similar_image_with_the_same_label_and_a_mark_at_the_border_is_scored(root):
    save_image(add_mark(draw_scene(0), 0, 30), write_scenes(root) / "val/a/chipped.png")
    data = build_test_dataset(root, short_side=96)
    assert not data.skipped and data.similar_to == {"val/a/chipped.png": "train/a/0.png"}


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.integers(0, 15), st.integers(0, 127), st.integers(0, 95)), min_size=1, max_size=12, unique=True
    ),
    st.integers(1, 6),
    st.sampled_from(["train", "val", None]),
)
def test_a_marked_copy_with_another_label_never_excludes_an_image(marks, size, split):
    with tempfile.TemporaryDirectory() as directory:
        root = write_scenes(Path(directory, "data"))
        for index, (seed, x, y) in enumerate(marks):
            save_image(
                add_mark(draw_scene(seed), x, y, size),
                root / (split or "train") / "ba"[seed % 2] / f"marked{index}.png",
            )
        data = build_test_dataset(root if split else root / "train")
        assert (data.task, data.skipped) == ("single_label", {})


def test_a_mark_that_downscaling_erases_is_not_a_conflict(root):
    large = draw_scene(0, (1024, 768))
    save_image(large, write_scenes(root) / "train/a/0.png")
    large.putpixel((500, 300), tuple(value + 9 for value in large.getpixel((500, 300))))
    save_image(large, root / "train/b/marked.png")
    data = build_test_dataset(root)
    assert (
        np.array_equal(data.train.read_full(0, 32), data.train.read_full(len(data.train) - 1, 32)) and not data.skipped
    )


def write_fixed_cameras(root):
    """Four sites, whose frames differ by noise. Every third frame has a small object."""
    for site in range(4):
        for frame in range(9):
            image, label = draw_scene(site), "empty" if frame % 3 else "object"
            image = image if frame % 3 else add_mark(image, 20 + 9 * frame, 40)
            save_image(
                add_noise(image, [site, frame]),
                root / ("train" if frame < 6 else "val") / label / f"{site}_{frame}.png",
            )
    return root


def test_where_similar_images_often_differ_in_label_only_identical_images_are_excluded(root):
    shutil.copy(write_fixed_cameras(root) / "train/empty/0_1.png", root / "val/empty/again.png")
    assert list(build_test_dataset(root, short_side=96).skipped) == ["val/empty/again.png"]


def test_one_mislabeled_duplicate_does_not_switch_off_the_search(root):
    save_image(compress_jpeg(draw_scene(0)), write_scenes(root) / "val/b/mislabeled.png")
    save_image(compress_jpeg(draw_scene(2)), root / "val/a/leak.png")
    assert list(build_test_dataset(root, short_side=96).skipped) == ["val/a/leak.png"]


def test_a_single_scene_can_be_split(root):
    for frame in range(30):
        image = draw_scene(0) if frame % 3 else add_mark(draw_scene(0), 0, 3 * frame)
        save_image(add_noise(image, frame), root / ("good" if frame % 3 else "chipped") / f"{frame}.png")
    data = build_test_dataset(root, short_side=96)
    assert not data.skipped and data.summarize()["classes_without_validation"] == []


def test_boxes_must_match_under_the_edit(root):
    def write_frame(split, name, image, x):
        save_image(image, root / f"images/{split}/{name}.png")
        (root / "labels" / split).mkdir(parents=True, exist_ok=True)
        (root / f"labels/{split}/{name}.txt").write_text(f"0 {x} 0.5 0.1 0.1")

    for seed in range(10):
        write_frame("train" if seed < 8 else "val", seed, draw_scene(seed), 0.1)
    write_frame("val", "mirrored", ImageOps.mirror(draw_scene(0)), 0.9)
    write_frame("val", "moved", compress_jpeg(draw_scene(1)), 0.45)
    (root / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [thing]")
    assert list(build_test_dataset(root, "fit", 64, boxes=True).skipped) == ["images/val/mirrored.png"]


def test_every_exclusion_counts_against_the_limits(root):
    write_scenes(root, 20)
    for seed in (0, 2):
        shutil.copy(root / f"train/a/{seed}.png", root / "val/a")
    assert len(build_test_dataset(root).skipped) == 2
    with pytest.raises(UserError, match=r"2 of 26 images.*data.screen=false.*data.max_skipped=0.05"):
        build_test_dataset(root, max_skipped=0.05)
    save_image(draw_scene(1), root / "train/rare/0.png")
    with pytest.raises(UserError, match=r"all images of rare.*identical to train/b/1.png.*data.screen=false"):
        build_test_dataset(root, max_skipped=1)


def test_the_task_key_decides_whether_conflicting_labels_merge(root):
    save_image(draw_scene(1), write_scenes(root) / "train/a/both.png")
    assert get_labels(build_test_dataset(root, task="multi_label"))["train/a/both.png"] == ["a", "b"]
    for seed in (3, 5):
        save_image(draw_scene(seed), root / f"train/a/both{seed}.png")
    assert build_test_dataset(root / "train").task == "multi_label"
    assert len(build_test_dataset(root / "train", task="single_label", max_skipped=1).skipped) == 6


def test_eval_compares_pixels_through_the_file_beside_the_checkpoint(root, tmp_path):
    def count_excluded(checkpoint, name):
        run_command(
            "eval",
            f"checkpoint={checkpoint}",
            f"data.root={tmp_path}/new",
            f"output_dir={tmp_path / name}",
            "logger=csv",
        )
        return sorted(Path(entry["path"]).stem for entry in load_metrics(tmp_path / name)["skipped"])

    run_command("train", *TINY_RESNET, f"data.root={write_scenes(root)}", f"output_dir={tmp_path}/run")
    assert not any("signatures" in torch.load(tmp_path / "run" / name) for name in ("best.ckpt", "last.ckpt"))
    chipped = draw_scene(4)
    ImageDraw.Draw(chipped).rectangle((0, 30, 3, 50), "black")
    for name, image in {"same": draw_scene(0), "mirrored": ImageOps.mirror(draw_scene(2)), "chipped": chipped}.items():
        save_image(image, tmp_path / f"new/a/{name}.png")
    save_image(draw_scene(99), tmp_path / "new/b/unrelated.png")
    assert count_excluded(tmp_path / "run/best.ckpt", "beside") == ["mirrored", "same"]
    assert count_excluded(shutil.copy(tmp_path / "run/best.ckpt", tmp_path), "alone") == ["same"]
