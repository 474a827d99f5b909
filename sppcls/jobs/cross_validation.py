"""K-fold cross-validation: `data.folds` without `data.fold` runs a command once per fold."""

from collections.abc import Callable
from typing import Any

from sppcls.jobs.job_context import configure_sweep_job, start_job
from sppcls.reporting.statistics import compute_mean_std
from sppcls.reporting.terminal import format_cell, format_mean_std, format_table
from sppcls.runtime.atomic import write_json
from sppcls.runtime.console import print_text


def cross_validate(config: Any, run: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """Call `run` on each fold of `config`. Return the folds' `headlines` and `score`, and their means."""
    fold_names, resumes = list(map(str, range(config.data.folds))), getattr(config, "resume", False)
    with start_job(config, ["metrics.json", *fold_names], resumes=resumes) as job:
        runs = [
            run(configure_sweep_job(config, job.output_dir / name).replace(data=config.data.replace(fold=int(name))))
            for name in fold_names
        ]
        folds = [{"images": x["data"]["images"], **x["headlines"], "score": x["score"]} for x in runs]
        formats = runs[0]["formats"]
        columns = {name: compute_mean_std([fold[name] for fold in folds]) for name in formats}
        summary = {
            "classes": runs[0]["classes"],
            "folds": folds,
            "headlines": {name: columns[name] for name in runs[0]["headlines"]},
            "score": columns["score"]["mean"],
            "formats": formats,
        }
        write_json(job.output_dir / "metrics.json", summary)
        rows = [
            ["fold", *formats],
            *([str(i), *(format_cell(fold[name], formats[name]) for name in formats)] for i, fold in enumerate(folds)),
            ["mean", *map(format_mean_std, columns.values(), formats.values())],
        ]
        print_text(f"\n{format_table(rows)}\n\nResults are in {job.output_dir}")
        return summary
