"""The packed tensor cache: round trips, corruption, kills and concurrent processes."""

import copy
import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from sppcls.data import packed
from sppcls.data.tensor_cache import RECORD, TensorCache
from sppcls.errors import UserError
from tests.helpers import build_test_dataset, make_classes, run_command, run_expecting_error


def open_cache(cache_dir):
    return TensorCache(cache_dir, "maps", 32, "a backbone", "a recipe")


def make_tensor(key):
    return torch.arange(100 + key % 7) + key


def read_entries(cache, keys):
    """Check the tensors of `keys`, and return the keys that had to be computed."""
    computed = []
    for key in keys:
        assert torch.equal(cache.get(key, lambda key=key: computed.append(key) or make_tensor(key)), make_tensor(key))
    return computed


def get_file(cache_dir, name):
    (path,) = cache_dir.glob(f"stores/*-maps/{name}")
    return path


def test_tensors_keep_their_values_types_and_memory_format(tmp_path):
    channels_last = torch.randn(3, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    tensors = (channels_last[1:2].bfloat16(), torch.empty(1, 0, 4), torch.tensor(True), torch.randn(4, 6)[:, ::2].T)
    expected = open_cache(tmp_path).put(2**64 - 1, tensors)
    cache = copy.deepcopy(open_cache(tmp_path))
    actual = cache.get(2**64 - 1, pytest.fail)
    torch.testing.assert_close(actual, tensors, rtol=0, atol=0)
    assert [part.stride() for part in actual] == [part.stride() for part in expected]
    assert actual[0].is_contiguous(memory_format=torch.channels_last)
    actual[0].zero_()
    assert torch.equal(cache.get(2**64 - 1, pytest.fail)[0], tensors[0])


@pytest.mark.parametrize("name", ["index.bin", "tensors.bin"])
@pytest.mark.parametrize(("change", "expected"), [(-(10**6), [0, 1, 2]), (-7, [2]), (7, []), (500, [])])
def test_only_truncated_entries_are_computed_again(tmp_path, name, change, expected):
    read_entries(running := open_cache(tmp_path), range(3))
    path = get_file(tmp_path, name)
    os.truncate(path, max(0, path.stat().st_size + change))
    assert read_entries(open_cache(tmp_path), range(4)) == [*expected, 3]
    assert read_entries(running, range(4)) == read_entries(open_cache(tmp_path), range(4)) == []


def test_a_file_truncated_under_its_memory_map_is_rebuilt(tmp_path):
    read_entries(cache := open_cache(tmp_path), range(20))
    os.truncate(get_file(tmp_path, "tensors.bin"), 0)
    assert read_entries(cache, range(19, -1, -1)) == list(range(19, -1, -1))
    assert read_entries(open_cache(tmp_path), range(20)) == []


def test_a_corrupt_entry_is_replaced(tmp_path):
    read_entries(open_cache(tmp_path), range(3))
    with get_file(tmp_path, "tensors.bin").open("r+b") as file:
        file.seek(1200)
        file.write(b"\xff")
    assert read_entries(open_cache(tmp_path), range(3)) == [1]
    assert read_entries(open_cache(tmp_path), range(3)) == []


def test_a_cache_that_is_cleared_and_refilled_while_in_use_stays_correct(tmp_path):
    read_entries(running := open_cache(tmp_path), range(3))
    shutil.rmtree(tmp_path / "stores")
    read_entries(open_cache(tmp_path), range(10, 15))
    assert read_entries(running, [0, 1, 2, 12, 3, 0]) == [3, 0]
    assert read_entries(open_cache(tmp_path), [0, 3, *range(10, 15)]) == []


def test_threads_and_a_killed_process_share_a_cache(tmp_path):
    script = (
        "import pathlib, sys, torch; from sppcls.data.tensor_cache import TensorCache\n"
        "cache = TensorCache(pathlib.Path(sys.argv[1]), 'maps', 32, 'a backbone', 'a recipe')\n"
        "for key in range(10**5):\n"
        "    cache.put(key, torch.arange(100 + key % 7) + key)\n"
        "    if key == 9: print(flush=True)"
    )
    cache, keys = open_cache(tmp_path), range(10**6, 10**6 + 10)
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with ThreadPoolExecutor(3) as pool:
            readers = [pool.submit(read_entries, cache, keys) for _ in range(3)]
            readers[0].result()
            writer.send_signal(signal.SIGKILL)
    assert {key for reader in readers for key in reader.result()} == set(keys)
    written_count = get_file(tmp_path, "index.bin").stat().st_size // RECORD.itemsize - len(keys)
    assert written_count >= 10
    assert read_entries(open_cache(tmp_path), [*keys, *range(written_count + 1)]) == [written_count]


@pytest.mark.skipif(sys.platform != "linux", reason="measures Linux's resident set")
def test_reading_does_not_keep_the_file_resident(tmp_path):
    cache = open_cache(tmp_path)
    for key in range(64):
        cache.put(key, torch.ones(2**18))
    initial_bytes = psutil.Process().memory_info().rss
    assert all(cache.get(key, pytest.fail).all() for key in range(64))
    assert psutil.Process().memory_info().rss - initial_bytes < 16 * 2**20


@pytest.mark.parametrize("content", [b"", b"[]", None])
def test_a_corrupt_description_is_listed_rewritten_and_cleared(tmp_path, content):
    def corrupt_descriptions():
        for path in tmp_path.glob("cache/stores/*/about.json"):
            path.unlink() if content is None else path.write_bytes(content)

    root, cache_key = make_classes(tmp_path / "data", {"red": 5, "blue": 5}), f"cache_dir={tmp_path}/cache"
    build_test_dataset(root)
    read_entries(open_cache(tmp_path / "cache"), [1])
    corrupt_descriptions()
    assert run_command("cache", cache_key).count("about.json is missing or corrupt") == 2
    build_test_dataset(root)
    assert read_entries(open_cache(tmp_path / "cache"), [1]) == []
    listing = run_command("cache", cache_key)
    assert str(root) in listing and "a backbone" in listing
    corrupt_descriptions()
    (foreign_directory := tmp_path / "cache/stores/my-notes").mkdir()
    run_command("cache", cache_key, "clear=true")
    assert list(tmp_path.glob("cache/stores/*/")) == [foreign_directory]


def test_a_read_only_cache_is_an_error_with_a_remedy(tmp_path, photos, monkeypatch):
    def reject_lock(path, **options):  # permission bits would not bind a test that runs as root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    read_entries(open_cache(tmp_path), [1])
    monkeypatch.setattr(packed, "FileLock", reject_lock)
    assert read_entries(open_cache(tmp_path), [1]) == []
    with pytest.raises(UserError, match=r"Read-only file system.*Set cache_dir"):
        read_entries(open_cache(tmp_path), [2])
    for arguments in (["prepare", f"data.root={photos}"], ["cache", "clear=true"]):
        assert "Set cache_dir or SPPCLS_CACHE_DIR" in run_expecting_error(*arguments, f"cache_dir={tmp_path}")
