"""YOLO's text files and data.yaml."""

import json

import pytest

from sppcls.errors import UserError
from tests.data.helpers import build_scored_boxes, build_training_boxes, get_drawn_objects, get_objects, round_boxes
from tests.detection.synthetic import draw_image
from tests.helpers import build_test_dataset, save_image


def write_yolo(images, labels, numbers, polygons=False):
    labels.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        image, objects = draw_image(number)
        save_image(image, images / f"{number:02}.v2.png")
        lines = []
        for label, (x1, y1, x2, y2) in objects:
            values = (
                [x1, y1, x2, (y1 + y2) / 2, x1, y2] if polygons else [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
            )
            lines.append(
                " ".join([str(int(label == "blue")), *(str(x / (160, 120)[i % 2]) for i, x in enumerate(values))])
            )
        if lines:
            (labels / f"{number:02}.v2.txt").write_text("\r\n".join(lines))


@pytest.mark.parametrize(
    ("images", "labels", "description"),
    [
        ("{}/images", "{}/labels", "train: ../train/images\nval: ../valid/images\ntest:\nnames: [red, blue]"),
        (
            "images/{}",
            "labels/{}",
            "path: /elsewhere\ntrain: [/elsewhere/images/train]\nval: v.txt\nnames: {0: red, 1: blue}",
        ),
        ("{}", "{}", None),
    ],
)
@pytest.mark.parametrize("polygons", [False, True])
def test_yolo_layouts(tmp_path, images, labels, description, polygons):
    root, numbers = tmp_path / "yolo", {"train": range(1, 9), "valid": range(9, 12), "test": [12]}
    for split, split_numbers in numbers.items():
        write_yolo(root / images.format(split), root / labels.format(split), split_numbers, polygons)
    (root / "v.txt").write_text("./images/valid/09.v2.png\n./images/valid/10.v2.png\n./images/valid/11.v2.png\n")
    (root / ("data.yaml" if description else "classes.txt")).write_text(description or "red\nblue\n")
    data = build_training_boxes(root)
    assert [round_boxes(get_objects(data, name)) for name in ("train", "val", "test")] == list(
        map(get_drawn_objects, numbers.values())
    )
    assert not data.skipped and data.summarize()["data"]["objects"] == {"train": 14, "val": 6, "test": 2}


@pytest.mark.parametrize(
    ("line", "message"),
    [("2 .5 .5 .1 .1", "class 2 is not among"), ("0 50 50 9 9", "not pixels"), ("0 .5 .5", "expected")],
)
def test_an_invalid_yolo_line_is_reported(tmp_path, line, message):
    write_yolo(tmp_path / "yolo", tmp_path / "yolo", [1, 2])
    (tmp_path / "yolo/classes.txt").write_text("red\nblue")
    (tmp_path / "yolo/02.v2.txt").write_text(f"\n{line}")
    with pytest.raises(UserError, match=f"02.v2.txt, line 2: .*{message}"):
        build_scored_boxes(tmp_path / "yolo")


@pytest.mark.parametrize(("shape", "keypoints"), [("[2, 2]", ".4 .4 .45 .45"), ("[2, 3]", ".4 .4 2 .45 .45 1")])
def test_yolo_keypoints_class_count_and_repeated_rows(tmp_path, shape, keypoints):
    write_yolo(root := tmp_path / "yolo", root, [1])
    (root / "01.v2.txt").write_text(f"1 .5 .5 .5 .5 {keypoints}\n" * 2)
    (root / "data.yaml").write_text(f"train: .\nnc: 2\nkpt_shape: {shape}")
    assert get_objects(build_test_dataset(root, "pool", boxes=True), "train") == [[("class_1", [40, 30, 120, 90])]]
    (root / "data.yaml").write_text("train: .\nnc: 2\nkpt_shape: [5, 2]")
    with pytest.raises(UserError, match="kpt_shape requires 15 values"):
        build_scored_boxes(root)


def test_visibility_flags_without_a_keypoint_shape_are_reported(tmp_path):
    write_yolo(root := tmp_path / "yolo", root, [1])
    (root / "01.v2.txt").write_text("0 .5 .5 .5 .5 .4 .4 2 .45 .45 1")
    (root / "classes.txt").write_text("red")
    with pytest.raises(UserError, match="needs kpt_shape"):
        build_scored_boxes(root)


@pytest.mark.parametrize("entry", ["old", "old/data.yaml"])
def test_the_path_in_data_yaml_overrides_images_beside_it(tmp_path, entry):
    for name, numbers in (("old", [1]), ("new", [2, 3])):
        write_yolo(tmp_path / name / "images/train", tmp_path / name / "labels/train", numbers)
    (tmp_path / "old/data.yaml").write_text("path: ../new\ntrain: images/train\nnames: [red, blue]")
    assert round_boxes(get_objects(build_scored_boxes(tmp_path / entry))) == get_drawn_objects([2, 3])


def test_labelme_is_reported(tmp_path):
    save_image(draw_image(1)[0], tmp_path / "data/a.png")
    (tmp_path / "data/a.json").write_text(json.dumps({"shapes": [], "imagePath": "a.png"}))
    for boxes in (False, True):
        with pytest.raises(UserError, match="LabelMe"):
            build_test_dataset(tmp_path / "data", boxes=boxes)
