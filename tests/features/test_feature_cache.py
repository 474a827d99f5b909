"""Cached features are keyed by the function that computed them and by the content of the image file."""

import os
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from sppcls.data.decoding.pixel_range import PixelRange
from sppcls.data.sampler import MultiSizeSampler
from sppcls.features import feature_cache
from sppcls.features.feature_cache import FeatureCache, compute_frozen_features
from sppcls.features.loader import CachedFeatureLoader
from sppcls.models.backbones.custom import CustomBackbone
from sppcls.models.sppnet import ClassifierSpec, SPPNet
from sppcls.tasks.detection.selective_search import proposals
from tests.helpers import build_test_dataset, make_classes, make_noise


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


class NegateWide(nn.Module):
    def __init__(self, aspect_ratio):
        super().__init__()
        self.aspect_ratio = aspect_ratio

    def forward(self, inputs):
        return -inputs if inputs.shape[3] > self.aspect_ratio * inputs.shape[2] else inputs


def scale_by(factor):
    return Apply(lambda inputs: inputs * factor)


def build_network(activation, top_seed=0):
    torch.manual_seed(0)
    first = nn.Conv2d(3, 4, 5, 4)
    torch.manual_seed(top_seed)
    backbone = CustomBackbone(nn.Sequential(first, activation, nn.Conv2d(4, 4, 3)))
    return SPPNet(ClassifierSpec("own", backbone.name, ("blue", "red"), (1,)), backbone)


@pytest.fixture
def root(tmp_path):
    return make_classes(tmp_path / "data", {"red": 5, "blue": 5}, shapes=[(48, 48), (40, 80)])


@pytest.fixture
def batch_sizes(monkeypatch):
    """The size of each batch that passes through the frozen layers."""
    sizes = []
    monkeypatch.setattr(
        feature_cache,
        "compute_frozen_features",
        lambda *args: sizes.append(len(args[1])) or compute_frozen_features(*args),
    )
    return sizes


def assert_features_match(cache, split):
    for index in range(len(split)):
        expected = compute_frozen_features(
            cache.network, [split.read_full(index, cache.short_side)], "32-true", cache.depth
        )
        torch.testing.assert_close(cache.get_features(split, index), expected)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (nn.ReLU(), nn.Tanh()),
        (nn.ReLU(), nn.ReLU6()),
        (nn.LeakyReLU(0.1), nn.LeakyReLU(0.2)),
        (Apply(F.relu), Apply(F.gelu)),
        (scale_by(2), scale_by(3)),
        (scale_by(torch.tensor(2.0)), scale_by(torch.tensor(3.0))),
        (Apply(lambda x: x - x.relu()), Apply(lambda x: x.relu() - x)),
        (NegateWide(1.5), NegateWide(3)),
        (Apply(lambda x: x.relu() if x.shape[3] > 16 else x), Apply(lambda x: x.tanh() if x.shape[3] > 16 else x)),
    ],
    ids=["type", "saturation", "argument", "functional", "closure", "constant", "order", "attribute", "branch"],
)
@pytest.mark.parametrize("depth", [0, 1])
def test_equal_weights_with_different_functions_share_no_features(root, tmp_path, batch_sizes, first, second, depth):
    split = build_test_dataset(root).train
    for activation in (first, second):
        (cache := FeatureCache(build_network(activation), "32-true", 40, tmp_path, depth)).fill(split)
    assert sum(batch_sizes) == 2 * len(split)
    assert_features_match(cache, split)


def test_equal_frozen_layers_share_features_in_any_mode(root, tmp_path, batch_sizes):
    split = build_test_dataset(root).train
    network = build_network(nn.Sequential(scale_by(2), nn.BatchNorm2d(4), nn.Dropout()))
    random_state = torch.get_rng_state()
    FeatureCache(network.train(), "32-true", 40, tmp_path, 1).fill(split)
    assert network.backbone.training and torch.equal(torch.get_rng_state(), random_state)
    network = build_network(nn.Sequential(scale_by(2), nn.BatchNorm2d(4), nn.Dropout()), top_seed=1)
    network.backbone.freeze_below(1)
    with torch.inference_mode(), torch.autocast("cpu"):
        FeatureCache(network.eval(), "32-true", 40, tmp_path, 1).fill(split)
    assert sum(batch_sizes) == len(split)


@pytest.mark.parametrize("in_batches", [False, True])
def test_features_of_a_changed_file_are_not_cached_under_its_old_digest(
    root, tmp_path, caplog, batch_sizes, in_batches
):
    split, network = build_test_dataset(root).train, build_network(nn.ReLU())
    content = split.get_path(0).read_bytes()
    Image.fromarray(make_noise((50, 70))).save(split.get_path(0))
    os.utime(split.get_path(1))  # a new modification time alone does not invalidate the entry
    cache = FeatureCache(network, "32-true", 40, tmp_path)
    cache.fill(split) if in_batches else list(cache.iterate_batches(split, range(len(split))))
    assert f"{split.get_path(0)} changed during the run" in caplog.text
    split.get_path(0).write_bytes(content)
    batch_sizes.clear()
    assert_features_match(FeatureCache(network, "32-true", 40, tmp_path), build_test_dataset(root).train)
    assert batch_sizes == [1]


def test_proposals_of_a_changed_file_are_not_cached_under_its_old_digest(root, tmp_path, monkeypatch):
    monkeypatch.setattr(proposals, "propose", lambda pixels, *rest: torch.tensor(pixels.mean()))
    split, search = build_test_dataset(root).train, proposals.ProposalCache(0, tmp_path, PixelRange())
    content = split.get_path(0).read_bytes()
    Image.new("RGB", (48, 48)).save(split.get_path(0))
    assert search.load(split, 0) == 0
    split.get_path(0).write_bytes(content)
    assert search.load(build_test_dataset(root).train, 0) > 0


def test_a_training_step_on_cached_features_opens_no_file(root, tmp_path):
    split, network = build_test_dataset(root).train, build_network(nn.ReLU())
    cache = FeatureCache(network, "32-true", 40, tmp_path, 1)
    cache.fill(split.select(np.arange(0, len(split), 2)))
    FeatureCache(network, "32-true", 40, tmp_path, 1).fill(split)  # as another rank does
    batches = CachedFeatureLoader(split, np.zeros(len(split), int), MultiSizeSampler(len(split), 4, [40]), cache, 0.5)
    opened_paths, is_recording = [], True
    sys.addaudithook(lambda event, args: is_recording and event == "open" and opened_paths.append(str(args[0])))
    image_count = sum(len(targets) for epoch in range(2) for _, targets in batches.iterate_epoch(epoch))
    is_recording = False
    assert image_count == 2 * len(split)
    assert [path for path in opened_paths if path.startswith(str(tmp_path))] == []
