"""data.bands, from the decoder to checkpoints and ONNX metadata."""

import json

import numpy as np
import onnx
import pytest
import tifffile
import torch
from PIL import Image

import sppcls as package
from sppcls.data.decoding.pixel_range import PixelRange
from sppcls.data.image_cache_builder import ImageCacheBuilder
from tests.helpers import TINY_RESNET, build_test_dataset, load_metrics, run_command, run_expecting_error

BANDS = np.random.default_rng(0).integers(0, 256, (20, 30, 6), dtype=np.uint8)
CHANNELS_FIRST = np.moveaxis(BANDS, 2, 0)
GRAY = {"photometric": "minisblack"}
LAYOUTS = {
    "interleaved": (BANDS, GRAY | {"planarconfig": "contig"}),
    "planar": (CHANNELS_FIRST, GRAY | {"planarconfig": "separate"}),
    "uint16": (BANDS * np.uint16(257), GRAY | {"planarconfig": "contig"}),
    "imagej": (CHANNELS_FIRST, {"imagej": True, "metadata": {"axes": "CYX"}}),
    "ome_time_series": (np.stack([CHANNELS_FIRST, ~CHANNELS_FIRST]), {"ome": True, "metadata": {"axes": "TCYX"}}),
    "array_channels_first": (CHANNELS_FIRST, {}),
    "array_channels_last": (BANDS, {}),
}


def read_pixels(path, **options):
    return package.read_image(path, **options).permute(1, 2, 0).numpy()


def write_tiff(path, bands, photometric="minisblack", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, bands, photometric=photometric, planarconfig="contig", **options)
    return path


def write_dataset(root, **options):
    """Write six-band uint16 images whose class shows only in bands 3 to 5."""
    generator = np.random.default_rng(0)
    for label, name in enumerate(("dry", "wet")):
        for index in range(8):
            bands = generator.integers(0, 200, (48, 48, 6), dtype=np.uint16)
            bands[..., 3:] += 20_000 + 600 * label
            write_tiff(root / name / f"{index}.tif", bands, **options)
    return root


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_multi_band_file_requires_a_selection(tmp_path, layout):
    array, options = LAYOUTS[layout]
    tifffile.imwrite(path := tmp_path / "x.tif", array, **options)
    with pytest.raises(ValueError, match=r"x\.tif: it has 6 bands .*data\.bands=\[0,1,2\]"):
        package.read_image(path)
    np.testing.assert_array_equal(read_pixels(path, bands=[5, 0, 3]), BANDS[..., [5, 0, 3]])
    np.testing.assert_array_equal(read_pixels(path, bands=[4]), BANDS[..., [4, 4, 4]])
    with pytest.raises(ValueError, match=r"6 bands \(0 to 5\), but data\.bands=\[6\]"):
        package.read_image(path, bands=[6])


@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("band_count", [2, 3])
def test_two_or_three_undeclared_bands_require_a_selection(tmp_path, planar, band_count):
    array = BANDS[..., :band_count] if planar == "contig" else CHANNELS_FIRST[:band_count]
    tifffile.imwrite(tmp_path / "x.tif", array, planarconfig=planar, extrasamples=[0] * (band_count - 1), **GRAY)
    with pytest.raises(ValueError, match=f"{band_count} bands and does not declare RGB"):
        package.read_image(tmp_path / "x.tif")
    np.testing.assert_array_equal(read_pixels(tmp_path / "x.tif", bands=[1]), BANDS[..., [1, 1, 1]])


def test_grayscale_files_and_frames_require_no_selection(tmp_path):
    first, *others = map(Image.fromarray, CHANNELS_FIRST)
    first.save(tmp_path / "gray.png")
    first.save(tmp_path / "pages.tif", save_all=True, append_images=others)
    tifffile.imwrite(tmp_path / "time.tif", CHANNELS_FIRST, imagej=True, metadata={"axes": "TYX"})
    tifffile.imwrite(tmp_path / "one_band.tif", CHANNELS_FIRST[:1] * np.uint16(257))
    write_tiff(tmp_path / "alpha.tif", np.dstack([first, np.full((20, 30), 255)]).astype("u2") * 257, extrasamples=[2])
    for path in tmp_path.iterdir():
        for bands in (None, [3, 4, 5]):
            np.testing.assert_array_equal(read_pixels(path, bands=bands), BANDS[..., [0, 0, 0]])


def test_a_selection_applies_to_files_that_declare_rgb(tmp_path):
    Image.fromarray(BANDS[..., :3]).save(tmp_path / "x.png")
    np.testing.assert_array_equal(read_pixels(tmp_path / "x.png", bands=[1]), BANDS[..., [1, 1, 1]])
    with pytest.raises(ValueError, match="3 bands"):
        package.read_image(tmp_path / "x.png", bands=[3, 0, 1])
    for declaration in ("unspecified", "unassalpha"):
        path = write_tiff(tmp_path / "x.tif", BANDS[..., :4], "rgb", extrasamples=[declaration])
        np.testing.assert_array_equal(read_pixels(path, bands=[3, 0, 1]), BANDS[..., [3, 0, 1]])


@pytest.mark.parametrize("options", [{"bands": [0, 1]}, {"bands": [-1]}, {"bands": [0], "pixel_range": PixelRange()}])
def test_read_image_rejects_an_invalid_selection(options):
    with pytest.raises(ValueError, match="bands"):
        package.read_image(BANDS[..., :3], **options)


def test_one_multi_band_file_stops_a_run_even_if_a_released_checkpoint_cached_it(tmp_path):
    root = write_dataset(tmp_path / "data", photometric="rgb", extrasamples=[0] * 3)
    write_tiff(root / "dry/other.tif", BANDS)
    cache = ImageCacheBuilder(tmp_path / "cache", 32)
    assert cache.open(root, ["dry/other.tif"], PixelRange(truncate_bands=True)).files == ["dry/other.tif"]
    with pytest.raises(ValueError, match=r"other\.tif: .*data\.bands"):
        build_test_dataset(root)


def test_each_selection_has_its_own_cached_pixels_and_window(tmp_path, caplog):
    caplog.set_level("INFO", "sppcls")
    root = write_dataset(tmp_path / "data", photometric="rgb", extrasamples=[0] * 3)
    assert build_test_dataset(root).pixel_range == PixelRange((0, 255))
    assert "16 images declare RGB and have further bands. To use those, set data.bands." in caplog.messages
    data = build_test_dataset(root, bands=[4])
    assert data.pixel_range == PixelRange((20_000, 20_799), bands=(4,))
    assert [data.train.read_full(index, 32).mean() > 128 for index in (0, len(data.train) - 1)] == [False, True]


@pytest.fixture(scope="module")
def band_run(tmp_path_factory):
    """Return the data root, the output directory and the arguments of a finished run with data.bands=[3,4,5]."""
    root, output_directory = write_dataset(tmp_path_factory.mktemp("data")), tmp_path_factory.mktemp("run")
    arguments = ["train", *TINY_RESNET, f"data.root={root}", f"output_dir={output_directory}"]
    run_command(*arguments, "data.bands=[3,4,5]")
    return root, output_directory, arguments


def test_the_checkpoint_keeps_the_selection(band_run, tmp_path):
    root, output_directory, arguments = band_run
    model, path = package.load(output_directory / "last.ckpt"), root / "wet/0.tif"
    assert model.spec.pixel_range.bands == (3, 4, 5)
    bands = tifffile.imread(path)
    unselected_changed = write_tiff(tmp_path / "a.tif", np.dstack([bands[..., 3:], bands[..., 3:]]))
    selected_changed = write_tiff(tmp_path / "b.tif", np.dstack([bands[..., :3], bands[..., :3]]))
    expected, same, different = (model.embed(file) for file in (path, unselected_changed, selected_changed))
    assert torch.equal(expected, same) and not torch.equal(expected, different)
    assert "data.bands" in model.predict(BANDS[..., :3])[0]["error"]
    keys = [f"checkpoint={output_directory}/last.ckpt", f"data.root={root}", f"output_dir={tmp_path}/eval"]
    assert "bands [3, 4, 5] are used" in run_command(
        "eval", *keys, "logger=csv", "views=[full]", "include_trained=true"
    )
    assert load_metrics(tmp_path / "eval")["data"]["images"]
    assert "data.bands was [3, 4, 5] and is now [0]" in run_expecting_error(*arguments, "resume=true", "data.bands=0")
    run_command(*arguments, "resume=true", "data.bands=[3,4,5]")


def test_the_onnx_metadata_has_the_selection(band_run, tmp_path):
    run_command("export", f"checkpoint={band_run[1]}/last.ckpt", f"output_dir={tmp_path}")
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(metadata["pixel_range"])["bands"] == [3, 4, 5]


def test_a_released_checkpoint_uses_the_first_bands_but_a_new_run_from_it_does_not(band_run, tmp_path):
    root, output_directory, _ = band_run
    checkpoint = torch.load(output_directory / "last.ckpt", weights_only=True) | {"format_version": 3}
    checkpoint["spec"]["pixel_range"] = {"integers": None, "floats": None, "background": "white", "bit_depth": None}
    torch.save(checkpoint, tmp_path / "released.ckpt")
    model = package.load(tmp_path / "released.ckpt")
    assert model.spec.pixel_range == PixelRange()  # as an ensemble with a new model requires
    assert torch.equal(model.embed(write_tiff(tmp_path / "x.tif", BANDS)), model.embed(BANDS[..., :3]))
    tifffile.imwrite(tmp_path / "pages.tif", CHANNELS_FIRST)
    assert torch.equal(model.embed(tmp_path / "pages.tif"), model.embed(BANDS[..., 0]))
    arguments = [
        "train",
        *TINY_RESNET,
        f"init={tmp_path}/released.ckpt",
        f"data.root={root}",
        f"output_dir={tmp_path}/run",
    ]
    assert "data.bands" in run_expecting_error(*arguments)
    assert model.spec.pixel_range.inherit_mapping([4]) is None
