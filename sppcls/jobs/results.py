"""Publishing a job's results to metrics.json, report.html, the terminal and the logger."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from pytorch_lightning.loggers import CSVLogger, Logger, WandbLogger

from sppcls.config.overrides import PATH_KEYS
from sppcls.config.schema import CsvConfig, LoggedConfig, WandbConfig
from sppcls.errors import UserError
from sppcls.jobs.job_context import JobContext
from sppcls.reporting.report import Report
from sppcls.runtime.atomic import write_json, write_text
from sppcls.runtime.console import print_text

log = logging.getLogger(__name__)


def instantiate_target(key: str, settings: dict[str, Any], **defaults: Any) -> Any:
    """Instantiate `settings["_target_"]`, with those `defaults` that it accepts. Errors name the config `key`."""
    try:
        parameters = inspect.signature(get_object(settings["_target_"])).parameters
        return instantiate({name: x for name, x in defaults.items() if name in parameters} | settings, _convert_="all")
    except (KeyError, TypeError) as error:
        raise UserError(f"{key} needs a _target_, the class to build.") from error
    except (ImportError, InstantiationException, ValueError) as error:
        raise UserError(f"Cannot build {key}: {error.__cause__ or error}") from error


@contextmanager
def open_logger(
    config: LoggedConfig, job: JobContext, job_type: str, settings: dict[str, Any]
) -> Iterator[Logger | None]:
    """Yield the logger that `config` selects on rank 0 of `job`, and None on other ranks.

    The run is labeled `job_type` and records `settings`. It is finalized on exit, as failed after an exception.
    """
    settings = _redact_paths(settings)
    if not job.distributed.is_rank_zero:
        yield None
    elif isinstance(config.logger, WandbConfig):
        from sppcls.reporting.tracking import open_wandb_run

        options = config.logger.model_dump(exclude={"kind", "images"})
        with open_wandb_run(
            job.output_dir, settings, job_type=job_type, one_of_many=config.logger.one_of_many, **options
        ) as run:
            yield WandbLogger(experiment=run, save_dir=job.output_dir)
    else:
        if isinstance(config.logger, CsvConfig):
            logger = CSVLogger(job.output_dir, name="csv", flush_logs_every_n_steps=1)
        else:
            logger = instantiate_target("logger", config.logger, save_dir=str(job.output_dir))
        status = "failed"
        try:
            logger.log_hyperparams(settings)
            yield logger
            status = "success"
        finally:
            logger.finalize(status)


def _redact_paths(value: Any, key: str = "") -> Any:
    """Reduce paths in `value` to file names, since loggers upload them. data.root stays, for comparing runs."""
    if isinstance(value, dict):
        return {name: _redact_paths(x, f"{key}.{name}".lstrip(".")) for name, x in value.items()}
    if isinstance(value, list):
        return [_redact_paths(item, key) for item in value]
    return Path(value).name if isinstance(value, str) and key in PATH_KEYS - {"data.root"} else value


def publish_report(report: Report, job: JobContext, config: LoggedConfig, logger: Logger | None) -> dict[str, Any]:
    """Write `report` to the output directory of `job`, to `logger` and to the terminal, and return its metrics.

    The files are written first, so that a closed terminal or a failing logger loses nothing.
    """
    report.metrics.update(headlines=report.get_headlines(), score=report.compute_score(), formats=report.get_formats())
    if job.distributed.is_rank_zero:
        write_json(job.output_dir / "metrics.json", report.metrics)
        write_text(job.output_dir / "report.html", report.render_html())
        report.write_details(job.output_dir)
        if isinstance(logger, WandbLogger):
            from sppcls.reporting.tracking import log_report

            log_report(logger.experiment, report, isinstance(config.logger, WandbConfig) and config.logger.images)
        elif logger:
            logger.log_metrics(report.get_logged_metrics())
        print_text(report.render_text())
        log.info(f"Results are in {job.output_dir}")
    return report.metrics
