"""Migrations of the resume invariants that last.ckpt stores under `identity`.

An invariant is a config key or a property of the data that must not change within a run. Adding or renaming one
needs an entry here: an invariant that a saved run lacks is not checked.
"""

from typing import Any

Invariants = dict[str, Any]  # by dotted config key, or by identifier

RENAMED_INVARIANTS = {
    "the training data": "train_data",
    "the validation data": "validation_data",
    "the list of classes": "classes",
    "the global batch": "global_batch_size",
    "the number of batches an epoch": "batches_per_epoch",
    "the given data.bit_depth": "data.bit_depth",
}

# For each command: the config keys that were added after its first release, with the behavior before they existed.
_ADDED_MODEL_KEYS: Invariants = {
    "model.weights": None,
    "model.summary": False,
    "model.textures": [],
    "model.recipe": None,
}
ADDED_KEYS: dict[str, Invariants] = {
    "train": {
        **_ADDED_MODEL_KEYS,
        "sampler.enlarge": None,
        "recipe.fit_head": False,
        "recipe.blocks": None,
        "recipe.stored_maps": False,
        "recipe.cells": 1.0,
        "recipe.summary_alone": 0.0,
        "recipe.layer_decay": 1.0,
        "recipe.validation_share": None,
        "recipe.norm_lr": None,
        "recipe.mix": 0.0,
        "recipe.average": 0.0,
        "augment.saturation": 0.0,
    },
    "train-detector": {**_ADDED_MODEL_KEYS, "proposals.method": "search", "proposals.count": 300, "recipe.blocks": 0},
}


def migrate_invariants(stored: Invariants, format_version: int) -> Invariants:
    """Return the `stored` invariants of a checkpoint of `format_version`, as this release records them."""
    if format_version < 3:  # data.bit_depth was the detected depth, which the spec also holds. Nothing was screened
        stored = {key: value for key, value in stored.items() if key != "data.bit_depth"} | {"data.screen": False}
    invariants = {RENAMED_INVARIANTS.get(key, key): value for key, value in stored.items()}
    if format_version < 4:  # the default split has changed, so the run keeps the training images that it began with
        invariants["pinned_training"] = True
        if invariants["data.screen"]:  # fewer validation images may now be excluded as duplicates
            invariants.pop("validation_data", None)
    return invariants


def get_implied_settings(command: str, invariants: Invariants) -> Invariants:
    """Return the config keys of `command` that did not exist when `invariants` were saved, with that run's values."""
    return {key: value for key, value in ADDED_KEYS[command].items() if key not in invariants}
