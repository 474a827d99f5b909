"""manifest.csv shows every decision, and reproduces the data set with a user's edits."""

import csv
import shutil

import pytest

from tests.data.helpers import draw_scene
from tests.detection.synthetic import write_voc
from tests.helpers import TINY_RESNET, assert_same_weights, load_metrics, run_command, run_expecting_error, save_image


def read_manifest(directory):
    with (directory / "manifest.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["path"]: row for row in csv.DictReader(file)}


def write_rows(path, rows, delimiter=","):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(next(iter(rows.values()))), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows.values())
    return path


def run_prepare(output_directory, *arguments):
    run_command("prepare", "sampler.sizes=[32]", f"output_dir={output_directory}", *arguments)
    return read_manifest(output_directory)


@pytest.fixture
def root(tmp_path):
    """Videos of two classes with awkward names, a label conflict and an empty file."""
    root = tmp_path / "data"
    for seed in range(40):
        save_image(draw_scene(seed, (48, 48)), root / ("=1+1", "a;b")[seed % 2] / f"video{seed % 10}" / f"{seed}.png")
    shutil.copy(root / "=1+1/video0/0.png", root / "a;b/video1/conflict.png")
    (root / "a;b/video1/empty.png").touch()
    return root


def test_each_image_has_a_row_with_a_split_or_a_reason(root, tmp_path):
    rows = run_prepare(tmp_path / "out", f"data.root={root}")
    assert len(rows) == 42 and all(bool(row["split"]) != bool(row["skip_reason"]) for row in rows.values())
    assert [rows["a;b/video3/3.png"][key] for key in ("label", "group")] == ["a;b", "video3"]
    assert rows["'=1+1/video0/0.png"]["label"] == "'=1+1"
    assert "identical to =1+1/video0/0.png" in rows["a;b/video1/conflict.png"]["skip_reason"]


def test_training_from_the_manifest_alone_repeats_the_run(root, tmp_path):
    run_command("train", *TINY_RESNET, f"data.root={root}", f"output_dir={tmp_path}/first")
    run_command("train", *TINY_RESNET, f"data.labels={tmp_path}/first/manifest.csv", f"output_dir={tmp_path}/second")
    first, second = (read_manifest(tmp_path / name) for name in ("first", "second"))
    first["a;b/video1/conflict.png"]["similar_to"] = ""  # an image that is excluded from the start is not decoded
    assert first == second
    assert_same_weights(tmp_path / "first/last.ckpt", tmp_path / "second/last.ckpt")


@pytest.mark.parametrize("delimiter", ",;")
def test_edits_overrule_every_decision_also_after_the_data_has_moved(root, tmp_path, delimiter):
    rows = run_prepare(tmp_path / "first", f"data.root={root}")
    rows["a;b/video1/conflict.png"]["split"] = rows["'=1+1/video0/0.png"]["split"] = "Train"
    rows["a;b/video3/3.png"]["split"], rows["a;b/video5/5.png"]["split"] = "", "test"
    rows["a;b/video7/7.png"]["label"] = "=1+1"
    edited = write_rows(tmp_path / "edited.csv", rows, delimiter)
    actual = run_prepare(tmp_path / "second", f"data.root={root.rename(tmp_path / 'moved')}", f"data.labels={edited}")
    assert {path: row["split"] for path, row in actual.items()} == {x: row["split"].lower() for x, row in rows.items()}
    assert actual["a;b/video7/7.png"]["label"] == "'=1+1"


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("split", "holdout", "split must be train"),
        ("label", "", "has a split but no label"),
        ("task", "x", "one value"),
    ],
)
def test_a_wrong_cell_is_reported(root, tmp_path, column, value, message):
    rows = run_prepare(tmp_path / "first", f"data.root={root}")
    rows["a;b/video3/3.png"][column] = value
    assert message in run_expecting_error(
        "prepare", f"data.labels={write_rows(tmp_path / 'x.csv', rows)}", f"output_dir={tmp_path}/x"
    )


def test_multi_label_rows_keep_negatives_and_uncertain_labels(tmp_path):
    for seed in range(24):
        save_image(draw_scene(seed, (48, 48)), tmp_path / f"data/{seed}.png")
    cells = ["1,1", "0,0", "1,-1", "0,1"]
    rows = "".join(f"{seed}.png,{cells[seed % 4]}\n" for seed in range(24))
    (tmp_path / "data/labels.csv").write_text(f'image,"rust; old",miner\n{rows}')
    first = run_prepare(tmp_path / "first", f"data.root={tmp_path}/data")
    assert [(first[f"{i}.png"]["label"], first[f"{i}.png"]["uncertain"]) for i in range(3)] == [
        ('miner;"rust; old"', ""),
        ("", ""),
        ('"rust; old"', "miner"),
    ]
    assert run_prepare(tmp_path / "second", f"data.labels={tmp_path}/first/manifest.csv") == first
    assert load_metrics(tmp_path / "second")["classes"] == ["miner", "rust; old"]


def test_a_detectors_manifest_sets_the_splits_and_keeps_the_boxes(tmp_path):
    rows = run_prepare(tmp_path / "first", f"data.root={write_voc(tmp_path / 'data', range(1, 8))}")
    for index, row in enumerate(rows.values()):
        row["split"] = ("", "val", "val", "train")[min(index, 3)]
    run_prepare(tmp_path / "second", f"data.labels={write_rows(tmp_path / 'edited.csv', rows)}")
    assert load_metrics(tmp_path / "second")["data"]["objects"] == {"train": 8, "val": 4}
