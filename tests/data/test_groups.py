"""Groups from subdirectories and identifier columns, and the splits that they give."""

from pathlib import PurePosixPath

import pytest

from sppcls.errors import UserError
from sppcls.reporting.terminal import describe_data
from tests.data.helpers import draw_scene
from tests.helpers import build_test_dataset, get_labels, save_image


def write_images(root, pattern, group_count=5):
    """Write three images for each of two classes and `group_count` groups. Return their paths."""
    keys = [{"c": c, "g": g, "i": i, "half": g % 2} for c in "ab" for g in range(group_count) for i in range(3)]
    for seed, key in enumerate(keys):
        save_image(draw_scene(seed, (32, 32)), root / pattern.format(**key))
    return [pattern.format(**key) for key in keys]


def get_directories(data, split):
    return {PurePosixPath(file).parent for file in get_labels(data, split)}


@pytest.mark.parametrize("options", [{}, {"folds": 5, "fold": 1}])
@pytest.mark.parametrize(
    "pattern",
    ["{c}/{c}{g}/{i}.png", "{c}/frames/{c}{g}/{i}.png", "{c}/x{c}{half}/{c}{g}/{i}.png", "train/{c}/{c}{g}/{i}.png"],
)
def test_subdirectories_inside_classes_are_groups(root, pattern, options):
    write_images(root, pattern)
    data = build_test_dataset(root, **options)
    assert not get_directories(data, "train") & get_directories(data, "val")
    assert (len(data.train), len(data.scored)) == (24, 6)
    assert "Groups: 10, by the subdirectories" in " ".join(describe_data(data.summarize()))


def test_the_shallowest_level_with_enough_groups_counts(root):
    write_images(root, "{c}/{c}_patient{g}/study{i}/0.png")
    assert set(build_test_dataset(root).grouping.names.values()) == {f"{c}_patient{g}" for c in "ab" for g in range(5)}


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("{c}/{c}_kind{half}/{g}{i}.png", {}),
        ("{c}/images/{g}{i}.png", {}),
        ("{c}/{c}{g}{i}/0.png", {}),
        ("{c}/{c}{g}/{i}.png", {"group": False}),
        ("{c}/{c}{g}/{i}.png", {"folds": 11, "fold": 0}),
    ],
)
def test_few_subdirectories_and_those_of_single_images_are_not_groups(root, pattern, options):
    write_images(root, pattern)
    assert "groups" not in build_test_dataset(root, **options).summarize()["data"]


def test_directories_that_mix_classes_are_not_groups(root):
    files = write_images(root, "part{g}/{c}{g}{i}.png")
    (root / "labels.csv").write_text("image,label\n" + "".join(f"{file},{file[6]}\n" for file in files))
    assert "groups" not in build_test_dataset(root, labels=[root / "labels.csv"]).summarize()["data"]


def test_an_inferred_group_excludes_nothing_from_a_supplied_split(root, caplog):
    write_images(root, "train/{c}/{c}{g}/{i}.png")
    for seed, name in enumerate("ab", start=100):
        save_image(draw_scene(seed, (32, 32)), root / f"val/{name}/{name}0/9.png")
        save_image(draw_scene(seed + 2, (32, 32)), root / f"val/{name}/{name}9/9.png")
    assert not build_test_dataset(root).skipped and "2 validation or test images share a group" in caplog.text


def test_a_patient_on_both_sides_of_a_supplied_split_raises_an_error(root):
    files = write_images(root, "{c}{g}{i}.png", 8)
    rows = [f"{x},{x[0]},p{x[:2]},{'val' if x[1] == '0' or x[1:3] == '10' else 'train'}\n" for x in files]
    (root / "labels.csv").write_text("image,label,patient_id,split\n" + "".join(rows))
    with pytest.raises(UserError, match=r"2 validation.*data.group=patient_id.*data.group=false"):
        build_test_dataset(root)
    assert sorted(build_test_dataset(root, group="patient_id").skipped) == ["a10.png", "b10.png"]
    assert not build_test_dataset(root, group=False).skipped
