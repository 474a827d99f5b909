import csv
import json
import shutil

import pandas as pd
import pytest

from sppcls.data import annotations
from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.options import DataOptions
from sppcls.errors import UserError
from tests.data.helpers import create_empty_files, format_csv, get_classes, get_split_labels, read_labels

LABELS = {"007": "NA", "08": "café", "a b": "hot dog", "c.1": "NA", "d": "café", "e": "hot dog", "f": "NA", "g": "NA"}
ROWS = [[f"{name}.jpg", label] for name, label in LABELS.items()]
EXPECTED = {"all": {f"images/{name}.jpg": [label] for name, label in LABELS.items()}}


@pytest.fixture
def root(tmp_path):
    create_empty_files(tmp_path / "data", *EXPECTED["all"])
    return tmp_path / "data"


def make_rows(header, cells):
    return [["file", *header], *([file, *row] for (file, _), row in zip(ROWS, cells, strict=True))]


ROWS_WITH_HEADER = [["file", "label"], *ROWS]
FORMS = {
    "plain": ROWS_WITH_HEADER,
    "no header": ROWS,
    "no suffix": [["id", "kind"], *LABELS.items()],
    "another suffix": [[file.replace(".jpg", ".PNG"), label] for file, label in ROWS],
    "another machine": [[f"C:\\Users\\x\\set\\{file}", label] for file, label in ROWS],
    "reversed columns and rows": [row[::-1] for row in [ROWS_WITH_HEADER[0], *ROWS[::-1]]],
    "an index and notes": [["", "file", "notes", "Class"], *([i, f, i % 2 * "ok", x] for i, (f, x) in enumerate(ROWS))],
    "a name and a path": [[file, f"images/{file}", label] for file, label in ROWS],
    "a title and empty rows": [
        ["Survey, 2024"],
        [],
        ["by", "the lab"],
        *ROWS_WITH_HEADER[:3],
        ["", ""],
        [" "],
        *ROWS_WITH_HEADER[3:],
    ],
    "a title and no header": [["Survey"], *ROWS],
    "semicolons": "sep=;\n" + format_csv(ROWS_WITH_HEADER, delimiter=";"),
    "tabs in UTF-16": format_csv(ROWS_WITH_HEADER, delimiter="\t").encode("utf-16"),
    "a BOM, quotes and old line ends": format_csv(ROWS_WITH_HEADER, quoting=csv.QUOTE_ALL, lineterminator="\r").encode(
        "utf-8-sig"
    ),
    "spaces and decomposed accents": format_csv(ROWS_WITH_HEADER).replace(",", " , ").replace("é", "e\u0301", 1),
    "a text list": "".join(f"{file} {label}\n" for file, label in ROWS),
    "a code fence and a total": [["```"], *ROWS_WITH_HEADER, ["Total", 8], ["```"]],
    "a repeated row": [*ROWS_WITH_HEADER, ROWS[0]],
    "cells of several lines": [["file", "label", "notes"], *([f, x, f"one\ntwo\nthree\n{f}"] for f, x in ROWS)],
    "a header without the first column": format_csv(
        [["label", "bytes"], *([f, x, i] for i, (f, x) in enumerate(ROWS))]
    ),
    "a covariate as the only category": [["file", "bytes", "view"], *([f, i, x] for i, (f, x) in enumerate(ROWS))],
    "a trailing separator": [ROWS_WITH_HEADER[0], *([*row, ""] for row in ROWS)],
    "aligned columns": "".join(f"{f:<9}  {i / 7:<19}  {x}\n" for i, (f, x) in enumerate(ROWS)),
    "Label Studio's prefixes": [[f"/data/upload/1/{i:08x}-{file}", label] for i, (file, label) in enumerate(ROWS)],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_gives_the_same_labels(root, form):
    manifest = read_labels(root, FORMS[form])
    assert (manifest.kind, get_split_labels(manifest)) == ("single_label", EXPECTED)
    assert not manifest.ignored and not any(manifest.missing.values())
    assert [sample.file[7:-4] for sample in manifest.splits["all"]] == ["007", "c.1", "f", "g", "08", "d", "a b", "e"]


def test_a_workbook_with_a_sheet_for_each_split(root):
    with pd.ExcelWriter(root / "labels.xlsx") as book:
        for sheet, rows in (
            ("About", [["A survey"]]),
            ("Training", ROWS_WITH_HEADER[:7]),
            ("Test", [ROWS_WITH_HEADER[0], *ROWS_WITH_HEADER[7:]]),
        ):
            pd.DataFrame(rows).to_excel(book, sheet_name=sheet, header=False, index=False)
    actual = get_split_labels(read_labels(root))
    assert actual["train"] | actual["test"] == EXPECTED["all"] and len(actual["test"]) == 2


def test_rows_without_an_image_or_a_label_are_reported(root):
    manifest = read_labels(root, [["gone.jpg", "NA"], *ROWS[:-1], ["g.jpg", ""]])
    assert manifest.missing["all"] == {"gone.jpg": "labels.csv lists it, but it is not there"}
    assert manifest.ignored == {"images/g.jpg": "labels.csv gives it no label"}


TAGS = [["a"], ["a", "b"], [], ["b", "c"], ["c"], ["b"], ["a", "b", "c"], ["a"]]
MULTI_LABEL_FORMS = {
    "0 and 1": make_rows("abc", [[int(name in tags) for name in "abc"] for tags in TAGS]),
    "yes and blank": make_rows("abc", [["Yes" * (name in tags) for name in "abc"] for tags in TAGS]),
    "a list": make_rows(["tags"], [[str(tags)] for tags in TAGS]),
    **{f"tags with {mark!r}": make_rows(["x"], [[mark.join(tags)] for tags in TAGS]) for mark in (" ", ";", "|", ", ")},
    "repeated rows": [[file, tag] for (file, _), tags in zip(ROWS, TAGS, strict=True) for tag in tags or [""]],
}


@pytest.mark.parametrize("form", MULTI_LABEL_FORMS)
def test_every_multi_label_form_gives_the_same_labels(root, form):
    manifest = read_labels(root, MULTI_LABEL_FORMS[form])
    assert (manifest.kind, get_split_labels(manifest)) == (
        "multi_label",
        {"all": dict(zip(EXPECTED["all"], TAGS, strict=True))},
    )


@pytest.mark.parametrize(
    "names", [["tench, Tinca tinca", "goldfish, Carassius"], ["golden retriever", "retriever", "flat retriever"]]
)
def test_names_of_several_words_stay_whole(root, names):
    manifest = read_labels(root, make_rows(["label"], [[names[i % len(names)]] for i in range(8)]))
    assert manifest.kind == "single_label" and {s.annotations[0].label for s in manifest.splits["all"]} == set(names)


def test_minus_one_is_absent_beside_one_alone_and_uncertain_beside_zero(root):
    for absent, expected in ((-1, [("b", False)]), (0, [("a", True), ("b", False)])):
        manifest = read_labels(root, make_rows("ab", [[-1, 1], *[[1, absent]] * 6, [1, 1]]))
        assert [(a.label, a.difficult) for a in manifest.splits["all"][0].annotations] == expected


def test_an_invalid_cell_among_zeros_and_ones_is_reported(root):
    rows = make_rows("ab", [["1E+00", 0], [0, "1.0"]] * 4)
    with pytest.raises(UserError, match="row 13: b should be 0 or 1, and is 'n/a'"):
        read_labels(root, [*rows, *rows[1:4], ["g.jpg", 1, "n/a"]])


def test_an_ambiguous_table_lists_its_columns_and_options_resolve_it(root):
    content = make_rows(["kind", "rust", "mould"], [[label, i % 2, i % 3 // 2] for i, (_, label) in enumerate(ROWS)])
    with pytest.raises(UserError, match=r"(?s)1: kind: 3 values.*3: mould.*data.label_columns=\[kind\]"):
        read_labels(root, content)
    assert (
        get_split_labels(read_labels(root, label_columns=["Kind"]))
        == get_split_labels(read_labels(root, label_columns=[1], image_column=0))
        == EXPECTED
    )
    assert read_labels(root, label_columns=["rust", 3]).classes == ["mould", "rust"]
    with pytest.raises(UserError, match=r"(?s)no column colour.*2: rust"):
        read_labels(root, label_columns=["colour"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_csv(ROWS_WITH_HEADER).encode("cp1252"), "not in UTF-8"),
        (format_csv(ROWS_WITH_HEADER).replace("hot dog", "Hot dog", 1), "'Hot dog' and 'hot dog'"),
        ([[file, ROWS[i - 1][0], label] for i, (file, label) in enumerate(ROWS)], "data.image_column"),
        ([ROWS_WITH_HEADER[0], *([*row, "x"] for row in ROWS)], "header has 2 fields, and the rows have 3"),
        (format_csv(ROWS_WITH_HEADER).replace("hot dog", '"hot dog', 1), "quote in row 4 is never closed"),
        (make_rows(["sex", "patient_id"], [["mf"[i % 2], i // 2] for i in range(8)]), "identifiers, covariates"),
        (make_rows(["patient_id"], [[i // 2] for i in range(8)]), "No column is clearly the label"),
        (make_rows(["label", "split"], [["a", i % 2] for i in range(8)]), "unknown roles: 0, 1.*data.splits"),
    ],
)
def test_an_unreadable_or_ambiguous_table_raises_an_error_with_the_cause(root, content, message):
    with pytest.raises(UserError, match=f"(?s){message}"):
        read_labels(root, content)


@pytest.mark.parametrize(
    ("header", "cells", "options"),
    [
        ("usage", ["Training", "VALID"], {}),
        ("is_valid", ["False", "True"], {}),
        ("split", ["0", "1"], {"splits": {"train": "0", "val": "1"}}),
    ],
)
def test_a_split_column_and_a_group_column(root, header, cells, options):
    content = make_rows(["x", header, "Patient"], [[label, cells[i > 5], i // 2] for i, (_, label) in enumerate(ROWS)])
    manifest = read_labels(root, content, group="patient", **options)
    assert get_split_labels(manifest)["val"] == {"images/f.jpg": ["NA"], "images/g.jpg": ["NA"]}
    assert sorted(sample.group for sample in manifest.splits["train"]) == list("001122")


def test_a_table_for_each_split_whose_files_share_names(tmp_path):
    create_empty_files(tmp_path, *(f"{split}/{i}.jpg" for split in ("train", "valid", "test") for i in range(4)))
    (tmp_path / "valid/3.jpg").unlink()
    (tmp_path / "test.csv").write_text("id\n0\n1\n2\n3\n")
    (tmp_path / "sample_submission.csv").write_text("id,label\n0,a\n1,a\n2,a\n3,a\n")
    (tmp_path / "valid/_classes.csv").write_text("label,id\nb,0\nb,1\nb,2\nb,3\n")
    manifest = read_labels(tmp_path, "id,label\n0,a\n1,a\n2,b\n3,b\n", "train.csv")
    assert (
        get_split_labels(manifest)["val"] == {f"valid/{i}.jpg": ["b"] for i in range(3)}
        and "test" not in manifest.splits
    )
    assert (
        list(manifest.missing["val"]) == ["valid/3"] and list(get_split_labels(manifest)["train"])[3] == "train/3.jpg"
    )


def test_a_table_beside_class_directories(root):
    shutil.rmtree(root / "images")
    create_empty_files(root, *(f"{label}/{file}" for file, label in ROWS))
    by_directory = get_split_labels(read_labels(root))
    assert get_split_labels(read_labels(root, make_rows(["bytes"], [[i] for i in range(8)]))) == by_directory
    with pytest.raises(UserError, match=r"never closed.*data.labels=false"):
        read_labels(root, format_csv(ROWS_WITH_HEADER).replace("hot dog", '"hot dog', 1))
    (root / "labels.csv").unlink()
    assert get_split_labels(read_labels(root, b"\xff\x00 no table", "notes.xlsx")) == by_directory
    with_splits = make_rows(["n", "split"], [[len(x), "test" if i > 5 else "train"] for i, (_, x) in enumerate(ROWS)])
    assert get_split_labels(read_labels(root, with_splits))["test"] == {"NA/f.jpg": ["NA"], "NA/g.jpg": ["NA"]}
    with pytest.raises(UserError, match=r"data\.labels=labels\.csv for the table, or data\.labels=false"):
        read_labels(root, make_rows(["grade"], [[i % 2] for i in range(8)]))
    assert get_split_labels(read_labels(root, labels=False)) == by_directory
    assert get_split_labels(read_labels(root, labels=[root / "labels.csv"]))["all"]["NA/007.jpg"] == ["0"]


def test_lists_of_files_give_the_splits_of_class_directories(tmp_path):
    create_empty_files(tmp_path, *(f"images/{name}/{i}.jpg" for name in "ab" for i in range(3)), "meta/train.txt")
    (tmp_path / "meta/test.txt").write_text("a/2\nb/2\n")
    actual = get_split_labels(read_labels(tmp_path, "a/0\na/1\nb/0\nb/1\n", "meta/train.txt"))
    assert actual["test"] == {"images/a/2.jpg": ["a"], "images/b/2.jpg": ["b"]} and len(actual["train"]) == 4


def test_json_lines(root):
    content = "\n".join(json.dumps({"file_name": file, "label": label, "note": None}) for file, label in ROWS)
    assert get_split_labels(read_labels(root, content, "metadata.jsonl")) == EXPECTED


def read_rows(root, header, cells, **options):
    """Write one image and one row for each list in `cells`, and read them."""
    create_empty_files(root, *(f"{index:03}.png" for index in range(len(cells))))
    return read_labels(root, [["file", *header], *([f"{i:03}.png", *row] for i, row in enumerate(cells))], **options)


def test_a_text_list_with_a_row_count_and_a_short_header(root):
    rows = [f"{file} {1 if i % 2 else -1:2} {1 if i < 3 else -1:2}\n" for i, (file, _) in enumerate(ROWS)]
    manifest = read_labels(root, "8\nOdd Early \n" + "".join(rows), "attributes.txt")
    assert list(get_split_labels(manifest)["all"].values())[:4] == [["Early"], ["Early", "Odd"], ["Early"], ["Odd"]]
    with pytest.raises(UserError, match="header has 4 fields, and the rows have 3"):
        read_labels(root, "image id Odd Early\n" + "".join(rows), "attributes.txt")


def test_names_that_share_words_are_one_label_unless_tags_are_plausible(tmp_path):
    names = [
        f"{make} {body}" for make in ("Audi", "Kia", "Seat", "Fiat") for body in ("van", "town car", "big old bus")
    ]
    assert get_classes(read_rows(tmp_path, ["label"], [[name] for name in names * 2])) == sorted(names)
    tags = [[f"{sky} {land}"] for sky in ("clear", "haze") for land in ("farm", "farm road", "farm road lake")] * 4
    with pytest.raises(UserError, match=r"one label or several.*label_separator=none.*label_separator=space"):
        read_rows(tmp_path, ["label"], tags)
    for options in ({"label_separator": "space"}, {"task": "multi_label"}):
        assert get_classes(read_rows(tmp_path, ["label"], tags, **options)) == ["clear", "farm", "haze", "lake", "road"]
    assert len(get_classes(read_rows(tmp_path, ["label"], tags, task="single_label"))) == 6


def test_a_rare_separator_is_quoted_and_its_rows_are_counted_when_excluded(tmp_path):
    cells = [["ok|check again"], *[["ok"], ["bent"]] * 15]
    with pytest.raises(UserError, match=r"1 of 31 rows.*'ok\|check again'.*data.task=single_label"):
        read_rows(tmp_path, ["label"], cells)
    manifest = read_rows(tmp_path, ["label"], cells, task="single_label", label_separator="|")
    assert (get_classes(manifest), list(manifest.missing["all"])) == (["bent", "ok"], ["000.png"])
    assert read_rows(tmp_path, ["label"], [["ok|bent"], *cells[1:]]).kind == "multi_label"


def test_one_hot_columns_are_single_label(tmp_path):
    cells = [[1, 0, 0], [0, 1.0, 0]] * 60
    manifest = read_rows(tmp_path, "abc", cells)
    assert (manifest.kind, manifest.classes, get_classes(manifest)) == ("single_label", [], ["a", "b"])
    assert read_rows(tmp_path, "abc", cells, task="multi_label").classes == ["a", "b", "c"]
    assert read_rows(tmp_path, "abc", [*cells[:-9], *[[0, 0, 0]] * 9]).kind == "multi_label"
    with pytest.raises(UserError, match=r"all but 1 of 120 rows.*data.task"):
        read_rows(tmp_path, "abc", [*cells[1:], [1, 1, 0]])


def test_blank_rows_are_unlabeled_where_negatives_are_written_out(tmp_path):
    manifest = read_rows(tmp_path, "ab", [[1, 1], [0, 0], [1, ""], *[["", ""]] * 6])
    assert get_split_labels(manifest) == {"all": {"000.png": ["a", "b"], "001.png": [], "002.png": ["a"]}}
    assert len(manifest.ignored) == 6
    marks = [["x", "x"], ["x", ""], ["", "x"], *[["", ""]] * 6]
    with pytest.raises(UserError, match=r"6 of 9 rows.*empty_images=skip.*empty_images=background"):
        read_rows(tmp_path, "ab", marks)
    for choice, count in (("skip", 3), ("background", 9)):
        assert len(read_rows(tmp_path, "ab", marks, empty_images=choice).splits["all"]) == count


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        (["kind", "grade"], [[2, 2], [3, 2]], ["grade=2", "kind=2", "kind=3"]),
        (["rust", "mold"], [["mild", "none"], ["none", "mild"]], ["mold=mild", "mold=none", "rust=mild", "rust=none"]),
        (["color", "shape"], [["red", "disc"], ["blue", "disc"]], ["blue", "disc", "red"]),
        (["tag1", "tag2"], [["a", "b"], ["b", ""]], ["a", "b"]),
    ],
)
def test_categorical_columns_stay_apart(tmp_path, header, cells, expected):
    assert get_classes(read_rows(tmp_path, header, cells * 2, label_columns=header)) == expected


def test_continuous_numbers_are_rejected_and_class_numbers_are_not(tmp_path):
    for title, values in (("label", [i / 7 for i in range(30)]), ("weight", range(30))):
        with pytest.raises(UserError, match=f"{title} of labels.csv holds continuous numbers"):
            read_rows(tmp_path, [title], [[value] for value in values])
    assert len(get_classes(read_rows(tmp_path, ["weight"], [[i] for i in range(30)], task="single_label"))) == 30
    assert len(get_classes(read_rows(tmp_path, ["class_id"], [[i] for i in range(30)]))) == 30
    assert len(get_classes(read_rows(tmp_path, ["grade"], [[i % 6 / 2] for i in range(30)]))) == 6


def test_a_row_for_each_box_is_rejected_and_one_box_for_each_image_is_not(root):
    rows = [[file, i, i + 1, i + 9, i + 8, label] for i, (file, label) in enumerate(ROWS * 2)]
    for header in ([], [["file", "x1", "y1", "x2", "y2", "class"]]):
        with pytest.raises(UserError, match="table of bounding boxes"):
            read_labels(root, header + rows)
    with pytest.raises(UserError, match="table of bounding boxes"):
        annotations.read_boxes(DatasetDirectory(DataOptions(root)))
    assert get_split_labels(read_labels(root, header + rows[:8])) == EXPECTED


def test_rows_with_conflicting_labels_count_as_missing(tmp_path):
    read_rows(tmp_path, ["label"], [["a"], ["b"]] * 60)
    manifest = read_labels(tmp_path, (tmp_path / "labels.csv").read_text() + "000.png,b\n")
    assert (len(manifest.splits["all"]), list(manifest.missing["all"])) == (119, ["000.png"])


def test_the_suggested_columns_are_not_identifiers_or_covariates(tmp_path):
    cells = [[f"L{i // 2}", "mf"[i % 2], "ab"[i // 6], "xz"[i // 3 % 2], i % 2, i // 4 % 2] for i in range(12)]
    with pytest.raises(UserError, match=r"as in 'data.label_columns=\[A b,6\]' or 'data.label_columns=\[kind\]'"):
        read_rows(tmp_path, ["lesion_id", "sex", "kind", "method", "A b", "c (d)"], cells)


def test_listed_paths_may_differ_in_depth(tmp_path):
    files = [f"{directory}/{i}.jpg" for directory in ("a/x", "a/y/in", "a/y/out") for i in range(2)]
    create_empty_files(tmp_path / "data", *files)
    manifest = read_labels(tmp_path, "".join(f"/{file} {i // 2}\n" for i, file in enumerate(files)), "list.txt")
    assert get_split_labels(manifest) == {"all": {f"data/{file}": [str(i // 2)] for i, file in enumerate(files)}}
