"""Rendering report.html: a self-contained page with no scripts and no network requests."""

import base64
import functools
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

CHART_WIDTH, CHART_HEIGHT = 440, 170  # SVG units


def render(template: str, **context: Any) -> str:
    """Return the file `template` of templates/, rendered with the variables in `context`."""
    return _get_environment().get_template(template).render(**context)


@functools.cache
def _get_environment() -> Environment:
    environment = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    environment.filters["uri"] = _encode_data_uri
    environment.filters["percent"] = lambda x: "–" if x is None else f"{x:.1%}"
    environment.globals.update(width=CHART_WIDTH, height=CHART_HEIGHT)
    return environment


def build_chart(title: str, series: Mapping[str, Mapping[int, float]], epochs: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the SVG geometry of line chart `title`. `series` has values by name and epoch; `epochs` are records."""
    values = [value for line in series.values() for value in line.values()]
    low, high = min(values), max(max(values), min(values) + 1e-3)
    step = CHART_WIDTH / len(epochs)

    def to_y(value: float) -> float:
        return round(CHART_HEIGHT * (0.95 - 0.9 * (value - low) / (high - low)), 1)

    return {
        "title": title,
        "step": step,
        "max_size": max(record["size"] for record in epochs),
        "ticks": [(to_y(value), f"{value:.3g}") for value in np.linspace(low, high, 4)],
        "lines": {
            name: [(round((epoch + 0.5) * step, 1), to_y(value), value) for epoch, value in line.items()]
            for name, line in series.items()
        },
    }


def _encode_data_uri(image: Image.Image, image_format: str = "jpeg") -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
