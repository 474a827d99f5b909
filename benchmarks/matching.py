"""Scaling of the time to match annotations to images. The image files are empty, since none is decoded."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import BenchmarkContext
from sppcls.data import annotations
from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.annotations.records import DatasetManifest
from sppcls.data.options import DataOptions


def run(context: BenchmarkContext) -> None:
    for title, write, read, max_count in (
        ("A table of ids without a file extension", _write_label_table, annotations.read_labels, 1_000_000),
        ("COCO frames that share two names", _write_coco_frames, annotations.read_boxes, 100_000),
    ):
        for count in (max_count // 10, max_count):
            write(root := context.make_directory(), count)
            seconds = _time_reader(read, root, count)
            print(f"  {title}, {count:,}: {seconds:.1f} s, including the directory scan", flush=True)


def _time_reader(read: Callable[[DatasetDirectory], DatasetManifest], root: Path, count: int) -> float:
    start = time.perf_counter()
    manifest = read(DatasetDirectory(DataOptions(root)))
    if sum(map(len, manifest.splits.values())) != count:
        raise RuntimeError("some images were not matched")
    return time.perf_counter() - start


def _create_empty_files(root: Path, files: list[str]) -> None:
    for directory in {file.rpartition("/")[0] for file in files}:
        (root / directory).mkdir(parents=True)
    for file in files:
        os.close(os.open(f"{root}/{file}", os.O_CREAT))


def _write_label_table(root: Path, count: int) -> None:
    _create_empty_files(root, [f"images/{index:07}.jpg" for index in range(count)])
    (root / "labels.csv").write_text("id,label\n" + "".join(f"{i:07},class{i % 1000}\n" for i in range(count)))


def _write_coco_frames(root: Path, count: int) -> None:
    files = [f"video{index // 2}/{index % 2:06}.jpg" for index in range(count)]
    _create_empty_files(root, files)
    images = [{"id": index, "file_name": f"D:/export/{file}"} for index, file in enumerate(files)]
    boxes = [{"image_id": index, "category_id": 1, "bbox": [0, 0, 9, 9]} for index in range(count)]
    content = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "car"}]}
    (root / "result.json").write_text(json.dumps(content))
