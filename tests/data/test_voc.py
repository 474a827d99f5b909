"""PASCAL VOC's XML files and split lists, and the checks of boxes against their images."""

import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

import sppcls
from sppcls.errors import UserError
from tests.data.helpers import (
    build_scored_boxes,
    build_training_boxes,
    format_reasons,
    get_drawn_objects,
    get_objects,
    get_targets,
)
from tests.detection.synthetic import draw_image, format_voc_xml, write_voc


@pytest.fixture
def voc(tmp_path):
    return write_voc(tmp_path / "voc", range(1, 11))


def test_voc_needs_no_lists_sizes_file_names_or_difficult_tags(voc):
    (voc / "Annotations/001.xml").write_text(format_voc_xml(draw_image(1)[1], size=(0, 0), filename="002.png"))
    (voc / "Annotations/002.xml").write_text(format_voc_xml(draw_image(2)[1], size=("", "n/a")), encoding="utf-16")
    (voc / "Annotations/003.xml").write_text(
        format_voc_xml(draw_image(3)[1], size=(640, 480)).replace("<name>", "<name>\n ")
    )
    part = "<part><name>lid</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></part>"
    (voc / "Annotations/004.xml").write_text(format_voc_xml(draw_image(4)[1], extra=f"{part}<difficult>1</difficult>"))
    data = build_scored_boxes(voc)
    assert get_objects(data) == get_drawn_objects(range(1, 11))
    assert [bool(get_targets(data)[index].difficult.any()) for index in range(5)] == [False, False, False, True, False]
    assert not data.skipped and not data.manifest.dropped
    assert format_reasons(data, "adjusted").endswith(
        "003.png is 160×120, and not 640×480 as stated: boxes kept as they are"
    )


def test_voc_in_one_directory_and_with_renamed_descriptions(voc):
    for path in [*voc.glob("Annotations/*"), *voc.glob("JPEGImages/*")]:
        path.rename(voc / path.name)
    for directory in ("Annotations", "JPEGImages", "ImageSets"):
        shutil.rmtree(voc / directory)
    (voc / "001.xml").unlink()
    (voc / "000.xml").write_text(format_voc_xml(draw_image(1)[1], filename=r"C:\photos\001.png"))
    assert get_objects(build_scored_boxes(voc)) == get_drawn_objects(range(1, 11))


def test_boxes_are_clipped_or_dropped_by_name(voc):
    boxes = [[10.25, 20.5, 30.75, 40], [-9, 100, 50, 125], [49, 59, 50, 60], [170, 0, 190, 50], [60, 9, 20, 40]]
    objects = [*(("red", box) for box in boxes), ("red", [0, 0, float("nan"), 9]), ("green", [0, 0, 9, 9])]
    (voc / "Annotations/001.xml").write_text(format_voc_xml(objects))
    data = build_scored_boxes(voc)
    assert get_objects(data)[0] == [("red", boxes[0]), ("red", [0, 100, 50, 120])]
    assert format_reasons(data, "dropped").count("001.xml") == 5
    assert "the green at 0, 0, 9, 9 in JPEGImages/001.png is of a class that was not" in format_reasons(data, "dropped")


def test_unpaired_images_and_xml_files_are_reported_and_never_background(voc):
    (voc / "Annotations/001.xml").unlink()
    (voc / "JPEGImages/002.png").unlink()
    (voc / "JPEGImages/003.png").write_bytes(b"")
    data = build_scored_boxes(voc)
    assert get_objects(data) == get_drawn_objects(range(4, 11))
    for message in (
        "001.png: it has no XML file",
        "002.xml: it describes an image, but it is not there",
        "003.png: the file is empty",
    ):
        assert message in format_reasons(data, "skipped")


def test_boxes_are_scaled_for_a_downscaled_image(voc):
    doubled = [(label, [2 * edge for edge in box]) for label, box in draw_image(1)[1]]
    (voc / "Annotations/001.xml").write_text(format_voc_xml(doubled, size=(320, 240)))
    data = build_scored_boxes(voc)
    assert get_objects(data)[0] == draw_image(1)[1]
    assert "001.png has shrunk" in format_reasons(data, "adjusted")


@pytest.mark.parametrize("tool_applies_exif", [True, False])
def test_boxes_match_their_objects_in_every_exif_orientation(voc, tool_applies_exif):
    def find_red_box(pixels):
        rows, columns = np.nonzero((pixels == [255, 0, 0]).all(axis=2))
        return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]

    expected = []
    for orientation in range(1, 9):
        path, exif = voc / f"JPEGImages/00{orientation}.png", Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        draw_image(1)[0].save(path, exif=exif)
        upright = sppcls.read_image(path).permute(1, 2, 0).numpy()
        annotated = upright if tool_applies_exif else np.asarray(draw_image(1)[0])
        (voc / f"Annotations/00{orientation}.xml").write_text(
            format_voc_xml([("red", find_red_box(annotated))], size=annotated.shape[1::-1])
        )
        expected.append([("red", find_red_box(upright))])
    assert get_objects(build_scored_boxes(voc))[:8] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no element found"),
        (format_voc_xml([("red", [1, 1, 9, 9])])[:-9], "unclosed token"),
        ("<html/>", "outer element is <html>"),
        (format_voc_xml([("red", [1, 1, "9,5", 9])]), "'9,5'"),
        (format_voc_xml([("", [1, 1, 9, 9])]), "an <object> has no <name>"),
        ('<!DOCTYPE a [<!ENTITY e SYSTEM "other.xml">]><annotation>&e;</annotation>', "undefined entity"),
    ],
)
def test_a_malformed_xml_file_is_reported(voc, text, message):
    (voc / "Annotations/004.xml").write_text(text)
    with pytest.raises(UserError, match=f"004.xml is not a valid VOC annotation: .*{message}"):
        build_scored_boxes(voc)


def test_the_splits_that_voc_lists_give(tmp_path):
    lists = {"train": [1, 2], "val": [3], "test": [4, 5, 6, 7]}
    plain = write_voc(tmp_path / "plain", range(1, 8), **lists)
    full = write_voc(tmp_path / "full", range(1, 8), **lists, trainval=[1, 2, 3])
    (full / "ImageSets/Main/val.txt").write_text("\ufeff003.png \r\n\r\n", encoding="utf-8")
    for data, expected in (
        (build_training_boxes(plain), {"train": 2, "val": 1, "test": 4}),
        (build_training_boxes(full), {"train": 3, "test": 4}),
        (build_training_boxes(full, "val"), {"train": 2, "val": 1}),
    ):
        assert {name: len(split) for name, split in data.splits.items()} == expected
    assert [
        len(data.scored)
        for data in (build_scored_boxes(plain), build_scored_boxes(full), build_scored_boxes(full, "train"))
    ] == [1, 4, 2]
    with pytest.raises(UserError, match=r"data\.split=extra is not among the splits"):
        build_scored_boxes(full, "extra")


def test_a_voc_directory_for_each_split(tmp_path):
    for name, numbers in (("train", [1, 2]), ("valid", [3])):
        write_voc(tmp_path / "root" / name, numbers)
    data = build_training_boxes(tmp_path / "root")
    assert (get_objects(data, "train"), get_objects(data)) == (get_drawn_objects([1, 2]), get_drawn_objects([3]))


def test_without_lists_a_disjoint_fraction_is_held_out(voc):
    data = build_training_boxes(voc)
    train, val = (set(split.digests) for split in (data.train, data.scored))
    assert val and not train & val and len(train | val) == 10


def test_vocs_lists_in_any_case_and_its_directories_under_any_names(tmp_path):
    root = write_voc(tmp_path / "voc", range(1, 8), Train=[1, 2, 3, 4], Validation=[5, 6], Test=[7])
    assert build_training_boxes(root).summarize()["data"]["images"] == {"train": 4, "val": 2, "test": 1}
    shutil.rmtree(root / "ImageSets")
    (root / "JPEGImages").rename(root / "data"), (root / "Annotations").rename(root / "labels")
    assert get_objects(build_scored_boxes(root)) == get_drawn_objects(range(1, 8))
