"""Rejects data sets that would train a wrong model, with the cause and the remedy."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sppcls.data.annotations.records import DatasetManifest, Sample
from sppcls.data.options import DataOptions
from sppcls.errors import UserError, format_truncated_list

MAX_EMPTY_FRACTION = 0.3  # the fraction of images without boxes beyond which labeling may not have been finished
MIN_SUSPECT_COUNT = 4  # up to this many such images are always accepted

Reasons = dict[str, str]  # by file


def get_training_classes(manifest: DatasetManifest, train: list[Sample], root: Path) -> list[str]:
    """Return the classes of `manifest` or else of the `train` samples. Raises UserError for one or empty classes."""
    present = get_present_classes(train)
    if manifest.kind.is_exclusive and train:
        if len(present) == 1:
            directory, *below = train[0].file.removeprefix(train[0].base).split("/")
            remedy = f"If its subdirectories are the classes, set data.root={root / train[0].base / directory}."
            remedy = remedy if len(below) > 1 else "Training needs two, from directories or from a table (data.labels)."
            raise UserError(f"{root} holds a single class, {min(present)}. {remedy}")
        if empty := sorted(set(manifest.classes) - present):
            raise UserError(
                f"These classes in {root} hold no images: {format_truncated_list(empty)}. Fill or remove them."
            )
    return manifest.classes or sorted(present)


def get_present_classes(samples: Iterable[Sample]) -> set[str]:
    """Return the labels in `samples`, without those of crowd regions."""
    return {annotation.label for sample in samples for annotation in sample.annotations if not annotation.crowd}


def has_objects(samples: Iterable[Sample]) -> bool:
    """Return whether any annotation of `samples` counts in the metrics."""
    return any(not (a.crowd or a.difficult) for sample in samples for a in sample.annotations)


def check_distinct(samples: list[Sample], root: Path) -> None:
    """Raise UserError if two of `samples` have the same file."""
    first: dict[str, Sample] = {}
    for sample in samples:
        if (other := first.setdefault(sample.file, sample)) is not sample:
            raise UserError(
                f"{root}: {sample.file} is described twice, in {other.source} and in {sample.source}. "
                "Keep one, or give it as data.root."
            )


def check_known(role: str, samples: list[Sample], classes: Sequence[str], root: Path) -> None:
    """Raise UserError if `samples`, those of the split `role`, have a label that is not in `classes`."""
    if unknown := sorted(get_present_classes(samples) - set(classes)):
        raise UserError(
            f"The {role} split of {root} has classes that the model does not know: {format_truncated_list(unknown)}. "
            f"It knows {format_truncated_list(classes)}. Classes are matched by name: rename or remove them."
        )


def check_labeling_complete(samples: list[Sample], root: Path) -> None:
    """Raise UserError if so many `samples` have no boxes that labeling may be unfinished."""
    empty = [sample.file for sample in samples if not sample.annotations]
    if len(samples) > len(empty) > max(MIN_SUSPECT_COUNT, MAX_EMPTY_FRACTION * len(samples)):
        raise UserError(
            f"{len(empty):,} of {len(samples):,} images in {root} have no boxes, such as "
            f"{format_truncated_list(empty, 3)}. If nobody "
            "has labeled them yet, set data.empty_images=skip. If they show no object, set "
            "data.empty_images=background."
        )


@dataclass
class Exclusions:
    """The labeled files that a data set loses, each with the reason. `data.max_skipped` limits them."""

    options: DataOptions
    manifest: DatasetManifest
    samples: dict[str, list[Sample]]  # by role, before any exclusion
    missing: dict[str, dict[str, str]]  # by role: files that annotations name, and that are not among `samples`
    unusable: dict[str, str] = field(default_factory=dict)  # unreadable, or with conflicting labels
    leaks: dict[str, str] = field(default_factory=dict)  # from a scored split, as training has them
    repeats: set[str] = field(default_factory=set)  # of `unusable`: further files of one image, which counts once

    def check(self) -> None:
        """Raise UserError if the exclusions exceed `options.max_skipped`, or half of a class or of a split.

        A leak's image is still trained on, so leaks count against the whole data set, and not against their split.
        """
        limit, root, all_reasons = self.options.max_skipped, self.options.root, self.unusable | self.leaks
        for role, samples in self.samples.items():
            scope = f"the {role} split of {root}"
            if not samples and not self.missing[role]:
                raise UserError(f"The {role} split of {root} lists no images.")
            needs_all_classes = role == "train" and self.manifest.kind.is_exclusive
            self._check_classes(scope, samples, self.unusable, required=needs_all_classes)
            self._check_count(scope, [role], self.unusable, limit, required=True)
            if self.leaks:
                self._check_count(scope, [role], all_reasons, max(0.5, limit))
        if self.leaks:
            self._check_classes(str(root), [x for part in self.samples.values() for x in part], all_reasons)
            self._check_count(str(root), list(self.samples), all_reasons, limit)

    def _check_classes(self, scope: str, samples: list[Sample], reasons: Reasons, required: bool = False) -> None:
        """With `required`, no limit allows a class to lose all of its images."""
        if not (excluded := [sample for sample in samples if sample.file in reasons]):
            return
        sizes, losses = (Counter(c for x in part for c in get_present_classes([x])) for part in (samples, excluded))
        emptied = [name for name, count in losses.items() if required and count == sizes[name]]
        limit = max(0.5, self.options.max_skipped)
        if lost := emptied or [name for name, count in losses.items() if count > limit * sizes[name]]:
            causes = {x.file: reasons[x.file] for x in excluded if not get_present_classes([x]).isdisjoint(lost)}
            amount = f"{'all' if emptied else 'most'} images of {format_truncated_list(lost)}"
            raise _create_error(scope, amount, causes, None if emptied else self.options.max_skipped)

    def _check_count(
        self, scope: str, roles: list[str], reasons: Reasons, limit: float, required: bool = False
    ) -> None:
        """`roles` may lose the fraction `limit` of their images, but with `required` never all."""
        files = [sample.file for role in roles for sample in self.samples[role] if sample.file not in self.repeats]
        missing = {file: reason for role in roles for file, reason in self.missing[role].items()}
        causes, total = missing | {file: reasons[file] for file in files if file in reasons}, len(files) + len(missing)
        is_emptied = required and len(causes) == total
        if causes and (is_emptied or len(causes) > limit * total):
            amount = f"{len(causes):,} of {total:,} images"
            raise _create_error(scope, amount, causes, None if is_emptied else self.options.max_skipped)


def _create_error(scope: str, amount: str, causes: Reasons, limit: float | None) -> UserError:
    reason = Counter(causes.values()).most_common(1)[0][0]
    example = next(file for file, cause in causes.items() if cause == reason)
    remedy = "" if limit is None else f", or raise data.max_skipped={limit}, up to 1"
    return UserError(
        f"In {scope}, {amount} cannot be used, so results would mislead. The most frequent cause, "
        f"as for {example}: {reason}. Fix or remove the files{remedy}."
    )
