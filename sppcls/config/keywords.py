"""Composing a command's config from Python keyword arguments."""

import os
from typing import Any

from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sppcls.config.composition import (
    CONF,
    compose,
    describe_unknown_key,
    explain_hydra_error,
    flatten,
    list_keys,
    register_model_option,
)
from sppcls.errors import UserError


def compose_from_keywords(command: str, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the config of `command`. In `keywords`, `a={"b": 1}` is `a.b=1`, and `a="b"` selects an option."""
    keys, known_keys = flatten({key: x for key, x in keywords.items() if x != {}}), list_keys(command)
    groups = {key: keys.pop(key) for key in list(keys) if (CONF / key).is_dir()}
    if isinstance(name := groups.get("model"), str):
        groups["model"] = register_model_option(name)
    if keys.keys() & {"model.name", "model.pretrained", "model.weights"}:
        groups.setdefault("model", "timm")
    try:
        composed = compose(command, [f"{group}={option}" for group, option in groups.items()])
        for key, value in keys.items():
            allows_new_keys = key.startswith(
                ("trainer.", "logger.", "model.", "data.splits.")
            )  # the schema validates these
            if key not in known_keys and not allows_new_keys:
                raise UserError(describe_unknown_key(key, command))
            OmegaConf.update(composed, key, _to_config_value(value), merge=False, force_add=True)
        return OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)  # type: ignore[return-value]
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(*explain_hydra_error(error, command).splitlines()) from error


def _to_config_value(value: Any) -> Any:
    """Convert `value` to a type that OmegaConf accepts, with interpolation syntax escaped."""
    if isinstance(value, list | tuple):
        return list(map(_to_config_value, value))
    if isinstance(value, str | os.PathLike):
        return os.fspath(value).replace("${", r"\${")
    return value.item() if hasattr(value, "item") else value  # a NumPy scalar
