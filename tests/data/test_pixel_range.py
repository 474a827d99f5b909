import io
import json
from dataclasses import asdict

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageDraw

from sppcls import read_image
from sppcls.data.decoding.decoder import decode
from sppcls.data.decoding.pixel_range import LEVEL_COUNT, PixelRange, choose_pixel_range, is_mapped

RAMP = np.tile(np.linspace(0, 1, 64), (64, 1))


def make_ramp(low, high, dtype="u2"):
    values = low + RAMP * (high - low)
    return (values if dtype[0] == "f" else values.round()).astype(dtype)


def draw_icon(fill, outline=None):
    image = Image.new("RGBA", (64, 64))
    ImageDraw.Draw(image).ellipse((12, 12, 52, 52), fill, outline, width=2)
    return image


@pytest.fixture
def decode_set(tmp_path):
    """Write a training set, and return its mapping with each file's red channel under it."""

    def decode_set(images, bit_depth=None, **options):
        paths = [tmp_path / str(index) for index in range(len(images))]
        for image, path in zip(images, paths, strict=True):
            image.save(path, "PNG") if isinstance(image, Image.Image) else tifffile.imwrite(path, image, **options)
        mapping = choose_pixel_range(np.stack([decode(path, None, PixelRange()).levels for path in paths]), bit_depth)
        return mapping, [read_image(path, pixel_range=mapping)[0].numpy() for path in paths]

    return decode_set


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("u2", 29_500, 29_700), ("i2", -1000, 400), ("i4", 10**5, 10**6), ("f4", 0.40, 0.42), ("f4", -1, 1), ("f8", 0, 6)],
)
def test_a_narrow_or_unusual_band_is_stretched_once_for_the_set(decode_set, dtype, low, high):
    middle = (low + high) / 2
    _, (dark, bright) = decode_set([make_ramp(low, middle, dtype), make_ramp(middle, high, dtype)])
    np.testing.assert_allclose(dark, RAMP * 127.5, atol=1.5)
    np.testing.assert_allclose(bright, 127.5 + RAMP * 127.5, atol=1.5)


def test_defective_pixels_and_frames_do_not_widen_the_range(decode_set):
    rng = np.random.default_rng(0)
    frames = [make_ramp(29_500, 29_700) for _ in range(60)]
    for frame in frames:
        frame[*rng.integers(0, 64, (2, 12))] = rng.integers(0, 25_000, 12) + [0, 40_000] * 6
        frame[40] = 3
    frames += [make_ramp(0, 0)] * 5 + [make_ramp(100, 60_000)]
    assert decode_set(frames)[0].integers == (29_500, 29_700)


def test_small_objects_are_not_clipped_as_outliers(decode_set):
    frames = [make_ramp(1000, 1020), make_ramp(1000, 1020)]
    frames[0][5:9, 5:9], frames[1][5:9, 5:9] = 1200, 1500
    assert [image[6, 6] for image in decode_set(frames)[1]] == [102, 255]


def test_thin_lines_on_a_flat_background_show(decode_set):
    frame = make_ramp(1000, 1000)
    frame[7] = 1010
    np.testing.assert_array_equal(decode_set([frame])[1][0], (frame > 1000) * 255)


@pytest.mark.parametrize(
    ("dtype", "fill", "declared"),
    [
        *[("f4", fill, False) for fill in (np.nan, -np.inf, -9999, -3.4e38, 9.97e36)],
        *[("i2", fill, False) for fill in (-32768, 0, 32767)],
        ("u2", 9999, True),
    ],
)
@pytest.mark.filterwarnings("error")
def test_no_data_is_excluded_of_the_range(decode_set, dtype, fill, declared):
    tile = make_ramp(1200, 1500, dtype)
    tile[:40] = fill
    tags = [(42113, "s", 0, str(fill))] * declared
    _, (pixels, _) = decode_set([tile, np.full_like(tile, fill)], extratags=tags)
    np.testing.assert_allclose(pixels[40:], RAMP[40:] * 255, atol=1)
    assert (pixels[:40] == (255 if fill > 1500 else 0)).all()


@pytest.mark.parametrize(
    ("dtype", "low", "high", "white"),
    [("u2", 3000, 52_000, 65_535), ("u2", 64, 3500, 4095), ("f4", 0.1, 0.8, 1), ("f4", -0.02, 1.02, 1),
     ("f4", -3, 260, 255)],
)  # fmt: skip
def test_data_that_fill_a_standard_scale_are_not_stretched(decode_set, dtype, low, high, white):
    images = [make_ramp(low, high, dtype), make_ramp(low, high / 4, dtype)]
    np.testing.assert_allclose(decode_set(images)[1], np.clip(images, 0, white) / white * 255, atol=0.501)


@pytest.mark.parametrize(
    "kinds", [[(255, "u1"), (4095, "u2"), (1, "f4")], [(65_535, "u2"), (255, "f4")], [(1, "f4"), (255, "f4")]]
)
def test_files_of_different_dtypes_map_to_the_same_pixels(decode_set, kinds):
    for pixels in decode_set([make_ramp(0, white, dtype) for white, dtype in kinds])[1]:
        np.testing.assert_allclose(pixels, RAMP * 255, atol=1.5)


def test_integers_and_floats_of_one_quantity_share_a_window(decode_set):
    mapping, _ = decode_set([make_ramp(-50, 900, "i2"), make_ramp(300, 1400, "f4")])
    assert mapping.integers == mapping.floats == (-50, 1400)


def test_a_given_bit_depth_is_used(decode_set):
    images = [make_ramp(2000, 2100), make_ramp(-500, 5000, "i2"), make_ramp(0, 900, "f4")]
    np.testing.assert_allclose(decode_set(images, 12)[1], np.clip(images, 0, 4095) / 4095 * 255, atol=0.501)
    np.testing.assert_allclose(decode_set([make_ramp(0, 1, "f4")], 12)[1][0], RAMP * 255, atol=0.501)


@pytest.mark.parametrize("bits", [None, 8, 12, 16])
@pytest.mark.parametrize(
    ("dtype", "high", "inferred_bits"), [("u2", 900, 10), ("i2", 5000, 14), ("f4", 1, 8), ("f4", 300, 10)]
)
def test_earlier_checkpoints_keep_their_pixels(tmp_path, bits, dtype, high, inferred_bits):
    values = make_ramp(0, high, dtype)
    tifffile.imwrite(tmp_path / "x.tif", values)
    integers = (values * 255 if high == 1 else values).astype(int)
    expected = (integers * 255 / (2 ** (bits or inferred_bits) - 1)).round().clip(max=255)
    pixels = decode(tmp_path / "x.tif", None, PixelRange(bit_depth=bits)).pixels
    np.testing.assert_array_equal(pixels[..., 0], expected)


@pytest.mark.parametrize(
    ("icons", "background", "red"),
    [
        ([draw_icon("black"), draw_icon("red")], "white", 255),
        ([draw_icon("white", "black"), draw_icon("blue", "white")], "white", 255),
        ([draw_icon("white"), draw_icon("#f0f0f0")], "black", 0),
        ([draw_icon("white")] + [draw_icon("red")] * 30, "black", 0),
        ([draw_icon("white"), draw_icon("black")], "gray", 128),
        ([draw_icon("white"), draw_icon("black"), draw_icon("gray")], "magenta", 255),
    ],
)
def test_the_background_shows_the_content(decode_set, icons, background, red):
    mapping, pixels = decode_set(icons)
    assert mapping == PixelRange(background=background)
    assert [(image[0, 0], image[32, 32]) for image in pixels] == [(red, i.getpixel((32, 32))[0]) for i in icons]


def test_high_bit_depth_transparent_files_get_a_window_and_a_background(decode_set):
    alpha = (RAMP.T > 0.5) * 65_535
    values = np.where(alpha, make_ramp(60_000, 60_200), 17)
    bands = np.dstack([values, alpha]).astype("u2")
    mapping, (pixels,) = decode_set([bands], photometric="minisblack", extrasamples=[2])
    assert mapping.integers == (60_000, 60_200)
    assert (pixels[:32] == pixels[0, 0]).all()
    np.testing.assert_allclose(pixels[32:], RAMP[32:] * 255, atol=1.5)


def test_levels_identify_mapped_files_under_any_mapping():
    images = [
        Image.new("RGB", (1, 1)),
        Image.new("RGBA", (9, 9), "red"),
        draw_icon("red"),
        Image.fromarray(make_ramp(5, 900)),
    ]
    levels = np.stack([decode(image, None, PixelRange()).levels for image in images])
    other = PixelRange((3, 9), (0, 2), "black")
    np.testing.assert_array_equal(levels, [decode(image, 16, other).levels for image in images])
    assert (levels.shape, levels.dtype) == ((4, LEVEL_COUNT), np.float32)
    assert is_mapped(levels).tolist() == [False, False, True, True]
    assert choose_pixel_range(levels[:2], 12) == choose_pixel_range(levels[:0], None) == PixelRange()


def test_a_mapping_survives_json_and_checkpoints(decode_set):
    mapping, _ = decode_set([make_ramp(29_500, 29_700), make_ramp(0, 1, "f4"), draw_icon("white")])
    torch.save(asdict(mapping), file := io.BytesIO())
    file.seek(0)
    for fields in (json.loads(json.dumps(asdict(mapping))), torch.load(file, weights_only=True)):
        restored = PixelRange(**fields)
        assert (restored, hash(restored), repr(restored)) == (mapping, hash(mapping), repr(mapping))
    assert "29,500 is black and 29,700 is white" in mapping.describe()
    assert PixelRange().describe() is None
