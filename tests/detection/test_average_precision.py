import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sppcls.tasks.detection.average_precision import Detections, GroundTruth
from sppcls.tasks.detection.task import DetectionTask

CLASSES = ["a", "b"]


def make_random_images(seed, spacing, difficult=0.0, crowds=0):
    """Objects `spacing` apart, and detections on or near them and the crowds."""
    rng, images = np.random.default_rng(seed), []
    for image_id in range(8):
        count = rng.integers(0, 5) if image_id else 4
        corners = np.arange(count + crowds)[:, None] * [spacing, 0]
        boxes = torch.tensor(np.hstack([corners, corners + rng.integers(20, 40, corners.shape)])).float()
        labels = torch.arange(len(boxes)) % 2 if image_id == 0 else torch.tensor(rng.integers(0, 2, len(boxes)))
        difficult_mask = torch.tensor(rng.random(count) < difficult * bool(image_id))
        sources = torch.tensor(rng.integers(0, max(1, len(boxes)), 3 * len(boxes)))
        jittered = boxes[sources] + torch.tensor(rng.integers(-7, 8, (len(sources), 4)))
        scores = torch.tensor(rng.random(len(sources))).sort(descending=True).values
        detections = Detections(jittered, scores, labels[sources] ^ torch.tensor(rng.random(len(sources)) < 0.2))
        images.append(
            (detections, GroundTruth(boxes[:count], labels[:count], difficult_mask, boxes[count:], labels[count:]))
        )
    return images


def compute_metrics(images):
    return DetectionTask(tuple(CLASSES)).compute_metrics(*zip(*images, strict=True))[0]


def compute_devkit_ap(images, label):
    """The devkit's procedure, one detection at a time, in its 1-based and inclusive pixels."""

    def compute_iou(a, b):
        a, b = ([x1 + 1, y1 + 1, x2, y2] for x1, y1, x2, y2 in (a, b))
        width, height = min(a[2], b[2]) - max(a[0], b[0]) + 1, min(a[3], b[3]) - max(a[1], b[1]) + 1
        intersection = max(width, 0) * max(height, 0)
        return intersection / (sum((x2 - x1 + 1) * (y2 - y1 + 1) for x1, y1, x2, y2 in (a, b)) - intersection)

    ranked = [
        (score, image_id, box)
        for image_id, (detections, _) in enumerate(images)
        for box, score, predicted in zip(*(column.tolist() for column in detections), strict=True)
        if predicted == label
    ]
    object_count = sum(int(((truth.labels == label) & ~truth.difficult).sum()) for _, truth in images)
    matched, detection_count, points = set(), 0, []
    for _, image_id, box in sorted(ranked, reverse=True):
        truth = images[image_id][1]
        ious = [(compute_iou(box, gt), -i) for i, gt in enumerate(truth.boxes.tolist()) if truth.labels[i] == label]
        best, index = max(ious, default=(0, 0))
        if best >= 0.5 and truth.difficult[-index]:
            continue
        if best >= 0.5:
            matched.add((image_id, index))
        detection_count += 1
        points.append((len(matched), len(matched) / detection_count))

    def interpolate_precision(true_positive_count):
        return max((precision for count, precision in points if count >= true_positive_count), default=0)

    eleven_point_ap = sum(interpolate_precision(tenths * object_count / 10) for tenths in range(11)) / 11
    return eleven_point_ap, sum(
        interpolate_precision(true_positive_count) for true_positive_count in range(1, object_count + 1)
    ) / object_count


@given(st.integers(0, 10**6))
def test_voc_ap_matches_the_devkit_on_overlapping_and_difficult_objects(seed):
    images = make_random_images(seed, spacing=5, difficult=0.3)
    actual = compute_metrics(images)
    for label, name in enumerate(CLASSES):
        assert (actual["ap"][name], actual["ap_area"][name]) == pytest.approx(compute_devkit_ap(images, label))


def run_pycocotools(images, **params):
    def to_records(image_id, boxes, labels, **columns):
        for i, (x1, y1, x2, y2) in enumerate(boxes.tolist()):
            entry = {"image_id": image_id, "category_id": int(labels[i]), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            yield entry | {"area": (x2 - x1) * (y2 - y1)} | {key: column[i] for key, column in columns.items()}

    annotations, results = [], []
    for image_id, (detections, truth) in enumerate(images):
        annotations += to_records(image_id, truth.boxes, truth.labels, iscrowd=[0] * 9)
        annotations += to_records(image_id, truth.crowds, truth.crowd_labels, iscrowd=[1])
        results += to_records(image_id, detections.boxes, detections.labels, score=detections.scores.tolist())
    reference = COCO()
    reference.dataset = {"info": {}, "images": [{"id": i} for i in range(8)], "categories": [{"id": 0}, {"id": 1}]}
    reference.dataset["annotations"] = [entry | {"id": i + 1} for i, entry in enumerate(annotations)]
    reference.createIndex()
    evaluator = COCOeval(reference, reference.loadRes(results), "bbox")
    vars(evaluator.params).update(params)
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator


@pytest.mark.parametrize("seed", range(5))
def test_voc_ap_matches_pycocotools_on_disjoint_objects_and_crowds(seed):
    """COCO's matching differs from VOC's only where objects overlap."""
    images = make_random_images(seed, spacing=100, crowds=1)
    for key, recalls in (("ap", np.arange(11) / 10), ("ap_area", (np.arange(5000) + 0.5) / 5000)):
        evaluator = run_pycocotools(images, iouThrs=np.array([0.5]), recThrs=recalls)
        expected = evaluator.eval["precision"][0, :, :, 0, -1].mean(axis=0)
        assert list(compute_metrics(images)[key].values()) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_coco_metrics_match_pycocotools(seed):
    images = make_random_images(seed, spacing=15, crowds=1)
    (evaluator := run_pycocotools(images)).summarize()
    actual = [compute_metrics(images)[key] for key in ("coco_ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")]
    assert actual == pytest.approx([None if x < 0 else x for x in evaluator.stats[:6]])


@pytest.mark.parametrize(("indices", "expected"), [([0, 1], 1), ([1], 1), ([0], 0), ([], 0), ([2, 1], 0.5)])
def test_coco_metrics_ignore_difficult_objects(indices, expected):
    """The third box lies inside the difficult object, and would be ignored only if that were a crowd."""
    boxes, labels = torch.tensor([[0.0, 0, 50, 50], [60, 0, 90, 30], [0, 0, 9, 9]]), torch.zeros(3, dtype=torch.long)
    truth = GroundTruth(boxes[:2], labels[:2], torch.tensor([True, False]), boxes[:0], labels[:0])
    detections = Detections(boxes[indices], torch.tensor([0.9, 0.8])[: len(indices)], labels[indices])
    assert compute_metrics([(detections, truth)])["coco_ap"] == pytest.approx(expected)
