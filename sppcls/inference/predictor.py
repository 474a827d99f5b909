"""The predictor interface, which runs the checkpoints of any task on new images and on a split."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from torch import Tensor

from sppcls.data.decoding.decoder import UnreadableImage, decode
from sppcls.data.decoding.image_input import ImageInput, expand_inputs, get_input_path
from sppcls.data.decoding.pixel_range import PixelRange
from sppcls.data.decoding.resize import Shape, get_full_shape, resize
from sppcls.data.split import Split
from sppcls.errors import UserError, format_truncated_list
from sppcls.inference.views import View
from sppcls.models.sppnet import SPPBase, check_accepts_full_images, check_same_fields
from sppcls.runtime.distributed import DistributedContext
from sppcls.runtime.prefetch import prefetch_map
from sppcls.runtime.resources import get_cpu_count

if TYPE_CHECKING:
    from sppcls.reporting.report import Report
    from sppcls.tasks.base import Metrics, Prediction, Task

IMAGE_DIRECTORY = "pictures"  # in the output directory, for heat maps and drawn boxes


@dataclass(frozen=True)
class InferenceOptions:
    """The keys of conf/checkpoints.yaml and conf/predict.yaml. Each task supports some of those in `TASK_SPECIFIC`."""

    precision: str = "auto"
    top_k: int = 5
    view: View | None = None
    min_score: float | None = None
    short_side: int | None = None
    explain: bool = False
    scales: Sequence[int] | None = None
    scoring: Literal["softmax", "svm"] | None = None
    regression: bool = True
    draw: bool = False

    TASK_SPECIFIC: ClassVar = ("short_side", "explain", "scales", "scoring", "regression", "draw")

    @classmethod
    def from_config(cls, config: object, precision: str) -> "InferenceOptions":
        """Return the options that `config` has, with the resolved `precision`."""
        values: dict[str, Any] = {x.name: getattr(config, x.name) for x in fields(cls) if hasattr(config, x.name)}
        return replace(cls(**values), precision=precision)


class Predictor(ABC):
    """Runs `networks`, which are in eval mode and on one device, as an ensemble. One instance serves many calls."""

    supported_options: ClassVar[tuple[str, ...]]
    output_files: ClassVar[tuple[str, ...]] = ()  # that `open_predictions` writes
    task: "Task"
    chunk_size: int  # images for each call of `predict_chunk`
    short_side: int | None = None  # at which `evaluate` needs its images cached; None if it reads the files

    def __init__(self, networks: Sequence[SPPBase], options: InferenceOptions) -> None:
        check_same_fields([network.spec for network in networks], "task", "classes", "pixel_range")
        for name in options.TASK_SPECIFIC:
            if name not in self.supported_options and getattr(options, name) != getattr(InferenceOptions, name):
                raise UserError(
                    f"{name} does not apply to {networks[0].task.description}, which takes "
                    f"{format_truncated_list(self.supported_options)}."
                )
        for network in networks if options.short_side or options.scales else ():
            check_accepts_full_images(network.backbone, options.short_side or min(options.scales or ()))
        self.options, self.spec = options, networks[0].spec

    @abstractmethod
    def read_input(self, image: ImageInput) -> Any:
        """Decode `image` for `predict_chunk`. Runs on a worker thread, and raises UnreadableImage."""

    @abstractmethod
    def predict_chunk(self, inputs: list[Any]) -> list["Prediction"]:
        """Return a prediction for each of `inputs`, which come from `read_input`."""

    @abstractmethod
    def evaluate(
        self, split: Split, summary: "Metrics", views: Sequence[View], cache_dir: Path, distributed: DistributedContext
    ) -> "Report":
        """Score `split` under `views`, shared between the ranks. The report's metrics include the data's `summary`."""

    @abstractmethod
    @contextmanager
    def open_predictions(self, input_path: Path, output_dir: Path) -> Iterator[Iterator["Prediction"]]:
        """Yield the predictions for `input_path`. Consuming them writes the task's own files into `output_dir`."""

    def embed(self, images: ImageInput | Iterable[ImageInput]) -> Tensor:
        """Return the (N, D) pre-logits of the full `images`, on the CPU."""
        raise UserError(f"A model for {self.task.description} has no embedding of a whole image.")

    def compute_heat_map(self, image: ImageInput, label: str | None) -> np.ndarray:
        """Return the (H, W) heat map of `label`, or else of the top class, over the upright original `image`."""
        raise UserError(f"A model for {self.task.description} has no heat maps.")

    def predict(self, images: ImageInput | Iterable[ImageInput]) -> Iterator["Prediction"]:
        """Yield a prediction or an `error` for each of `images`, in order, with two chunks at most in memory."""

        def read(image: ImageInput) -> tuple[str | None, Any]:
            try:
                return get_input_path(image), self.read_input(image)
            except UnreadableImage as error:
                return get_input_path(image), error.reason

        for chunk in self.read_chunks(read, images):
            readable = [decoded for _, decoded in chunk if not isinstance(decoded, str)]
            predictions = iter(self.predict_chunk(readable) if readable else [])
            for path, decoded in chunk:
                yield {"path": path, **({"error": decoded} if isinstance(decoded, str) else next(predictions))}

    def read_chunks[T](
        self, read: Callable[[ImageInput], T], images: ImageInput | Iterable[ImageInput]
    ) -> Iterator[list[T]]:
        """Yield `read` of each of `images`, in lists of `chunk_size`, prefetched on the process's decoding threads."""
        ahead = max(self.chunk_size, get_cpu_count())
        stream = prefetch_map(read, expand_inputs(images), ahead=ahead, executor=get_decoding_executor(os.getpid()))
        while chunk := list(islice(stream, self.chunk_size)):
            yield chunk


@functools.cache
def get_decoding_executor(process_id: int) -> ThreadPoolExecutor:
    """Return the decoding threads of the process `process_id`. A forked process does not inherit its parent's."""
    return ThreadPoolExecutor(get_cpu_count())


def list_input_images(input_path: Path, output_dir: Path) -> Iterator[ImageInput]:
    """Yield the images under `input_path`, excluding those rendered into `output_dir`, which may be inside it."""
    rendered = output_dir / IMAGE_DIRECTORY
    return (
        image for image in expand_inputs(input_path) if not Path(get_input_path(image) or "").is_relative_to(rendered)
    )


def read_resized_images(
    image: ImageInput, short_sides: Iterable[int], pixel_range: PixelRange
) -> tuple[dict[int, np.ndarray], Shape]:
    """Return the whole `image`, (H, W, 3) uint8, at each of `short_sides` in pixels, and its original shape."""
    decoded = {size: decode(image, size, pixel_range) for size in short_sides}
    original = next(iter(decoded.values())).original
    return {size: resize(x.pixels, get_full_shape(original, size)) for size, x in decoded.items()}, original
