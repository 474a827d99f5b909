"""COCO JSON, as labeling tools export it."""

import json

import pytest

from sppcls.errors import UserError
from tests.data.helpers import (
    BOX_CLASSES,
    build_scored_boxes,
    build_training_boxes,
    format_reasons,
    get_drawn_objects,
    get_objects,
    get_targets,
    round_boxes,
)
from tests.detection.synthetic import format_voc_xml, write_coco, write_voc
from tests.helpers import build_test_dataset


@pytest.mark.parametrize(
    ("json_file", "directory", "prefix"),
    [
        ("annotations/instances_{}2017.json", "{}2017", ""),  # COCO itself
        ("{}/_annotations.coco.json", "{}", ""),  # Roboflow
        ("annotations/instances_{}.json", "images/{}", ""),  # CVAT
        ("{}.json", "pictures/{}", "D:\\export\\{}\\"),
    ],
)
def test_coco_layouts_whose_splits_reuse_file_names(tmp_path, json_file, directory, prefix):
    root = tmp_path / "coco"
    for name, numbers in (("train", range(1, 9)), ("valid", range(9, 12))):
        write_coco(root / json_file.format(name), root / directory.format(name), numbers, prefix.format(name))
    data = build_training_boxes(root)
    assert (data.classes, data.category_ids) == (BOX_CLASSES, [3, 17])
    assert (get_objects(data, "train"), get_objects(data)) == (
        get_drawn_objects(range(1, 9)),
        get_drawn_objects(range(9, 12)),
    )
    assert get_objects(build_scored_boxes(root / json_file.format("valid"))) == get_drawn_objects(range(9, 12))


def test_coco_crowds_orphan_annotations_and_numeric_strings(tmp_path):
    path = tmp_path / "coco/result.json"
    content = write_coco(path, tmp_path / "coco/images", [1, 2, 3], "images/")
    content["annotations"][0].update(image_id="5", bbox=list(map(str, content["annotations"][0]["bbox"])))
    content["annotations"] += [
        {"image_id": 5, "category_id": 17, "bbox": [0, 0, 50, 60], "iscrowd": 1},
        {"image_id": 6, "category_id": 17, "bbox": [0, 0, 9, 9]},
        {"image_id": 5, "category_id": 4, "bbox": [0, 0, 9, 9]},
        {"image_id": 5, "category_id": 17, "bbox": []},
    ]
    path.write_text(json.dumps(content), encoding="utf-8-sig")
    for unrelated in ("notes.json", "notes.xml"):
        path.with_name(unrelated).write_text("{}")
    data = build_scored_boxes(path.parent)
    assert get_objects(data) == get_drawn_objects([1, 2, 3])
    assert (get_targets(data)[0].crowds.tolist(), get_targets(data)[0].crowd_labels.tolist()) == (
        [[0, 0, 50, 60]],
        [1],
    )
    for message in ("8: its image_id 6 is not listed", "9: its category_id 4 is not listed", "10: it has no bbox"):
        assert f"result.json: annotation number {message}" in format_reasons(data, "dropped")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [', "is not valid JSON"),
        ("[]", "at its top level"),
        ('{"images": [{"id": 1}]}', "at images/0/file_name"),
        ('{"images": [], "annotations": [{"bbox": [1, 2]}]}', "at annotations/0/bbox"),
        ('{"images": [{"id": 1, "file_name": "a"}, {"id": 1, "file_name": "b"}]}', "one id to several"),
    ],
)
def test_a_malformed_json_file_is_reported(tmp_path, text, message):
    (tmp_path / "train.json").write_text(text)
    with pytest.raises(UserError, match=f"train.json .*{message}"):
        build_scored_boxes(tmp_path / "train.json")


def test_cvats_brush_masks_are_objects_and_its_rotations_are_applied(tmp_path):
    content = write_coco(path := tmp_path / "coco/a.json", tmp_path / "coco", [1])
    brushed, rotated = content["annotations"]
    brushed.update(iscrowd=1, attributes={"occluded": False}, segmentation={"counts": [], "size": [120, 160]})
    rotated.update(bbox=[50, 40, 60, 20], attributes={"rotation": 90.0})
    path.write_text(json.dumps(content))
    assert round_boxes(get_objects(build_scored_boxes(path.parent))) == [
        [get_drawn_objects([1])[0][0], (get_drawn_objects([1])[0][1][0], [70, 20, 90, 80])]
    ]
    root = write_voc(tmp_path / "voc", [1])
    rotation = "<attributes><attribute><name>rotation</name><value>45</value></attribute></attributes>"
    (root / "Annotations/001.xml").write_text(format_voc_xml([("red", [50, 40, 70, 60])], extra=rotation))
    assert round_boxes(get_objects(build_scored_boxes(root))) == [[("red", [45.858, 35.858, 74.142, 64.142])]]


def test_many_images_without_boxes_stop_the_run_with_both_remedies(tmp_path):
    content = write_coco(path := tmp_path / "coco/a.json", tmp_path / "coco", range(1, 16))
    path.write_text(json.dumps(content | {"annotations": content["annotations"][:14]}))
    with pytest.raises(UserError, match=r"8 of 15 images.*empty_images=skip.*empty_images=background"):
        build_training_boxes(path.parent)
    for choice, skipped in (("skip", 8), ("background", 0)):
        data = build_test_dataset(path.parent, "fit", boxes=True, empty_images=choice)
        assert (len(data.skipped), len(data.train) + len(data.scored)) == (skipped, 15 - skipped)


def test_coco_files_are_used_or_reported_and_a_class_keeps_the_id_that_has_annotations(tmp_path):
    root = tmp_path / "coco"
    for name, numbers in (("train_a", [1, 2]), ("train_b", [3]), ("val", [4]), ("extra", [5])):
        content = write_coco(root / f"{name}.json", root / name, numbers, f"{name}/")
        content["categories"][0]["name"] = "red"
        (root / f"{name}.json").write_text(json.dumps(content))
    data = build_training_boxes(root)
    assert get_objects(data, "train") == get_drawn_objects([1, 2, 3]) and data.category_ids == [3, 17]
    assert set(data.skipped) == {"extra.json", "extra/0.png"}
