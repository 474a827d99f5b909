"""A data set: its splits, and the images that were excluded from them. `builder.build_dataset` returns one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sppcls.data.annotations.groups import Grouping
from sppcls.data.annotations.records import DatasetManifest
from sppcls.data.decoding.pixel_range import PixelRange
from sppcls.data.quality.checks import get_present_classes, has_objects
from sppcls.data.split import Split
from sppcls.errors import UserError


@dataclass
class Dataset:
    root: Path
    manifest: DatasetManifest  # every row that the annotations describe, whether used or not
    task: str  # the name of `manifest.kind`, until a job replaces it with that of a registered task
    classes: list[str]
    category_ids: list[int | str]  # COCO's if it has any, else 1, 2, …
    splits: dict[str, Split]  # "train", "val" and "test", or the one that is scored
    grouping: Grouping
    # Files with the reason why they, or some of their boxes, are excluded or changed.
    skipped: dict[str, str] = field(default_factory=dict)
    adjusted: list[tuple[str, str]] = field(default_factory=list)
    duplicates: list[tuple[str, str]] = field(default_factory=list)  # a training image and its scored duplicate
    similar_to: dict[str, str] = field(default_factory=dict)  # by file: the first file of its near-duplicates

    @property
    def pixel_range(self) -> PixelRange:
        return self.scored.image_cache.pixel_range

    @property
    def train(self) -> Split:
        return self.splits["train"]

    @property
    def scored_name(self) -> str:
        return next(name for name in ("val", "test", *self.splits) if name in self.splits)

    @property
    def scored(self) -> Split:
        return self.splits[self.scored_name]

    @property
    def test(self) -> Split | None:
        """The test split, unless it is `scored` itself."""
        return self.splits.get("test") if self.scored_name == "val" else None

    def exclude(self, name: str, reasons: Mapping[int, str]) -> None:
        """Move the indices in `reasons` from the split `name` to `skipped`.

        A scored split without remaining objects is removed. Raises UserError if it is the training split or the only
        one.
        """
        split = self.splits[name]
        self.splits[name] = kept = split.select(np.delete(np.arange(len(split)), list(reasons)))
        self.skipped |= {split.samples[index].file: reason for index, reason in reasons.items()}
        if reasons and not has_objects(kept.samples):
            if name == "train" or len(self.splits) == 1:
                index, reason = min(reasons.items())
                file = split.samples[index].file
                raise UserError(f"No labeled image of {self.root} is left. For example, {file}: {reason}.")
            self.skipped |= {x.file: "nothing else is left of its split" for x in self.splits.pop(name).samples}

    def list_missing_classes(self, name: str) -> list[str]:
        """Return the classes without an image in the split `name`."""
        present = get_present_classes(self.splits[name].samples)
        return [label for label in self.classes if label not in present]

    def summarize(self) -> dict[str, Any]:
        """Return the entries of metrics.json that describe the data."""

        def format_entries(entries: Any) -> list[dict[str, str]]:
            return [{"path": str(self.root / file), "reason": reason} for file, reason in dict.fromkeys(entries)]

        data: dict[str, Any] = {"task": self.task, "images": {name: len(x) for name, x in self.splits.items()}}
        if self.grouping.names:
            data["groups"] = {"source": self.grouping.source, "count": len(set(self.grouping.names.values()))}
        summary = {"classes": self.classes, "data": data, "skipped": format_entries(self.skipped.items())}
        summary["duplicates"] = [[str(self.root / file) for file in pair] for pair in self.duplicates]
        for name, key in (("train", "training"), ("val", "validation"), ("test", "test")):
            if name in self.splits:
                summary[f"classes_without_{key}"] = self.list_missing_classes(name)
        if self.manifest.kind.has_boxes:
            data["objects"] = {
                name: sum(not a.crowd for sample in split.samples for a in sample.annotations)
                for name, split in self.splits.items()
            }
            summary |= {"dropped": format_entries(self.manifest.dropped), "adjusted": format_entries(self.adjusted)}
        return summary
