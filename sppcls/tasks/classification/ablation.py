"""The ablation of the paper's Tables 2 and 3, on the user's data."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, NonNegativeInt

from sppcls.config.resolve_auto import replace_settings
from sppcls.config.schema import NonEmptyList, WandbConfig
from sppcls.jobs.job_context import configure_sweep_job, start_job
from sppcls.reporting.statistics import compute_mean_std
from sppcls.reporting.terminal import VIEW_NAMES, format_mean_std, format_table
from sppcls.runtime.atomic import write_json, write_text
from sppcls.runtime.console import print_text
from sppcls.tasks import get_task_type
from sppcls.tasks.base import Metrics
from sppcls.tasks.classification.training import ClassifierRun, ClassifierRunConfig

VARIANTS = ("no-pyramid", "pyramid", "multi-size")


class AblationConfig(ClassifierRunConfig):
    cross_validates = False
    seeds: Annotated[NonEmptyList[NonNegativeInt], AfterValidator(lambda seeds: list(dict.fromkeys(seeds)))]


def run_ablation(config: AblationConfig) -> Metrics:
    """Train each of `VARIANTS` with each of `config.seeds`. Returns the mean and deviation by variant and view."""
    with start_job(config, ["metrics.json", "ablation.md", *VARIANTS], config.trainer, resumes=config.resume) as job:
        runs: dict[str, list[Metrics]] = {variant: [] for variant in VARIANTS}
        for seed in config.seeds:
            for variant in VARIANTS:
                runs[variant].append(ClassifierRun.train(_configure_variant(config, variant, seed, job.output_dir)))
        task_type = get_task_type(runs["pyramid"][0]["data"]["task"])
        key = task_type.headlines[0]
        results = {
            variant: {view: compute_mean_std([run["views"][view][key] for run in by_seed]) for view in config.views}
            for variant, by_seed in runs.items()
        }
        header = [f"{task_type.metrics[key].title}, %", *(VIEW_NAMES[view] for view in config.views)]
        rows = [[variant, *map(format_mean_std, views.values())] for variant, views in results.items()]
        lines = [f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows)]
        write_text(job.output_dir / "ablation.md", "".join(lines))
        write_json(job.output_dir / "metrics.json", {"seeds": config.seeds, key: results})
        caption = f"Mean ± standard deviation over seeds {config.seeds}. Results are in {job.output_dir}"
        print_text(f"\n{format_table([header, *rows])}\n\n{caption}")
        return results


def _configure_variant(config: AblationConfig, variant: str, seed: int, output_dir: Path) -> AblationConfig:
    settings: dict[str, object] = {"seed": seed}
    if variant != "multi-size":
        settings["sampler.sizes"] = [max(config.sampler.sizes)]
    if variant == "no-pyramid":
        settings["spp.levels"] = [6]
    if isinstance(config.logger, WandbConfig):
        settings["logger.group"] = f"{config.logger.group or output_dir.name}/{variant}"
        settings["logger.name"] = f"{variant}-{seed}"
    return replace_settings(configure_sweep_job(config, output_dir / variant / str(seed)), settings)
