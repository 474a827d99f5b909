"""The Triton kernels against their PyTorch references: on a GPU if available, otherwise in Triton's interpreter."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sppcls import SpatialPyramidPool, pool_windows, spatial_pyramid_pool
from sppcls.models.sppnet import ClassifierSpec, SPPNet
from sppcls.ops import crop, kernels, portable
from sppcls.ops.crop import crop_batch
from sppcls.ops.max_pool import MaxPool
from sppcls.tasks.classification.module import ClassificationModule
from tests.helpers import TINY_RESNET, assert_same_weights, make_noise, run_command, run_process
from tests.ops import oracle
from tests.ops.test_crop_and_stem import pack_images

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
small_sizes = st.integers(1, 6)


@contextmanager
def force_backend(use_triton):
    """Bypass verification, which would hide an incorrect kernel by falling back to its reference."""
    with pytest.MonkeyPatch.context() as patch:
        backend = "_run_triton" if use_triton else "reference"
        patch.setattr(kernels.Kernel, "__call__", lambda self, *arguments: getattr(self, backend)(*arguments))
        yield


def assert_backends_match(function, x, **tolerance):
    actual, expected = (force_backend(use_triton)(function) for use_triton in (True, False))
    oracle.assert_same_function(actual, expected, x.to(DEVICE), **tolerance)


@settings(max_examples=10)
@given(
    small_sizes,
    small_sizes,
    st.lists(st.integers(1, 3), min_size=1, max_size=2),
    oracle.pools,
    st.sampled_from([1, 3, 260]),
)
def test_pyramid_kernel_matches_reference(height, width, levels, pool, channels):
    x = oracle.make_tied_maps(2, channels, height, width, dtype=torch.float32)
    assert_backends_match(lambda x: spatial_pyramid_pool(x, levels, pool), x)


@pytest.mark.parametrize("pool", ["max", "avg"])
def test_caffe_bins_match_reference_in_float16(pool):
    x = oracle.make_tied_maps(1, 4, 7, 4, dtype=torch.float16).to(memory_format=torch.channels_last)
    assert_backends_match(lambda x: spatial_pyramid_pool(x, [1, 4], pool, "caffe"), x, atol=5e-3, rtol=5e-3)


@settings(max_examples=6)
@given(small_sizes, small_sizes, oracle.pools, st.integers(1, 4))
def test_roi_kernel_matches_reference(height, width, pool, count):
    windows = oracle.make_random_windows(count, 3, height, width)
    x = oracle.make_tied_maps(3, 5, height, width, dtype=torch.float32)
    assert_backends_match(lambda x: pool_windows(x, windows, [1, 2], pool), x)
    with force_backend(True):  # without gradients, coarse maxima are computed from the finest level
        actual = pool_windows(x.to(DEVICE), windows, [1, 2], pool)
    torch.testing.assert_close(actual.cpu(), pool_windows(x, windows, [1, 2], pool))


@settings(max_examples=15)
@given(
    st.integers(3, 12), st.integers(3, 12), st.sampled_from([(3, 2, 0), (3, 2, 1), (3, 3, 0), (2, 2, 0)]), st.booleans()
)
def test_max_pool_kernel_matches_reference(height, width, window, ceil_mode):
    assert_backends_match(MaxPool(*window, ceil_mode), oracle.make_tied_maps(2, 35, height, width, dtype=torch.float32))


def test_crop_kernel_matches_reference():
    pixels, layout = pack_images([make_noise((9, 31)), make_noise((1, 1), 1), make_noise((40, 12), 2)])
    boxes = torch.tensor([[30.5, 0, 2.25, 9], [0, 0, 1, 1], [0, 40, 12, 3.5]])
    arguments = [x.to(DEVICE) for x in (pixels, layout, boxes, torch.tensor([[1.2, 0.1, 0, -0.1]] * 3))]
    results = []
    for use_triton in (True, False):
        with force_backend(use_triton):
            results.append(crop_batch(*arguments, (17, 23)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_kernels_match_reference_under_autocast():
    def run_network(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return spatial_pyramid_pool(MaxPool(3, 2)(x), [1, 2])

    assert_backends_match(run_network, torch.randn(1, 2, 7, 7))


def test_network_matches_reference():
    torch.manual_seed(0)
    network = SPPNet(ClassifierSpec("paper", "zf", ("a", "b"), (1, 2), "all")).to(DEVICE).eval()
    assert_backends_match(network, torch.rand(1, 3, 46, 54), atol=1e-6, rtol=1e-3)


@pytest.fixture
def enable_verification(monkeypatch):
    monkeypatch.setattr(kernels, "DEVICE_TYPES", {DEVICE})
    monkeypatch.setattr(kernels, "verification_results", {})


def test_every_kernel_passes_verification_without_changing_rng_state(enable_verification):
    x, rng_state = torch.ones(1, 2, 5, 6, device=DEVICE), torch.get_rng_state()
    boxes, colors = torch.tensor([[30.5, 0, 2.25, 9]]), torch.tensor([[1.2, 0.1, 0, -0.1]])
    crop_arguments = (*pack_images([make_noise((9, 31))]), boxes, colors)
    with torch.inference_mode():
        MaxPool(3, 2)(x), spatial_pyramid_pool(x, [1, 2], "all"), pool_windows(x, [[0, 1, 1, 4, 5]], [2], "avg")
        crop_batch(*(tensor.to(DEVICE) for tensor in crop_arguments), (4, 5))
    assert len({name for name, _ in kernels.verification_results}) == 4
    assert not any(kernels.verification_results.values())
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_failing_kernels_fall_back_and_give_identical_weights(photos, tmp_path, enable_verification, monkeypatch):
    def raise_compile_error(*_):
        raise RuntimeError("Python.h: No such file or directory")

    def pool_with_wrong_gradient(x, *options):
        pooled = portable.pool_maps(x, *options)
        return 2 * pooled - pooled.detach()

    monkeypatch.setattr("sppcls.ops.kernels.max_pool.max_pool", raise_compile_error)
    monkeypatch.setattr("sppcls.ops.kernels.pyramid.pool_maps", pool_with_wrong_gradient)
    monkeypatch.setattr("sppcls.ops.kernels.crop.sample", lambda *x: 0.99 * crop.sample.reference(*x))
    if DEVICE == "cpu":  # only CUDA runs log their kernels
        monkeypatch.setattr(
            ClassificationModule, "describe_execution_mode", lambda self: kernels.describe_kernels(self.device)
        )
    arguments = [
        "train",
        *TINY_RESNET,
        f"trainer.accelerator={DEVICE}",
        "trainer.deterministic=true",
        f"data.root={photos}",
    ]
    output = run_command(*arguments, f"output_dir={tmp_path}/broken")
    assert output.count("its values differ") == 2 and "max_pool (RuntimeError: Python.h" in output
    monkeypatch.setenv("SPPCLS_TRITON", "0")
    assert "no Triton kernels (SPPCLS_TRITON=0)" in run_command(*arguments, f"output_dir={tmp_path}/reference")
    assert_same_weights(tmp_path / "broken/last.ckpt", tmp_path / "reference/last.ckpt")


@pytest.mark.gpu
def test_torch_compile_matches_kernels():
    network = torch.nn.Sequential(MaxPool(3, 2), SpatialPyramidPool([1, 3]))
    oracle.assert_same_function(torch.compile(network, fullgraph=True), network, torch.randn(2, 8, 21, 15).cuda())


def test_every_kernel_compiles_for_hopper(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    output = run_process([sys.executable, Path(__file__).with_name("compile_kernels.py")], env=environment)
    assert output.count("sm_90") == 7


@pytest.mark.gpu
def test_offsets_beyond_int32_range():
    x = torch.zeros(1900, 96, 110, 110, dtype=torch.bfloat16, device="cuda").to(memory_format=torch.channels_last)
    x[-1] = torch.randn_like(x[-1])
    torch.testing.assert_close(MaxPool(3, 2)(x)[-1], torch.nn.functional.max_pool2d(x[-1], 3, 2))
    torch.testing.assert_close(spatial_pyramid_pool(x, [2])[-1:], oracle.pool_pyramid(x[-1:], [2], "max"))
