import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from sppcls.ops.crop import crop_batch
from sppcls.ops.stem import convolve_space_to_depth
from tests.helpers import make_noise

shapes = st.tuples(st.integers(1, 40), st.integers(1, 40))
IDENTITY_COLORS = torch.tensor([[1.0, 0, 0, 0]])


def pack_images(images):
    lengths = np.array([image.size for image in images])
    layout = np.column_stack([lengths.cumsum() - lengths, [image.shape[:2] for image in images]])
    return torch.from_numpy(np.concatenate([image.ravel() for image in images])), torch.from_numpy(layout)


@given(st.lists(shapes, min_size=1, max_size=10), shapes)
def test_full_image_crops_match_interpolate(sizes, shape):
    images = [make_noise(size, seed) for seed, size in enumerate(sizes)]
    boxes = torch.tensor([[0.0, 0, width, height] for height, width in sizes])
    actual = crop_batch(*pack_images(images), boxes, IDENTITY_COLORS.expand(len(sizes), 4), shape)
    tensors = [torch.from_numpy(image).permute(2, 0, 1)[None] / 255 for image in images]
    expected = torch.cat([F.interpolate(plane, shape, mode="bilinear") for plane in tensors])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert actual.is_contiguous(memory_format=torch.channels_last)


def test_crop_applies_flip_gain_and_shift():
    image = make_noise((20, 30))
    boxes, colors = torch.tensor([[25.0, 4, 15, 12]]), torch.tensor([[1.5, 0.1, 0, -0.2]])
    actual = crop_batch(*pack_images([image]), boxes, colors, (8, 10))
    expected = (image[4:12, 15:25][:, ::-1] / 255 * 1.5 + [0.1, 0, -0.2]).clip(0, 1)
    np.testing.assert_allclose(actual[0].permute(1, 2, 0), expected, atol=1e-5)


@given(st.integers(11, 40), st.integers(11, 40), st.sampled_from([(7, 2, 1), (7, 2, 0), (11, 4, 2), (7, 2, 3)]))
def test_space_to_depth_matches_conv2d(height, width, window):
    kernel_size, stride, padding = window
    input_shapes = (2, 3, height, width), (5, 3, kernel_size, kernel_size), (5,)
    inputs = [torch.randn(shape).double().requires_grad_() for shape in input_shapes]
    results = [convolve(*inputs, stride, padding) for convolve in (convolve_space_to_depth, F.conv2d)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), inputs) for result in results))
