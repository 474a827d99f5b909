"""`Model` is an ordinary `nn.Module`, and reuses its predictor between calls."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from sppcls.inference.model import Model
from sppcls.inference.views import MultiViewInference
from sppcls.models.sppnet import ClassifierSpec, SPPNet
from tests.helpers import make_noise

IMAGES = [make_noise((48, 64)), make_noise((70, 48), 1) // 2]
SPECS = {
    "zf": {"family": "paper", "short_side": 80},
    "test_resnet": {"family": "timm", "short_side": 48},
    "test_vit": {"family": "timm", "short_side": 48, "summary": True, "textures": (1, 3)},
}


def build_model(name="test_resnet", seed=0):
    torch.manual_seed(seed)
    return Model(SPPNet(ClassifierSpec(name=name, classes=("a", "b"), levels=(1,), **SPECS[name]))).eval()


def test_a_warm_call_builds_no_thread_pool_and_measures_no_memory():
    model, measurement = build_model(), MultiViewInference._max_batch_pixels
    with mock.patch.object(measurement, "func", wraps=measurement.func) as measure_memory:
        expected = model.predict(IMAGES)
        assert measure_memory.call_count == 1
        initialize = ThreadPoolExecutor.__init__
        with mock.patch.object(ThreadPoolExecutor, "__init__", autospec=True, side_effect=initialize) as build_pool:
            assert model.predict(IMAGES) == model.predict(IMAGES) == expected
            assert len(model.embed(IMAGES)) == 2
    assert (build_pool.call_count, measure_memory.call_count) == (0, 1)


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
def test_a_copy_of_a_warm_model_is_equal_and_independent(name, clone):
    model, other = build_model(name), build_model(name, seed=1)
    expected, duplicate = model.predict(IMAGES), clone(model)
    assert duplicate.predict(IMAGES) == expected
    duplicate.load_state_dict(other.state_dict())
    assert duplicate.predict(IMAGES) == other.predict(IMAGES) != expected
    assert model.predict(IMAGES) == expected


@pytest.mark.parametrize("assign", [False, True])
def test_a_warm_model_loads_a_state_dict_with_the_checkpoints_names(assign):
    model, other = build_model(), build_model(seed=1)
    assert list(model.state_dict()) == list(model.network.state_dict())
    before = model.predict(IMAGES)
    model.load_state_dict(other.network.state_dict(), assign=assign)
    assert model.predict(IMAGES) == other.predict(IMAGES) != before


def test_the_device_dtype_and_mode_reach_the_network():
    model = build_model()
    expected = model.predict(IMAGES)
    assert model.to(torch.float64).network.mean.dtype == model.network.classifier.weight.dtype == torch.float64
    assert model.train().network.training and not model.eval().network.backbone.training
    assert model.to("cpu", torch.float32).predict(IMAGES) == expected
    assert model.to("meta").device == model.network.classifier.weight.device == torch.device("meta")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_warm_model_predicts_in_a_forked_data_loader_worker():
    model = build_model()
    (expected,) = model.predict(IMAGES[0], precision="32-true")
    loader = DataLoader(
        IMAGES[:1],
        collate_fn=lambda images: model.predict(images, precision="32-true"),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    ((actual,),) = loader
    assert (actual["label"], actual["score"]) == (expected["label"], pytest.approx(expected["score"], abs=1e-5))
