"""The state that a run resumes from, and the checks that it is still the same run."""

import logging
from typing import Any

from pydantic_core import to_jsonable_python

from sppcls.config.composition import flatten
from sppcls.config.migrations import Invariants, get_implied_settings, migrate_invariants
from sppcls.config.resolve_auto import replace_settings
from sppcls.config.schema import RunConfig
from sppcls.errors import UserError
from sppcls.jobs.job_context import JobContext
from sppcls.models import checkpoint as checkpoints

log = logging.getLogger(__name__)

_LENGTH_KEYS = {"epochs", "min_steps"}  # the keys of a recipe that may change within a run
_SPEC_KEYS = ("spp.levels", "scales", "model.family", "model.name")  # config.yaml takes them from the model's spec


class ResumeState:
    """The metadata of the last.ckpt in the output directory of `job`, if `resume` is true and there is one."""

    def __init__(self, job: JobContext, resume: bool) -> None:
        self.job, self.path = job, job.output_dir / "last.ckpt"
        self.saved = self._read_metadata(resume)  # empty for a new run
        self.saved_invariants: Invariants = {}
        if self.saved:
            self.saved_invariants = migrate_invariants(self.saved["identity"], self.saved[checkpoints.STORED_VERSION])
        self.invariants: Invariants = {}  # of this invocation

    def _read_metadata(self, resume: bool) -> dict[str, Any]:
        exists = self.job.distributed.gather(resume and self.path.exists())
        if len(set(exists)) > 1:
            raise UserError(f"Only some nodes see {self.path}. To resume, output_dir must be on a shared file system.")
        if not exists[0]:
            if resume and (self.job.output_dir / "metrics.json").exists():
                raise UserError(
                    f"{self.job.output_dir} holds results but no last.ckpt to resume. Choose another output_dir."
                )
            return {}
        checkpoint = checkpoints.read(self.path)
        if "progress" not in checkpoint:
            raise UserError(f"{self.path} was not written by a training run, so there is nothing to resume.")
        keys = {"identity", "progress", "spec", "planned_epochs", checkpoints.STORED_VERSION}
        return {key: checkpoint[key] for key in keys & checkpoint.keys()}  # no tensor, which would keep the file open

    def migrate_config[Config: RunConfig](self, config: Config, command: str) -> Config:
        """Return `config` with the saved run's `data.screen`, and its values of keys that `command` has gained."""
        if not self.saved:
            return config
        settings = get_implied_settings(command, self.saved_invariants)
        return replace_settings(config, settings | {"data.screen": self.saved_invariants["data.screen"]})

    def record_config(self, config: RunConfig, groups: frozenset[str]) -> None:
        """Record the keys of `config` in `groups`, unless they are "auto", and its keys that determine the batches."""
        dumped = flatten(config.model_dump(mode="json", include=set(groups), exclude={"recipe": _LENGTH_KEYS}))
        settings = {key: value for key, value in dumped.items() if value != "auto"}
        for key in self.saved_invariants.keys() & _SPEC_KEYS:  # config.yaml spells out what the command left unset
            resolved = to_jsonable_python(self.saved["spec"].get(key.rpartition(".")[2]))
            if resolved is not None and settings.get(key) == resolved:
                settings[key] = self.saved_invariants[key]
        settings |= {f"data.{name}": getattr(config.data, name) for name in ("screen", "bands", "bit_depth")}
        self.record_invariants(settings | {"trainer.limit_train_batches": config.trainer.limit_train_batches})

    def record_invariants(self, invariants: Invariants) -> None:
        """Add `invariants` to those that last.ckpt stores. Raises UserError if the saved run or a rank differs."""
        self.invariants |= invariants
        self.job.distributed.check_equal_on_all_ranks(invariants)
        saved = self.saved_invariants
        if changes := [
            f"{key} was {saved[key]} and is now {x}" for key, x in invariants.items() if saved.get(key, x) != x
        ]:
            raise UserError(
                f"Cannot resume the run in {self.job.output_dir}: {'; '.join(changes[:6])}. "
                "Restore its settings (see its config.yaml), or choose another output_dir."
            )

    def resolve_epoch_count(self, max_epochs: int | None, default: int) -> int:
        """Return `max_epochs`, or else `default` unless the saved run planned more. Logs the resume position."""
        epoch_count = max_epochs or max(default, self.saved.get("planned_epochs", 0))
        if progress := self.saved.get("progress"):
            epoch, batch = progress["epoch"], progress["batch"]
            if epoch + bool(batch) > epoch_count:
                raise UserError(
                    f"The run in {self.job.output_dir} is past epoch {epoch_count}. Raise trainer.max_epochs."
                )
            step = "validation" if batch and progress["owes_validation"] else f"batch {batch + 1}"
            position = f"Resuming at epoch {epoch + 1}, {step}."
            log.info("This run has no epochs left." if epoch == epoch_count else position)
        return epoch_count

    def get_planned_epochs(self, epoch_count: int) -> int:
        """Return the length that the run began with, which fixes its size schedule: `epoch_count` for a new run."""
        return self.saved.get("planned_epochs", epoch_count)

    def load_best_checkpoint(self) -> checkpoints.Checkpoint | None:
        """Return the saved run's best.ckpt, if it has one."""
        path = self.job.output_dir / "best.ckpt"
        return checkpoints.read(path, mmap=False) if self.saved and path.exists() else None
