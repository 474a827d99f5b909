"""predictions.jsonl and predictions.csv."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from sppcls.errors import UserError
from sppcls.reporting.spreadsheet import open_csv
from sppcls.runtime.atomic import encode_text, open_atomic
from sppcls.runtime.console import escape_line

if TYPE_CHECKING:
    from sppcls.tasks.base import Prediction, Task

log = logging.getLogger(__name__)

PRINTED_COUNT = 10  # predictions that the terminal shows too


def write_predictions(predictions: Iterable["Prediction"], path: Path, input_path: Path, task: "Task") -> list[str]:
    """Write the `predictions` of `task` for `input_path` to `path`, by its suffix. Return the first few as text."""
    predicted_count, error_count, ood_count, lines = 0, 0, 0, []
    with _open_writer(path, task) as write:
        for prediction in tqdm(predictions, "Predicting", unit=" images", leave=False, disable=None):
            write(prediction)
            ood_count += (is_ood := prediction.get("unfamiliar", False))
            if "error" in prediction:
                error_count += 1
                log.warning(escape_line(f"Skipping {prediction['path']}: {prediction['error']}"))
            elif (predicted_count := predicted_count + 1) <= PRINTED_COUNT:
                lines.append(f"{prediction['path']}: {task.format_prediction(prediction)}{', unfamiliar' * is_ood}")
        if not predicted_count + error_count:
            raise UserError(f"input={input_path} holds no images.")
    if not predicted_count:
        raise UserError(f"No image could be read; {path} has the errors.")
    log.info(f"Images: {predicted_count:,} predicted and {error_count:,} skipped. The predictions are in {path}")
    if ood_count:
        log.info(f"Out-of-distribution (unfamiliar) images, whose labels are unreliable: {ood_count:,}.")
    return lines


@contextmanager
def _open_writer(path: Path, task: "Task") -> Iterator[Callable[["Prediction"], object]]:
    if path.suffix != ".csv":
        with open_atomic(path) as file:
            yield lambda prediction: file.write(encode_text(json.dumps(prediction, ensure_ascii=False) + "\n"))
        return

    def write(prediction: "Prediction") -> None:
        rows = [] if "error" in prediction else task.to_csv_rows(prediction)
        for row in rows or [[None] * len(task.csv_columns)]:  # every image has at least one row
            write_row([prediction["path"], *row, prediction.get("error")])

    with open_csv(path, ["path", *task.csv_columns, "error"]) as write_row:
        yield write
