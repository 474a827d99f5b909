"""Statistics of a metric over repeated runs."""

import statistics
from typing import Any


def compute_mean_std(values: list[float]) -> dict[str, Any]:
    """Return the `mean`, the sample `std` (None for one value) and, as `runs`, the `values` themselves."""
    return {
        "mean": statistics.mean(values),
        "std": statistics.stdev(values) if len(values) > 1 else None,
        "runs": values,
    }
