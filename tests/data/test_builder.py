import shutil
import unicodedata

import cv2
import numpy as np
import pytest

from sppcls.errors import UserError
from sppcls.reporting.terminal import describe_data
from tests.helpers import build_test_dataset, make_classes

TWO_CLASSES = {"blue": 6, "red": 6}


def get_file_labels(split):
    return {sample.file: sample.annotations[0].label for sample in split.samples}


def test_hidden_and_system_files_are_ignored_and_nesting_and_links_are_followed(root, tmp_path):
    make_classes(root, TWO_CLASSES)
    for ignored in (".ipynb_checkpoints", "__MACOSX", "red/.cache"):
        make_classes(root / ignored, {"red": 1})
    for ignored in ("README.txt", "red/notes.md", "red/Thumbs.db", "red/._0.png", "red/.DS_Store"):
        (root / ignored).write_text("text")
    elsewhere = make_classes(tmp_path / "elsewhere", {"green": 2, "a, [b]=é": 2})
    (root / "green").symlink_to(elsewhere / "green")
    shutil.move(elsewhere / "a, [b]=é", root / "red")
    (root / "red/0.png").rename(root / "red/no extension")
    for link, target in (("red/up", root), ("red/self", root / "red"), ("loop", root), ("green/back", root)):
        (root / link).symlink_to(target)
    (root / "red/ring").symlink_to(root / "red/ring")
    data = build_test_dataset(root)
    actual = get_file_labels(data.train) | get_file_labels(data.scored)
    assert (data.classes, len(actual), data.summarize()["skipped"]) == (["blue", "green", "red"], 16, [])
    assert actual["red/a, [b]=é/0.png"] == actual["red/no extension"] == "red"


def test_classes_are_matched_by_name_and_one_missing_from_validation_is_reported(root):
    make_classes(root / "Train", {"blue": 2, "café": 2, "red": 2})
    make_classes(root / "valid", {unicodedata.normalize("NFD", "café"): 1, "red": 1})
    data = build_test_dataset(root)
    assert list(get_file_labels(data.scored).values()) == ["café", "red"]
    assert data.summarize()["classes_without_validation"] == ["blue"]
    assert "no validation images, so they cannot be validated: blue" in " ".join(describe_data(data.summarize()))


def test_a_class_may_be_called_train(root):
    assert build_test_dataset(make_classes(root, {"bus": 4, "train": 4})).classes == ["bus", "train"]


def test_an_unlabeled_test_directory_is_left_for_predict(root):
    make_classes(root / "train", TWO_CLASSES)
    make_classes(root, {"test": 2})
    data = build_test_dataset(root)
    assert data.test is None and "has no label" in data.skipped["test/0.png"]


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ({}, "does not exist"),
        ({"": {"red": 3}}, "single class, red"),
        ({"": {**TWO_CLASSES, "green": 0}}, "hold no images: green"),
        ({"set": TWO_CLASSES}, r"set data.root=.*set\b"),
        ({"fold1": TWO_CLASSES, "fold2": TWO_CLASSES}, "could be splits or classes.*data.splits"),
        ({"set/train": TWO_CLASSES, "set/val": TWO_CLASSES, "": {"other": 1}}, r"holds splits.*data.root=.*set\b"),
        ({"..": {"data": 3}}, "no class directories.*one level up"),
        ({"train": TWO_CLASSES, "": {"val": 3}}, "val holds images but no class directories"),
        ({"train": TWO_CLASSES, "val": {"Red": 1}}, "does not know: Red"),
        ({"train": TWO_CLASSES, "val": TWO_CLASSES, "valid": TWO_CLASSES}, "could be the val split"),
        ({"val": TWO_CLASSES, "test": TWO_CLASSES}, "no train split"),
        ({"train": TWO_CLASSES, "dev": TWO_CLASSES}, "could be a split, or a class.*data.splits"),
    ],
)
def test_a_wrong_layout_is_explained_before_any_decoding(root, directories, message):
    for name, counts in directories.items():
        make_classes((root / name).resolve(), counts)
    with pytest.raises(UserError, match=message):
        build_test_dataset(root)
    assert not (root.parent / "cache").exists()


def test_bad_files_are_skipped_and_reported_until_too_many_fail(root):
    make_classes(root, {"blue": 12, "red": 12})
    (root / "red/empty.jpg").touch()
    (root / "red/scan.dcm").write_bytes(b"scan")
    (root / "red/gone.png").symlink_to(root / "nowhere")
    shutil.copy(root / "red/0.png", root / "stray.png")
    skipped = {entry["path"] for entry in build_test_dataset(root).summarize()["skipped"]}
    assert skipped == {str(root / name) for name in ("red/empty.jpg", "red/scan.dcm", "red/gone.png", "stray.png")}
    assert all(path in " ".join(describe_data(build_test_dataset(root).summarize())) for path in skipped)
    for i in range(4):
        (root / f"blue/{i}.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"8 of 28 images cannot be used.*empty.*data.max_skipped"):
        build_test_dataset(root)


def test_losing_most_of_one_class_stops_the_run(root):
    make_classes(root, {"blue": 30, "red": 3})
    for i in range(2):
        (root / f"red/{i}.png").write_bytes(b"")
    with pytest.raises(UserError, match="most images of red"):
        build_test_dataset(root)


def test_sixteen_bit_files_share_one_white_level(root):
    for name, level in (("bright", 4000), ("dark", 200)):
        (root / name).mkdir(parents=True)
        for i in range(3):
            cv2.imwrite(str(root / name / f"{i}.png"), np.full((8, 8 + i), level, np.uint16))
    for _ in range(2):  # built, then reused
        data = build_test_dataset(root)
        assert data.pixel_range.integers == (0, 4095)
        assert [data.train.image_cache.read_cached(row).max() for row in range(6)] == [249] * 3 + [12] * 3


def test_a_group_pattern_that_matches_nothing_is_rejected(root):
    with pytest.raises(UserError, match=r"data.group=patient matches no path"):
        build_test_dataset(make_classes(root, TWO_CLASSES), group="patient")
