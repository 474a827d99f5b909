"""The steps of the method, each against an oracle or a known answer."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC
from torchvision.ops import box_iou

from sppcls.models.backbones.base import Features
from sppcls.models.sppnet import build_backbone
from sppcls.ops.boxes import compute_max_iou, compute_offset_iou, decode_boxes, encode_boxes
from sppcls.tasks.detection.average_precision import Detections, GroundTruth
from sppcls.tasks.detection.error_analysis import find_worst_errors
from sppcls.tasks.detection.evaluator import DetectionResults
from sppcls.tasks.detection.feature_dataset import choose_scale
from sppcls.tasks.detection.inference import DetectorEnsemble, DetectorInference
from sppcls.tasks.detection.network import Detector, DetectorSpec
from sppcls.tasks.detection.proposal_method import DetectionInputs
from sppcls.tasks.detection.recipe import DetectorRecipe
from sppcls.tasks.detection.selective_search import proposals, ridge, svm
from sppcls.tasks.detection.selective_search.roi_pooling import find_nearest_scales, pool_boxes
from sppcls.tasks.detection.selective_search.sampling import sample_boxes
from sppcls.tasks.detection.selective_search.search import SEARCHES, propose
from sppcls.tasks.detection.task import DetectionTask
from tests.detection.synthetic import draw_image, format_voc_xml, write_voc
from tests.helpers import CHECKOUT, build_test_dataset

PAPER_SCALES = (480, 576, 688, 864, 1200)


def make_random_boxes(seed, count, extent=100):
    generator = torch.Generator().manual_seed(seed)
    corners = extent * torch.rand(count, 2, generator=generator)
    return torch.cat([corners, corners + 20 + extent * torch.rand(count, 2, generator=generator)], dim=1)


def make_ground_truth(boxes, labels, crowds=(), crowd_labels=()):
    boxes, crowds = (torch.tensor(x, dtype=torch.float32).view(-1, 4) for x in (boxes, crowds))
    labels, crowd_labels = (torch.tensor(x, dtype=torch.long) for x in (labels, crowd_labels))
    return GroundTruth(boxes, labels, torch.zeros(len(boxes), dtype=torch.bool), crowds, crowd_labels)


@given(st.integers(0, 10**6))
def test_box_encoding_round_trips_and_preserves_iou(seed):
    first, second = make_random_boxes(seed, 9), make_random_boxes(seed + 1, 9)
    torch.testing.assert_close(decode_boxes(first, encode_boxes(first, second)), second, atol=1e-3, rtol=0)
    first_offsets, second_offsets = (encode_boxes(first.flip(0), boxes) for boxes in (first, second))
    torch.testing.assert_close(compute_offset_iou(first_offsets, second_offsets), box_iou(first, second).diagonal())


def test_each_box_selects_the_scale_at_which_it_is_nearest_to_224_pixels():
    sizes = torch.tensor([224 * 600 / scale for scale in PAPER_SCALES] + [590, 5])
    boxes = F.pad(sizes[:, None].repeat(1, 2), (2, 0))
    assert find_nearest_scales(boxes, (600, 800), PAPER_SCALES).tolist() == [0, 1, 2, 3, 4, 0, 4]


def test_a_box_is_pooled_from_its_roi_at_its_selected_scale():
    spec = DetectorSpec("timm", "resnet10t", ("a",), (1, 2), scales=(320, 640))
    network = Detector(spec)
    feature_maps = {size: torch.randn(1, 256, size // 16, size // 8).bfloat16() for size in spec.scales}
    boxes = torch.tensor([[16.0, 8, 136, 120], [40, 20, 92, 80], [17, 9, 135, 121]])  # of a 160×320 image
    inputs = DetectionInputs((160, 320), lambda size: Features(feature_maps[size], None, None), boxes)
    rois = pool_boxes(network, inputs, boxes, spec.scales)
    assert len(rois.pooled) == 2 and rois.inverse[0] == rois.inverse[2]
    torch.testing.assert_close(rois.boxes[rois.inverse[:2]], boxes[:2])
    for index, region in zip(
        rois.inverse, (feature_maps[320][..., 1:15, 2:17], feature_maps[640][..., 5:20, 10:23]), strict=False
    ):
        expected = torch.cat([F.adaptive_max_pool2d(region, level).flatten() for level in (1, 2)])
        assert torch.equal(rois.pooled[index], expected)


def test_an_image_without_proposals_has_no_detections():
    network = Detector(DetectorSpec("paper", "zf", ("a",), (1,), scoring="svm", regressor="ridge")).eval()
    detections, boxes = DetectorInference(network).detect(DetectionInputs((9, 9), None, torch.empty(0, 4)))
    assert [column.shape for column in (*detections, boxes)] == [(0, 4), (0,), (0,), (0, 4)]


def test_only_the_factory_refers_to_the_proposal_method_packages():
    package = CHECKOUT / "sppcls"
    for name in ("rpn", "selective_search"):
        paths = [path for path in package.rglob("*.py") if path.parent.name != name]
        users = [x.name for x in paths if re.search(rf"detection(\.| import .*){name}", x.read_text(encoding="utf-8"))]
        assert users == ["proposal_method.py"]


@pytest.mark.parametrize(
    ("name", "size"), [("resnet10t", 14), ("convnext_atto", 14), ("efficientnet_b0", 14), ("test_vit", 14)]
)
def test_a_timm_backbone_ends_at_stride_16(name, size):
    backbone = build_backbone("timm", name, max_stride=16).eval()
    assert backbone(torch.rand(1, 3, 224, 448)).shape == (1, backbone.channels, size, 2 * size)


def test_proposals_are_repeatable_and_in_the_originals_pixels():
    image, objects = draw_image(1)
    first, second = (propose(np.asarray(image), (1200, 1600), SEARCHES[0]) for _ in range(2))
    assert torch.equal(first, second)
    assert compute_max_iou(10.0 * torch.tensor([box for _, box in objects]), first)[0].min() > 0.85


def test_small_objects_get_a_denser_search_and_a_larger_scale(tmp_path):
    choices = []
    for size in (14, 150):
        root = write_voc(tmp_path / str(size), [1, 2], train=[1], val=[2])
        image, boxes = Image.new("RGB", (600, 600), "white"), [[x, x, x + size, x + size] for x in (30, 220, 410)]
        for x1, y1, x2, y2 in boxes:
            ImageDraw.Draw(image).rectangle((x1, y1, x2 - 1, y2 - 1), "red")
        image.save(root / "JPEGImages/001.png")
        (root / "Annotations/001.xml").write_text(format_voc_xml([("red", box) for box in boxes]))
        data = build_test_dataset(root, "fit", boxes=True, classes=["red"])
        density = proposals.choose_density("auto", data, tmp_path / "cache")
        cache = proposals.ProposalCache(density, tmp_path / "cache", data.pixel_range)
        assert cache.measure_recall(data.train, data.classes)["recall"] == 1
        choices.append((density, choose_scale(data)))
    assert choices == [(2, 672), (0, 224)]


@pytest.mark.parametrize("hard_negatives", [1.0, 0.5])
def test_a_quarter_of_the_sampled_rois_are_positive_and_none_is_in_a_crowd(hard_negatives):
    fields = dict.fromkeys(DetectorRecipe.__annotations__, 1) | {"levels": (1,), "context": ()}
    recipe = DetectorRecipe(**fields | {"windows": 64, "positives": 0.25, "hard_negatives": hard_negatives})
    boxes, truth = (
        make_random_boxes(0, 4000, extent=150),
        make_ground_truth([[20, 20, 120, 120]], [0], [[150, 0, 400, 400]], [0]),
    )
    indices = sample_boxes(boxes, truth, recipe, np.random.default_rng(0))
    ious = box_iou(boxes[indices], truth.boxes)[:, 0]
    assert len(set(indices.tolist())) == 64 and (ious >= 0.5).sum() == 16
    assert (ious < 0.1).any() == (hard_negatives < 1)
    assert ((boxes[indices, 0] + boxes[indices, 2]) / 2 < 150).all()


def test_a_box_is_a_negative_of_each_class_with_a_low_iou():
    truth = make_ground_truth([[0, 0, 10, 10]], [0], [[50, 0, 90, 40]], [1])
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 3.1], [0, 0, 10, 2.9], [55, 5, 60, 10]])
    assert svm.find_negatives(boxes, truth, 2).tolist() == [[False, True], [False, True], [True, True], [True, False]]


def test_hard_negative_mining_retains_few_negatives_and_matches_the_full_svm(monkeypatch):
    monkeypatch.setattr(svm, "REFIT_INTERVAL", 200)
    torch.manual_seed(0)
    positives, negatives = torch.randn(100, 8) + 1.5, torch.randn(6000, 8) - 0.5
    miner = svm.HardNegativeMiner(positives, torch.zeros(100, dtype=torch.long), class_count=1, max_negatives=10**6)
    disjoint_boxes = torch.arange(100.0)[:, None] * 10 + torch.tensor([0, 0, 5, 5])
    for features in negatives.split(100):
        miner.add_image(disjoint_boxes, features, torch.ones(100, 1, dtype=torch.bool))
    miner.refit()
    all_features, mean_norm = torch.cat([positives, negatives]), positives.norm(dim=1).mean()
    oracle = LinearSVC(C=svm.C, class_weight={1: 2, -1: 1}, intercept_scaling=svm.BIAS, tol=1e-6)
    oracle.fit(all_features / mean_norm, [1] * 100 + [-1] * 6000)
    expected = oracle.decision_function(all_features / mean_norm)
    np.testing.assert_allclose(F.linear(all_features, **miner.get_layer_state())[:, 0], expected, atol=0.05)
    assert miner.negative_count < 1000


def test_ridge_regression_matches_scikit_learn():
    torch.manual_seed(0)
    features, targets = torch.rand(30, 50), torch.randn(30, 4)
    oracle = Ridge(ridge.PENALTY * float(features.norm(dim=1).mean()) ** 2).fit(features, targets)
    for actual, expected in zip(ridge.solve_ridge(features, targets), (oracle.coef_, oracle.intercept_), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_an_ensemble_merges_detections_by_per_class_nms():
    inference = DetectorInference(Detector(DetectorSpec("paper", "zf", ("a", "b"), (1,))))
    box, overlapping, disjoint = [0.0, 0, 10, 10], [1.0, 0, 11, 10], [50.0, 0, 60, 10]
    first = Detections(torch.tensor([box, disjoint]), torch.tensor([0.6, 0.5]), torch.tensor([0, 0]))
    second = Detections(torch.tensor([overlapping, overlapping]), torch.tensor([0.9, 0.1]), torch.tensor([0, 1]))
    combined = DetectorEnsemble([inference, inference]).combine([first, second])
    assert (combined.boxes.tolist(), combined.labels.tolist()) == ([overlapping, disjoint, overlapping], [0, 0, 1])


def test_false_negatives_and_false_positives_are_ranked_by_score(tmp_path):
    split = build_test_dataset(write_voc(tmp_path / "voc", [1, 2]), "score", boxes=True, classes=["blue", "red"]).scored
    spec, background_box = DetectorSpec("paper", "zf", ("blue", "red"), (1,)), torch.tensor([[0.0, 0, 3, 3]])
    first, second = DetectionTask(spec.classes).get_targets(split)
    detections = [
        Detections(torch.cat([first.boxes, background_box]), torch.tensor([0.9, 0.3, 0.2]), first.labels[[0, 1, 0]]),
        Detections(second.boxes[[0, 0, 1]], torch.tensor([0.8, 0.7, 0.6]), second.labels[[0, 0, 0]]),
    ]
    false_negatives, false_positives = find_worst_errors(
        DetectionResults({"threshold": 0.5}, {}, detections, [first, second], split, spec), 5
    )
    assert [(x.image_index, x.box) for x in false_negatives] == [
        (1, second.boxes[1].tolist()),
        (0, first.boxes[1].tolist()),
    ]
    assert [(x.image_index, round(x.score, 1)) for x in false_positives] == [(1, 0.7), (1, 0.6)]
