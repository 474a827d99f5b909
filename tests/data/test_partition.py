"""Duplicates and conflicting labels: what is excluded, and what is not."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from sppcls.errors import UserError
from tests.data.helpers import count_images, make_mask
from tests.helpers import build_test_dataset, draw_shape_image, get_labels, make_shape_classes, save_image

EDITS = [
    lambda image: image.resize((80, 80)),
    ImageOps.mirror,
    lambda image: ImageEnhance.Brightness(image).enhance(1.1).rotate(4),
]


@pytest.mark.parametrize("options", [{}, {"folds": 3, "fold": 1}])
def test_duplicates_under_any_name_stay_on_one_side(root, options):
    for index in range(30):
        for edit, copy in enumerate([draw_shape_image(index), *(edit(draw_shape_image(index)) for edit in EDITS)]):
            save_image(copy, root / "ab"[index % 2] / f"{(4 * index + edit) * 37 % 120}.jpg")
    data = build_test_dataset(root, short_side=96, **options)
    train, val = (
        {int(Path(file).stem) * 13 % 120 // 4 for file in get_labels(data, name)} for name in ("train", "val")
    )
    assert 2 <= len(val) <= 12 and not train & val and not data.skipped


def test_scored_duplicates_of_training_images_are_reported_and_excluded(root):
    make_shape_classes(root / "train")
    make_shape_classes(root / "val", 3)
    make_shape_classes(root / "test", 2, ["disc"])
    shutil.copy(root / "train/disc/disc0.jpg", root / "test/disc/exact.jpg")
    for index, edit in enumerate(EDITS):
        save_image(edit(Image.open(root / f"train/disc/disc{index}.jpg")), root / f"val/disc/{index}.bmp")
    data = build_test_dataset(root, short_side=96)
    assert count_images(data) == {"train": 12, "val": 6, "test": 2} and len(data.summarize()["duplicates"]) == 4
    assert (
        data.skipped["val/disc/2.bmp"]
        == "it duplicates the training image train/disc/disc2.jpg (data.screen=false keeps it)"
    )
    assert data.summarize()["classes_without_test"] == ["square"]
    assert count_images(build_test_dataset(root, screen=False)) == {"train": 12, "val": 9, "test": 3}


def test_a_validation_directory_of_nothing_but_training_images_is_replaced(root):
    shutil.copytree(make_shape_classes(root / "train"), root / "val")
    with pytest.raises(UserError, match=r"val split.*12 of 12 images.*duplicates the training.*data.max_skipped"):
        build_test_dataset(root)
    data = build_test_dataset(root, max_skipped=1)
    assert len(data.skipped) == len(data.train) + len(data.scored) == 12


def test_a_group_that_is_trained_on_is_not_scored(root):
    make_shape_classes(root / "train", 3), make_shape_classes(root / "val", 5)
    assert sorted(get_labels(build_test_dataset(root, group=r"\d", max_skipped=1), "val")) == [
        f"val/{x}/{x}{n}.jpg" for x in ("disc", "square") for n in "34"
    ]


def test_rare_label_conflicts_are_excluded_and_frequent_ones_become_multi_label(root):
    make_shape_classes(root, 10)
    save_image(Image.open(root / "disc/disc0.jpg"), root / "square/again.png")
    data = build_test_dataset(root)
    assert (data.task, set(data.skipped)) == ("single_label", {"disc/disc0.jpg", "square/again.png"})
    for index in range(1, 7):
        shutil.copy(root / f"disc/disc{index}.jpg", root / "square")
    data = build_test_dataset(root)
    assert (data.task, len(get_labels(data)), get_labels(data)["disc/disc3.jpg"]) == (
        "multi_label",
        20,
        ["disc", "square"],
    )


def test_a_slight_edit_may_be_the_class(root):
    for index in range(10):
        save_image(draw_shape_image(index), root / f"sharp/{index}.png")
        save_image(draw_shape_image(index).filter(ImageFilter.GaussianBlur(0.6)), root / f"soft/{index}.png")
    data = build_test_dataset(root, short_side=96)
    assert (data.task, data.skipped) == ("single_label", {})
    assert len({Path(file).name for file in get_labels(data, "val")}) == len(data.scored) / 2


def test_a_set_shares_one_pixel_range_from_its_training_images(root):
    for split, top in (("train", 200), ("val", 4000)):
        for index, name in enumerate(["a", "b"] * 3):
            values = 29_500 + np.asarray(draw_shape_image(f"{split}{index}").convert("L"), float) * top / 255
            save_image(Image.fromarray(values.astype(np.uint16)), root / split / name / f"{index}.png")
    data = build_test_dataset(root, short_side=96)
    assert (
        data.pixel_range.integers == pytest.approx((29_500, 29_700), abs=12)
        and np.ptp(data.train.read_full(0, 96)) > 200
    )


DIRECTORIES = [
    "",
    "disc/",
    "disc/deep/",
    "square/",
    "output/disc/",
    "output/square/",
    "train/disc/",
    "val/disc/",
    "val/",
    "test/x/",
    "more/",
]


@settings(max_examples=30)
@given(
    st.sampled_from(["", "train/"]),
    st.lists(st.tuples(st.sampled_from(DIRECTORIES), st.sampled_from(["new", "copy", "mask", "broken"])), max_size=6),
    st.sampled_from(["train", "fit", "pool"]),
    st.booleans(),
)
def test_every_image_under_the_root_is_used_or_reported(base, extras, purpose, with_table):
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory, "data")
        make_shape_classes(root / base, 5)
        if base:
            make_shape_classes(root / "val", 2)
        if with_table:
            (root / "labels.csv").write_text(
                "".join(f"{p.relative_to(root)},{p.parent.name}\n" for p in sorted(root.rglob("*[0-3].jpg")))
            )
        for index, (directory, kind) in enumerate(extras):
            path = save_image(
                make_mask(index) if kind == "mask" else draw_shape_image(index), root / directory / f"disc{index}_m.png"
            )
            if kind in ("copy", "broken"):
                path.write_bytes((root / base / "disc/disc0.jpg").read_bytes() * (kind == "copy"))
        try:
            data = build_test_dataset(root, purpose, max_skipped=0.9)
        except UserError:  # an ambiguous layout is rejected as a whole
            assert extras
            return
        used = [sample.file for split in data.splits.values() for sample in split.samples]
        images = [path.relative_to(root).as_posix() for path in root.rglob("*.*g")]
        assert sorted([*used, *data.skipped]) == sorted(images)


def test_the_test_split_changes_neither_the_task_nor_the_other_splits(root):
    make_shape_classes(root / "train")
    for index in range(8):
        save_image(draw_shape_image(f"own {index}"), root / f"val/disc/{index}.png")
        save_image(draw_shape_image(f"own {index}"), root / f"test/square/{index}.png")
    shutil.copy(root / "train/disc/disc0.jpg", root / "test/square/leak.jpg")
    data = build_test_dataset(root)
    assert (data.task, count_images(data)) == ("single_label", {"train": 12, "val": 8, "test": 8})
    assert list(data.skipped) == ["test/square/leak.jpg"]
