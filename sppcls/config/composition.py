"""Composing the commands' configs with Hydra, including `recipe=auto` and `model=TIMM_NAME`. Does not import torch."""

import difflib
import functools
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue

from sppcls.config.overrides import quote
from sppcls.errors import UserError, format_truncated_list

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # wheel or checkout
SEARCH_PATH = f"hydra.searchpath=[{quote(f'file://{CONF}')}]"
MISSPELLING_SIMILARITY = 0.8  # difflib's ratio to a model preset's name. No timm name is this similar to one


def get_config_directory(command: str) -> str:
    """Return the directory of the primary config of `command`. Its options shadow those in `CONF`."""
    return str(CONF / "detector" if command == "train-detector" else CONF)


def list_group_files(command: str, group: str) -> list[Path]:
    """Return the option files of config `group` for `command`, with the shadowing ones last."""
    directories = dict.fromkeys([CONF / group, Path(get_config_directory(command), group)])
    return [path for directory in directories for path in sorted(directory.glob("*.yaml"))]


def compose(command: str, overrides: Sequence[str] = ()) -> DictConfig:
    """Return the config of `command` with `overrides`, which are in Hydra's grammar."""
    register_auto_recipe()
    caller_hydra, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None  # the caller may use Hydra too
    try:
        with hydra.initialize_config_dir(get_config_directory(command), version_base="1.3"):
            return hydra.compose(command, [SEARCH_PATH, *overrides])
    finally:
        GlobalHydra.instance().hydra = caller_hydra


@functools.cache
def list_keys(command: str) -> frozenset[str]:
    """Return the dotted keys of the default config of `command`."""
    return frozenset(flatten(OmegaConf.to_container(compose(command))))


def register_model_option(name: str) -> str:
    """Return the option of the `model` group for `name`: a preset, or else `model=timm` with `model.name=name`."""
    presets = [path.stem for path in list_group_files("train", "model")]
    if name in presets:
        return name
    if matches := difflib.get_close_matches(name.lower(), presets, n=1, cutoff=MISSPELLING_SIMILARITY):
        raise UserError(f"model={name} is neither a preset nor a timm model. Did you mean model={matches[0]}?")
    option = urllib.parse.quote(name, safe="")  # Hydra would read the slash of hf-hub:OWNER/NAME as a subgroup
    node = {"defaults": ["timm", "_self_"], "name": name.replace("${", r"\${")}
    ConfigStore.instance().store(option, node, group="model")
    return option


def resolve_model_override(override: str) -> str:
    """Apply `register_model_option` to each name in `model=A,B` or `model=choice(A,B)`. Other overrides pass."""
    if not (match := re.fullmatch(r"model=(?:choice\(([^()]+)\)|([^()]+))", override)):
        return override
    names = [name.strip(" '\"") for name in (match[1] or match[2]).split(",")]
    return f"model={','.join(quote(register_model_option(name)) for name in names)}"


def register_auto_recipe() -> None:
    """Register `recipe=auto`, whose keys are interpolations into the recipe that suits the model."""
    OmegaConf.register_new_resolver("recipe_default", _resolve_recipe_default, replace=True)
    ConfigStore.instance().store("recipe_interpolations", _build_recipe_interpolations(), package="_global_")


@functools.cache
def _build_recipe_interpolations() -> DictConfig:
    node = OmegaConf.create()
    for key in _load_recipe("fast"):
        OmegaConf.update(node, key, f"${{recipe_default:{key}}}")
    return node


def _resolve_recipe_default(key: str, *, _root_: DictConfig) -> Any:
    model, init = _root_.model, _root_.get("init")
    name = (model.get("recipe") or "finetune") if model.pretrained else "fast"
    value = (_get_init_recipe(Path(init).expanduser()) if init else _load_recipe(name))[key]
    return OmegaConf.create(value) if isinstance(value, list) else value


@functools.cache
def _load_recipe(name: str) -> dict[str, Any]:
    """Return recipe `name` by dotted key, merged over its parent. Only `fast` has no parent."""
    settings = flatten(OmegaConf.to_container(OmegaConf.load(CONF / "recipe" / f"{name}.yaml")))
    parents = settings.pop("defaults", None)
    return _load_recipe(parents[0]) | settings if parents else settings


def _get_init_recipe(path: Path) -> dict[str, Any]:
    """Return the recipe for `init=path`, at the checkpoint's size: its own if it cached features, else `finetune`."""
    name, size = _read_recipe_and_size(path, path.is_file() and path.stat().st_mtime_ns)
    recipe = _load_recipe(name if name in ("top", "quick") else "finetune")
    return recipe | {"sampler.sizes": [round(size * x / max(recipe["sampler.sizes"])) for x in recipe["sampler.sizes"]]}


@functools.lru_cache(1)
def _read_recipe_and_size(path: Path, _mtime: int) -> tuple[str | None, int]:
    from sppcls.models.checkpoint import read

    spec = read(path, kind="classifier")["spec"]
    return spec.get("recipe"), spec["crop_size"]


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Return the leaves of `tree` by dotted key under `prefix`: {"a": {"b": 1}} → {"a.b": 1}."""
    if not isinstance(tree, Mapping):
        return {prefix: tree}
    return {k: v for name, branch in tree.items() for k, v in flatten(branch, f"{prefix}.{name}".lstrip(".")).items()}


def explain_hydra_error(error: Exception, command: str) -> str:
    """Return a short message for an `error` that Hydra or OmegaConf raised on the config of `command`."""
    text = str(error)
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key}=… is required."
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={name} is not one of: {format_truncated_list(error.options, 10)}."
    if isinstance(error, OverrideParseException):
        return f"Cannot parse {error.override}. Arguments are key=value, and a list is 'key=[1,2,4]'."
    if match := re.match(r"Could not override '([^']+)'", text):
        return describe_unknown_key(match[1], command)
    if match := re.search(r"UserError raised while resolving interpolation: (.*)", text):
        return match[1]
    return text.partition("\nSee https")[0].strip()


def describe_unknown_key(key: str, command: str) -> str:
    """Return the error message for a `key` that `command` lacks, with the most similar key if there is one."""
    matches = difflib.get_close_matches(key, sorted(list_keys(command)), n=1)
    hint = f"Did you mean {matches[0]}?" if matches else f"`sppcls {command} --help` lists the keys."
    return f"There is no key {key}. {hint}"
