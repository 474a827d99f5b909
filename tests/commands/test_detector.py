import json
import shutil
import signal
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_iou

import sppcls as package
from sppcls.features import feature_cache
from sppcls.tasks.detection.exporter import DetectorExporter
from sppcls.tasks.detection.module import DetectionModule
from sppcls.tasks.detection.selective_search import proposals, stages
from tests.detection.synthetic import TINY_DETECTOR, draw_image, write_coco, write_voc
from tests.helpers import (
    assert_same_weights,
    load_metrics,
    load_predictions,
    make_classes,
    read_code_blocks,
    run_command,
    run_expecting_error,
)

PAPER = ["recipe=paper", "recipe.context=[]", "recipe.lr=1e-2", "recipe.min_steps=24", "proposals.density=0"]


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    root = tmp_path_factory.mktemp("coco")
    write_coco(root / "annotations/instances_train.json", root / "train", range(24))
    write_coco(root / "annotations/instances_val.json", root / "val", range(24, 32))
    return root


@pytest.fixture(scope="module")
def detector(coco, tmp_path_factory):
    output_dir = tmp_path_factory.mktemp("detector")
    arguments = [*TINY_DETECTOR[:-1], "logger.images=true", "recipe.min_steps=90"]
    run_command("train-detector", *arguments, f"data.root={coco}", f"output_dir={output_dir}")
    return output_dir


@pytest.fixture(scope="module")
def small_data(tmp_path_factory):
    """The overrides for six training images, in six batches per epoch, and three validation images."""
    root = write_voc(tmp_path_factory.mktemp("voc") / "data", range(1, 10), train=range(1, 7), val=range(7, 10))
    return [f"data.root={root}", "recipe.images=1"]


@pytest.fixture(scope="module")
def paper_arguments(small_data):
    return ["train-detector", *TINY_DETECTOR, *PAPER, *small_data, "scales=[96,320]", "trainer.deterministic=true"]


@pytest.fixture(scope="module")
def paper_detector(paper_arguments, tmp_path_factory):
    output_dir = tmp_path_factory.mktemp("paper")
    run_command(*paper_arguments, f"output_dir={output_dir}")
    return output_dir


@pytest.fixture(scope="module")
def onnx_directory(detector, tmp_path_factory):
    """The output directory of a float32 export of `detector`."""
    output_dir = tmp_path_factory.mktemp("onnx")
    run_command("export", f"checkpoint={detector}/best.ckpt", f"output_dir={output_dir}")
    return output_dir


def evaluate(output_dir, *arguments):
    run_command("eval", "logger=csv", f"output_dir={output_dir}", *arguments)
    return load_metrics(output_dir)


def forbid_calls(monkeypatch, *targets):
    for namespace, name in targets:
        monkeypatch.setattr(namespace, name, lambda *_, name=name: pytest.fail(f"{name} ran again"))


def stop_at_step(monkeypatch, step_index):
    step = DetectionModule.training_step

    def run_step_with_signal(self, *batch):
        if self.global_step == step_index:
            signal.raise_signal(signal.SIGTERM)
        return step(self, *batch)

    monkeypatch.setattr(DetectionModule, "training_step", run_step_with_signal)


def test_training_converges_and_writes_the_report(detector):
    metrics = load_metrics(detector)
    assert metrics["map"] > 0.8 and metrics["images"] == 8 and list(metrics["ap"]) == ["blue", "red"]
    assert metrics["proposals"]["recall"] == 1 and len(metrics["epochs"]) == 15
    page = (detector / "report.html").read_text(encoding="utf-8")
    assert page.count("Precision-recall curve of") == 2 and page.count("data:image/jpeg") >= 8
    assert "Worst false negatives" in page and 0.4 < metrics["coco_ap"] < metrics["ap50"]
    logged = next(detector.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert all(
        key in logged for key in (b"val/full/coco_ap", b"final/map", b"results/precision_recall", b"results/detections")
    )


def test_eval_repeats_the_score_from_either_format_without_the_training_images(detector, coco, tmp_path):
    checkpoint, expected = f"checkpoint={detector}/last.ckpt", load_metrics(detector)["ap"]
    assert evaluate(tmp_path / "a", checkpoint, f"data.root={coco}")["ap"] == expected
    mixed = evaluate(tmp_path / "b", checkpoint, f"data.root={write_voc(tmp_path / 'voc', range(20, 32))}")
    assert (mixed["ap"], mixed["trained_on"]["images"]) == (expected, 4)


def test_predict_gives_coco_results_that_score_as_eval_does(detector, coco, tmp_path):
    annotation_file = coco / "annotations/instances_val.json"
    run_command(
        "predict",
        f"checkpoint={detector}/last.ckpt",
        f"input={annotation_file}",
        "min_score=0.9",
        f"output_dir={tmp_path}",
    )
    truth = COCO(annotation_file)
    evaluator = COCOeval(truth, truth.loadRes(str(tmp_path / "coco_results.json")), "bbox")
    evaluator.params.recThrs = torch.arange(11).double().div(10).numpy()
    evaluator.evaluate()
    evaluator.accumulate()
    assert evaluator.eval["precision"][0, :, 1:, 0, -1].mean() == pytest.approx(load_metrics(detector)["map"])


def test_predict_returns_and_draws_boxes_in_the_upright_original(detector, tmp_path):
    image, objects = draw_image(25)
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "deep").mkdir()
    image.resize((640, 480)).rotate(90, expand=True).save(tmp_path / "deep/rotated.png", exif=exif)
    Image.new("RGB", (1, 1)).save(tmp_path / "0007.jpg")
    (tmp_path / "bad.jpg").touch()
    checkpoint, results = detector / "last.ckpt", tmp_path / "results"
    run_command("predict", f"checkpoint={checkpoint}", f"input={tmp_path}", "draw=true", f"output_dir={results}")
    single_pixel, empty_file, rotated = load_predictions(results)
    assert "detections" in single_pixel and empty_file["error"] == "the file is empty"
    for label, box in objects:
        best = next(detection for detection in rotated["detections"] if detection["label"] == label)
        assert best["box"] == pytest.approx([4 * edge for edge in box], abs=45)
    assert Image.open(results / "pictures/deep/rotated.png.jpg").size == (640, 480)
    assert json.loads((results / "coco_results.json").read_text())[-1]["image_id"] == "deep/rotated"
    assert package.load(checkpoint).predict(tmp_path / "deep") == [rotated]


def test_a_low_confidence_detector_displays_detections_from_its_tuned_threshold(small_data, coco, tmp_path):
    run_command("train-detector", *TINY_DETECTOR, "trainer.max_epochs=1", *small_data, f"output_dir={tmp_path}")
    last, threshold = tmp_path / "last.ckpt", load_metrics(tmp_path)["threshold"]
    assert package.load(last).network.calibration.threshold == threshold < 0.5
    output = run_command(
        "predict", f"checkpoint={last}", f"input={coco}/val", "draw=true", f"output_dir={tmp_path}/new"
    )
    assert " × " in output


def test_only_selective_search_needs_opencv(detector, paper_detector, coco, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    root = write_voc(tmp_path / "voc", [1, 2, 3], train=[1, 2], val=[3])
    overrides = [f"data.root={root}", f"cache_dir={tmp_path}/cache"]
    run_command("prepare", *overrides)
    run_command("train-detector", *TINY_DETECTOR, *overrides, "trainer.max_epochs=1")
    assert package.load(detector / "best.ckpt").predict(draw_image(25)[0])[0]["detections"]
    assert "pip install opencv" in run_expecting_error(
        "predict", f"checkpoint={paper_detector}/last.ckpt", f"input={coco}/val"
    )


def test_validation_keeps_the_best_weights_and_stops_early(detector, coco, tmp_path):
    overrides = [
        f"init={detector}/last.ckpt",
        "recipe.lr=1",
        "trainer.max_epochs=400",
        "early_stopping=2",
        "logger=csv",
    ]
    assert "Stopping early" in run_command("train-detector", *overrides, f"data.root={coco}", f"output_dir={tmp_path}")
    metrics = load_metrics(tmp_path)
    scores = [epoch["views"]["full"]["coco_ap"] for epoch in metrics["epochs"]]
    assert metrics["best"]["coco_ap"] == max(scores) > scores[-1] == metrics["coco_ap"]
    reevaluated = evaluate(tmp_path / "again", f"checkpoint={tmp_path}/best.ckpt", f"data.root={coco}")
    assert (reevaluated["coco_ap"], reevaluated["threshold"]) == (max(scores), metrics["best"]["threshold"])
    assert reevaluated["score"] == reevaluated["coco_ap"] and metrics["coco_ap"] < metrics["score"] <= max(scores)


def test_a_test_split_selects_no_checkpoint_and_init_keeps_matching_classes(detector, tmp_path):
    root = write_voc(tmp_path / "voc", range(33, 45), trainval=range(33, 39), test=range(39, 45))
    for path in root.glob("Annotations/*"):
        path.write_text(path.read_text().replace("blue", "sky"))
    overrides = ["train-detector", f"init={detector}/best.ckpt", f"data.root={root}", "logger=csv", "recipe.lr=0"]
    run_command(*overrides, "trainer.max_epochs=2", f"output_dir={tmp_path}/run")
    metrics = load_metrics(tmp_path / "run")
    assert metrics["ap"]["red"] > 0.9 and not any(epoch.get("views") for epoch in metrics["epochs"])
    assert_same_weights(tmp_path / "run/best.ckpt", tmp_path / "run/last.ckpt")
    assert len(torch.load(tmp_path / "run/best.ckpt")["trained_on"]) > 24
    assert "needs validation images" in run_expecting_error(*overrides, "early_stopping=1")


def test_top_blocks_train_at_two_scales_and_resume_exactly(small_data, tmp_path):
    torch.save((initial_state := timm.create_model("test_vit").state_dict()), tmp_path / "weights")
    overrides = [*TINY_DETECTOR[1:], *small_data, "model.name=test_vit", f"model.weights={tmp_path}/weights"]
    overrides += [
        "scales=[64,96]",
        "recipe.blocks=1",
        "resume=true",
        "trainer.max_epochs=2",
        "trainer.deterministic=true",
    ]
    run_command("train-detector", *overrides, f"output_dir={tmp_path}/full")
    with pytest.MonkeyPatch.context() as patch:
        stop_at_step(patch, 7)
        run_command("train-detector", *overrides, f"output_dir={tmp_path}/resumed", status=128 + signal.SIGTERM)
    run_command("train-detector", *overrides, f"output_dir={tmp_path}/resumed")
    assert_same_weights(tmp_path / "full/last.ckpt", tmp_path / "resumed/last.ckpt")
    assert sorted(epoch["size"] for epoch in load_metrics(tmp_path / "full")["epochs"]) == [64, 96]
    weights = torch.load(tmp_path / "full/last.ckpt")["state_dict"]
    names = [f"blocks.{block}.mlp.fc1.weight" for block in (4, 5)]
    assert [torch.equal(weights[f"backbone.model.{name}"], initial_state[name]) for name in names] == [True, False]


def test_the_documented_onnx_code_matches_predict_at_any_size(detector, onnx_directory, tmp_path, monkeypatch):
    shutil.copy(onnx_directory / "model.onnx", tmp_path)
    monkeypatch.chdir(tmp_path)
    model, compared_count = package.load(detector / "best.ckpt"), 0
    (example,) = read_code_blocks("docs/detection.md", "python")
    sizes = [(160, 120), (97, 71), (128, 128), (333, 250), (500, 381), (171, 128), (200, 133), (150, 190), (400, 90)]
    for index, size in enumerate([*sizes, (40, 700)], start=41):
        draw_image(index)[0].resize(size).save("photo.jpg")
        exec(example, names := {})
        boxes, scores, labels, meta = map(names.get, ("boxes", "scores", "labels", "meta"))
        expected = model.predict("photo.jpg", min_score=meta["threshold"], precision="32-true")[0]["detections"]
        for detection in expected:
            nearest = np.abs(boxes - detection["box"]).max(axis=1).argmin()
            assert list(boxes[nearest]) == pytest.approx(detection["box"], abs=1)
            assert meta["classes"][labels[nearest]] == detection["label"]
            assert scores[nearest] == pytest.approx(detection["score"], abs=0.02)
        assert (scores >= meta["threshold"] + 0.02).sum() <= len(expected)
        compared_count += len(expected)
    assert compared_count >= 10
    casts = [x.i for node in onnx.load("model.onnx").graph.node for x in node.attribute if x.name == "to"]
    assert onnx.TensorProto.BFLOAT16 in casts  # as in predict, or NMS would break near-ties differently


def test_an_int8_export_matches_predict(detector, onnx_directory, coco, tmp_path, monkeypatch):
    monkeypatch.setattr(DetectorExporter, "export", lambda _: (onnx_directory / "model.onnx").read_bytes())
    arguments = [f"checkpoint={detector}/best.ckpt", "precision=int8", "max_drop=0.1", f"output_dir={tmp_path}"]
    assert "On 8 held-out images" in run_command("export", *arguments)
    session, model = onnxruntime.InferenceSession(tmp_path / "model.onnx"), package.load(detector / "best.ckpt")
    assert any(x.data_type == onnx.TensorProto.INT8 for x in onnx.load(tmp_path / "model.onnx").graph.initializer)
    lines = [
        line
        for line in model.predict(coco / "val", min_score=model.network.calibration.threshold)
        if line["detections"]
    ]
    assert len(lines) >= 4
    for line in lines:
        pixels, best = package.read_image(line["path"])[None] / 255, line["detections"][0]
        boxes, labels = session.run(["boxes", "labels"], {"images": pixels.numpy()})
        overlaps = box_iou(torch.tensor([best["box"]]), torch.from_numpy(boxes[:5]))[0].numpy()
        assert ((overlaps > 0.6) & (labels[:5] == model.spec.classes.index(best["label"]))).any()


def test_the_paper_recipe_supports_inference_options_and_ensembles(paper_detector, detector, coco, tmp_path):
    assert load_metrics(paper_detector)["map"] > 0.5
    boxes = set()
    for index, options in enumerate(([], ["scoring=softmax"], ["regression=false"], ["scales=[320]"])):
        output_dir = tmp_path / str(index)
        arguments = [f"checkpoint={paper_detector}/last.ckpt", f"input={coco}/val/1.png", f"output_dir={output_dir}"]
        run_command("predict", *arguments, *options)
        boxes.add(str(load_predictions(output_dir)))
    assert len(boxes) == 4
    both = evaluate(
        tmp_path / "both", f"checkpoint=[{paper_detector}/last.ckpt,{detector}/last.ckpt]", f"data.root={coco}"
    )
    assert both["map"] > 0.5


def test_an_interrupted_run_repeats_no_stage_and_ends_the_same(paper_arguments, paper_detector, tmp_path, monkeypatch):
    arguments = [*paper_arguments, f"output_dir={tmp_path}", "resume=true"]
    forbid_calls(monkeypatch, (proposals, "propose"), (feature_cache, "compute_frozen_features"))
    with monkeypatch.context() as patch:
        stop_at_step(patch, 7)
        run_command(*arguments, status=128 + signal.SIGTERM)
    with monkeypatch.context() as patch:
        patch.setattr(stages, "fit_ridge", lambda _: signal.default_int_handler(signal.SIGINT, None))
        assert "Resuming at epoch 2, batch 3" in run_command(*arguments, status=128 + signal.SIGINT)
    assert package.load(tmp_path / "last.ckpt").spec.regressor == "head"
    assert "recipe.nms was 0.3" in run_expecting_error(*arguments, "recipe.nms=0.5")
    with monkeypatch.context() as patch:
        forbid_calls(patch, (DetectionModule, "training_step"), (stages, "fit_svms"))
        run_command(*arguments)
    assert_same_weights(tmp_path / "last.ckpt", paper_detector / "last.ckpt")
    assert load_metrics(tmp_path)["ap"] == load_metrics(paper_detector)["ap"]
    assert "Fitted the SVMs" in run_command(*arguments, "trainer.max_epochs=5")


def test_a_classifier_checkpoint_initializes_the_backbone_and_hidden_layers(trained, tmp_path):
    root = write_voc(tmp_path / "voc", [1, 2, 3], train=[1, 2], val=[3])
    arguments = [*TINY_DETECTOR, *PAPER, "model.hidden=[32]", "spp.levels=[1,2]", "recipe.lr=0", "trainer.max_epochs=1"]
    run_command(
        "train-detector",
        *arguments,
        f"checkpoint={trained}/best.ckpt",
        f"data.root={root}",
        f"output_dir={tmp_path}/run",
    )
    source_state, state = (
        torch.load(path)["state_dict"] for path in (trained / "best.ckpt", tmp_path / "run/last.ckpt")
    )
    assert all(
        torch.equal(state[name], tensor)
        for name, tensor in source_state.items()
        if name.startswith(("backbone", "hidden"))
    )


def test_prepare_caches_all_proposals(tmp_path, monkeypatch):
    overrides = [
        f"data.root={write_voc(tmp_path / 'voc', range(1, 7), train=[1, 2, 3], val=[4])}",
        f"cache_dir={tmp_path}/c",
        "proposals.method=search",
    ]
    run_command("prepare", *overrides, f"output_dir={tmp_path}/a")
    assert load_metrics(tmp_path / "a")["proposals"]["val"]["recall"] == 1
    assert "proposals" in run_command("cache", overrides[1])
    forbid_calls(monkeypatch, (proposals, "propose"))
    full_disk = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full_disk)
    assert "nearly full" in run_command(
        "train-detector", *TINY_DETECTOR, *overrides, "trainer.max_epochs=1", f"output_dir={tmp_path}/b"
    )
    assert not list(tmp_path.glob("c/stores/*-maps"))


def test_prepare_treats_class_directories_with_unrelated_files_as_classification(tmp_path):
    root = make_classes(tmp_path / "data", {"blue": 4, "red": 4})
    for unrelated_file in ("train_log.json", "about.xml"):
        (root / unrelated_file).write_text('{"images": 8}')
    run_command("prepare", f"data.root={root}", f"output_dir={tmp_path}/run")
    assert "proposals" not in load_metrics(tmp_path / "run")


def test_invalid_arguments_raise_user_errors(detector, paper_detector, trained, photos, coco):
    boxes, classifier = f"checkpoint={detector}/last.ckpt", f"checkpoint={trained}/best.ckpt"
    for arguments, message in (
        (["train-detector", *TINY_DETECTOR, f"data.root={photos}"], "has no boxes"),
        (["train-detector", *TINY_DETECTOR, "spp.bins=caffe"], "a detector cannot use it"),
        (["train", "data.task=boxes", f"data.root={photos}"], "data.task=boxes does not apply"),
        (["train-detector", "recipe.window=3"], "Did you mean recipe.windows?"),
        (["train-detector", "recipe=slow"], "recipe=slow is not one of: auto, fast, finetune, paper"),
        (["train-detector", boxes], "holds a detector, where a classifier is needed"),
        (["eval", f"checkpoint={detector}"], f"Did you mean {detector}/best.ckpt?"),
        (["export", f"checkpoint={paper_detector}/last.ckpt"], "needs selective search, which ONNX lacks"),
        (["export", boxes, "scales=[96,128]"], "An ONNX file has one scale"),
        (["train-detector", "proposals.method=learned", "recipe.scoring=svm"], "works on selective search"),
        (["train-detector", f"init={trained}/best.ckpt"], "give it as checkpoint="),
        (["train-detector", f"init={detector}/last.ckpt", "recipe.scoring=svm"], "has learned proposals"),
        (["eval", boxes, "scoring=svm", f"data.root={coco}"], "trained with recipe.scoring=svm"),
        (["eval", boxes, "data.split=train", f"data.root={coco}"], "was trained on all of"),
        (["eval", classifier, "scales=[224]"], "scales does not apply to single-label classification"),
        (["eval", f"checkpoint=[{detector}/last.ckpt,{trained}/best.ckpt]"], "cannot be combined"),
    ):
        assert message in run_expecting_error(*arguments)
