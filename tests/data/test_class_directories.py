"""Directory layouts: splits, wrappers, masks, a tool's output, and labels in paths."""

import re
import shlex

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from PIL import Image, ImageFilter, ImageOps

from sppcls.data import annotations
from sppcls.data.annotations import masks
from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.options import DataOptions
from sppcls.errors import UserError
from tests.data.helpers import count_images, create_empty_files, get_classes, get_split_labels, make_mask, read_labels
from tests.detection.synthetic import format_voc_xml
from tests.helpers import build_test_dataset, draw_shape_image, get_labels, make_shape_classes, save_image


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/TrainData", "archive/TestData"),
        ("download/set/v1/train", "download/set/v1/test"),
        ("1. Train/images", "3. Test/images"),
    ],
)
def test_splits_are_known_by_their_words_and_shape(root, train, test):
    make_shape_classes(root / train), make_shape_classes(root / test, 2)
    data = build_test_dataset(root)
    assert data.classes == ["disc", "square"] and not data.skipped
    assert sorted(get_labels(data, "test")) == sorted(
        p.relative_to(root).as_posix() for p in (root / test).rglob("*.jpg")
    )


def test_class_names_may_contain_split_words_and_options_resolve_ambiguity(root):
    assert (
        len(build_test_dataset(make_shape_classes(root / "a", 3, ["freight_train", "test_tube", "valid"])).classes) == 3
    )
    make_shape_classes(root / "b/2023"), make_shape_classes(root / "b/2024", 2)
    assert count_images(build_test_dataset(root / "b", splits={"train": "2023", "val": "2024"})) == {
        "train": 12,
        "val": 4,
    }
    assert build_test_dataset(root / "b", splits={}).classes == ["2023", "2024"]


def test_directories_beside_the_splits_are_reported(root):
    make_shape_classes(root / "train"), make_shape_classes(root / "val", 2)
    for directory in ("train2", "holdout"):
        make_shape_classes(root / directory, 1)
    save_image(draw_shape_image(0), root / "test/unknown/0.jpg")
    data = build_test_dataset(root)
    assert (data.classes, count_images(data), len(data.skipped)) == (["disc", "square"], {"train": 12, "val": 4}, 5)


@pytest.mark.parametrize(
    ("photograph", "mask_path"),
    [
        ("{c}/{n} (1).png", "{c}/{n} (1)_mask.png"),
        ("{c}/{n}.jpg", "{c}/{n}.png"),
        ("{c}/x{n}.jpg", "{c}/GT_x{n}.bmp"),
        ("{c}/images/{n}.png", "{c}/Segmented/{n}.png"),
        ("{c}/{n}_img.png", "{c}/{n}_lab.png"),
        ("{c}/{n}.png", "{c}/gt/{n}.png"),
        ("{c}/images/{n}.png", "{c}/outlines/{n}.png"),
        ("images/{c}/{n}.jpg", "masks/{c}/{n}.png"),
    ],
)
def test_masks_are_excluded_under_any_name(root, photograph, mask_path):
    cases = [{"c": name, "n": f"{number}"} for name in ("disc", "square") for number in range(4)]
    for case in cases:
        save_image(draw_shape_image(case["n"], case["c"]), root / photograph.format(**case))
        save_image(make_mask(case), root / mask_path.format(**case))
    data = build_test_dataset(root)
    assert set(get_labels(data)) == {photograph.format(**case) for case in cases}
    assert set(data.skipped.values()) == {"it is the mask of another image; data.screen=false keeps it"}


def test_paired_photographs_and_a_set_of_silhouettes_are_not_masks(root):
    for number in range(4):
        for suffix in ("", "_b"):
            save_image(draw_shape_image(f"{number}{suffix}"), root / f"photo/{number}{suffix}.png")
            save_image(make_mask(f"m{number}{suffix}"), root / f"drawing/{number}{suffix}.png")
    assert not build_test_dataset(root).skipped


def read_remedies(root, message):
    """Return the listing under each data.label_pattern that the error for `root`, which matches `message`, suggests."""
    with pytest.raises(UserError, match=message) as error:
        read_labels(root)
    arguments = [shlex.split(format_csv)[0] for format_csv in re.findall("'data.label_pattern=.*?'", str(error.value))]
    return [
        read_labels(root, label_pattern=item.value()) for item in OverridesParser.create().parse_overrides(arguments)
    ]


def test_a_class_of_drawings_numbered_like_the_photographs_is_kept(root):
    for number in range(4):
        for name, image in (("photo", draw_shape_image(number)), ("chart", make_mask(f"m{number}"))):
            save_image(image, root / f"directories/train/{name}/{number}.png")
            save_image(image, root / f"flat/{name}_{number}.png")
    for manifest in (read_labels(root / "directories"), read_labels(root / "flat", label_pattern="(.+)_")):
        assert get_classes(manifest) == ["chart", "photo"] and not manifest.ignored


def test_each_mask_is_checked_on_its_pixels_and_its_dimensions(root):
    for number in range(12):
        save_image(draw_shape_image(number), root / f"a/{number}.png")
        save_image(make_mask(number), root / f"a/{number}_mask.png")
    save_image(draw_shape_image("a photograph"), root / "a/3_mask.png")
    save_image(make_mask(4).resize((50, 60), Image.NEAREST), root / "a/4_mask.png")
    feathered = Image.new("L", (96, 96))
    feathered.paste(255, (40, 40, 54, 54))
    save_image(feathered.filter(ImageFilter.BoxBlur(1)), root / "a/5_mask.png")
    assert set(read_labels(root).ignored) == {f"a/{number}_mask.png" for number in range(12) if number not in (3, 4)}
    assert not read_labels(root, screen=False).ignored


def test_a_mask_directory_beside_the_classes_is_not_a_class(root):
    for number in range(5):
        save_image(draw_shape_image(number), root / f"ok/{number}.png")
        save_image(draw_shape_image(number, "square"), root / f"bad/{number}.png")
        save_image(make_mask(number), root / f"masks/{number}.png")
    assert get_classes(read_labels(root)) == ["bad", "ok"]
    save_image(make_mask(9), root / "masks/orphan.png")
    excluded, _ = read_remedies(root, "holds masks, and other images such as masks/orphan.png")
    assert get_classes(excluded) == ["bad", "ok"]


def test_a_name_without_a_suffix_means_the_photograph_and_not_its_mask(root):
    for number in range(4):
        save_image(draw_shape_image(number), root / f"images/n{number}.jpg")
        save_image(make_mask(number), root / f"annotations/maps/n{number}.png")
    manifest = read_labels(root, "n0 a\nn1 a\nn2 b\nn3 b\n", "annotations/list.txt")
    assert list(get_split_labels(manifest)["all"]) == [f"images/n{number}.jpg" for number in range(4)]


def test_a_tools_output_is_excluded_only_where_it_shows_the_images_beside_it(root):
    for path in list(make_shape_classes(root, 3).glob("*/*")):
        save_image(ImageOps.mirror(Image.open(path)), root / "more" / path.parent.name / f"aug_{path.stem}_1.png")
    manifest = read_labels(root)
    assert get_classes(manifest) == ["disc", "square"] and len(manifest.ignored) == 6
    assert all("data.screen=false" in reason for reason in manifest.ignored.values())
    for number, path in enumerate(sorted(root.glob("more/*/*"))):
        save_image(draw_shape_image(number, "left"), path)
    excluded, kept = read_remedies(root, "repeats the classes disc, square")
    assert (get_classes(excluded), get_classes(kept)) == (["disc", "square"], ["disc", "more", "square"])


def test_sessions_numbered_like_the_classes_are_not_tools_output(root):
    create_empty_files(
        root, *(f"{label}/{session}/0.png" for label in range(5) for session in (1, 2, 3)[: 3 - label // 4])
    )
    assert get_classes(read_labels(root)) == list("01234")


def test_unlabeled_and_structural_directories_are_not_classes(root):
    create_empty_files(root, "cat/0.png", "unknown/0.png", "Unlabelled/0.png")
    assert (
        get_classes(read_labels(root)) == ["cat", "unknown"] and len(get_classes(read_labels(root, screen=False))) == 3
    )
    create_empty_files(root, "annotations/0.png")
    assert "annotations" not in get_classes(read_remedies(root, "may not be a class")[0])


def test_an_alphabetical_index_is_ambiguous_and_classes_of_one_letter_are_not(root):
    create_empty_files(root / "index/images", "a/ant/0.png", "a/ape/old/0.png", "b/bee/0.png")
    leaves, letters = read_remedies(root / "index", "ambiguous")
    assert (get_classes(leaves), get_classes(letters)) == (["ant", "ape/old", "bee"], ["a", "b"])
    create_empty_files(root / "letters", "a/a_1/0.png", "a/a_2/0.png", "b/b_1/0.png")
    assert get_classes(read_labels(root / "letters")) == ["a", "b"]


def test_directories_that_hold_splits_are_not_classes_unless_a_pattern_says_so(root):
    create_empty_files(
        root / "parts", *(f"{part}/{path}/0.png" for part in "xy" for path in ("train/ok", "test/ok", "test/bent"))
    )
    with pytest.raises(UserError, match="only the class ok"):
        read_labels(root / "parts")
    create_empty_files(
        root / "pets", *(f"{name}/{split}/0.png" for name in ("cat", "dog") for split in ("train", "test"))
    )
    (manifest,) = read_remedies(root / "pets", "holds splits")
    assert get_split_labels(manifest)["test"] == {"cat/test/0.png": ["cat"], "dog/test/0.png": ["dog"]}


def test_labels_in_file_names(root):
    create_empty_files(
        root, *(f"train_images/{name}_{i}.jpg" for name in ("ox", "test_tube") for i in (1, 20)), "test_images/10.jpg"
    )
    (root / "sample_submission.csv").write_text("id,label\n10,0.5\n")
    (manifest,) = read_remedies(root, "no class directories")
    assert (list(manifest.splits), get_classes(manifest)) == (["train"], ["ox", "test_tube"])
    assert read_labels(root, label_pattern="(ox|tube)", task="multi_label").kind == "multi_label"
    for pattern, message in (("ox", "no group"), ("(", "not a regular expression"), ("(yak)", "matches no path")):
        with pytest.raises(UserError, match=message):
            read_labels(root, label_pattern=pattern)


@pytest.mark.parametrize(("directory", "is_detection"), [("{}", False), ("images/{}", False), ("camera_{}", True)])
def test_directories_beside_boxes_are_classes_if_the_boxes_agree(root, directory, is_detection):
    for name in ("red", "blue"):
        create_empty_files(root, f"{directory.format(name)}/{name}.png")
        (root / directory.format(name) / f"{name}.xml").write_text(format_voc_xml([(name, [1, 1, 9, 9])]))
    assert annotations.is_for_detection(DatasetDirectory(DataOptions(root))) == is_detection
    if is_detection:
        with pytest.raises(UserError, match=r"train-detector.*data\.labels=false"):
            read_labels(root)
    assert len(get_classes(read_labels(root, labels=False if is_detection else None))) == 2


def test_verified_masks_are_cached_until_a_file_changes(root, monkeypatch):
    monkeypatch.setattr(masks, "MIN_CACHED_PAIRS", 1)
    for seed, path in enumerate(sorted(make_shape_classes(root).rglob("*.jpg"))):
        save_image(make_mask(seed), path.with_suffix(".png"))
    expected = build_test_dataset(root).skipped
    with monkeypatch.context() as patch:
        patch.delattr(masks, "read_dimensions")
        assert build_test_dataset(root).skipped == expected and len(expected) == 12
    save_image(draw_shape_image("photograph"), root / "disc/disc0.png")
    assert build_test_dataset(root).skipped.keys() == expected.keys() - {"disc/disc0.png"}
