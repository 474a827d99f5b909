"""The manifest that every reader returns: one row of key, annotations and group for each image of each split."""

import math
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from sppcls.data.options import AnnotationKind

UNLABELED_REASON = "it has no label, so only `sppcls predict` can use it"

Box = tuple[float, float, float, float]  # x1, y1, x2, y2 in 0-based pixel edges


class Annotation(NamedTuple):
    label: str
    box: Box | None = None  # None where the label is the whole image's
    difficult: bool = False  # ignored by the metrics
    crowd: bool = False  # a region of many, unmarked objects


class Sample(NamedTuple):
    """One row of a manifest, before its image is decoded."""

    file: str  # the key in the image source
    annotations: tuple[Annotation, ...]
    base: str = ""  # the start of `file` that data.group's pattern does not see, such as "train/"
    source: str = ""  # the file that holds the annotations
    size: tuple[float, float] | None = None  # the height and width that the annotation file states
    id: int | str | None = None  # COCO's
    group: str | None = None  # from a table's column; see `DatasetManifest.group_source`
    relative: bool = False  # its boxes are in fractions of the upright image's sides


@dataclass
class DatasetManifest:
    """Splits are "train", "val", "test" and "trainval", or `splits.WHOLE` where the source names none."""

    kind: AnnotationKind = AnnotationKind.SINGLE_LABEL
    splits: dict[str, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    classes: list[str] = field(default_factory=list)  # if the source declares them; else those of the training split
    category_ids: dict[str, int | str] = field(default_factory=dict)  # COCO's
    # Files with the reason why they are excluded: by split where they count against data.max_skipped, and the others.
    missing: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    ignored: dict[str, str] = field(default_factory=dict)
    dropped: list[tuple[str, str]] = field(default_factory=list)  # annotations: their source and the reason
    group_source: str | None = None  # where `Sample.group` comes from, for the log: "the column patient_id of a.csv"
    group_key: str = ""  # the value of data.group that selects those groups
    unlisted: str = "no annotation names it"  # the reason for every other image of the source
    is_final: bool = False  # it was read from manifest.csv, whose splits and groups are used as they are

    @property
    def samples(self) -> list[Sample]:
        """The samples of all splits. An image that is in several splits is repeated."""
        return [sample for samples in self.splits.values() for sample in samples]


def normalize_class_name(text: str) -> str:
    """Return `text` with single spaces and composed accents, which macOS and Linux store differently."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def get_enclosing_box(box: Box, degrees: float) -> Box:
    """Return the axis-aligned box around `box` rotated by `degrees` about its center, as CVAT stores it."""
    if not degrees:
        return box
    cos, sin = (abs(function(math.radians(degrees))) for function in (math.cos, math.sin))
    x, y, half_width, half_height = ((box[i + 2] + sign * box[i]) / 2 for sign in (1, -1) for i in (0, 1))
    x_extent, y_extent = half_width * cos + half_height * sin, half_width * sin + half_height * cos
    return x - x_extent, y - y_extent, x + x_extent, y + y_extent
