import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sppcls import SpatialPyramidPool, pool_windows, spatial_pyramid_pool
from sppcls.ops import portable
from tests.ops import oracle


@given(oracle.sizes, oracle.sizes, oracle.levels, oracle.pools, st.sampled_from(["adaptive", "caffe"]))
def test_pooling_matches_oracle_or_reports_the_empty_bin(height, width, levels, pool, rule):
    x = oracle.make_tied_maps(2, 3, height, width)
    if oracle.has_empty_bin((height, width), levels, rule):
        with pytest.raises(ValueError, match=rf"level \d on a {height}×{width} map"):
            spatial_pyramid_pool(x, levels, pool, rule)
    else:
        oracle.assert_same_function(
            lambda x: spatial_pyramid_pool(x, levels, pool, rule),
            lambda x: oracle.pool_pyramid(x, levels, pool, rule),
            x,
        )


@given(oracle.sizes, oracle.sizes, oracle.levels)
def test_mps_and_onnx_path_matches_oracle(height, width, levels):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.compiler, "is_exporting", lambda: True)
        patch.delattr(portable.F, "adaptive_max_pool2d")
        oracle.assert_same_function(
            lambda x: portable.pool_maps(x, levels, "max", "adaptive"),
            lambda x: oracle.pool_pyramid(x, levels, "max"),
            oracle.make_tied_maps(2, 3, height, width),
        )


@pytest.mark.parametrize("pool", ["max", "avg"])
def test_caffe_rule_matches_padded_pooling(pool):
    x = torch.randn(1, 2, 7, 11)
    layer = {"max": torch.nn.MaxPool2d, "avg": torch.nn.AvgPool2d}[pool]((2, 3), padding=(1, 1))
    torch.testing.assert_close(spatial_pyramid_pool(x, [4], pool, "caffe"), layer(x).flatten(1))


@given(oracle.sizes, oracle.sizes, oracle.levels, oracle.pools)
def test_window_pooling_matches_pooling_the_cropped_feature_map(height, width, levels, pool):
    x, windows = oracle.make_tied_maps(3, 2, height, width), oracle.make_random_windows(4, 3, height, width)

    def pool_each_window(x):
        crops = [x[n : n + 1, :, y1:y2, x1:x2] for n, x1, y1, x2, y2 in windows.tolist()]
        return torch.cat([oracle.pool_pyramid(crop, levels, pool) for crop in crops])

    oracle.assert_same_function(lambda x: pool_windows(x, windows, levels, pool), pool_each_window, x)
    with torch.no_grad():
        torch.testing.assert_close(pool_windows(x, windows, levels, pool), pool_each_window(x))


@pytest.mark.parametrize("pool", ["max", "avg"])
def test_window_pooling_follows_the_caffe_rule(pool):
    x = torch.randn(1, 2, 12, 14)
    actual = pool_windows(x, torch.tensor([[0, 2, 3, 13, 10]]), [1, 4], pool, "caffe")
    torch.testing.assert_close(actual, oracle.pool_pyramid(x[:, :, 3:10, 2:13], [1, 4], pool, "caffe"))
    with pytest.raises(ValueError, match="level 4 on a 5×8 map"):
        pool_windows(x, torch.tensor([[0, 0, 0, 8, 5]]), [4], pool, "caffe")


@pytest.mark.parametrize("pool", ["max", "avg", "all"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_dtype_is_preserved_for_any_memory_layout_under_autocast(dtype, pool):
    base = torch.randn(2, 4, 18, 7).to(dtype)
    for x in (base, base.to(memory_format=torch.channels_last), base.mT, base[:, ::2, ::2]):
        expected = oracle.pool_pyramid(x.double(), [1, 3], pool).to(dtype)
        full_windows = torch.tensor([[n, 0, 0, x.shape[3], x.shape[2]] for n in range(2)])
        with torch.autocast("cpu", torch.float16 if dtype == torch.float16 else torch.bfloat16):
            torch.testing.assert_close(spatial_pyramid_pool(x, [1, 3], pool), expected)
            torch.testing.assert_close(pool_windows(x, full_windows, [1, 3], pool), expected)


@pytest.mark.parametrize("pool", ["max", "avg", "all"])
def test_gradcheck_and_compile(pool):
    x = torch.randn(2, 2, 5, 4, dtype=torch.float64, requires_grad=True)
    windows = oracle.make_random_windows(3, 2, 5, 4)
    layer = SpatialPyramidPool([1, 3], pool)
    assert torch.autograd.gradcheck(lambda x: (layer(x), layer(x, windows)), x)
    oracle.assert_same_function(torch.compile(layer, backend="aot_eager", fullgraph=True), layer, x)
    compiled = torch.compile(lambda x: 2 * layer(x, windows), backend="aot_eager")
    oracle.assert_same_function(compiled, lambda x: 2 * layer(x, windows), x)


@pytest.mark.parametrize("pool", ["max", "avg"])
def test_empty_windows_give_empty_output_and_nan_propagates(pool):
    x = torch.randn(1, 3, 4, 4)
    assert pool_windows(x, torch.empty(0, 5), [1, 2], pool).shape == (0, SpatialPyramidPool([1, 2]).out_features(3))
    x[0, 0, 3, 3] = float("nan")
    for pooled in (spatial_pyramid_pool(x, [2], pool), pool_windows(x, torch.tensor([[0, 0, 0, 4, 4]]), [2], pool)):
        assert pooled.isnan().nonzero().tolist() == [[0, 3]]


@pytest.mark.parametrize(
    "window", [[1, 0, 0, 2, 2], [0, 2, 0, 2, 2], [0, 0, 0, 5, 2], [0, -1, 0, 2, 2], [0, 0, 0, 1.5, 2]]
)
def test_invalid_window_is_reported(window):
    with pytest.raises(ValueError, match=r"window \[.*inside 1 map"):
        pool_windows(torch.randn(1, 1, 4, 4), torch.tensor([window]), [1])


@pytest.mark.parametrize("arguments", [([],), ([0],), ([1.5],), ([1], "mean"), ([1], "max", "floor")])
def test_invalid_arguments_are_rejected(arguments):
    with pytest.raises(ValueError, match="must be"):
        SpatialPyramidPool(*arguments)
