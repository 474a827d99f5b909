"""`score` and the headline, through the commands."""

import shutil
from itertools import product

import numpy as np
import pytest
from PIL import Image

from sppcls.inference.evaluator import Evaluator
from sppcls.tasks.classification import validator
from tests.commands.test_resume import interrupt
from tests.helpers import TINY_RESNET, load_metrics, make_classes, make_noise, run_command, save_image
from tests.reporting.test_wandb import load_offline_runs

ARGUMENTS = [*TINY_RESNET, "sampler.sizes=[32]", "augment.flip=false", "data.batch_size=4"]


@pytest.fixture(scope="module")
def random_labels(tmp_path_factory):
    root = tmp_path_factory.mktemp("random_labels")
    for split, name, index in product(("train", "val"), "ab", range(10)):
        # Upsampled noise is smooth, so that predictions vary between images.
        pixels = make_noise((6, 6), seed=[len(split), ord(name), index])
        save_image(Image.fromarray(pixels).resize((40, 40)), root / split / name / f"{index}.png")
    return root


def test_scores_on_random_labels_and_on_their_inverse_average_to_chance(random_labels, tmp_path):
    """That holds exactly if the validation labels select nothing. The best epochs' metrics average above chance."""
    inverse = shutil.copytree(random_labels, tmp_path / "inverse", ignore=shutil.ignore_patterns("val"))
    for source, destination in ("ab", "ba"):
        shutil.copytree(random_labels / "val" / source, inverse / "val" / destination)
    runs = []
    for index, root in enumerate((random_labels, inverse)):
        run_command("train", *ARGUMENTS, "trainer.max_epochs=6", f"data.root={root}", f"output_dir={tmp_path}/{index}")
        runs.append(load_metrics(tmp_path / str(index)))
    assert np.mean([run["score"] for run in runs]) == pytest.approx(0.5)
    assert np.mean([run["best"]["views"]["full"]["mean_per_class"] for run in runs]) > 0.51


def test_score_ignores_the_selected_view(random_labels, tmp_path, monkeypatch):
    predict = Evaluator.predict_top_k

    def predict_with_perfect_center(*args):
        predictions = predict(*args)
        return predictions | {"center": predictions["center"]._replace(classes=np.repeat([[0, 1], [1, 0]], 10, axis=0))}

    monkeypatch.setattr(Evaluator, "predict_top_k", predict_with_perfect_center)
    output = run_command("train", *ARGUMENTS, f"data.root={random_labels}", f"output_dir={tmp_path}")
    metrics = load_metrics(tmp_path)
    assert metrics["score"] == metrics["views"]["full"]["mean_per_class"]
    assert metrics["score"] < metrics["views"]["center"]["mean_per_class"] == 1
    assert "is statistically significant" in output and "Balanced accuracy 100.0% (center crop)" in output
    assert "default view is the center crop" in output and "cross-fitted" not in output


def test_score_is_cross_fitted_under_early_stopping_and_survives_a_resume(random_labels, tmp_path):
    keys = [*ARGUMENTS, "trainer.max_epochs=9", "early_stopping=3", f"data.root={random_labels}", "resume=true"]
    keys.append("model.name=test_resnet")  # a shallower network has the same score in every epoch
    interrupt(*keys, f"output_dir={tmp_path}", call=12)
    output, metrics = run_command("train", *keys, f"output_dir={tmp_path}"), load_metrics(tmp_path)
    halves = [epoch["cross_fitting"]["halves"] for epoch in metrics["epochs"]]
    scores = [epoch["views"]["full"]["mean_per_class"] for epoch in metrics["epochs"]]
    assert np.mean(halves, axis=1) == pytest.approx(scores) and len(set(scores)) > 1
    expected = np.mean([max(reversed(halves), key=lambda pair: pair[half])[1 - half] for half in (0, 1)])
    assert metrics["score"] == pytest.approx(expected) and f"(score) is {expected:.1%}" in output


def test_the_default_view_follows_all_validation_images(random_labels, tmp_path, monkeypatch):
    monkeypatch.setattr(validator, "choose_default_view", lambda *args: "center" if len(args[-1]) < 20 else "full")
    keys = ["trainer.limit_val_batches=0.5", f"data.root={random_labels}", f"output_dir={tmp_path}"]
    assert "default view" not in run_command("train", *ARGUMENTS, *keys)
    assert load_metrics(tmp_path)["default_view"] == load_metrics(tmp_path)["best"]["default_view"] == "full"


def test_the_headline_leads_with_balanced_accuracy_and_names_the_worst_class(trained, tmp_path):
    root = make_classes(tmp_path / "data", {"blue": 47, "red": 3}, shapes=[(60, 60)])
    for index in range(2):
        (root / f"blue/{index}.png").rename(root / f"red/mislabeled{index}.png")
    keys = [f"checkpoint={trained}/last.ckpt", f"data.root={root}", "logger=csv", f"output_dir={tmp_path}/run"]
    for text in (run_command("eval", *keys), (tmp_path / "run/report.html").read_text(encoding="utf-8")):
        assert text.index("Balanced accuracy 80.0% on 50 images") < text.index("Top-1 accuracy 96.0%")
        assert "Worst class: red, with recall 60.0% on 5 images." in text
    assert load_metrics(tmp_path / "run")["score"] == pytest.approx(0.8)


def test_a_multi_label_run_reports_the_cross_validated_f1_everywhere(tmp_path):
    labels, rows = (np.random.default_rng(0).random((46, 3)) < 0.35).astype(int), ["image,split,a,b,c"]
    for index, present in enumerate(labels.tolist()):
        save_image(Image.fromarray(make_noise((40, 40), index)), tmp_path / f"data/{index}.png")
        rows.append(",".join(map(str, [f"{index}.png", "train" if index < 16 else "val", *present])))
    (tmp_path / "data/labels.csv").write_text("\n".join(rows))
    keys = ["views=[full]", "logger=wandb", f"data.root={tmp_path}/data", f"output_dir={tmp_path}/run"]
    output, metrics = run_command("train", *ARGUMENTS, *keys), load_metrics(tmp_path / "run")
    cross_validated, tuned = metrics["cross_validated_f1"], metrics["views"]["full"]["f1"]
    assert cross_validated < tuned - 0.02
    (run,) = load_offline_runs(tmp_path / "run")
    reported = {run["summary"][f"{prefix}/full/f1"] for prefix in ("final", "best")}
    assert reported | {metrics["headlines"]["full/f1"], metrics["epochs"][-1]["views"]["full"]["f1"]} == {
        cross_validated
    }
    assert run["summary"]["score"] == metrics["score"] == metrics["views"]["full"]["map"]
    assert f"Cross-validated macro F1 {cross_validated:.1%}" in output and f"{tuned:.1%}" not in output
    assert f"Cross-validated macro F1 {cross_validated:.1%}" in (tmp_path / "run/report.html").read_text("utf-8")
