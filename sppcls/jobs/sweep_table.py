"""The table that ends a `--multirun`: each job's swept keys and metrics."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from sppcls.reporting.spreadsheet import open_csv
from sppcls.reporting.terminal import PERCENT, format_cell, format_table
from sppcls.runtime.atomic import write_json
from sppcls.runtime.console import print_text

OVERRIDES_FILE = "overrides.json"


def save_overrides(output_dir: Path, overrides: Sequence[str]) -> None:
    """Write a job's `overrides` to its `output_dir`, since a launcher may run the job on another machine."""
    values = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
    if "model" in values:
        values["model"] = unquote(values["model"].strip("'"))  # see `register_model_option`
    if output_dir.is_dir():
        write_json(output_dir / OVERRIDES_FILE, values)


class SweepTable(Callback):
    """Writes sweep.csv and prints it, sorted by descending score."""

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        sweep_dir = Path(config.hydra.sweep.dir)
        overrides, results, formats = {}, {}, dict[str, str]()
        for path in sorted(sweep_dir.glob(f"*/{OVERRIDES_FILE}"), key=lambda path: (len(path.parent.name), path)):
            metrics_path = path.with_name("metrics.json")
            if metrics_path.exists() and "score" in (metrics := json.loads(metrics_path.read_bytes())):
                overrides[path.parent.name] = json.loads(path.read_bytes())
                results[path.parent.name] = metrics["headlines"] | {"score": metrics["score"]}
                formats |= metrics.get("formats", {})
        if not results:
            return
        keys = dict.fromkeys(key for values in overrides.values() for key in values)
        swept_keys = [key for key in keys if len({values.get(key) for values in overrides.values()}) > 1]
        names = [*dict.fromkeys(name for values in results.values() for name in values if name != "score"), "score"]
        table = [["job", *swept_keys, *names]]
        with open_csv(sweep_dir / "sweep.csv", table[0]) as write_row:
            for job in sorted(results, key=lambda job: -results[job]["score"]):
                labels = [job, *(overrides[job].get(key, "") for key in swept_keys)]
                means = {name: _get_mean(results[job].get(name)) for name in names}
                write_row([*labels, *means.values()])
                table.append([*labels, *(format_cell(x, formats.get(name, PERCENT)) for name, x in means.items())])
        print_text(f"\n{format_table(table)}\n\nThe best score comes first. The table is in {sweep_dir / 'sweep.csv'}")


def _get_mean(value: Any) -> float | None:
    """Return `value`, or its mean if it is a cross-validation's statistics over folds."""
    return value["mean"] if isinstance(value, dict) else value
