import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageDraw

from sppcls import read_image
from sppcls.data.decoding.decoder import decode, is_mask, read_exif_orientation
from sppcls.data.decoding.image_types import is_image
from sppcls.data.decoding.pixel_range import PixelRange
from sppcls.data.decoding.resize import get_full_shape
from sppcls.data.sources import locate_file

# Four flat quadrants survive lossy codecs, and distinguish every rotation and flip.
PIXELS = np.kron([[[220, 30, 30], [30, 200, 30]], [[30, 30, 220], [230, 230, 40]]], np.ones((32, 48, 1))).astype(
    np.uint8
)
STORED_PIXELS_BY_ORIENTATION = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.transpose(1, 0, 2),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).transpose(1, 0, 2),
    8: lambda a: np.rot90(a, -1),
}


def save_as(image, path, kind, **options):
    if kind != "HEIF":
        return image.save(path, kind, **options)
    # The plugin is not registered here, so that the decoder has to register it.
    return pillow_heif.from_bytes(image.mode, image.size, image.tobytes()).save(path, **options)


def read_pixels(path, **options):
    return read_image(path, **options).permute(1, 2, 0).numpy()


def assert_pixels_close(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).mean() < 4


def encode_png(width, height, depth, color_type, rows=b"", extra=()):
    header = struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, 0)
    chunks = [(b"IHDR", header), *extra, (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    framed = (struct.pack(">I", len(d)) + kind + d + struct.pack(">I", zlib.crc32(kind + d)) for kind, d in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("JPEG", "RGB", {"progressive": True, "quality": 95}),
        ("JPEG", "CMYK", {"quality": 95}),
        ("PNG", "P", {}),
        ("WEBP", "RGB", {"quality": 95}),
        ("AVIF", "RGB", {"quality": 95}),
        ("HEIF", "RGB", {"quality": 95}),
        ("BMP", "RGB", {}),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}),
        ("GIF", "P", {}),
    ],
)
def test_the_format_is_detected_from_the_content(tmp_path, kind, mode, options):
    save_as(Image.fromarray(PIXELS).convert(mode, palette=Image.Palette.ADAPTIVE), tmp_path / "x.JPG", kind, **options)
    assert_pixels_close(read_pixels(tmp_path / "x.JPG"), PIXELS)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", STORED_PIXELS_BY_ORIENTATION)
def test_every_orientation_comes_out_upright(tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"exif": exif} if kind == "TIFF" else {"exif": exif.tobytes(), "quality": 95}
    save_as(Image.fromarray(STORED_PIXELS_BY_ORIENTATION[orientation](PIXELS)), tmp_path / "x", kind, **options)
    assert_pixels_close(read_pixels(tmp_path / "x"), PIXELS)
    small = decode(tmp_path / "x", 16, PixelRange())
    assert (small.original, small.pixels.shape) == ((64, 96), (16, 24, 3))


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (encode_png(2, 1, 8, 6, b"\0" + bytes([9, 9, 9, 0, 0, 0, 0, 128])), [255, 127]),
        (encode_png(2, 1, 8, 4, b"\0" + bytes([9, 0, 9, 255])), [255, 9]),
        (encode_png(2, 1, 8, 3, b"\0\0\1", [(b"PLTE", bytes([9, 9, 9, 7, 7, 7])), (b"tRNS", b"\0")]), [255, 7]),
        (encode_png(2, 1, 4, 0, b"\0\x21", [(b"tRNS", b"\0\2")]), [255, 17]),
        (encode_png(2, 1, 16, 0, b"\0\x10\x10\x90\x90", [(b"tRNS", b"\x10\x10")]), [255, 144]),
        (encode_png(2, 1, 16, 4, b"\0\x10\x10\0\0\x90\x90\xff\xff"), [255, 144]),
    ],
    ids=["rgba", "gray-alpha", "palette", "4-bit key", "16-bit key", "16-bit alpha"],
)
def test_transparency_goes_on_white(tmp_path, file, expected):
    (tmp_path / "x.png").write_bytes(file)
    assert read_pixels(tmp_path / "x.png").tolist() == [[[value] * 3 for value in expected]]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("is_color", [False, True])
def test_high_bit_depth_files_keep_their_contrast(tmp_path, suffix, bits, is_color):
    expected = PIXELS if is_color else PIXELS[..., [0, 0, 0]]
    values = (expected / 255 * (2**bits - 1)).round().astype(np.uint16)
    stored = values if is_color else values[..., 0]
    if suffix == ".tif":
        tifffile.imwrite(tmp_path / "x.tif", stored, compression="lzw")
    else:
        rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in stored)
        (tmp_path / "x.png").write_bytes(encode_png(96, 64, 16, 2 * is_color, rows))
    np.testing.assert_array_equal(read_pixels(tmp_path / f"x{suffix}"), expected)
    np.testing.assert_array_equal(read_pixels(tmp_path / f"x{suffix}", bit_depth=16), (values / 257).round())


def test_a_color_profile_is_applied_and_a_broken_one_ignored(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    for content, expected in ((swapped, PIXELS[..., ::-1]), (b"not a profile", PIXELS)):
        Image.fromarray(PIXELS).save(tmp_path / "x.png", icc_profile=content)
        assert_pixels_close(read_pixels(tmp_path / "x.png"), expected)


def make_srgb_profile(primaries):
    """The built-in profile, still named sRGB, with other D50 XYZ primaries."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries, strict=True):
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 2**16) for value in xyz))
    return bytes(profile)


def test_a_profile_is_identified_by_its_transform_and_not_by_its_name(tmp_path):
    p3 = np.array([[0.5151, 0.2412, -0.0011], [0.2920, 0.6922, 0.0419], [0.1571, 0.0666, 0.7841]])
    srgb = np.array([[0.4361, 0.2225, 0.0139], [0.3851, 0.7169, 0.0971], [0.1431, 0.0606, 0.7141]])
    stored = np.random.default_rng(0).integers(90, 170, (32, 32, 3), np.uint8)
    linear = ((stored / 255 + 0.055) / 1.055) ** 2.4 @ p3 @ np.linalg.inv(srgb)
    Image.fromarray(stored).save(tmp_path / "p3.png", icc_profile=make_srgb_profile(p3))
    np.testing.assert_allclose(read_pixels(tmp_path / "p3.png"), 255 * (1.055 * linear ** (1 / 2.4) - 0.055), atol=1.5)
    Image.fromarray(PIXELS).save(tmp_path / "srgb.png", icc_profile=make_srgb_profile(srgb + 0.001))
    np.testing.assert_array_equal(read_pixels(tmp_path / "srgb.png"), PIXELS)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("extra", [1, 2, 10])
@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_extra_bands_are_not_alpha(tmp_path, caplog, dtype, extra, photometric, planar):
    bands = np.dstack([PIXELS, np.full((64, 96, extra), 7)]) * {np.uint8: 1, np.uint16: 257}.get(dtype, 1.001 / 255)
    bands = np.moveaxis(bands, 2, 0) if planar == "separate" else bands
    unspecified = [0] * (extra if photometric == "rgb" else extra + 2)
    options = {"photometric": photometric, "planarconfig": planar, "extrasamples": unspecified}
    tifffile.imwrite(tmp_path / "x", bands.astype(dtype), **options)
    assert is_image(*locate_file(tmp_path / "x"))
    np.testing.assert_array_equal(
        read_pixels(tmp_path / "x", bands=None if photometric == "rgb" else [0, 1, 2]), PIXELS
    )
    np.testing.assert_array_equal(read_pixels(tmp_path / "x", pixel_range=PixelRange(truncate_bands=True)), PIXELS)
    assert not caplog.records


def test_a_fourth_band_with_no_declaration_at_all_is_not_alpha(tmp_path):
    Image.fromarray(np.dstack([PIXELS, PIXELS[..., 0]])).save(tmp_path / "x.tif")
    extra_samples, unknown = (struct.pack("<HHI", tag, 3, 1) for tag in (338, 65000))
    (tmp_path / "x.tif").write_bytes((tmp_path / "x.tif").read_bytes().replace(extra_samples, unknown))
    np.testing.assert_array_equal(read_pixels(tmp_path / "x.tif"), PIXELS)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(("extras", "stored"), [([2], [200, 51]), ([1], [40, 51]), ([0, 2], [200, 9, 51])])
def test_declared_alpha_is_applied(tmp_path, dtype, extras, stored):
    bands = np.full((4, 4, len(stored) + 2), stored[:1] * 2 + stored) * (np.iinfo(dtype).max // 255)
    options = {"photometric": "rgb", "planarconfig": "contig", "extrasamples": extras}
    tifffile.imwrite(tmp_path / "x.tif", bands.astype(dtype), **options)
    assert (read_pixels(tmp_path / "x.tif") == 0.2 * 200 + 0.8 * 255).all()


@pytest.mark.parametrize("orientation", STORED_PIXELS_BY_ORIENTATION)
def test_a_high_bit_depth_tiff_comes_out_upright(tmp_path, orientation):
    stored = STORED_PIXELS_BY_ORIENTATION[orientation](PIXELS).astype(np.uint16) * 257
    tifffile.imwrite(tmp_path / "x.tif", stored, extratags=[(274, "H", 1, orientation)])
    image = decode(tmp_path / "x.tif", None, PixelRange())
    np.testing.assert_array_equal(image.pixels, PIXELS)
    assert (image.original, read_exif_orientation(tmp_path / "x.tif")) == ((64, 96), orientation)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("dtype", "step"), [(np.uint8, 1), (np.uint16, 257)])
def test_white_is_zero(tmp_path, order, dtype, step):
    stored = PIXELS[..., 0].astype(dtype) * step
    tifffile.imwrite(tmp_path / "x.tif", stored, photometric="miniswhite", byteorder=order)
    np.testing.assert_array_equal(read_pixels(tmp_path / "x.tif"), 255 - PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize(("low", "high"), [(0, 1.02), (-0.05, 1), (-0.1, 1.4)])
def test_floats_may_overshoot(tmp_path, low, high):
    ramp = np.tile(np.linspace(low, high, 64, dtype=np.float32), (64, 1))
    ramp[9, 9] = 40
    Image.fromarray(ramp).save(tmp_path / "x.tif")
    np.testing.assert_allclose(read_pixels(tmp_path / "x.tif")[..., 0], ramp.clip(0, 1) * 255, atol=1)


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("i1", -100, 100), ("i2", -1000, 2000), ("u4", 1e9, 4e9), ("f4", -1, 1), ("f8", 0, 5)]
)
def test_a_single_file_on_no_usual_scale_is_stretched(tmp_path, dtype, low, high):
    ramp = np.tile(np.linspace(0, 1, 51), (8, 1))
    tifffile.imwrite(tmp_path / "x.tif", (low + ramp * (high - low)).astype(dtype))
    np.testing.assert_allclose(read_pixels(tmp_path / "x.tif")[..., 0], ramp * 255, atol=2)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_truncated_high_bit_depth_tiff_is_rejected(tmp_path, compression):
    noise = np.random.default_rng(0).integers(0, 2**16, (64, 64, 3), np.uint16)
    tifffile.imwrite(tmp_path / "x.tif", noise, compression=compression)
    (tmp_path / "x.tif").write_bytes((tmp_path / "x.tif").read_bytes()[:-5000])
    with pytest.raises(ValueError, match=r"x\.tif: "):
        read_image(tmp_path / "x.tif")


@pytest.mark.parametrize(("kind", "head"), [(b"zTXt", b"history\0\0"), (b"iTXt", b"history\0\1\0\0\0")])
def test_long_text_does_not_lose_the_image(tmp_path, kind, head):
    text = head + zlib.compress(b"layer moved; " * 400_000)
    (tmp_path / "x.png").write_bytes(encode_png(1, 1, 8, 2, b"\0\1\2\3", [(kind, text)]))
    assert read_pixels(tmp_path / "x.png").tolist() == [[[1, 2, 3]]]


def test_a_heic_is_decoded_and_not_its_thumbnail(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8))
    heic = pillow_heif.from_pillow(noise)
    heic.info["thumbnails"] = [128]
    heic.save(tmp_path / "x.heic", quality=30)
    assert pillow_heif.open_heif(tmp_path / "x.heic").info["thumbnails"] == [128]
    expected = Image.fromarray(read_pixels(tmp_path / "x.heic")).resize((64, 64), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(decode(tmp_path / "x.heic", 64, PixelRange()).pixels, expected)


def test_pillow_heif_is_imported_only_for_a_heif_file_and_opencv_never(tmp_path):
    save_as(Image.fromarray(PIXELS), tmp_path / "heic", "HEIF")
    Image.fromarray(PIXELS).save(tmp_path / "x.avif")
    tifffile.imwrite(tmp_path / "x.tif", PIXELS.astype(np.uint16))
    (tmp_path / "x.png").write_bytes(encode_png(1, 1, 16, 2, bytes(7)))
    (tmp_path / "video").write_bytes(b"\0\0\0\x18ftypmp42" + bytes(200))
    script = (
        "import pathlib, sys, sppcls; from sppcls.data.decoding.image_types import is_image;"
        "from sppcls.data.sources import locate_file; heic, video, *others = map(pathlib.Path, sys.argv[1:]);"
        "[sppcls.read_image(path) for path in others]; assert not is_image(*locate_file(video));"
        "assert 'pillow_heif' not in sys.modules;"
        "assert is_image(*locate_file(heic)) and sppcls.read_image(heic).shape == (3, 64, 96);"
        "assert not {'cv2', 'pi_heif'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *sorted(tmp_path.iterdir())], check=True)


@pytest.mark.parametrize(
    ("name", "mode", "labels"),
    [
        ("x.png", "1", [1]),
        ("x.png", "L", [1, 2]),
        ("x.png", "P", [1, 2]),
        ("x.png", "RGBA", ["red"]),
        ("x.tif", "I;16", [1, 1000]),
        ("x.jpg", "L", [255]),
        ("x.jpg", "RGB", ["maroon", "yellow"]),
    ],
)
def test_masks_are_recognized(tmp_path, name, mode, labels):
    mask = Image.new(mode, (160, 120))
    for index, label in enumerate(labels):
        ImageDraw.Draw(mask).ellipse((10 + 70 * index, 20, 70 + 70 * index, 90), fill=label)
    mask.save(tmp_path / name)
    assert is_mask(tmp_path / name)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_photographs_are_not_masks(tmp_path, suffix):
    rng = np.random.default_rng(0)
    scene = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((128, 128), Image.Resampling.BICUBIC)
    cut_out = Image.new("RGB", (128, 128), "white")
    cut_out.paste(scene.resize((40, 40)), (30, 30))
    dim = Image.fromarray(rng.integers(20, 36, (128, 128), np.uint8))
    for image in (scene, scene.convert("L"), cut_out, dim):
        image.save(tmp_path / f"x.{suffix}")
        assert not is_mask(tmp_path / f"x.{suffix}")
    assert not is_mask(tmp_path / "absent.png")


def test_broken_exif_does_not_lose_the_image(tmp_path):
    for kind in ("JPEG", "PNG", "WEBP"):
        Image.fromarray(PIXELS).save(tmp_path / "x", kind, exif=b"Exif\0\0garbage garbage", quality=95)
        assert_pixels_close(read_pixels(tmp_path / "x"), PIXELS)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning", "ignore:Corrupt EXIF")
@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("x.jpg", b"", "empty"),
        ("x.jpg", b"<html>404</html>", "not an image"),
        ("x.png", encode_png(50, 50, 8, 0, bytes(i % 51 and i * i % 251 for i in range(50 * 51)))[:-100], "truncated"),
        ("x.tif", b"II*\0garbage", "not an image"),
        ("x.png", encode_png(9, 9, 16, 2, bytes(i % 55 and i * i % 251 for i in range(9 * 55)))[:-60], "truncated"),
        ("x.dcm", b"", "DICOM"),
        ("IM0001", bytes(128) + b"DICM", "DICOM"),
        ("x.NEF", b"II*\0", "camera RAW"),
        ("x.png", encode_png(20_000, 15_001, 8, 2), "300 megapixels"),
        ("x.png", encode_png(100_000, 100_000, 8, 2), "300 megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_reported_with_its_cause(tmp_path, name, content, reason):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}: .*{reason}"):
        read_image(tmp_path / name)


def test_a_200_megapixel_photograph_is_never_decoded_at_full_size(tmp_path, monkeypatch):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "x.jpg")
    allocated, new = [], Image.core.new
    monkeypatch.setattr(Image.core, "new", lambda mode, size: allocated.append(size) or new(mode, size))
    image = decode(tmp_path / "x.jpg", 256, PixelRange())
    assert (image.original, image.pixels.shape, image.pixels.mean()) == ((12240, 16320), (256, 341, 3), 90)
    assert max(allocated) == (2040, 1530)


@given(st.integers(1, 50_000), st.integers(1, 50_000))
def test_the_resize_rule_keeps_the_aspect_within_a_bounded_area(height, width):
    new_height, new_width = get_full_shape((height, width), 256)
    aspect = max(height, width) / min(height, width)
    assert new_height * new_width <= 4.05 * 256**2
    assert min(new_height, new_width) == 256 if aspect <= 4 else min(new_height, new_width) >= 128
    if aspect <= 16:
        assert new_width / new_height == pytest.approx(width / height, rel=0.005)


def test_an_open_file_is_decoded_and_stays_open(tmp_path):
    tifffile.imwrite(tmp_path / "x.tif", PIXELS.astype(np.uint16) * 257)
    Image.fromarray(PIXELS).save(tmp_path / "x.png")
    for path in tmp_path.iterdir():
        with path.open("rb") as stream:
            np.testing.assert_array_equal(read_pixels(stream), PIXELS)
            assert not stream.closed


def test_bytes_and_high_bit_depth_arrays_need_no_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    np.testing.assert_array_equal(read_pixels(PIXELS.astype(np.uint16) * 257), PIXELS)
    assert read_pixels(encode_png(1, 1, 16, 2, b"\0" + b"\xff" * 6)).tolist() == [[[255] * 3]]
