"""`sppcls eval`."""

import logging

from sppcls.config.schema import CheckpointsConfig, LoggedConfig, Views
from sppcls.data.training_fingerprint import TrainingSetFingerprint
from sppcls.jobs import builders
from sppcls.jobs.job_context import start_job
from sppcls.jobs.results import open_logger, publish_report
from sppcls.models import checkpoint as checkpoints
from sppcls.tasks.base import Metrics

log = logging.getLogger(__name__)


class Config(LoggedConfig, CheckpointsConfig):
    views: Views
    include_trained: bool


def run(config: Config) -> Metrics:
    """Score `config.checkpoint` on one split of `config.data`, and return what metrics.json holds."""
    loaded = list(map(checkpoints.read, config.checkpoint))
    trained_on = TrainingSetFingerprint.from_parts(*map(checkpoints.load_training_fingerprint, loaded))
    with start_job(config, ["metrics.json", "report.html"], config.trainer, shared=True) as job:
        predictor = builders.build_predictor(config, loaded, job)
        spec, excluded = predictor.spec, None if config.include_trained else trained_on
        data = builders.load_dataset(config, "score", predictor.short_side, spec.classes, spec.pixel_range, excluded)
        overlap_count = sum(reason == builders.EVAL_OVERLAP_REASON for reason in data.skipped.values())
        if not excluded:
            overlap_count = int(trained_on.find_overlap(data.scored, config.cache_dir, config.data.screen).sum())
        if not excluded and overlap_count:
            log.warning(f"{overlap_count:,} of these images were trained on, which inflates the scores.")
        summary = data.summarize() | {"trained_on": {"images": overlap_count, "scored": config.include_trained}}
        job.distributed.check_equal_on_all_ranks(predictor.task.compute_fingerprint(data.scored))
        report = predictor.evaluate(data.scored, summary, config.views, config.cache_dir, job.distributed)
        with open_logger(config, job, "eval", config.model_dump(mode="json")) as logger:
            return publish_report(report, job, config, logger)
