"""Labels in paths, as the first group of the regular expression data.label_pattern."""

import re
from collections import Counter

from sppcls.data.annotations.dataset_directory import DatasetDirectory
from sppcls.data.annotations.masks import MASK_REASON, drop_masks_within_classes, select_named_masks
from sppcls.data.annotations.matching import get_parent
from sppcls.data.annotations.records import Annotation, DatasetManifest, Sample, normalize_class_name
from sppcls.data.annotations.splits import WHOLE, find_split_word
from sppcls.errors import UserError, format_truncated_list

FILE_NAME_PATTERN = "(?:^|/)([^/0-9]+?)[._ -]*[0-9][^/]*$"  # the text before the first number: cat.12.jpg


def read(source: DatasetDirectory) -> DatasetManifest | None:
    """Return the images of `source` whose paths match data.label_pattern, or None if that is unset."""
    options = source.options
    if not options.label_pattern:
        return None
    if options.labels or options.label_columns:
        raise UserError("data.label_pattern and a table (data.labels, data.label_columns) both give labels. Set one.")
    expression = _compile_pattern(options.label_pattern)
    masks = select_named_masks(source.masks)
    manifest = DatasetManifest(ignored=dict.fromkeys(masks, MASK_REASON))
    manifest.unlisted = "data.label_pattern does not match its path"
    matches = [m for file in source.images if file not in masks and (m := expression.search(file)) and m[1]]
    if not matches:
        raise UserError(
            f"data.label_pattern={options.label_pattern} matches no path, such as "
            f"{format_truncated_list(source.images[:2])}. Paths are relative to data.root, with forward slashes."
        )
    splits = [_find_split(match, source) for match in matches]
    has_splits = not {"train", "trainval"}.isdisjoint(splits) or all(splits)
    for match, split in zip(matches, splits, strict=True):
        if has_splits and not split:
            manifest.ignored[match.string] = "it is in no split's directory; 'data.splits={}' keeps it"
        else:
            sample = Sample(match.string, (Annotation(normalize_class_name(match[1])),), _get_base(match))
            manifest.splits[(has_splits and split) or WHOLE].append(sample)
    for samples in manifest.splits.values():
        samples.sort(key=lambda sample: sample.annotations[0].label)
    drop_masks_within_classes(manifest, source.masks)
    return manifest


def format_pattern_argument(pattern: str) -> str:
    """Return the command-line argument that sets data.label_pattern to `pattern`, quoted for a shell and for Hydra."""
    return f"'data.label_pattern=\"{pattern}\"'"


def suggest_file_name_pattern(files: list[str]) -> str:
    """Return a sentence with the pattern that reads labels from the names of `files`, or "" if they hold none."""
    counts = Counter(match[1] for file in files if (match := re.search(FILE_NAME_PATTERN, file)))
    if counts.total() < 0.9 * len(files) or not 1 < len(counts) <= len(files) / 2:
        return ""
    argument = format_pattern_argument(FILE_NAME_PATTERN)
    return f" If the file names hold the labels ({format_truncated_list(sorted(counts))}), set {argument}."


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UserError(f"data.label_pattern={pattern} is not a regular expression: {error}.") from error
    if not expression.groups:
        raise UserError(f"data.label_pattern={pattern} has no group. Put parentheses around the label.")
    return expression


def _find_split(match: re.Match[str], source: DatasetDirectory) -> str | None:
    """Return the split that the directories of the matched path name, apart from the label itself."""
    directory = get_parent(match.string)
    directory = f"{directory[: match.start(1)]}/{directory[match.end(1) :]}"
    if (given := source.options.splits) is None:
        return find_split_word(directory)
    return next((split for split, name in given.items() if name in directory.split("/")), None)


def _get_base(match: re.Match[str]) -> str:
    """Return the path before the class directory, or "" if the label of `match` is in the file name."""
    path, end = match.string, match.end(1)
    return path[: path.rfind("/", 0, end) + 1] if "/" in path[end:] else ""
