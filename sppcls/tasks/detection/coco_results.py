"""coco_results.json, which `sppcls predict` writes for a detector, with the ids of its input."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sppcls.data.annotations import coco
from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.annotations.splits import WHOLE
from sppcls.data.decoding.image_input import ImageInput
from sppcls.data.options import DataOptions
from sppcls.inference.predictor import list_input_images
from sppcls.runtime.atomic import open_atomic
from sppcls.tasks.base import Prediction
from sppcls.tasks.detection.network import DetectorSpec

FILE_NAME = "coco_results.json"


class PredictionInput(NamedTuple):
    directory: Path  # which file names are relative to
    images: Iterator[ImageInput]
    missing: list[Prediction]  # an error for each image that a COCO file lists and that is not there
    image_ids: dict[str, Any]  # by file name
    category_ids: dict[str, int | str]  # by class name

    def get_name(self, prediction: Prediction) -> Path:
        return Path(prediction["path"]).relative_to(self.directory)


def read_prediction_input(path: Path, output_dir: Path, spec: DetectorSpec) -> PredictionInput:
    """Return the images at `path`, which is a directory, an image or a COCO file, for a job in `output_dir`."""
    category_ids = dict(zip(spec.classes, spec.category_ids, strict=True))
    if not (path.is_file() and path.suffix.lower() == ".json"):
        directory = path if path.is_dir() else path.parent
        return PredictionInput(directory, list_input_images(path, output_dir), [], {}, category_ids)
    source = DatasetDirectory(DataOptions(path))
    listed = coco.read(source)
    assert listed
    missing = [{"path": str(source.root / name), "error": reason} for name, reason in listed.missing[WHOLE].items()]
    image_ids = {sample.file: sample.id for sample in listed.splits[WHOLE]}
    images = (source.root / file for file in image_ids)
    return PredictionInput(source.root, images, missing, image_ids, category_ids | listed.category_ids)


@contextmanager
def open_coco_results(output_dir: Path, source: PredictionInput) -> Iterator[Callable[[Prediction], None]]:
    """Yield a function that appends the detections of one image of `source` to the file in `output_dir`."""

    def write(prediction: Prediction) -> None:
        name = source.get_name(prediction)
        stem = name.with_suffix("").as_posix()  # COCO and VOC name their files after the ids
        image_id = source.image_ids.get(name.as_posix(), int(stem) if stem.isdecimal() else stem)
        for detection in prediction["detections"]:
            x1, y1, x2, y2 = detection["box"]
            result = {
                "image_id": image_id,
                "category_id": source.category_ids[detection["label"]],
                "bbox": [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)],
                "score": detection["score"],
                "file_name": name.as_posix(),
            }
            file.write((b",\n" if file.tell() > 1 else b"\n") + json.dumps(result).encode())

    with open_atomic(output_dir / FILE_NAME) as file:
        file.write(b"[")
        yield write
        file.write(b"\n]\n")
