"""The report of a job, for any task. Titles, formats and directions of metrics come from the task."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from sppcls.models.sppnet import ModelSpec
from sppcls.reporting import html
from sppcls.reporting.terminal import PERCENT, VIEW_NAMES, format_table
from sppcls.runtime.console import escape_line
from sppcls.training.cross_fitting import estimate_best_epoch_score

if TYPE_CHECKING:
    from sppcls.tasks.base import Task


class Report:
    """Renders `metrics`, the content of metrics.json, for the terminal, report.html and loggers.

    The keys of `task.metrics` are read from each entry of `metrics["views"]`, or else from `metrics` itself.
    `spec` describes the evaluated model. A task may use this class as it is, or add details in a subclass.
    """

    template: ClassVar[str] = "page.html.jinja"

    def __init__(self, metrics: dict[str, Any], task: "Task", spec: ModelSpec) -> None:
        self.metrics, self.task, self.spec = metrics, task, spec

    @property
    def headline_keys(self) -> Sequence[str]:
        """The keys of the main metrics."""
        return getattr(self.task, "headlines", tuple(self.task.metrics))

    @property
    def view(self) -> str:
        """The view that the headline and the details describe."""
        views = self.get_views(self.metrics)
        return "full" if "full" in views else next(iter(views))

    def get_views(self, metrics: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Return `metrics` by view, with the cross-validated value of each metric that has tuned thresholds."""
        views = metrics.get("views", {"full": metrics} if self.task.monitor in metrics else {})
        return {view: values | metrics.get("cross_validated", {}).get(view, {}) for view, values in views.items()}

    def describe_metric(self, key: str, value: float, capitalize: bool = False) -> str:
        """Return the title of metric `key` and its formatted `value`. `capitalize` spares titles such as mAP."""
        title = self.task.metrics[key].title
        if capitalize and title.split()[0].islower():
            title = title[0].upper() + title[1:]
        return f"{title} {self.task.format_metric(key, value)}"

    def format_headline(self) -> list[str]:
        """Return the lines that lead the report, with `task.monitor` first."""
        values, monitor = self.get_views(self.metrics)[self.view], self.task.monitor
        return [f"{self.describe_metric(monitor, values[monitor], capitalize=True)}{self.describe_scope(values)}."]

    def describe_scope(self, values: dict[str, Any]) -> str:
        """Return the view and the images on which `values` were measured, with a leading space."""
        view = "" if self.view == "full" else f" ({VIEW_NAMES[self.view]})"
        if "splits" in self.metrics:
            return f"{view} as the mean of {len(self.metrics['splits'])} splits"
        return f"{view} on {values['images']:,} images" if "images" in values else view

    def format_worst_class(self, values: dict[str, Any], describe_support: Callable[[str], str]) -> list[str]:
        """Return a line on the worst class in `values`, if there is one. `describe_support(class_name)` ends it."""
        if not (worst_class := self.task.find_worst_class(values)):
            return []
        name, value = worst_class
        return [f"Worst class: {name}, with {self.task.class_metric_name} {value:.1%} {describe_support(name)}."]

    def build_table(self) -> list[list[str]]:
        """Return the main table: a header, and a row for each view of each evaluated split and for the baseline."""
        metrics, keys, views = self.metrics, self.headline_keys, self.get_views(self.metrics)
        rows = {VIEW_NAMES[view]: values for view, values in views.items()}
        if "majority_baseline" in metrics:
            rows["majority-class baseline"] = metrics["majority_baseline"]
        if best := self.get_earlier_best():
            title = f"best.ckpt (epoch {best['epoch'] + 1})"
            rows |= {f"{title}, {VIEW_NAMES[view]}": x for view, x in self.get_views(best).items()}
        rows |= {f"test, {VIEW_NAMES[view]}": x for view, x in self.get_views(metrics.get("test", {})).items()}
        return [
            [self.describe_table(), *(self.task.metrics[key].title for key in keys)],
            *([name, *(self.task.format_metric(k, x[k]) if k in x else "" for k in keys)] for name, x in rows.items()),
        ]

    def describe_table(self) -> str:
        """Return the header of the table's first column."""
        image_count = self.get_views(self.metrics)[self.view].get("images")
        return f"{image_count:,} images" if image_count else ""

    def get_earlier_best(self) -> dict[str, Any] | None:
        """Return the metrics of best.ckpt, unless it has the last epoch's weights."""
        best = self.metrics.get("best")
        return best if best and best["epoch"] != self.metrics["epochs"][-1]["epoch"] else None

    def list_remarks(self) -> list[str]:
        """Return the sentences that follow the table."""
        lines = []
        if (estimate := self.estimate_early_stopping_score()) is not None:
            metric = self.task.metrics[self.task.monitor]
            value = self.task.format_metric(self.task.monitor, estimate if metric.higher_is_better else -estimate)
            lines.append(
                "With early stopping, these images select both the best epoch and the last. "
                f"The best epoch's cross-fitted {metric.title} (score) is {value}."
            )
        for key, title in (("skipped", "Excluded files"), ("dropped", "Dropped boxes")):
            if entries := self.metrics.get(key):
                lines.append(f"{title}, listed in metrics.json: {len(entries):,}.")
        return lines

    def render_text(self) -> str:
        """Return the headline, the table and the remarks, for the terminal."""
        headline, remarks = (map(escape_line, lines) for lines in (self.format_headline(), self.list_remarks()))
        return "\n".join(["", *headline, "", format_table(self.build_table()), "", *remarks])

    def get_headlines(self) -> dict[str, float]:
        """Return the main metrics of the last weights, as VIEW/KEY if there are views and else as KEY."""
        if "views" not in self.metrics:
            return {key: self.metrics[key] for key in self.headline_keys}
        return {
            f"{view}/{key}": x[key] for view, x in self.get_views(self.metrics).items() for key in self.headline_keys
        }

    def get_formats(self) -> dict[str, str]:
        """Return the format spec of each headline and of `score`, for tables over several jobs."""
        specs = {key: metric.format_spec for key, metric in self.task.metrics.items()}
        formats = {name: specs.get(name.rpartition("/")[2], PERCENT) for name in self.get_headlines()}
        return formats | {"score": specs[self.task.monitor]}

    def estimate_early_stopping_score(self) -> float | None:
        """Return the cross-fitted selection score of the best epoch if the run could stop early, else None."""
        return estimate_best_epoch_score(self.metrics.get("epochs", []))

    def compute_score(self) -> float:
        """Return the objective of a sweep: `task.monitor`, negated if lower is better.

        No image scores a model that it selected. A training run selects its default view on these images, so
        its score is that of the full image.
        """
        if (estimate := self.estimate_early_stopping_score()) is not None:
            return estimate
        views = self.get_views(self.metrics)
        view = "full" if "default_view" in self.metrics and "full" in views else self.view
        return self.task.get_selection_score(views[view])

    def get_summary(self) -> dict[str, float]:
        """Return the scalar metrics of the last weights, of best.ckpt and of the test split, by name in a logger."""
        return {
            f"{prefix}/{view}/{name}": value
            for prefix, metrics in self.get_evaluations().items()
            for view, values in self.get_views(metrics).items()
            for name, value in values.items()
            if isinstance(value, float)
        }

    def get_evaluations(self) -> dict[str, dict[str, Any]]:
        """Return the metrics of each evaluation that the job ran: "final", and possibly "best" and "test"."""
        return {"final": self.metrics} | {name: self.metrics[name] for name in ("best", "test") if name in self.metrics}

    def get_logged_metrics(self) -> dict[str, float]:
        """Return `get_summary()` and `score`, for a logger."""
        return self.get_summary() | {"score": self.compute_score()}

    def build_panels(self, with_images: bool) -> dict[str, Any]:
        """Return W&B's tables and charts by name. They include images and file names only if `with_images`."""
        import wandb

        keys, monitor = self.headline_keys, self.task.monitor
        rows = [[view, *(values[key] for key in keys)] for view, values in self.get_views(self.metrics).items()]
        title = f"{self.task.metrics[monitor].title} by view"
        return {"views": wandb.plot.bar(wandb.Table(["view", *keys], rows), "view", monitor, title=title)}

    def get_template_context(self) -> dict[str, Any]:
        """Return the additional variables of `template`."""
        return {}

    def get_validation_curves(self) -> dict[str, dict[str, dict[int, float]]]:
        """Return the validation metrics to plot, by chart title, line name and epoch."""
        metric, series = self.task.metrics[self.task.monitor], dict[str, dict[int, float]]()
        scale, unit = (100, ", %") if metric.format_spec.endswith("%") else (1, "")
        for record in self.metrics.get("epochs", []):
            for view, values in record.get("views", {}).items():
                series.setdefault(VIEW_NAMES[view], {})[record["epoch"]] = scale * values[self.task.monitor]
        return {f"Validation {metric.title}{unit}": series}

    def render_html(self) -> str:
        """Return report.html, with charts of the training loss and the validation metrics."""
        epochs = self.metrics.get("epochs", [])
        curves = {"Loss": {"training": {x["epoch"]: x["loss"] for x in epochs}}} | self.get_validation_curves()
        return html.render(
            self.template,
            title=self.spec.name,
            report=self,
            metrics=self.metrics,
            spec=self.spec,
            charts=[html.build_chart(title, series, epochs) for title, series in curves.items() if epochs and series],
            **self.get_template_context(),
        )

    def write_details(self, output_dir: Path) -> None:
        """Write any files other than metrics.json and report.html to `output_dir`."""
