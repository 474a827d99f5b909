"""Resolving a config once its data set is known. No "auto" value passes this step."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from sppcls.config.schema import ConfigGroup


def get_setting(config: Any, key: str) -> Any:
    """Return the value of the dotted `key` in `config`."""
    return reduce(getattr, key.split("."), config)


def replace_settings[Config](config: Config, settings: Mapping[str, Any]) -> Config:
    """Return a copy of the frozen `config` with `settings`, which are YAML values by dotted key."""
    result: Any = config
    for key, value in settings.items():
        name, _, nested_key = key.partition(".")
        if nested_key:
            value = replace_settings(getattr(result, name), {nested_key: value})
        if isinstance(result, ConfigGroup):
            result = result.replace(**{name: value})
        else:  # a dataclass, whose sequences are tuples
            result = replace(result, **{name: tuple(value) if isinstance(value, list) else value})
    return result


def resolve_auto(config: Any, defaults: Mapping[str, Callable[[], Any]], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the YAML value of each dotted key in `defaults`.

    It is the value in `config` unless that is "auto", else the value in `saved` (the invariants of a resumed run),
    else the result of the key's function.
    """
    settings = {}
    for key, compute_default in defaults.items():
        if (value := get_setting(config, key)) == "auto":
            value = saved[key] if key in saved else compute_default()
        settings[key] = list(value) if isinstance(value, tuple) else value
    return settings
