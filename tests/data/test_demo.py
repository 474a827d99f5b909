import json

from PIL import Image

from sppcls.data.demo import SHAPES, write_demo


def test_scenes_vary_in_shape_and_their_boxes_hold_the_drawn_objects(tmp_path):
    write_demo(tmp_path, {"train": 4})
    coco = json.loads((tmp_path / "train.json").read_text())
    assert len(coco["images"]) == len(list(tmp_path.glob("train/*/*.jpg"))) == 4 * len(SHAPES)
    assert len({round(image["width"] / image["height"], 1) for image in coco["images"]}) > 4
    for entry in coco["images"]:
        boxes = [a["bbox"] for a in coco["annotations"] if a["image_id"] == entry["id"]]
        enclosing_box = [
            min(b[0] for b in boxes),
            min(b[1] for b in boxes),
            max(b[0] + b[2] for b in boxes),
            max(b[1] + b[3] for b in boxes),
        ]
        outlines = Image.open(tmp_path / entry["file_name"]).convert("L").point(lambda value: value < 30).getbbox()
        assert max(abs(a - b) for a, b in zip(enclosing_box, outlines, strict=True)) < 6
