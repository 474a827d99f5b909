"""The types and ranges of the config keys. Their defaults and descriptions are in conf/.

A key has a default here too where some command, or the config.yaml of an earlier release, lacks it.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from platformdirs import user_cache_path
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    Tag,
    ValidationError,
    model_validator,
)

from sppcls.data.decoding.resize import get_short_side
from sppcls.data.image_cache import StorageFormat
from sppcls.data.options import DataOptions, EmptyImages
from sppcls.data.sampler import SizeSchedule
from sppcls.errors import UserError
from sppcls.inference.views import View
from sppcls.models.backbones.paper import NETWORKS
from sppcls.ops.bins import BinRule, PoolMode
from sppcls.tasks import TASKS, get_task_type

type NonEmptyList[T] = Annotated[
    list[T], BeforeValidator(lambda x: x if isinstance(x, list) else [x]), Field(min_length=1)
]
UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
CacheDir = Annotated[UserPath, BeforeValidator(lambda path: path or get_default_cache_dir())]
Size = Annotated[int, Field(ge=16, le=4096)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Views = Annotated[NonEmptyList[View], AfterValidator(lambda views: list(dict.fromkeys(views)))]
_PRECISION_NAMES = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}


class ConfigGroup(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` replaced, without validation."""
        return self.model_copy(update=changes)


class ModelConfig(ConfigGroup):
    family: Literal["paper", "timm", "own"]
    name: str
    pretrained: bool
    hidden: list[PositiveInt]
    weights: UserPath | None = None
    summary: bool = False
    textures: list[Annotated[float, Field(gt=0, le=1)]] = []
    recipe: str | None = None
    module: Any = Field(None, exclude=True)  # a custom backbone, passed from Python

    @property
    def source(self) -> bool | Path:
        """The `pretrained` argument of `build_backbone`: a weights file, or whether to download the weights."""
        return self.pretrained and (self.weights or True)

    @model_validator(mode="after")
    def _check_paper_network(self) -> Self:
        if self.family == "paper" and (self.name not in NETWORKS or self.pretrained):
            raise ValueError("model.name and model.pretrained need model=timm")
        return self


class SppConfig(ConfigGroup):
    levels: NonEmptyList[Annotated[int, Field(ge=1, le=64)]] | None
    pool: PoolMode | Literal["auto"]
    bins: BinRule


class SamplerConfig(ConfigGroup):
    sizes: NonEmptyList[Size]
    schedule: SizeSchedule = "alternate"
    keep_aspect: bool = False
    enlarge: Annotated[float, Field(ge=1)] | None = None

    @property
    def short_side(self) -> int:
        """The short side of full images in pixels. Training crops magnify the image, so it exceeds their size."""
        return max(self.sizes) if self.keep_aspect else get_short_side(max(self.sizes))


def _check_band_count(bands: list[int]) -> list[int]:
    if len(bands) not in (1, 3):
        raise ValueError("expected one band (grayscale) or three (red, green, blue)")
    return bands


def _check_task_name(name: str) -> str:
    if name not in TASKS:
        raise ValueError(f"expected one of {', '.join(TASKS)}")
    return name


class DataConfig(ConfigGroup):
    name: Literal["folder", "imagenette"]
    root: UserPath | None
    max_skipped: Fraction
    store: StorageFormat | Literal["auto"]
    batch_size: PositiveInt | None = None
    split: str | None = None
    group: Literal[False] | str | None = None
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = DataOptions.val_fraction
    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = None
    bands: Annotated[NonEmptyList[NonNegativeInt], AfterValidator(_check_band_count)] | None = None
    labels: Literal[False] | NonEmptyList[Annotated[Path, AfterValidator(Path.expanduser)]] | None = None
    image_column: NonNegativeInt | str | None = None
    label_columns: NonEmptyList[NonNegativeInt | str] | None = None
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    label_pattern: Annotated[str, Field(min_length=1)] | None = None
    task: Annotated[str, AfterValidator(_check_task_name)] | None = None
    splits: dict[Literal["train", "val", "test"], str] | None = None
    folds: Annotated[int, Field(ge=2, le=100)] | None = None
    fold: NonNegativeInt | None = None
    empty_images: EmptyImages = DataOptions.empty_images
    screen: bool = DataOptions.screen

    @model_validator(mode="after")
    def _check_fold(self) -> Self:
        if self.fold is not None and self.fold >= (self.folds or 0):
            raise ValueError("data.fold is 0-based, and must be below data.folds")
        return self

    @property
    def is_demo(self) -> bool:
        return self.root is None and not self.labels and self.name == "folder"

    def to_options(self, root: Path) -> DataOptions:
        """Return the data layer's options for the data set at `root`, with `task` as the task's annotation kind."""
        values = {field.name: getattr(self, field.name) for field in fields(DataOptions)}
        values.update(root=root, task=self.task and get_task_type(self.task).annotation_kind)
        return DataOptions(**values)


class ProposalsConfig(ConfigGroup):
    density: Literal["auto", 0, 1, 2, 3]
    method: Literal["auto", "learned", "search"] = "search"
    count: Annotated[int, Field(ge=1, le=10_000)] = 300

    @property
    def asks_for_search(self) -> bool:
        return self.method == "search" or self.density != "auto"


class DeviceConfig(ConfigGroup):
    accelerator: str = "cpu"
    devices: int | list[int] | str | None = 1
    num_nodes: PositiveInt | None = 1
    precision: Annotated[
        Literal["auto", "32-true", "bf16-mixed", "16-mixed"],
        BeforeValidator(lambda name: _PRECISION_NAMES.get(str(name), name)),
    ] = "auto"


class TrainerConfig(DeviceConfig):
    """Extra keys are passed to Lightning's Trainer unchanged."""

    model_config = ConfigDict(extra="allow")

    strategy: Literal["auto", "ddp"]
    max_epochs: PositiveInt | None
    accumulate_grad_batches: PositiveInt
    gradient_clip_val: NonNegativeFloat | None
    check_val_every_n_epoch: PositiveInt | None
    limit_train_batches: Any
    limit_val_batches: NonNegativeInt | Fraction
    sync_batchnorm: bool
    benchmark: bool | None
    deterministic: bool | Literal["warn"]
    enable_progress_bar: bool
    cuda_graphs: bool
    callbacks: list[Any] | dict[str, Any] = []  # configs with Hydra's _target_, or objects passed from Python


class WandbConfig(ConfigGroup):
    kind: Literal["wandb"]
    project: str
    entity: str | None
    name: str | None
    group: str | None
    tags: list[str]
    mode: Literal["auto", "offline", "disabled"]
    timeout: Annotated[float, Field(gt=0)]
    images: bool
    one_of_many: bool = Field(False, exclude=True)  # one of a command's several jobs, which cannot share WANDB_RUN_ID


class CsvConfig(ConfigGroup):
    kind: Literal["csv"]


LoggerConfig = Annotated[
    Annotated[WandbConfig, Tag("wandb")] | Annotated[CsvConfig, Tag("csv")] | Annotated[dict[str, Any], Tag("other")],
    Discriminator(lambda x: x.get("kind", "other") if isinstance(x, dict) else getattr(x, "kind", None)),
]


class JobConfig(ConfigGroup):
    """The keys of a command that writes to an output directory."""

    output_dir: UserPath | None

    out_of_memory_hint: ClassVar[str] = "Lower short_side or, for a detector, scales."


class DataJobConfig(JobConfig):
    """The keys of a job that loads a data set."""

    cache_dir: CacheDir
    data: DataConfig

    cross_validates: ClassVar[bool] = False  # whether data.folds without data.fold runs the job on every fold


class LoggedConfig(DataJobConfig):
    """The keys of a job that evaluates a model."""

    trainer: DeviceConfig
    logger: LoggerConfig


class FrozenConfig(DataJobConfig):
    """The keys of a job that fits linear models on a frozen network."""

    seed: Seed
    model: ModelConfig
    spp: SppConfig
    short_side: Size | None


class RunConfig(LoggedConfig):
    """The keys of a job that trains, and can be resumed."""

    trainer: TrainerConfig
    seed: Seed
    model: ModelConfig
    spp: SppConfig
    resume: bool
    save_every: NonNegativeFloat
    init: UserPath | None = None
    early_stopping: PositiveInt | None = None

    cross_validates = True

    def get_validation_limit(self, image_count: int, batch_size: int) -> int:
        """Return how many of `image_count` validation images `trainer.limit_val_batches` allows at `batch_size`."""
        limit = self.trainer.limit_val_batches
        return limit * batch_size if isinstance(limit, int) else math.ceil(limit * image_count)

    def get_validation_period(self, default_period: int) -> int:
        """Return the epochs between validations: 1 with early stopping or callbacks, else `default_period`."""
        is_monitored = self.early_stopping or self.trainer.callbacks
        return self.trainer.check_val_every_n_epoch or (1 if is_monitored else default_period)


class CheckpointsConfig(JobConfig):
    """The keys of a job that runs trained models."""

    trainer: DeviceConfig
    checkpoint: NonEmptyList[UserPath]
    short_side: Size | None
    scales: NonEmptyList[Size] | None
    scoring: Literal["softmax", "svm"] | None
    regression: bool
    backbone: Any = Field(None, exclude=True)  # a custom backbone, passed from Python


def get_default_cache_dir() -> Path:
    """Return $SPPCLS_CACHE_DIR, or else the platform's user cache directory."""
    return Path(os.environ.get("SPPCLS_CACHE_DIR") or user_cache_path("sppcls"))


def validate_config[Config: BaseModel](schema: type[Config], settings: Any) -> Config:
    """Return `settings` parsed as `schema`. Raises UserError, naming the first invalid key."""
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        first_error = error.errors()[0]
        key, value = [], settings
        for part in first_error["loc"]:  # the location also includes list indices and union branches
            if isinstance(value, Mapping) and part in value:
                key.append(str(part))
                value = value[part]
        if first_error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            raise UserError(f"There is no key {'.'.join(key)}.") from error
        if first_error["type"] == "missing":
            raise UserError(f"The config lacks {'.'.join([*key, str(first_error['loc'][-1])])}.") from error
        message = first_error["msg"].removeprefix("Value error, ")
        subject = ".".join(key) if isinstance(value, dict) else f"{'.'.join(key)}={value}"
        raise UserError(f"{subject}: {message}." if subject else f"{message}.") from error
