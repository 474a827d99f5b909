"""A new image source needs one class and one registry entry to work in every command."""

import io
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest
from PIL import Image

from sppcls.data import sources
from sppcls.errors import UserError
from tests.detection.synthetic import write_coco, write_voc
from tests.helpers import (
    TINY_RESNET,
    assert_same_weights,
    build_test_dataset,
    load_metrics,
    load_predictions,
    make_classes,
    make_shape_classes,
    run_command,
    save_image,
)


@dataclass(frozen=True)
class SqliteSource:
    """The rows of the table files(key, content)."""

    root: Path

    def list_keys(self):
        return [key for (key,) in self._query("SELECT key FROM files ORDER BY key")]

    def open(self, key):
        if not (rows := self._query("SELECT content FROM files WHERE key = ?", key)):
            raise FileNotFoundError(key)
        return io.BytesIO(rows[0][0])

    def get_fingerprint(self, key):
        return str(self.root.stat().st_mtime_ns)

    def _query(self, statement, *parameters):
        with closing(sqlite3.connect(self.root)) as connection:
            return connection.execute(statement, parameters).fetchall()


def open_sqlite(root):
    return SqliteSource(root) if root.suffix == ".sqlite" and root.is_file() else None


@pytest.fixture(autouse=True)
def register_source(monkeypatch):
    monkeypatch.setattr(sources, "SOURCE_OPENERS", [open_sqlite, *sources.SOURCE_OPENERS])


def write_database(directory):
    """Copy the files under `directory` into a database beside it, and return the database's path."""
    rows = [(path.relative_to(directory).as_posix(), path.read_bytes()) for path in directory.rglob("*.*")]
    with closing(sqlite3.connect(database := directory.with_suffix(".sqlite"))) as connection, connection:
        connection.execute("CREATE TABLE files (key TEXT PRIMARY KEY, content BLOB)")
        connection.executemany("INSERT INTO files VALUES (?, ?)", rows)
    return database


def get_rows(data):
    return {name: (split.samples, split.digests.tolist()) for name, split in data.splits.items()}, data.skipped


def test_train_eval_and_predict_give_the_results_of_the_same_files_in_a_directory(tmp_path):
    directory = make_classes(tmp_path / "data", {"blue": 8, "red": 8})
    (directory / "red/empty.png").touch()
    database, results = write_database(directory), []
    for root in (directory, database):
        output = tmp_path / f"run{root.suffix}"
        checkpoint = f"checkpoint={output}/last.ckpt"
        run_command("train", *TINY_RESNET, f"data.root={root}", f"output_dir={output}")
        run_command("eval", checkpoint, f"data.root={root}", f"output_dir={output}/eval")
        run_command("predict", checkpoint, f"input={root}", "explain=true", f"output_dir={output}/predict")
        lines = [x | {"path": Path(x["path"]).relative_to(root)} for x in load_predictions(output / "predict")]
        results.append((load_metrics(output / "eval")["data"], lines))
        assert len(lines) == 17 and len(list(output.glob("predict/pictures/**/*.jpg"))) == 16
    assert results[0] == results[1]
    assert_same_weights(tmp_path / "run/last.ckpt", tmp_path / "run.sqlite/last.ckpt")


def test_tables_masks_and_duplicates_are_read_through_the_source(tmp_path):
    directory = make_shape_classes(tmp_path / "data")
    photographs = sorted(directory.rglob("*.jpg"))
    for path in photographs:
        save_image(Image.open(path).convert("L").point(lambda x: 255 * (x > 240)), path.with_suffix(".png"))
    save_image(Image.open(photographs[0]).resize((80, 80)), directory / "disc/resized.jpg")
    (directory / "test.txt").write_text("disc/resized.jpg\ndisc/disc5.jpg\nsquare/square5.jpg\n")
    data, expected = (build_test_dataset(root, short_side=96) for root in (write_database(directory), directory))
    assert get_rows(data) == get_rows(expected)
    assert "duplicates" in data.skipped["disc/resized.jpg"] and "mask" in data.skipped["disc/disc0.png"]


@pytest.mark.parametrize("format_name", ["voc", "coco"])
def test_boxes_are_read_through_the_source(tmp_path, format_name):
    directory = tmp_path / "data"
    if format_name == "voc":
        write_voc(directory, range(1, 7))
    else:
        write_coco(directory / "boxes.json", directory / "images", range(1, 7))
    data, expected = (build_test_dataset(root, "pool", boxes=True) for root in (write_database(directory), directory))
    assert get_rows(data) == get_rows(expected)


def test_a_file_that_no_source_accepts_is_rejected(tmp_path):
    database = write_database(make_classes(tmp_path / "data", {"blue": 2, "red": 2})).rename(tmp_path / "data.bin")
    with pytest.raises(UserError, match="is a file"):
        build_test_dataset(database)
