from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional as TF

from sppcls.errors import UserError
from sppcls.inference.predictor import InferenceOptions
from sppcls.inference.views import ClassifierEnsemble, MultiViewInference
from sppcls.models.sppnet import ClassifierSpec, SPPNet
from tests.helpers import make_noise
from tests.ops import oracle


def build_network(seed=0):
    torch.manual_seed(seed)
    network = SPPNet(
        ClassifierSpec("paper", "zf", tuple("abcdef"), (1, 2), hidden=(16,), crop_size=112, short_side=128)
    )
    with torch.no_grad():
        for _ in range(20):  # fit the BatchNorm statistics, so that outputs depend on the image
            network(torch.rand(4, 3, 64, 64))
        network.classifier.weight *= 20
    return network.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def inference():
    return MultiViewInference(build_network(), "32-true")


def compute_probabilities(inference, images, view):
    return inference.compute_scores(inference.prepare_batches(images, view)).probabilities


def to_batch(image):
    return TF.to_tensor(image.copy())[None]


def test_batched_full_images_score_the_same_as_single_images(inference):
    images = [
        make_noise(shape, i) // (1 + i)
        for i, shape in enumerate([(128, 170), (190, 128), (128, 170), (128, 128), (190, 128)])
    ]
    expected = torch.cat([inference.network(to_batch(image)).softmax(dim=1) for image in images])
    assert expected.std(dim=0).max() > 0.01
    torch.testing.assert_close(
        compute_probabilities(inference, [{128: image} for image in images], "full"), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("view", "crops"), [("center", lambda x: [TF.center_crop(x, 112)]), ("ten_crop", lambda x: TF.ten_crop(x, 112))]
)
def test_crops_match_torchvisions(inference, view, crops):
    images = [make_noise((128, 180)), make_noise((150, 128), 1) // 2]
    expected = torch.stack(
        [inference.network(torch.cat(crops(to_batch(image)))).softmax(dim=1).mean(dim=0) for image in images]
    )
    torch.testing.assert_close(
        compute_probabilities(inference, [{128: image} for image in images], view), expected, atol=1e-4, rtol=0
    )


def test_multi_view_pools_96_rois_and_two_full_images_from_one_pass_per_scale_and_flip(inference):
    network, photo = inference.network, Image.fromarray(make_noise((60, 90)))
    resized = {
        short_side: np.array(photo.resize((short_side * 3 // 2, short_side)))
        for short_side in (112, 128, 150, 180, 224, 280)
    }
    pooled = []
    for short_side, image in resized.items():
        for x in (to_batch(image), to_batch(image).flip(3)):
            feature_maps, (max_top, max_left) = network.compute_feature_maps(x), np.array(image.shape[:2]) - 112

            def find_centered_locations(start, location_count):
                return [j for j in range(location_count) if start <= 16 * j + 20 < start + 112]

            for top in {0, max_top // 2, max_top}:
                for left in {0, max_left // 2, max_left}:
                    roi = feature_maps[:, :, find_centered_locations(top, feature_maps.shape[2])][
                        ..., find_centered_locations(left, feature_maps.shape[3])
                    ]
                    pooled.append(oracle.pool_pyramid(roi, (1, 2), "max"))
            pooled += [oracle.pool_pyramid(feature_maps, (1, 2), "max")] * (short_side == 128)
    batch_sizes = []
    with network.backbone.layers.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0]))):
        actual = compute_probabilities(inference, [resized], "multi_view")
    assert (len(pooled), sum(batch_sizes)) == (98, 12)
    torch.testing.assert_close(
        actual[0],
        network.classify(network.forward_pre_logits(torch.cat(pooled))).softmax(dim=1).mean(dim=0),
        atol=1e-4,
        rtol=0,
    )


def test_an_ensemble_averages_probabilities(inference):
    other, image = build_network(1), make_noise((128, 140))
    expected = sum(network(to_batch(image)).softmax(dim=1) for network in (inference.network, other)) / 2
    torch.testing.assert_close(
        compute_probabilities(ClassifierEnsemble([inference.network, other], "32-true"), [{128: image}], "full"),
        expected,
    )


def test_an_ensemble_needs_the_same_classes(inference):
    other = SPPNet(replace(inference.network.spec, classes=tuple("fedcba")))
    with pytest.raises(UserError, match="differ in their classes"):
        other.task.build_predictor([inference.network, other], InferenceOptions())


def test_cudnn_benchmark_is_disabled_during_inference(inference, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    recorded = []
    with inference.network.backbone.layers.register_forward_pre_hook(
        lambda *_: recorded.append(torch.backends.cudnn.benchmark)
    ):
        compute_probabilities(inference, [{128: make_noise((128, 128))}], "full")
    assert (recorded, torch.backends.cudnn.benchmark) == ([False], True)


@pytest.mark.parametrize(("precision", "allowed"), [("32-true", False), ("bf16-mixed", True)])
def test_float32_is_not_rounded_to_tf32(inference, precision, allowed):
    recorded = []
    with inference.network.backbone.layers.register_forward_pre_hook(
        lambda *_: recorded.append(torch.backends.cudnn.allow_tf32)
    ):
        compute_probabilities(MultiViewInference(inference.network, precision), [{128: make_noise((128, 128))}], "full")
    assert (recorded, torch.backends.cudnn.allow_tf32) == ([allowed], True)
