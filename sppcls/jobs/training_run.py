"""One training run of any task: from the requested config, through its resolution and the Trainer, to the report."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import pytorch_lightning as pl
import torch
import yaml
from pytorch_lightning.loggers import Logger
from pytorch_lightning.strategies import DDPStrategy

from sppcls.config.resolve_auto import replace_settings, resolve_auto
from sppcls.config.schema import RunConfig
from sppcls.data.builder import PinnedTraining
from sppcls.data.dataset import Dataset
from sppcls.data.decoding.pixel_range import PixelRange
from sppcls.data.split_selection import DatasetPurpose
from sppcls.data.training_fingerprint import TrainingSetFingerprint
from sppcls.errors import Interrupted
from sppcls.inference.evaluator import EvaluationInterrupted
from sppcls.jobs import builders
from sppcls.jobs.initializer import BaseInitializer
from sppcls.jobs.job_context import JobContext, start_job
from sppcls.jobs.processes import get_cluster_environment, get_process_arguments, requeue_on_signal
from sppcls.jobs.results import instantiate_target, open_logger, publish_report
from sppcls.jobs.resuming import ResumeState
from sppcls.models import checkpoint as checkpoints
from sppcls.models.sppnet import SPPBase
from sppcls.reporting.manifest import write_manifest
from sppcls.reporting.report import Report
from sppcls.runtime.atomic import write_text
from sppcls.training.callbacks import ModuleStateCallback, check_callbacks, get_averaging_callbacks
from sppcls.training.checkpointing import CheckpointCallback
from sppcls.training.cuda_graph_step import CapturedDDP
from sppcls.training.module import BaseTrainingModule
from sppcls.training.progress_bar import ProgressBar
from sppcls.training.signals import SignalHandler
from sppcls.training.trainer import build_trainer, translate_lightning_messages

if TYPE_CHECKING:
    from sppcls.tasks.base import Metrics

log = logging.getLogger(__name__)

OUTPUT_FILES = ("last.ckpt", "best.ckpt", "metrics.json", "report.html", "config.yaml", "manifest.csv")


class TrainingRun[Config: RunConfig](ABC):
    """A task implements the abstract steps, which `train` calls in order.

    Only `resolve` sees the requested config. Every later step gets the frozen result, which config.yaml records.
    """

    command: ClassVar[str]
    invariant_groups: ClassVar[frozenset[str]]  # the config groups that a resumed run must keep

    def __init__(self, job: JobContext, state: ResumeState) -> None:
        self.job, self.state, self.signals = job, state, SignalHandler()

    @abstractmethod
    def resolve(self, requested: Config) -> tuple[Config, Any, Dataset, TrainingSetFingerprint | None]:
        """Return the config without "auto", the network, the data set, and the images that its source model saw."""

    @abstractmethod
    def build_module(
        self, config: Config, network: Any, data: Dataset, trained_on: TrainingSetFingerprint
    ) -> BaseTrainingModule:
        """Return the module that trains `network` on `data`. `trained_on` goes into its checkpoints."""

    @abstractmethod
    def get_validation_period(self, config: Config, data: Dataset) -> int:
        """Return the default number of epochs between validations on `data`."""

    @abstractmethod
    def describe_model(self, config: Config, network: Any) -> str:
        """Return a summary of `network` and its recipe, for the log."""

    @abstractmethod
    def evaluate(self, config: Config, module: Any) -> tuple[SPPBase, Report]:
        """Return the final network of the trained `module`, and the report of its evaluation."""

    def get_saved_config(self, config: Config) -> Config:
        """Return the version of the resolved `config` that repeats the run."""
        return config.replace(output_dir=None, resume=False)

    @classmethod
    def train(cls, requested: Config) -> "Metrics":
        """Train or resume the run that `requested` describes. Returns the content of its metrics.json."""
        with (
            start_job(requested, OUTPUT_FILES, requested.trainer, shared=True, resumes=requested.resume) as job,
            requeue_on_signal(job.distributed),
            translate_lightning_messages(),
        ):
            _build_trainer(requested, job)  # rejects invalid arguments before any image is read
            state = ResumeState(job, requested.resume)
            requested, run = state.migrate_config(requested, cls.command), cls(job, state)
            state.record_config(requested, cls.invariant_groups)
            torch.manual_seed(requested.seed)
            config, network, data, inherited = run.resolve(requested)
            global_batch_size = (config.data.batch_size or 0) * job.distributed.world_size
            state.record_invariants(
                {
                    "train_data": network.task.compute_fingerprint(data.train),
                    "global_batch_size": global_batch_size * config.trainer.accumulate_grad_batches,
                }
            )
            trained_on = TrainingSetFingerprint.from_parts(*filter(None, [inherited]), data.train)
            return run._fit(config, run.build_module(config, network, data, trained_on), data)

    def load_dataset(
        self,
        config: Config,
        purpose: DatasetPurpose,
        short_side: int | None,
        initializer: BaseInitializer,
        trained_on: TrainingSetFingerprint | None,
    ) -> Dataset:
        """Return `builders.load_dataset`, with the pixel range of the saved run or of `initializer.source_model`."""
        pixel_range, pinned = None, None
        if self.state.saved:
            pixel_range = PixelRange(**self.state.saved["spec"]["pixel_range"])
        elif initializer.source_model:
            pixel_range = initializer.spec.pixel_range.inherit_mapping(config.data.bands)
        if self.state.saved_invariants.get("pinned_training"):
            self.state.record_invariants({"pinned_training": True})
            digests = checkpoints.load_training_fingerprint(checkpoints.read(self.state.path)).digests
            pinned = PinnedTraining(digests, is_exact=not trained_on)
            config = replace_settings(config, {"data.group": config.data.group or False})
        data = builders.load_dataset(
            config, purpose, short_side, mapping=pixel_range, trained_on=trained_on, pinned=pinned
        )
        self.state.record_invariants({"classes": data.classes})
        return data

    def resolve_auto(self, config: Config, defaults: dict[str, Callable[[], Any]]) -> Config:
        """Return `config` with each dotted key of `defaults` resolved, as on rank 0, and recorded as an invariant."""
        settings = self.job.distributed.gather(resolve_auto(config, defaults, self.state.saved_invariants))[0]
        self.state.record_invariants(settings)
        return replace_settings(config, settings)

    def _fit(self, config: Config, module: BaseTrainingModule, data: Dataset) -> "Metrics":
        job, state, settings = self.job, self.state, dump_settings(self.get_saved_config(config))
        devices = f"{job.distributed.world_size} × {job.device.type} in {job.precision}"
        log.info(f"{self.describe_model(config, module.network)}, on {devices}. Results go to {job.output_dir}")
        if job.distributed.is_rank_zero:
            write_text(job.output_dir / "config.yaml", yaml.safe_dump(settings, allow_unicode=True, sort_keys=False))
            module.validator.trained_on.save(job.output_dir)
            if not (job.output_dir / "manifest.csv").exists():  # a resumed run's may have been edited
                write_manifest(data, job.output_dir)
        planned_epochs = state.get_planned_epochs(config.trainer.max_epochs or 0)
        entries = {"identity": state.invariants, "planned_epochs": planned_epochs}
        checkpointing = CheckpointCallback(job.output_dir, config.save_every, self.signals, entries)
        with open_logger(config, job, self.command, settings) as logger:
            period = config.get_validation_period(self.get_validation_period(config, data))
            trainer = _build_trainer(config, job, module, logger, period, checkpointing)
            try:
                trainer.fit(module, ckpt_path=state.path if state.saved else None, weights_only=True)
            except EvaluationInterrupted:
                raise Interrupted(self.signals.signal_number) from None
            module.to(job.device)
            for callback in get_averaging_callbacks(trainer):  # Lightning skips this hook if no step was left
                callback.on_train_end(trainer, module)
            module.finalize()
            checkpointing.save_best(module)
            is_outdated = state.saved and state.saved[checkpoints.STORED_VERSION] < checkpoints.FORMAT_VERSION
            if job.distributed.is_rank_zero and is_outdated:  # a later write must not mark old invariants as current
                checkpoints.write(checkpoints.read(state.path, mmap=False) | entries, state.path)
            network, report = self.evaluate(config, module)
            checkpointing.save_best(module)
            if job.distributed.is_rank_zero and checkpoints.read(state.path)["spec"] != network.get_stored_spec():
                checkpoints.update(state.path, network)  # with what was fitted after the last step
            report.metrics.update(epochs=module.progress.epochs, **data.summarize())
            return publish_report(report, job, config, logger)


def dump_settings(config: RunConfig) -> dict[str, Any]:
    """Return `config` as YAML values, without the callbacks that were passed as objects."""
    if isinstance(callbacks := config.trainer.callbacks, list):
        config = replace_settings(config, {"trainer.callbacks": [x for x in callbacks if isinstance(x, dict)]})
    return config.model_dump(mode="json")


def _build_trainer(
    config: RunConfig,
    job: JobContext,
    module: BaseTrainingModule | None = None,
    logger: Logger | None = None,
    validation_period: int = 1,
    *extra_callbacks: pl.Callback,
) -> pl.Trainer:
    options, listed = config.trainer, config.trainer.callbacks
    arguments = options.model_dump(exclude={"cuda_graphs", "callbacks"})
    if options.benchmark is None and not options.deterministic:
        arguments["benchmark"] = bool(module and module.has_few_shapes)  # cuDNN is tuned again for each shape
    if isinstance(listed, dict):  # one callback, or several by name
        listed = [listed] if "_target_" in listed else list(listed.values())
    callbacks = [x if isinstance(x, pl.Callback) else instantiate_target("trainer.callbacks", x) for x in listed]
    check_callbacks(callbacks)
    if options.enable_progress_bar and not any(isinstance(x, pl.callbacks.ProgressBar) for x in callbacks):
        callbacks.append(ProgressBar())
    strategy: Any = "auto"
    if job.distributed.world_size > 1:  # buffers are broadcast before each validation, which suffices for checkpoints
        strategy = (CapturedDDP if module and module.uses_cuda_graphs else DDPStrategy)(
            broadcast_buffers=False, find_unused_parameters=bool(module and module.has_unused_parameters)
        )
    return build_trainer(
        {"default_root_dir": job.output_dir} | arguments,
        get_cluster_environment(),
        **get_process_arguments(options),
        strategy=strategy,
        precision=job.precision,
        max_epochs=options.max_epochs or 1,
        check_val_every_n_epoch=validation_period,
        limit_val_batches=1.0 if options.limit_val_batches else 0,  # the validator applies any other limit
        callbacks=[ModuleStateCallback(), *callbacks, *extra_callbacks],
        logger=logger or False,
    )
