"""The parts of the region proposal network, each against an oracle or a known answer."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou, roi_align

from sppcls.ops.boxes import compute_paired_iou
from sppcls.ops.roi_align import roi_align_pyramid
from sppcls.tasks.detection.network import Detector, DetectorSpec
from sppcls.tasks.detection.rpn import targets
from sppcls.tasks.detection.rpn.network import UPSAMPLING, RegionProposalNetwork
from tests.detection.test_method import make_ground_truth, make_random_boxes


def make_targets(*truths, size=12.0):
    image_boxes = torch.tensor([[0, 0, size, size]] * len(truths))
    return targets.PaddedTargets.from_ground_truth(truths, image_boxes, image_boxes)


def run_untrained_rpn(image_count, class_count=2, size=12):
    torch.manual_seed(0)
    return RegionProposalNetwork(3, 8, class_count).eval()(torch.randn(image_count, size, size, 3))


@given(st.integers(0, 10**6))
def test_roi_align_pyramid_matches_torchvision_at_a_high_sampling_ratio(seed):
    feature_maps = torch.randn(2, 7, 9, 3, generator=torch.Generator().manual_seed(seed))
    rois = make_random_boxes(seed, 6).view(2, 3, 4) / 20 - 1  # some extend beyond the feature map, where it is zero
    padded, shifted = F.pad(feature_maps.permute(0, 3, 1, 2), (6,) * 4), list(rois + 6)
    grids = [roi_align(padded, shifted, n, sampling_ratio=128, aligned=True) for n in (1, 3)]
    expected = torch.cat([grid.permute(0, 2, 3, 1).flatten(1) for grid in grids], dim=1)
    torch.testing.assert_close(roi_align_pyramid(feature_maps, rois, (1, 3)).flatten(0, 1), expected, atol=2e-3, rtol=0)


@given(st.integers(0, 10**6))
def test_paired_iou_broadcasts_like_box_iou(seed):
    first, second = make_random_boxes(seed, 5), make_random_boxes(seed + 1, 4)
    torch.testing.assert_close(compute_paired_iou(first[:, None], second), box_iou(first, second))


def test_padding_changes_no_result():
    rpn, feature_maps = RegionProposalNetwork(3, 8, 2).eval(), torch.randn(1, 9, 11, 3)
    is_valid = F.pad(torch.ones(1, 5, 7, 1), (0, 0, 0, 4, 0, 4)).bool()
    unpadded, padded = rpn(feature_maps[:, :5, :7]), rpn(feature_maps, is_valid)
    for expected, actual in zip(unpadded[1:], padded[1:], strict=True):
        torch.testing.assert_close(
            expected.unflatten(1, unpadded.grid_shape), actual.unflatten(1, padded.grid_shape)[:, :10, :14]
        )
    rois = torch.tensor([[[3.0, 2, 9, 8]]])
    torch.testing.assert_close(*(roi_align_pyramid(output.feature_maps, rois, (2,)) for output in (unpadded, padded)))


def test_objects_of_every_size_are_assigned_positive_points():
    boxes = [[0, 0, 7, 11], [8.1, 1.1, 8.3, 1.3], [9, 5, 12, 7], [11.9, 11.9, 12, 12]]
    output, objects = (
        run_untrained_rpn(2),
        make_targets(make_ground_truth(boxes, [0, 1, 1, 0]), make_ground_truth([], [])),
    )
    ious, matches = targets.assign_points(output, objects)
    points = ious[0].nonzero()[:, 0]
    assert matches[0, points].bincount().tolist() == [targets.TOP_K, 1, targets.TOP_K, 1] and not ious[1].any()
    matched_boxes = objects.boxes[0, matches[0, points]]
    centers = (torch.stack([points % 24, points // 24], dim=1) + 0.5) / UPSAMPLING
    assert ((matched_boxes[:, :2] - 0.25 <= centers) & (centers <= matched_boxes[:, 2:] + 0.25)).all()
    expected = box_iou(output.boxes[0, points], matched_boxes).diagonal()
    torch.testing.assert_close(ious[0, points], expected, atol=1e-5, rtol=0)


def test_crowd_regions_are_excluded_from_the_loss_and_from_roi_sampling():
    output, objects = run_untrained_rpn(1), make_targets(make_ground_truth([[1, 1, 4, 4]], [0], [[6, 0, 12, 12]], [0]))
    is_counted = ~objects.is_in_crowd(output.boxes)
    (gradient,) = torch.autograd.grad(targets.compute_rpn_loss(output, objects, is_counted), output.logits)
    by_column = gradient.abs().view(24, 24, 2).sum(dim=(0, 2))
    assert by_column[:11].all() and not by_column[13:].any()
    rois = targets.sample_proposals(output, objects, is_counted, roi_count=32, fraction=0.25)
    assert rois.shape == (1, 32, 4) and not objects.is_in_crowd(rois).any()
    assert box_iou(rois[0, 24:], objects.boxes[0]).mean() > 0.4


@pytest.mark.parametrize("rpn_fields", [{}, {"proposals": 9, "width": 8, "stride": 16.0}])
def test_load_matching_weights_copies_classes_by_name(rpn_fields):
    source, new = (Detector(DetectorSpec("paper", "zf", x, (1,), hidden=(4,), **rpn_fields)) for x in ("abc", "cxyb"))
    new.load_matching_weights(source)
    pooled = torch.randn(5, new.features)
    (logits, offsets), (source_logits, source_offsets) = new(pooled), source(pooled)
    torch.testing.assert_close((logits[:, [0, 3, 4]], offsets), (source_logits[:, [2, 1, 3]], source_offsets))
    if rpn_fields:
        feature_maps = torch.randn(1, 3, 3, 256)
        actual, expected = (network.proposer.eval()(feature_maps).logits for network in (new, source))
        torch.testing.assert_close(actual[..., [0, 3]], expected[..., [2, 1]])
