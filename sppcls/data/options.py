"""The options of a data set. conf/data/folder.yaml and conf/splitting.yaml document them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Literal

EmptyImages = Literal["auto", "background", "skip"]
LabelTask = Literal["single_label", "multi_label"]


class AnnotationKind(StrEnum):
    """The form of a data set's annotations. The values are those of data.task and of manifest.csv's column `task`."""

    SINGLE_LABEL = "single_label"
    MULTI_LABEL = "multi_label"
    BOXES = "boxes"

    @property
    def has_boxes(self) -> bool:
        return self is AnnotationKind.BOXES

    @property
    def is_exclusive(self) -> bool:
        """Whether each image has exactly one label."""
        return self is AnnotationKind.SINGLE_LABEL


@dataclass(frozen=True)
class DataOptions:
    root: Path
    labels: Sequence[Path] | Literal[False] | None = None
    image_column: int | str | None = None
    label_columns: Sequence[int | str] | None = None
    label_separator: str | None = None
    label_pattern: str | None = None
    task: LabelTask | None = None
    splits: Mapping[Literal["train", "val", "test"], str] | None = None
    split: str | None = None
    group: str | Literal[False] | None = None
    val_fraction: float = 0.2
    folds: int | None = None
    fold: int | None = None
    bit_depth: int | None = None
    bands: Sequence[int] | None = None
    max_skipped: float = 0.2
    empty_images: EmptyImages = "auto"
    screen: bool = True

    @property
    def kind(self) -> AnnotationKind | None:
        """The annotation kind that `task` requests, or None if the annotations decide."""
        return AnnotationKind(self.task) if self.task else None
