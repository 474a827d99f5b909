"""The registry of tasks. It imports none of them, so any layer may look one up.

A task owns its network, targets, loss, metrics, predictions, report and exporter: see `base.Task`.
"""

from pkgutil import resolve_name
from typing import Any

from sppcls.errors import UserError, format_truncated_list

TASKS = {
    "single_label": "sppcls.tasks.classification.single_label:SingleLabelTask",
    "multi_label": "sppcls.tasks.classification.multi_label:MultiLabelTask",
    "boxes": "sppcls.tasks.detection.task:DetectionTask",
}


def get_task_type(name: str) -> Any:
    """Return the subclass of `base.Task` that is registered under `name`."""
    if name not in TASKS:
        raise UserError(f"There is no task {name}. The tasks are {format_truncated_list(TASKS, 20)}.")
    return resolve_name(TASKS[name])
