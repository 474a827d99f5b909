"""Splits and groups from tables beside the label table or the class directories."""

import json

import pytest

from sppcls.errors import UserError
from tests.data.helpers import create_empty_files, format_csv, get_classes, get_split_labels, read_labels

FILES = [f"{'ab'[index % 2]}/p{index:02}.jpg" for index in range(12)]


@pytest.fixture
def root(tmp_path):
    create_empty_files(tmp_path, *FILES)
    return tmp_path


def write_columns(path, **columns):
    path.write_text(format_csv([["file", *columns], *zip(FILES, *columns.values(), strict=True)]))


def get_groups(manifest):
    groups = {sample.file: sample.group for samples in manifest.splits.values() for sample in samples}
    return [groups[file] for file in FILES]


def get_split_files(manifest):
    return {split: sorted(files, key=FILES.index) for split, files in get_split_labels(manifest).items()}


PAIRS = [f"n{index // 2}" for index in range(12)]


@pytest.mark.parametrize("title", ["patient_id", "Subject", "LesionID", "video no", "tile_id", "StudyInstanceUID"])
@pytest.mark.parametrize("has_label_table", [False, True])
def test_a_repeated_identifier_gives_groups(root, title, has_label_table):
    write_columns(root / "metadata.csv", sex="mf" * 6, **{title: [*PAIRS[:10], "", "NA"]})
    options = {"labels": [root / "grades.csv"]} if has_label_table else {"labels": False}
    write_columns(root / "grades.csv", label="xxy" * 4)
    manifest = read_labels(root, **options)
    assert get_groups(manifest) == [*PAIRS[:10], None, None]
    assert manifest.group_source == f"the column {title} of metadata.csv"
    manifest = read_labels(root, group=False, **options)
    assert not any(get_groups(manifest)) and manifest.group_source is None


@pytest.mark.parametrize(
    ("title", "cells"),
    [("site_id", PAIRS), ("patient_age", PAIRS), ("patient_id", range(12)), ("subject", [1, 2] * 6), ("width", PAIRS)],
)
def test_covariates_unique_values_and_the_label_give_no_groups(root, title, cells):
    write_columns(root / "metadata.csv", label="ab" * 6, **{title: cells})
    assert not any(get_groups(read_labels(root)))
    assert get_groups(read_labels(root, group=title)) == list(map(str, cells))


def test_the_coarsest_identifier_with_enough_values_takes_precedence(root):
    write_columns(root / "m.csv", lesion_id=[0, *range(11)], patient_id=PAIRS, study_id=[1] * 6 + [2] * 6)
    manifest = read_labels(root)
    assert (get_classes(manifest), get_groups(manifest)) == (["a", "b"], PAIRS)


def test_an_identifier_may_be_a_file_name_or_a_directory(root, tmp_path_factory):
    (root / "identity_list.txt").write_text(format_csv(zip(FILES, PAIRS, strict=True), delimiter=" "))
    assert get_groups(read_labels(root)) == PAIRS
    files = [f"patient{index // 2}/study1/{index % 2}.jpg" for index in range(8)]
    create_empty_files(other_root := tmp_path_factory.mktemp("patients"), *files)
    manifest = read_labels(other_root, [["path", "finding"], *zip(files, "xy" * 4, strict=True)])
    assert sorted(sample.group for sample in manifest.splits["all"]) == [file[:8] for file in files]


def test_a_partition_table_joined_by_id_stops_the_run_until_its_values_are_named(root):
    (root / "files.txt").write_text("".join(f"{index + 1} {file}\n" for index, file in enumerate(FILES)))
    (root / "train_test_split.txt").write_text("".join(f"{index + 1} {int(index < 8)}\n" for index in range(12)))
    with pytest.raises(UserError, match=r"train_test_split.txt.*as in 'data.splits=\{train:1,test:0\}'"):
        read_labels(root)
    assert get_split_files(read_labels(root, splits={"train": "1", "test": "0"})) == {
        "train": FILES[:8],
        "test": FILES[8:],
    }
    assert get_split_files(read_labels(root, splits={})) == {"all": FILES}


def test_a_table_of_patients_gives_the_splits_of_their_images(root):
    write_columns(root / "images.csv", patient=PAIRS)
    (root / "patients.csv").write_text(
        "patient,split\n" + "".join(f"n{i},{'val' if i > 3 else 'train'}\n" for i in range(6))
    )
    assert get_split_files(read_labels(root)) == {"train": FILES[:8], "val": FILES[8:]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test.txt", "\n".join(FILES[9:])),
        ("meta/lists/test.txt", "\n".join(FILES[9:])),
        ("holdout.txt", "\n".join(FILES[9:])),
        ("test.json", json.dumps({"files": FILES[9:]})),
        ("splits.json", json.dumps({"train": [[file, 0] for file in FILES[:9]], "test": FILES[9:]})),
    ],
)
def test_a_list_of_test_images_is_used(root, name, content):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    assert get_split_files(read_labels(root, content, name)) == {"train": FILES[:9], "test": FILES[9:]}
    write_columns(root / "grades.csv", label="xxy" * 4)
    assert get_split_files(read_labels(root, labels=[root / "grades.csv"])) == {"train": FILES[:9], "test": FILES[9:]}


def test_contradictory_splits_stop_the_run(root):
    (root / "test_1.txt").write_text("\n".join(FILES[9:]))
    with pytest.raises(UserError, match=r"test_1.txt and test_2.txt give different test splits"):
        read_labels(root, "\n".join(FILES[:3]), "test_2.txt")
    create_empty_files(
        root / "other", *(f"{'train' if index < 8 else 'val'}/{file}" for index, file in enumerate(FILES))
    )
    with pytest.raises(UserError, match=r"is in the val split, but test.txt puts it in test"):
        read_labels(root / "other", "\n".join(FILES[9:]), "test.txt")


def test_a_table_labels_a_flat_test_directory(tmp_path):
    create_empty_files(
        tmp_path, "set/train/00/a.jpg", "set/train/01/b.jpg", *(f"set/test/images/t{i}.jpg" for i in range(4))
    )
    rows = [["file", "width", "ClassId"], *([f"t{i}.jpg", 30, i % 2] for i in range(4))]
    assert get_split_labels(read_labels(tmp_path, rows, "truth.csv"))["test"] == {
        f"set/test/images/t{i}.jpg": [f"0{i % 2}"] for i in range(4)
    }


def test_a_table_overrides_directories_that_only_store_images(tmp_path):
    files = [f"images_{index // 4}/{index}.jpg" for index in range(8)]
    create_empty_files(tmp_path, *files)
    assert get_classes(read_labels(tmp_path, [["file", "kind"], *zip(files, "xy" * 4, strict=True)])) == ["x", "y"]


def test_a_partial_training_list_stops_the_run(root):
    with pytest.raises(UserError, match=r"omits 3.*data.labels=train.txt"):
        read_labels(root, "\n".join(FILES[:9]), "train.txt")
    assert get_split_files(read_labels(root, labels=[root / "train.txt"])) == {"all": FILES[:9]}
    assert get_split_files(read_labels(root, "\n".join(FILES), "train.txt")) == {"all": FILES}


def test_competing_label_tables_are_suggested_with_their_other_splits(tmp_path):
    create_empty_files(tmp_path, *(f"p{index}.jpg" for index in range(8)))
    for kind in ("make", "model"):
        for split, indices in (("train", range(4)), ("val", range(4, 8))):
            (tmp_path / f"{kind}_{split}.txt").write_text("".join(f"p{i}.jpg {kind}{i % 2}\n" for i in indices))
    with pytest.raises(UserError, match=r"'data.labels=\[make_train.txt,make_val.txt\]'"):
        read_labels(tmp_path)
    assert "data.labels does not name" in read_labels(tmp_path, labels=[tmp_path / "make_train.txt"]).ignored["p4.jpg"]
