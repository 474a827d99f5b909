"""manifest.csv as a spreadsheet or an editor leaves it."""

from unicodedata import normalize

import numpy as np
import pytest

from sppcls.data.annotations.manifest import find_manifest
from sppcls.data.options import DataOptions
from sppcls.data.splitting import compute_group_ids
from tests.helpers import build_test_dataset, get_labels, make_classes


@pytest.mark.parametrize(
    ("header", "is_manifest"),
    [
        ("Path;Label;Split;Group;Skip Reason", True),
        ("path,label,split,skip_reason", True),
        ("path,label,split,group,similar_to", True),
        ("path,label,split,group", False),
        ("path,label,skip_reason", False),
    ],
)
def test_a_manifest_is_recognized_by_its_own_columns(tmp_path, header, is_manifest):
    (path := tmp_path / "edited.csv").write_text(header)
    assert bool(find_manifest(DataOptions(tmp_path, labels=[path]))) == is_manifest


def test_a_line_break_in_a_label_cell_is_whitespace(tmp_path):
    root, cells = make_classes(tmp_path / "data", {"red": 3}), ['"leaf\nrust;miner",train', "miner,train", "miner,val"]
    rows = "".join(f"red/{index}.png,{cell},,multi_label\n" for index, cell in enumerate(cells))
    (root / "manifest.csv").write_text(f"path,label,split,skip_reason,task\n{rows}")
    assert get_labels(build_test_dataset(root))["red/0.png"] == ["leaf rust", "miner"]


def test_composed_and_decomposed_accents_name_one_group():
    ids = compute_group_ids(np.arange(3, dtype=np.uint64), ["Zoë", normalize("NFD", "Zoë"), "Zoe"])
    assert ids[0] == ids[1] != ids[2]
