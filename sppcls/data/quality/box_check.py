"""Validates boxes against their images."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from sppcls.data.annotations.records import Sample
from sppcls.data.decoding.decoder import read_exif_orientation
from sppcls.data.decoding.resize import Shape
from sppcls.data.sources.base import ImageSource, SourceFile
from sppcls.runtime.prefetch import prefetch_map

FRAME_TOLERANCE = 1.05  # boxes that end within this multiple of a frame's sides count as drawn on it


@dataclass
class BoxChecker:
    """Maps boxes onto the upright image, and records the file and the reason of each one that it drops or moves."""

    source: ImageSource
    classes: Collection[str]
    dropped: list[tuple[str, str]] = field(default_factory=list)
    adjusted: list[tuple[str, str]] = field(default_factory=list)

    def check_samples(self, samples: Sequence[Sample], shapes: Sequence[Shape]) -> list[Sample]:
        """Return the `samples` of one split with valid boxes in pixels. `shapes` are those of the upright images."""
        images = []
        for sample, shape in zip(samples, shapes, strict=True):
            boxes = np.array([annotation.box for annotation in sample.annotations], np.float32).reshape(-1, 4)
            images.append((sample, shape, boxes * np.array(shape[::-1] * 2, np.float32) if sample.relative else boxes))
        votes = [not image[0].relative and _is_exif_ignored(*image) for image in images]
        orientations = [1] * len(samples)
        if any(votes):  # otherwise no file needs to be opened
            orientations = list(prefetch_map(read_exif_orientation, [SourceFile(self.source, x.file) for x in samples]))
        votes = [vote if orientation >= 5 else None for vote, orientation in zip(votes, orientations, strict=True)]
        # A square or upside-down photograph has one shape either way, so it follows the majority of the others.
        majority = votes.count(True) > votes.count(False)
        return [
            self._check_sample(*image, orientation if (majority if vote is None else vote) else 1)
            for image, orientation, vote in zip(images, orientations, votes, strict=True)
        ]

    def _check_sample(self, sample: Sample, shape: Shape, boxes: np.ndarray, orientation: int) -> Sample:
        frame, size, notes = shape[::-1] if orientation >= 5 else shape, sample.size, []
        if size and not _is_inside(boxes, frame) and _is_inside(boxes, size) and _is_scaled(size, frame):
            boxes = boxes * frame[0] / size[0]
            notes.append("has shrunk since it was labeled: boxes scaled")
        elif size and min(size) > 0 and size not in (frame, shape):
            notes.append(f"is {frame[1]}×{frame[0]}, and not {size[1]:g}×{size[0]:g} as stated: boxes kept as they are")
        if orientation != 1:
            boxes = _apply_orientation(boxes, frame, orientation)
            notes.append("was labeled without its EXIF rotation: boxes rotated")
        self.adjusted += [(sample.source, f"{sample.file} {note}") for note in notes]
        clipped = boxes.clip(0, np.array(shape[::-1] * 2, np.float32))
        usable = (clipped[:, 2:] - clipped[:, :2] >= 1).all(axis=1) & np.isfinite(boxes).all(axis=1)
        kept = []
        for annotation, box, is_usable in zip(sample.annotations, clipped.tolist(), usable, strict=True):
            if is_usable and annotation.label in self.classes:
                kept.append(annotation._replace(box=tuple(box)))
                continue
            reason = "is of a class that was not trained" if is_usable else "is empty, or outside the image"
            edges = ", ".join(f"{edge:g}" for edge in annotation.box or ())
            self.dropped.append((sample.source, f"the {annotation.label} at {edges} in {sample.file} {reason}"))
        return sample._replace(annotations=tuple(kept))


def _is_exif_ignored(sample: Sample, upright: Shape, boxes: np.ndarray) -> bool | None:
    """Return whether `boxes` were drawn without the EXIF rotation, if it swaps the sides. None if unknown."""
    stored = upright[::-1]
    if _is_inside(boxes, stored) != _is_inside(boxes, upright):
        return _is_inside(boxes, stored)
    return sample.size == stored if (sample.size == stored) != (sample.size == upright) else None


def _apply_orientation(boxes: np.ndarray, stored: Shape, orientation: int) -> np.ndarray:
    """Return (N, 4) `boxes` on pixels of the `stored` shape, transformed by the EXIF `orientation`."""
    x1, y1, x2, y2 = boxes.T
    if orientation in (2, 3, 7, 8):
        x1, x2 = stored[1] - x2, stored[1] - x1
    if orientation in (3, 4, 6, 7):
        y1, y2 = stored[0] - y2, stored[0] - y1
    return np.column_stack([y1, x1, y2, x2] if orientation >= 5 else [x1, y1, x2, y2])


def _is_inside(boxes: np.ndarray, frame: tuple[float, float]) -> bool:
    return bool((boxes[:, 2:] <= (FRAME_TOLERANCE * frame[1], FRAME_TOLERANCE * frame[0])).all())


def _is_scaled(stated: tuple[float, float], frame: Shape) -> bool:
    return abs(stated[0] * frame[1] - stated[1] * frame[0]) < 0.01 * stated[0] * frame[1]
