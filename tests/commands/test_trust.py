"""The audit, out-of-distribution detection, heat maps and CSV outputs."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import sppcls
from sppcls.inference.model import Model
from sppcls.models.sppnet import ClassifierSpec, SPPNet
from tests.commands.test_after_training import TIMM, predict
from tests.helpers import (
    TINY_RESNET,
    load_metrics,
    make_classes,
    make_noise,
    run_command,
    run_expecting_error,
    save_image,
)
from tests.reporting.test_html import Page


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_audit_finds_a_label_error_a_duplicate_and_an_outlier(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "data")
    (root / "val/red/3.png").rename(root / "val/blue/<b>.png")
    shutil.copy(root / "train/green/1.png", root / "train/red/copy.png")
    save_image(
        Image.fromarray(255 * np.tile(np.indices((80, 80)).sum(0)[..., None] // 8 % 2, 3).astype(np.uint8)),
        root / "train/red/odd.png",
    )
    run_command("audit", *TIMM, "short_side=64", f"data.root={root}", f"output_dir={tmp_path}/run")
    findings = json.loads((tmp_path / "run/audit.json").read_bytes())
    assert {(x["path"], x["label"], x["suggested"]) for x in findings["suspects"][:2]} == {
        (str(root / "val/blue/<b>.png"), "blue", "red"),
        (str(root / "train/red/copy.png"), "red", "green"),
    }
    assert len(findings["suspects"]) <= 3 and findings["outliers"][0]["path"] == str(root / "train/red/odd.png")
    assert findings["copies"] == [[str(root / "train/green/1.png"), str(root / "train/red/copy.png")]]
    page = Page((tmp_path / "run/report.html").read_text(encoding="utf-8"))
    assert (
        "val/blue/<b>.png" in page.text and len(page.images()) == len(findings["suspects"] + findings["outliers"]) + 2
    )


@pytest.mark.parametrize("command", ["train", "probe"])
def test_ood_images_are_flagged_by_the_checkpoint_and_by_onnx(trained, photos, tmp_path, command):
    import onnxruntime

    checkpoint = trained / "best.ckpt"
    if command == "probe":
        run_command("probe", f"checkpoint={checkpoint}", "logger=csv", f"data.root={photos}", f"output_dir={tmp_path}")
        checkpoint = tmp_path / "last.ckpt"
    model = sppcls.load(checkpoint)
    make_classes(tmp_path / "new", {"blue": 8, "red": 8, "yellow": 4, "white": 4}, shapes=[(80, 80)])
    is_ood = [prediction["unfamiliar"] for prediction in model.predict(tmp_path / "new")]
    assert sum(is_ood[:16]) <= 2 and all(is_ood[16:])
    if command == "train":
        run_command("export", f"checkpoint={checkpoint}", f"output_dir={tmp_path}")
        images = torch.stack([sppcls.read_image(path) for path in sorted(tmp_path.glob("new/*/*"))]) / 255
        logits, unfamiliar = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images.numpy()})
        assert unfamiliar.tolist() == [
            prediction["unfamiliar"] for prediction in predict(checkpoint, tmp_path / "new", tmp_path, "short_side=80")
        ]
        assert model.spec.temperature != 1 and logits == pytest.approx(model(images).numpy(), abs=1e-2)


@pytest.mark.parametrize("corner", [(0, 0), (1, 0), (1, 1)])
def test_the_heat_map_peaks_on_the_evidence_after_exif_rotation(tmp_path, corner):
    """The oracle is a network whose first class is, by construction, the amount of red."""
    spec = ClassifierSpec("paper", "zf", ("red", "other"), (1,), "avg", short_side=128)
    model = Model(SPPNet(spec)).eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.weight.zero_()[0, 0] = 1
    upright = np.zeros((300, 500, 3), np.uint8)
    top, left = 40 + 130 * corner[0], 60 + 290 * corner[1]
    upright[top : top + 90, left : left + 90, 0] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(upright).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.jpg", exif=exif)
    heat_map = model.heat_map(tmp_path / "rotated.jpg", "red")
    assert heat_map.shape == (300, 500) and (heat_map.min(), heat_map.max()) == (0, 1)
    assert upright[np.unravel_index(heat_map.argmax(), heat_map.shape)][0] == 255


def test_explain_writes_a_heat_map_for_each_readable_image(trained, tmp_path):
    save_image(Image.fromarray(make_noise((90, 200))), tmp_path / "in/sub/a.png")
    (tmp_path / "in/broken.jpg").touch()
    assert len(predict(trained / "best.ckpt", tmp_path / "in", tmp_path / "in/out", "explain=true")) == 2
    assert [Image.open(path).size for path in tmp_path.glob("in/out/pictures/**/*.*")] == [(200, 90)]


def test_csv_outputs_list_every_image_and_escape_formulas(tmp_path):
    root = make_classes(tmp_path / "data", {"blue": 10, "red": 10})
    (root / "red").rename(root / '=cmd|"é",1')
    run_command("train", *TINY_RESNET, "trainer.max_epochs=3", f"data.root={root}", f"output_dir={tmp_path}/run")
    scored, metrics = read_csv_rows(tmp_path / "run/scored.csv"), load_metrics(tmp_path / "run")["views"]["full"]
    assert len(scored) == metrics["images"] and np.mean([row["right"] == "True" for row in scored]) == metrics["top1"]
    assert {row["truth"] for row in scored} == {"blue", '\'=cmd|"é",1'}
    (root / "blue/broken.jpg").touch()
    arguments = ["predict", f"checkpoint={tmp_path}/run/last.ckpt", f"input={root}", "format=csv"]
    run_command(*arguments, f"output_dir={tmp_path}/run")
    rows = {row["path"]: row for row in read_csv_rows(tmp_path / "run/predictions.csv")}
    assert len(rows) == 21 and rows[str(root / "blue/broken.jpg")]["error"] == "the file is empty"
    for row in scored:
        assert rows[row["path"]]["label"] == row["label"]
        assert float(rows[row["path"]]["score"]) == pytest.approx(float(row["score"]), abs=0.02)
    assert "already holds predictions.csv" in run_expecting_error(*arguments, f"output_dir={tmp_path}/run")


def test_a_sweep_writes_its_parameters_and_scores(photos, tmp_path):
    output = run_command(
        "train", *TINY_RESNET, f"data.root={photos}", f"output_dir={tmp_path}", "recipe.lr=0,0.02", "-m"
    )
    rows = read_csv_rows(tmp_path / "sweep.csv")
    assert list(rows[0])[:3] == ["job", "recipe.lr", "center/top1"] and "sweep.csv" in output
    assert {row["job"]: row["recipe.lr"] for row in rows} == {"0": "0", "1": "0.02"}
    scores = [float(row["score"]) for row in rows]
    assert scores == pytest.approx([load_metrics(tmp_path / row["job"])["score"] for row in rows], abs=1e-6)
    assert scores[0] >= scores[1]
