"""`sppcls predict`."""

from typing import Literal

from pydantic import PositiveInt

from sppcls.config.schema import CheckpointsConfig, Fraction, UserPath
from sppcls.errors import UserError
from sppcls.inference.predictor import IMAGE_DIRECTORY
from sppcls.inference.views import View
from sppcls.jobs import builders
from sppcls.jobs.job_context import start_job
from sppcls.models import checkpoint as checkpoints
from sppcls.reporting.predictions import write_predictions
from sppcls.runtime.console import escape_line, print_text
from sppcls.tasks import get_task_type


class Config(CheckpointsConfig):
    input: UserPath
    format: Literal["jsonl", "csv"]
    top_k: PositiveInt
    view: View | None
    explain: bool
    min_score: Fraction | None
    draw: bool


def run(config: Config) -> None:
    """Write the predictions of `config.checkpoint` for the images at `config.input`, and print the first few."""
    if not config.input.exists():
        raise UserError(f"input={config.input} does not exist.")
    loaded, name = list(map(checkpoints.read, config.checkpoint)), f"predictions.{config.format}"
    task_files = get_task_type(loaded[0]["spec"]["task"]).resolve_part("predictor").output_files
    outputs = [name, *task_files, *[IMAGE_DIRECTORY] * (config.draw or config.explain)]
    with start_job(config, outputs, config.trainer) as job:
        predictor = builders.build_predictor(config, loaded, job)
        with predictor.open_predictions(config.input, job.output_dir) as predictions:
            lines = write_predictions(predictions, job.output_dir / name, config.input, predictor.task)
    print_text("\n".join(map(escape_line, lines)))  # last, so that a closed pipe loses no file
