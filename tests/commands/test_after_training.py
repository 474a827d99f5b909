import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import sppcls
from sppcls.inference.predictor import InferenceOptions
from tests.helpers import (
    CHECKOUT,
    TINY_RESNET,
    load_metrics,
    load_predictions,
    make_classes,
    make_noise,
    read_code_blocks,
    run_command,
    run_expecting_error,
)

TIMM = ["model=timm", "model.name=shallow_resnet", "model.pretrained=false", "logger=csv"]


def evaluate(checkpoint, root, output_dir, *overrides):
    run_command(
        "eval", f"checkpoint={checkpoint}", f"data.root={root}", f"output_dir={output_dir}", "logger=csv", *overrides
    )
    return load_metrics(output_dir)


def predict(checkpoint, source, output_dir, *overrides):
    run_command("predict", f"checkpoint={checkpoint}", f"input={source}", f"output_dir={output_dir}", *overrides)
    return load_predictions(output_dir)


def test_eval_reproduces_the_training_metrics_and_supports_every_view(trained, photos, tmp_path):
    views = evaluate(trained / "last.ckpt", photos, tmp_path, "views=[center,full,ten_crop,multi_view]")["views"]
    assert {view: views[view] for view in ("center", "full")} == load_metrics(trained)["views"]
    assert all(metrics["top1"] > 0.9 and metrics["images"] == 21 for metrics in views.values())


def test_eval_matches_classes_by_name_and_excludes_training_images(trained, photos, tmp_path):
    root, last = tmp_path / "data", trained / "last.ckpt"
    shutil.copytree(photos / "val/red", root / "red")
    shutil.copy(photos / "train/red/0.png", root / "red/renamed.png")
    metrics = evaluate(last, root, tmp_path / "a")
    assert metrics["views"]["full"]["per_class"]["red"] == {"precision": 1, "recall": 1, "images": 7}
    assert metrics["trained_on"]["images"] == 1
    assert evaluate(last, root, tmp_path / "b", "include_trained=true")["views"]["full"]["images"] == 8
    assert "trained on all" in run_expecting_error(
        "eval", f"checkpoint={last}", f"data.root={photos}", "data.split=train"
    )
    make_classes(root, {"purple": 1})
    assert "does not know: purple" in run_expecting_error("eval", f"checkpoint={last}", f"data.root={root}")
    assert "Did you mean" in run_expecting_error("eval", f"checkpoint={trained}", f"data.root={root}")
    assert "already holds" in run_expecting_error(
        "eval", f"checkpoint={last}", f"data.root={photos}", f"output_dir={trained}"
    )


def test_predict_agrees_with_eval_and_load_and_continues_after_unreadable_files(trained, tmp_path):
    root, last = tmp_path / "data", trained / "last.ckpt"
    for name, color in (
        ("blue", "teal"),
        ("green", "olive"),
        ("red", "purple"),
    ):  # ambiguous colors, so that misclassifications occur
        make_classes(root, {color: 8})
        (root / color).rename(root / name)
    (root / "red/empty.jpg").touch()
    predictions = predict(last, root, tmp_path / "predicted", "top_k=2")
    assert [prediction for prediction in predictions if "error" in prediction] == [
        {"path": str(root / "red/empty.jpg"), "error": "the file is empty"}
    ]
    scored = evaluate(last, root, tmp_path / "scored")["views"]["full"]
    assert (
        sum(prediction.get("label") == prediction["path"].split("/")[-2] for prediction in predictions) / 24
        == scored["top1"]
        < 1
    )
    model = sppcls.load(last)
    assert model.predict(root, top_k=2) == predictions
    opened, named = ([source] * 8 for source in (Image.open(predictions[0]["path"]), predictions[0]["path"]))
    assert model.predict(opened) == [{**prediction, "path": None} for prediction in model.predict(named)]
    assert not model.training and model(torch.rand(2, 3, 70, 90)).shape == (2, len(model.classes))


def test_predictions_are_streamed_with_bounded_prefetch(trained):
    consumed = []

    def generate_images():
        while True:
            consumed.append(1)
            yield Image.fromarray(make_noise((73, 73)))

    network = sppcls.load(trained / "last.ckpt").network
    predictor = network.task.build_predictor([network], InferenceOptions(view="full"))
    predictor.chunk_size = 8
    stream = predictor.predict(generate_images())
    assert next(stream)["label"] and len(consumed) <= 17


def test_predict_supports_an_ensemble_and_another_short_side(trained, photos, tmp_path):
    run_command("train", *TINY_RESNET, f"data.root={photos}", f"output_dir={tmp_path}/other", "sampler.sizes=[80]")
    paths, image = [trained / "last.ckpt", tmp_path / "other/last.ckpt"], photos / "val/red/1.png"

    def get_red_score(checkpoint, output_dir, *overrides):
        (prediction,) = predict(checkpoint, image, tmp_path / output_dir, *overrides)
        return next(entry["score"] for entry in prediction["top"] if entry["label"] == "red")

    assert get_red_score(f"[{paths[0]},{paths[1]}]", "both") == pytest.approx(
        (get_red_score(paths[0], "a") + get_red_score(paths[1], "b")) / 2
    )
    logits = sppcls.load(paths[0])(sppcls.read_image(image)[None] / 255)
    assert get_red_score(paths[0], "c", "short_side=80", "trainer.precision=32") == pytest.approx(
        logits.softmax(1)[0, 2].item(), abs=1e-5
    )


def test_a_checkpoint_stores_the_white_level_of_16_bit_files(tmp_path):
    for name, level in (("bright", 4000), ("dark", 250)):
        (tmp_path / "data" / name).mkdir(parents=True)
        for i in range(6):
            Image.fromarray(np.full((73, 73), level - i, np.uint16)).save(tmp_path / "data" / name / f"{i}.png")
    run_command("train", *TINY_RESNET, f"data.root={tmp_path}/data", f"output_dir={tmp_path}/run")
    model = sppcls.load(tmp_path / "run/last.ckpt")
    high_bit_depth, plain = model.predict(
        [tmp_path / "data/dark/0.png", Image.new("L", (73, 73), 16)], precision="32-true"
    )
    assert high_bit_depth["score"] == pytest.approx(plain["score"], abs=1e-6)


@pytest.mark.parametrize("source", [["layer=pyramid", "spp.levels=[2]"], ["layer=fc6"], TIMM], ids=lambda x: x[0])
def test_a_probe_checkpoint_can_be_evaluated(trained, photos, tmp_path, source):
    frozen = [*TIMM, "short_side=64"] if source is TIMM else [f"checkpoint={trained}/best.ckpt", *source, "logger=csv"]
    run_command("probe", *frozen, f"data.root={photos}", f"output_dir={tmp_path}/probe")
    probed = load_metrics(tmp_path / "probe")["views"]["full"]
    assert probed["top1"] > 0.9
    assert evaluate(tmp_path / "probe/last.ckpt", photos, tmp_path / "scored")["views"]["full"] == probed


def test_a_probe_reuses_cached_features_with_another_pyramid(photos, tmp_path, monkeypatch):
    arguments = ["probe", *TIMM, "short_side=64", "trainer.precision=32", "c=1", f"data.root={photos}"]
    run_command(*arguments, "spp.pool=avg", f"output_dir={tmp_path}/plain")
    run_command(*arguments, "keep_maps=true", f"output_dir={tmp_path}/first")
    monkeypatch.delattr("sppcls.features.feature_cache.compute_frozen_features")
    run_command(*arguments, "keep_maps=true", "spp.pool=avg", f"output_dir={tmp_path}/kept")
    plain, kept = (torch.load(tmp_path / run / "last.ckpt")["state_dict"] for run in ("plain", "kept"))
    assert torch.cosine_similarity(plain["classifier.weight"], kept["classifier.weight"]).min() > 0.99


def test_the_caltech_protocol_trains_on_30_and_tests_on_at_most_50(tmp_path):
    root = make_classes(tmp_path / "data", {"blue": 33, "red": 90}, shapes=[(20, 20)])
    arguments = ["probe", *TIMM, "short_side=64", "protocol=caltech101", "splits=2", f"data.root={root}"]
    run_command(*arguments, f"output_dir={tmp_path}/run")
    metrics = load_metrics(tmp_path / "run")
    assert [row["images"] for row in metrics["views"]["full"]["per_class"].values()] == [3, 50]
    assert len(metrics["splits"]) == 2 and len(torch.load(tmp_path / "run/last.ckpt")["trained_on"]) == 60
    assert "These have fewer: green" in run_expecting_error(
        *arguments[:-1], f"data.root={make_classes(root, {'green': 30})}"
    )


def test_voc_classification_is_multi_label(tmp_path):
    root = tmp_path / "voc"
    (root / "JPEGImages").mkdir(parents=True)
    (root / "ImageSets/Main").mkdir(parents=True)
    for i in range(60):
        pixels = make_noise((40, 50), i) // 4
        pixels[:20, :, 0] += 180 * (i % 2)
        pixels[20:, :, 2] += 180 * (i % 3 == 0)
        Image.fromarray(pixels).save(root / f"JPEGImages/{i:03}.jpg")
    for split, indices in (("trainval", range(42)), ("test", range(42, 60))):
        for name, is_present in (("red", lambda i: i % 2), ("blue", lambda i: i % 3 == 0)):
            predictions = [f"{i:03} {1 if is_present(i) else -1:2}\r\n" for i in indices]
            (root / f"ImageSets/Main/{name}_{split}.txt").write_text("".join(predictions), encoding="utf-8-sig")
    run_command("probe", *TIMM, "short_side=64", f"data.root={root}", f"output_dir={tmp_path}/run")
    probed = load_metrics(tmp_path / "run")["views"]["full"]
    assert probed["images"] == 18 and probed["map"] > 0.95
    assert evaluate(tmp_path / "run/last.ckpt", root, tmp_path / "scored")["views"]["full"] == probed
    (both,) = predict(tmp_path / "run/last.ckpt", root / "JPEGImages/045.jpg", tmp_path / "predicted")
    assert min(entry["score"] for entry in both["top"]) > 0.5


@pytest.mark.parametrize(("model", "view"), [("zf", "full"), ("shallow_resnet", "center")])
def test_the_documented_onnx_example_reproduces_predict(trained, photos, tmp_path, monkeypatch, model, view):
    if model != "zf":
        run_command(
            "train", *TINY_RESNET, "spp.levels=[1,3]", "spp.pool=all", f"data.root={photos}", f"output_dir={tmp_path}"
        )
    saved, checkpoint = torch.load((trained if model == "zf" else tmp_path) / "best.ckpt"), tmp_path / "viewed.ckpt"
    saved["spec"]["view"] = view
    torch.save(saved, checkpoint)
    assert "10 unseen shapes" in run_command("export", f"checkpoint={checkpoint}", f"output_dir={tmp_path}")
    assert str(CHECKOUT).encode() not in (tmp_path / "model.onnx").read_bytes()
    example = read_code_blocks("docs/using-a-model.md", "python")[-1]
    assert "torch" not in example
    monkeypatch.chdir(tmp_path)
    for shape in [(40, 55), (900, 700), (50, 1200)]:
        exif = Image.Exif()
        exif[0x0112] = 6
        Image.fromarray(make_noise(shape)).save("photo.jpg", exif=exif)
        namespace = {}
        exec(example, namespace)
        (expected,) = sppcls.load(checkpoint).predict("photo.jpg", precision="32-true")
        assert (namespace["label"], namespace["score"]) == (
            expected["label"],
            pytest.approx(expected["score"], abs=1e-4),
        )
