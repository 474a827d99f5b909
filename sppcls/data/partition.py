"""From decoded images to the final splits: label conflicts, leaks into scored splits, and the validation images."""

import logging
import operator
import shlex
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path

import numpy as np

from sppcls.data import splitting
from sppcls.data.dataset import Dataset
from sppcls.data.options import AnnotationKind, DataOptions
from sppcls.data.quality import checks, deduplication
from sppcls.data.quality.leaks import LeakDetector, describe_images
from sppcls.data.quality.near_duplicates import DuplicatePairs, find_connected_components
from sppcls.errors import UserError, format_truncated_list

log = logging.getLogger(__name__)


@dataclass
class Partition:
    """Changes `data` in place. Indices count through all of its splits as they were on construction."""

    data: Dataset
    options: DataOptions
    cache_dir: Path
    exclusions: checks.Exclusions
    _reasons: dict[int, str] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        data = self.data
        self._images = images = reduce(operator.add, data.splits.values())
        self._roles = np.repeat(list(data.splits), [len(split) for split in data.splits.values()])
        self._pairs = DuplicatePairs(*np.empty((2, 0), int))
        if self.options.screen:
            self._pairs = deduplication.find_duplicate_pairs(images, self.cache_dir)
        self._components = find_connected_components(self._pairs.first, self._pairs.second, len(images))
        first_members = np.unique(self._components, return_index=True)[1][self._components]
        for index in np.flatnonzero(first_members != np.arange(len(images))).tolist():
            data.similar_to[images.samples[index].file] = images.samples[first_members[index]].file

    def resolve_label_conflicts(self, keep_conflicts: bool) -> None:
        """Merge the labels of identical images where the task is multi-label, and else exclude those images."""
        data, requested = self.data, self.options.kind
        if not self.options.screen or data.manifest.is_final or data.manifest.kind.has_boxes:
            return
        conflicts = deduplication.find_label_conflicts(self._images, (self._roles == "test") & ("train" in data.splits))
        if conflicts.sets and (not requested.is_exclusive if requested else conflicts.is_common):
            self._images, self._reasons = deduplication.merge_labels(self._images, conflicts)
            data.manifest.kind, data.task = AnnotationKind.MULTI_LABEL, AnnotationKind.MULTI_LABEL.value
        elif not keep_conflicts:
            self._reasons = deduplication.describe_conflicts(self._images, conflicts)
            samples = self._images.samples
            self.exclusions.unusable |= {samples[index].file: reason for index, reason in self._reasons.items()}
            self.exclusions.repeats |= {samples[index].file for members in conflicts.sets for index in members[1:]}

    def exclude_leaks(self) -> None:
        """Exclude the scored images that duplicate a training image, or share its group."""
        is_training = (self._roles == "train") | ((self._roles == "val") & bool(self.options.folds))
        is_used = ~np.isin(np.arange(len(self._images)), list(self._reasons))
        training, scored = np.flatnonzero(is_training & is_used), np.flatnonzero(~is_training & is_used)
        if not self.options.screen or not len(scored):
            return
        samples, remedy = self._images.samples, "(data.screen=false keeps it)"
        leaks = {i: (source, "shares its group with") for i, source in self._find_group_leaks(training, scored).items()}
        leaks |= {i: (source, "duplicates") for i, source in self._find_duplicate_leaks(training, scored).items()}
        self.data.duplicates += [(samples[source].file, samples[i].file) for i, (source, _) in sorted(leaks.items())]
        if self.data.manifest.is_final:  # nothing is excluded from its splits
            if leaks:
                files = format_truncated_list(samples[index].file for index in leaks)
                log.warning(
                    f"The manifest scores {len(leaks):,} images that duplicate a training image or share its group, "
                    f"which inflates the score: {files}. Clear their split."
                )
            return
        for index, (source, relation) in sorted(leaks.items()):
            reason = f"it {relation} the training image {samples[source].file} {remedy}"
            self._reasons[index] = self.exclusions.leaks[samples[index].file] = reason

    def _find_duplicate_leaks(self, training: np.ndarray, scored: np.ndarray) -> dict[int, int]:
        if not np.isin(self._components[scored], self._components[training]).any():
            return {}
        images = self._images
        detector = LeakDetector(
            describe_images(images), images.signatures, self._pairs, images.image_cache, self.cache_dir
        )
        return detector.find_leaks(training, scored)

    def _find_group_leaks(self, training: np.ndarray, scored: np.ndarray) -> dict[int, int]:
        """Return a training index for each of `scored` that shares its group.

        An inferred group excludes nothing: an identifier column raises UserError, and subdirectories log a warning.
        """
        grouping = self.data.grouping
        names = [grouping.names.get(sample.file) for sample in self._images.samples]
        members = {names[index]: index for index in training.tolist() if names[index]}
        leaks = {index: members[names[index]] for index in scored.tolist() if names[index] in members}
        if not (leaks and grouping.is_inferred):
            return leaks
        shared = format_truncated_list(dict.fromkeys(names[index] for index in leaks), 3)
        finding = (
            f"By {grouping.source}, {len(leaks):,} validation or test images share a group with training images "
            f"({shared}), which may inflate the score."
        )
        if grouping.key:
            raise UserError(
                f"{finding} Set {shlex.quote(f'data.group={grouping.key}')} to exclude them from the score, "
                "or data.group=false to score them."
            )
        log.warning(f"{finding} To exclude them, set data.group to a regular expression that matches the group's name.")
        return {}

    def apply_exclusions(self) -> None:
        """Assign the group ids, and remove the excluded images from their splits."""
        data, images = self.data, self._images
        strata = splitting.get_strata(images.samples, data.classes)
        pairs = deduplication.select_grouping_pairs(self._pairs, images, strata)
        names = [data.grouping.names.get(sample.file) for sample in images.samples]
        images = replace(images, group_ids=splitting.compute_group_ids(images.digests, names, pairs))
        for role in list(data.splits):
            indices = np.flatnonzero(self._roles == role).tolist()
            data.splits[role] = images.select(self._roles == role)
            data.exclude(role, {i: self._reasons[index] for i, index in enumerate(indices) if index in self._reasons})


def hold_out_validation(data: Dataset, options: DataOptions, needs_val: bool, pinned: np.ndarray | None) -> None:
    """Create a validation split if `data` has none and `needs_val`, or if `options.folds` is set.

    The images whose file digests are in `pinned` stay training images.
    """
    if options.folds and "val" in data.splits:
        data.splits["train"] += data.splits.pop("val")
    if "val" in data.splits or not (needs_val or options.folds):
        return
    train = data.train
    strata = splitting.get_strata(train.samples, data.classes)
    if options.folds:
        is_held = splitting.assign_folds(train.group_ids, strata, options.folds) == (options.fold or 0)
    else:
        is_held = splitting.hold_out(train.group_ids, strata, options.val_fraction)
        if data.grouping.names and pinned is None:
            is_held = splitting.rebalance_hold_out(is_held, train.group_ids, strata, options.val_fraction)
    if pinned is not None:
        is_held &= ~np.isin(train.digests, pinned)
    if is_held.all() or not checks.has_objects(train.select(is_held).samples):
        remedy = " Set data.group=false to split the groups." if data.grouping.names else ""
        raise UserError(f"{options.root} has too few distinct images or groups to hold any out for validation.{remedy}")
    cause = f"Fold {options.fold or 0} of {options.folds}" if options.folds else "No validation split"
    log.info(f"{cause}: holding out {is_held.sum():,} of {len(is_held):,} images.")
    others = {role: split for role, split in data.splits.items() if role != "train"}
    data.splits = {"train": train.select(~is_held), "val": train.select(is_held), **others}
