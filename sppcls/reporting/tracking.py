"""Weights & Biases: opening a run without prompting or blocking, and logging a report to it."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wandb

from sppcls.reporting.report import Report
from sppcls.runtime.atomic import write_text

log = logging.getLogger(__name__)

# The console output names excluded files, and the metadata includes the command line and the user's name.
_PRIVACY_SETTINGS = {
    "console": "off",
    "host": "",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


@contextmanager
def open_wandb_run(
    output_dir: Path,
    config: dict[str, Any],
    mode: str,
    timeout: float,
    tags: list[str],
    one_of_many: bool,
    **labels: Any,
) -> Iterator[wandb.Run]:
    """Yield the W&B run of `output_dir`, resuming it if it exists, and finish it on exit.

    Args:
        config: the settings to record.
        mode: "offline", "disabled", or "auto": online if the user is logged in and the service responds.
        timeout: seconds to wait for that response.
        tags: added to those of WANDB_TAGS.
        one_of_many: whether the command runs several jobs, so that WANDB_RUN_ID is only a prefix of the ID.
        labels: passed to `wandb.init`.
    """
    session = wandb.setup().settings
    id_file = output_dir / "wandb" / "run_id"
    resumes = id_file.exists()
    if not resumes:
        id_file.parent.mkdir(exist_ok=True)
        requested_id = session.run_id  # set by the user or by a sweep agent
        random_id = secrets.token_hex(6)
        write_text(
            id_file, f"{requested_id}-{random_id}" if requested_id and one_of_many else requested_id or random_id
        )
    labels["tags"] = list(dict.fromkeys([*(session.run_tags or ()), *tags]))

    def start_run(mode: Any) -> wandb.Run:
        timeouts = {"init_timeout": timeout, "finish_timeout": 10 * timeout}
        settings = wandb.Settings.model_validate(
            {**_PRIVACY_SETTINGS, **timeouts, "quiet": True, "silent": mode != "online"}
        )
        return wandb.init(
            id=id_file.read_text(), resume="allow" if mode == "online" or resumes else None, dir=output_dir,
            config=config, mode=mode, settings=settings, reinit="create_new", **labels,
        )  # fmt: skip

    run = None
    if mode == "auto" and (mode := session.mode) == "online":
        try:
            if wandb.login(prompt=False, verify=False):
                run = start_run("online")
        except Exception as error:  # not all of W&B's errors derive from wandb.Error
            log.warning(f"W&B cannot be reached: {error}")
            wandb.teardown(exit_code=1)  # the failed attempt still holds the run's id
        mode = "offline"
    if run is None:
        run = start_run(mode)
        if run.offline:
            log.info(f"W&B is offline. To upload later: wandb sync {Path(run.dir).parent}")
    for pattern in ("train/*", "val/*", "epoch"):
        run.define_metric(pattern, step_metric="trainer/global_step")
    exit_code = 1
    try:
        yield run
        exit_code = 0
    finally:
        run.finish(exit_code)


@contextmanager
def _stage_artifacts_in(directory: Path) -> Iterator[None]:
    """Stage tables in `directory`, not in the user's data directory, where they would outlive a deleted offline run."""
    previous = os.environ.get("WANDB_DATA_DIR")
    os.environ["WANDB_DATA_DIR"] = str(directory)
    try:
        yield
    finally:
        os.environ.pop("WANDB_DATA_DIR") if previous is None else os.environ.update(WANDB_DATA_DIR=previous)


def log_report(run: wandb.Run, report: Report, with_images: bool) -> None:
    """Log the summary and the panels of `report` to `run`, with example images only if `with_images`."""
    run.summary.update(report.get_logged_metrics())
    panels = {f"results/{name}": panel for name, panel in report.build_panels(with_images).items()}
    try:
        with _stage_artifacts_in(Path(run.dir).parent):
            run.log(panels)
    except Exception as error:  # unlike scalars, tables are sent synchronously, and the service may be unreachable
        log.warning(f"Could not log the tables to W&B (report.html has them too): {error}")
