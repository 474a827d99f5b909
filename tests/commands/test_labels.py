"""Label tables, multi-label classification and cross-validation, through the commands."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from sklearn.metrics import f1_score

from sppcls.data import annotations
from tests.commands.test_after_training import evaluate, predict
from tests.helpers import (
    TINY_RESNET,
    draw_shape_image,
    load_metrics,
    make_classes,
    read_code_blocks,
    run_command,
    save_image,
)
from tests.reporting.test_wandb import column, load_offline_runs

COLORS = ["blue", "green", "red"]


@pytest.fixture(scope="module")
def multi_label_root(tmp_path_factory):
    """A multi-label data set. Each color label is a bright patch in that color's horizontal band."""
    root, rows = tmp_path_factory.mktemp("tagged"), ["id,split,red,green,blue"]
    for index in range(112):
        pixels = np.array(draw_shape_image(index).resize((80, 60))) // 4
        present = [index >> bit & 1 for bit in range(3)]
        for channel, is_present in enumerate(present):
            left = (7 + 16 * channel) * index % 50
            pixels[20 * channel : 20 * channel + 20, left : left + 30, channel] += 180 * is_present
        save_image(Image.fromarray(pixels), root / f"images/{index:03}.png")
        rows.append(f"{index:03},{'train' if index < 64 else 'val' if index < 96 else 'test'},{str(present)[1:-1]}")
    (root / "labels.csv").write_text("\n".join(rows))
    return root


def test_a_label_table_trains_the_same_as_class_directories(tmp_path):
    class_root, rows = make_classes(tmp_path / "classes", {"blue": 11, "red": 11}), ["A survey", "", "Image;My class"]
    (tmp_path / "table/all").mkdir(parents=True)
    for path in sorted(class_root.glob("*/*"), reverse=True):
        shutil.copy(path, tmp_path / f"table/all/{path.parent.name}-{path.name}")
        rows.append(f"{path.parent.name}-{path.stem};{path.parent.name}")
    (tmp_path / "table/x.csv").write_text("\n".join(rows), encoding="utf-16")
    run_command("train", *TINY_RESNET, f"data.root={class_root}", f"output_dir={tmp_path}/a")
    keys = [f"data.labels={tmp_path}/table/x.csv", "data.label_columns=[My class]", "data.image_column=0"]
    output = run_command("train", *TINY_RESNET, *keys, f"output_dir={tmp_path}/b")
    first, second = load_metrics(tmp_path / "a"), load_metrics(tmp_path / "b")
    assert (first["data"], first["epochs"][0]["loss"]) == (second["data"], second["epochs"][0]["loss"])
    assert "Task: single-label classification. 2 classes: blue, red." in output


@pytest.mark.parametrize("command", ["train", "probe"])
def test_multi_label_classification_from_training_to_onnx(multi_label_root, tmp_path, command):
    command_keys = (
        ["trainer.max_epochs=5", "logger=wandb", "logger.images=true"] if command == "train" else ["short_side=64"]
    )
    shared = [key for key in TINY_RESNET if command == "train" or key.startswith(("model", "logger"))]
    output = run_command(command, *shared, *command_keys, f"data.root={multi_label_root}", f"output_dir={tmp_path}")
    metrics, last = load_metrics(tmp_path), tmp_path / "last.ckpt"
    assert metrics["data"] == {"task": "multi_label", "images": {"train": 64, "val": 32, "test": 16}}
    assert min(metrics["test"]["views"]["full"][name] for name in ("map", "f1")) > 0.9 and "macro F1" in output
    assert "Most confident errors" in (tmp_path / "report.html").read_text(encoding="utf-8")
    scored = evaluate(last, multi_label_root, tmp_path / "scored", "views=[full]")["views"]["full"]
    assert scored == metrics["views"]["full"]

    predictions = predict(last, multi_label_root / "images", tmp_path / "predicted", "view=full")[64:96]
    thresholds = torch.load(last)["spec"]["thresholds"]
    predicted = np.array([[name in prediction["labels"] for name in COLORS] for prediction in predictions])
    np.testing.assert_array_equal(
        predicted,
        np.array([[prediction["scores"][name] for name in COLORS] for prediction in predictions]) >= thresholds,
    )
    truth = [[index >> bit & 1 for bit in (2, 1, 0)] for index in range(64, 96)]
    assert scored["f1"] == pytest.approx(f1_score(truth, predicted, average="macro")) and len(set(thresholds)) == 3
    if command == "train":
        (run,) = load_offline_runs(tmp_path)
        assert column(run, "val/full/f1")[-1] == run["summary"]["final/full/f1"] == metrics["cross_validated_f1"]
        assert "Cross-validated macro F1" in output
        run_command("export", f"checkpoint={last}", f"output_dir={tmp_path}")
        metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(tmp_path / "model.onnx").metadata_props}
        assert (
            metadata["multi_label"]
            and tuple(metadata["thresholds"]) == thresholds
            and "floats" in metadata["pixel_range"]
        )


def test_cross_validation_scores_every_image_once(photos, tmp_path):
    arguments = ["train", *TINY_RESNET, f"data.root={photos}", "data.folds=3"]
    output = run_command(*arguments, f"output_dir={tmp_path}/all")
    trained = [set(torch.load(tmp_path / f"all/{fold}/last.ckpt")["trained_on"].tolist()) for fold in range(3)]
    assert len(set.union(*trained)) == 69 and not set.intersection(*trained) and set(map(len, trained)) == {46}
    folds = [load_metrics(tmp_path / f"all/{fold}") for fold in range(3)]
    mean = np.mean([fold["views"]["full"]["top1"] for fold in folds])
    assert load_metrics(tmp_path / "all")["headlines"]["full/top1"]["mean"] == pytest.approx(mean) and "±" in output
    expected_score = np.mean([fold["views"]["full"]["mean_per_class"] for fold in folds])
    assert load_metrics(tmp_path / "all")["score"] == pytest.approx(expected_score)
    run_command(*arguments, "data.fold=1", f"output_dir={tmp_path}/one")
    assert load_metrics(tmp_path / "one")["epochs"][0]["loss"] == folds[1]["epochs"][0]["loss"]


def test_the_documented_label_format_needs_one_file_and_one_registry_entry(tmp_path, monkeypatch):
    (reader,) = read_code_blocks("docs/contributing.md", "python")
    (tmp_path / "json_labels.py").write_text(reader)
    monkeypatch.setattr(annotations, "__path__", [*annotations.__path__, str(tmp_path)])
    monkeypatch.setattr(annotations, "LABEL_FORMATS", ("json_labels", *annotations.LABEL_FORMATS))
    labels = {f"{index}.png": ("disc", "square")[index % 2] for index in range(12)}
    for file, shape in labels.items():
        save_image(draw_shape_image(file, shape), tmp_path / "data" / file)
    (tmp_path / "data/labels.json").write_text(json.dumps(labels))
    run_command("train", *TINY_RESNET, f"data.root={tmp_path}/data", f"output_dir={tmp_path}/run")
    metrics = load_metrics(tmp_path / "run")
    assert metrics["classes"] == ["disc", "square"] and sum(metrics["data"]["images"].values()) == 12
