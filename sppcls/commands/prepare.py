"""`sppcls prepare`."""

import logging
from typing import Literal

from pydantic import ConfigDict

from sppcls.config.schema import DataJobConfig, ProposalsConfig, SamplerConfig
from sppcls.data.annotations import manifest
from sppcls.data.builder import is_for_detection
from sppcls.jobs import builders
from sppcls.jobs.job_context import start_job
from sppcls.reporting.manifest import write_manifest
from sppcls.runtime.atomic import write_json
from sppcls.tasks import get_task_type
from sppcls.tasks.base import Metrics

log = logging.getLogger(__name__)

_READS_BOXES = {"classification": False, "detection": True}  # by the value of the key `task`


class Config(DataJobConfig):
    model_config = ConfigDict(extra="ignore")  # the model and the recipe only set the sampler

    sampler: SamplerConfig
    proposals: ProposalsConfig
    task: Literal["auto", "classification", "detection"]


def run(config: Config) -> Metrics:
    """Check `config.data`, fill the caches that a run would, and write manifest.csv and metrics.json."""
    with start_job(config, ["metrics.json", manifest.FILE_NAME]) as job:
        if (has_boxes := _READS_BOXES.get(config.task)) is None:
            has_data = bool(config.data.root or config.data.labels)
            has_boxes = has_data and is_for_detection(builders.resolve_data_options(config))
        short_side = None if has_boxes else config.sampler.short_side
        data = builders.load_dataset(config, "fit" if has_boxes else "train", short_side)
        metrics = data.summarize() | get_task_type(data.task)(tuple(data.classes)).prepare_caches(data, config)
        metrics["images"] = metrics["data"]["images"]
        write_json(job.output_dir / "metrics.json", metrics)
        write_manifest(data, job.output_dir)
        log.info(f"Ready. {job.output_dir / manifest.FILE_NAME} lists each image, and metrics.json summarizes them.")
        return metrics
