"""`augment.*` under `recipe.stored_maps`: cached features are computed once, from the unaugmented image."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Literal

from sppcls.config.composition import CONF, compose
from sppcls.data.augment import Augmentation
from sppcls.errors import UserError

log = logging.getLogger(__name__)

UnusedAugmentPolicy = Literal["error", "warn"]


def check_unused_augmentation(
    augmentation: Augmentation, recipe_name: str, policy: UnusedAugmentPolicy, resumed_settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Reject values of `augmentation` that enable a transform and are not the defaults of `recipe_name`.

    Only warns if `policy` is "warn", or if the resumed run began with those values (`resumed_settings`, by dotted key).
    Returns the entries, by dotted key, with which the run's config.yaml passes this check too.
    """
    is_built_in = (CONF / "recipe" / f"{recipe_name}.yaml").is_file()
    recipe_defaults = compose("train", [f"recipe={recipe_name if is_built_in else 'top'}"]).augment
    values, disabled_values = _to_settings(augmentation), _to_settings(Augmentation())
    unused = {
        f"augment.{name}": value
        for name, value in values.items()
        if value not in ("auto", disabled_values[name], recipe_defaults[name])
    }
    cause = f"recipe={recipe_name} trains on cached features (recipe.stored_maps=true)"
    if unused:
        assignments = ", ".join(f"{key}={str(value).lower().replace(' ', '')}" for key, value in unused.items())
        message = f"{assignments} cannot be applied in training: {cause}. Use recipe=finetune to augment images"
        if policy == "error" and any(resumed_settings.get(key) != value for key, value in unused.items()):
            raise UserError(f"{message}, remove the setting, or set unused_augment=warn.")
        log.warning(f"{message}.")
    else:
        log.info(f"No augment.* transform is applied in training: {cause}.")
    unresolved = {f"augment.{name}": value for name, value in values.items() if value == "auto"}
    return unresolved | {"unused_augment": "warn" if unused else policy}


def _to_settings(augmentation: Augmentation) -> dict[str, Any]:
    """Return the fields of `augmentation` with the types that YAML gives them."""
    return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(augmentation).items()}
