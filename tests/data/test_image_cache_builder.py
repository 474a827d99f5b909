import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from sppcls.data import image_cache_builder, packed
from sppcls.data.decoding.pixel_range import PixelRange
from sppcls.data.image_cache_builder import ImageCacheBuilder
from sppcls.errors import UserError
from tests.helpers import make_classes, make_noise


@pytest.fixture
def directory(tmp_path):
    return make_classes(tmp_path / "data", {"red": 8}, shapes=[(32, 48), (64, 32), (10, 12)]) / "red"


@pytest.fixture
def decoded_files(monkeypatch):
    names, decode = [], image_cache_builder.decode
    monkeypatch.setattr(
        image_cache_builder, "decode", lambda file, **options: names.append(file.key) or decode(file, **options)
    )
    return names


def open_cache(directory, form="auto", short_side=32):
    files = sorted(path.name for path in directory.iterdir())
    return ImageCacheBuilder(directory.parents[1] / "cache", short_side, form).open(directory, files, PixelRange())


def assert_matches_files(image_cache, directory):
    assert image_cache.files == sorted(path.name for path in directory.iterdir())
    for row, file in enumerate(image_cache.files):
        np.testing.assert_array_equal(image_cache.read_cached(row), Image.open(directory / file))


def test_the_cache_is_reused_and_detects_added_changed_and_removed_files(directory, decoded_files):
    open_cache(directory)
    decoded_files.clear()
    assert_matches_files(open_cache(directory), directory)
    assert decoded_files == []
    stat = (directory / "0.png").stat()
    Image.fromarray(make_noise((32, 48), 1)).save(directory / "0.png")
    os.utime(directory / "0.png", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    Image.fromarray(make_noise((32, 32), 2)).save(directory / "new.png")
    (directory / "1.png").unlink()
    assert_matches_files(open_cache(directory), directory)
    assert sorted(decoded_files) == ["0.png", "new.png"]


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_file_that_changes_while_it_is_read_gets_the_digest_of_its_pixels(directory, monkeypatch, moment):
    decode, changed_paths = image_cache_builder.decode, []

    def decode_and_change(file, **options):
        image = decode(file, **options)
        if file.key == "0.png" and not changed_paths:
            changed_paths.append(shutil.copyfile(directory / "1.png", directory / file.key))
        return image if moment == "after" else decode(file, **options)

    monkeypatch.setattr(image_cache_builder, "decode", decode_and_change)
    image_cache = open_cache(directory)
    assert_matches_files(image_cache, directory)
    assert changed_paths and image_cache.records["digest"][0] == image_cache.records["digest"][1]


def test_a_file_that_never_stops_changing_is_skipped(directory, monkeypatch):
    decode = image_cache_builder.decode

    def decode_and_append(file, **options):
        if file.key == "0.png":
            (directory / file.key).write_bytes(file.read_bytes() + b"\0")
        return decode(file, **options)

    monkeypatch.setattr(image_cache_builder, "decode", decode_and_append)
    assert open_cache(directory).skipped == {"0.png": "the file kept changing while it was read"}


def test_a_cache_of_mostly_removed_files_shrinks(directory):
    before = open_cache(directory)
    first = before.read_cached(0).copy()
    for path in sorted(directory.iterdir())[2:]:
        path.unlink()
    assert open_cache(directory).blob.size == 32 * 48 * 3 + 64 * 32 * 3
    np.testing.assert_array_equal(before.read_cached(0), first)  # a run that is using the old one continues


def test_each_short_side_has_its_own_cache_and_nothing_is_enlarged(directory):
    assert open_cache(directory, short_side=16).records["shape"][:3].tolist() == [[16, 24], [32, 16], [10, 12]]
    assert open_cache(directory, short_side=32).records["shape"][:3].tolist() == [[32, 48], [64, 32], [10, 12]]


def test_an_interrupted_build_resumes(directory, decoded_files, monkeypatch):
    def interrupt_at_sixth_image(pixels, form):
        if pixels.shape == (10, 12, 3) and "5.png" in decoded_files:
            raise KeyboardInterrupt
        return pixels.tobytes()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(image_cache_builder, "COMMIT_SECONDS", -1)
        patch.setattr(image_cache_builder, "prefetch_map", map)
        patch.setattr(image_cache_builder, "encode_pixels", interrupt_at_sixth_image)
        open_cache(directory)
    decoded_files.clear()
    assert_matches_files(open_cache(directory), directory)
    assert sorted(decoded_files) == ["5.png", "6.png", "7.png"]


@pytest.mark.parametrize("name", ["index.bin", "pixels.bin"])
@pytest.mark.parametrize("change", [-5000, -7, 7, 500])
def test_a_truncated_or_extended_cache_file_is_repaired(directory, tmp_path, name, change):
    open_cache(directory)
    (path,) = tmp_path.glob(f"cache/stores/*/{name}")
    os.truncate(path, max(0, path.stat().st_size + change))
    Image.fromarray(make_noise((32, 32))).save(directory / "new.png")
    assert_matches_files(open_cache(directory), directory)


def test_runs_that_share_a_cache_decode_each_image_once(directory, decoded_files):
    with ThreadPoolExecutor(3) as pool:
        for image_cache in pool.map(open_cache, [directory] * 3):
            assert_matches_files(image_cache, directory)
    assert len(decoded_files) == 8


@pytest.mark.parametrize(
    ("memory", "disk", "form"), [(1e9, 1e9, "raw"), (2e4, 1e9, "jpeg"), (1e9, 2.5e4, "jpeg"), (1e9, 100, "files")]
)
def test_the_storage_format_fits_memory_and_disk_and_evaluation_gets_the_same_pixels(
    directory, monkeypatch, memory, disk, form
):
    monkeypatch.setattr(image_cache_builder.resources, "get_memory_limit", lambda: memory)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=packed.DISK_RESERVE + disk))
    image_cache = open_cache(directory)
    assert (image_cache.form, image_cache.blob.size <= disk) == (form, True)
    original = np.asarray(Image.open(directory / "0.png"))
    np.testing.assert_array_equal(image_cache.read_full(0, 32), original)
    np.testing.assert_allclose(image_cache.read_cached(0).mean(axis=(0, 1)), original.mean(axis=(0, 1)), atol=2)


def test_a_build_that_fills_the_disk_deletes_its_files(directory, tmp_path, monkeypatch):
    monkeypatch.setattr(image_cache_builder, "DISK_CHECK_INTERVAL", 0)
    free_bytes = iter([1e9, 1e9, 1e9])
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(free=packed.DISK_RESERVE + next(free_bytes, 0))
    )
    with pytest.raises(UserError, match=r"no space.*cache_dir"):
        open_cache(directory, "raw")
    assert list(tmp_path.glob("cache/stores/*/*")) == []


def test_a_finished_cache_stays_in_use_on_a_full_disk_despite_a_bad_file(directory, monkeypatch):
    (directory / "empty.png").touch()
    open_cache(directory)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    assert open_cache(directory).form == "raw"
