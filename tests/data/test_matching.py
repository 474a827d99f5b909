"""Matching the names in annotation files to keys."""

from sppcls.data.annotations.matching import ImageIndex


def test_a_missing_image_is_not_matched_to_another_of_the_same_name():
    index = ImageIndex(["train/0.jpg", "train/1.jpg", "valid/0.jpg", "v/a/0.png", "v/b/0.png", "v/b/7.png"])

    def match(names, source, split):
        return [file if isinstance(file, str) else None for file in index.match(names, source, split)]

    assert match(["0.jpg", "1.jpg"], "valid/a.json", "val") == ["valid/0.jpg", None]
    assert match(["1.jpg"], "val.csv", "val") == ["train/1.jpg"]  # a user's own split of one directory
    assert match(["D:\\a\\0.png", "b/0.png", "a/7.png", "c/0.png"], "a.json", None) == [
        "v/a/0.png",
        "v/b/0.png",
        None,
        None,
    ]
