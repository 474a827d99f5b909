"""Which splits of a manifest a command uses, and in which roles."""

from typing import Literal

from sppcls.data.annotations.records import DatasetManifest
from sppcls.data.annotations.splits import WHOLE, parse_split_name
from sppcls.data.options import DataOptions
from sppcls.errors import UserError, format_truncated_list

# train: validation images will choose among weights. fit: the scored images choose nothing.
# pool: the caller draws its own splits. audit: the same, with the images whose labels conflict.
# score: one split, for a trained model.
DatasetPurpose = Literal["train", "fit", "pool", "audit", "score"]
SplitMapping = dict[str, list[str]]  # "train", "val" and "test": the source's splits that each is made of


def select_splits(manifest: DatasetManifest, options: DataOptions, purpose: DatasetPurpose) -> SplitMapping:
    """Return the splits of `manifest` that make up each role, for `purpose` and `options.split`."""
    present = {*manifest.splits, *manifest.missing}
    names = [name for name in ("train", "trainval", WHOLE, "val", "test") if name in present]
    requested = options.split and (parse_split_name(options.split) or options.split)
    if requested and requested not in names:
        raise UserError(
            f"data.split={options.split} is not among the splits of {options.root}: {format_truncated_list(names)}."
        )
    if not names:
        raise UserError(f"{options.root} lists no labeled images.")
    # VOC's convention is to train on trainval and score test. Otherwise val comes first.
    order = ("test", "val") if "trainval" in names and purpose != "train" else ("val", "test")
    scored = requested or next((name for name in order if name in names), None)
    if purpose == "score":
        return {scored or names[0]: [scored or names[0]]}
    if purpose in ("pool", "audit"):
        return {"train": [name for name in names if "trainval" not in names or name not in ("train", "val")]}
    if scored not in (None, "val", "test"):
        raise UserError(f"data.split={options.split}: a model in training is scored on val or test.")
    sources = ("train", WHOLE) if scored == "val" else ("trainval", "train", WHOLE)
    if not (train := next((name for name in sources if name in names), None)):
        raise UserError(f"{options.root} has {format_truncated_list(names)}, but no train split.")
    roles = {"train": [train]} | ({scored: [scored]} if scored else {})
    return roles | ({"test": ["test"]} if "test" in names and not requested else {})


def can_skip_validation(manifest: DatasetManifest, options: DataOptions, purpose: DatasetPurpose) -> bool:
    """Return whether a test split makes validation unnecessary, as is conventional in detection and on VOC."""
    is_conventional = manifest.kind.has_boxes or "trainval" in manifest.splits
    return purpose == "fit" and (is_conventional or manifest.is_final or options.split is not None)
