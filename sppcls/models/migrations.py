"""Migrations of checkpoints, from each earlier format version to the next."""

from dataclasses import asdict
from typing import Any

from sppcls.data.decoding.pixel_range import PixelRange

FORMAT_VERSION = 4


def migrate_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return `checkpoint`, of any version up to FORMAT_VERSION, in FORMAT_VERSION."""
    version, spec = checkpoint["format_version"], dict(checkpoint["spec"])
    kind = checkpoint.get("kind") or ("classifier", "detector")[version - 1]  # versions 1 and 2 had one kind each
    if version < 3:
        spec["pixel_range"] = asdict(PixelRange(bit_depth=spec.pop("bit_depth", None)))
        spec["task"] = "multi_label" if spec.pop("multi_label", False) else "single_label"
    if version < 4:  # its model was trained on the first bands of multi-band files
        spec["pixel_range"] = spec["pixel_range"] | {"bands": None, "truncate_bands": True}
        spec["task"] = "boxes" if kind == "detector" else spec["task"]
    return checkpoint | {"format_version": FORMAT_VERSION, "kind": kind, "spec": spec}
