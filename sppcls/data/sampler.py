"""The images and the shape of each batch, as a function of seed, epoch and rank."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch.distributed as dist
from torch.utils.data import BatchSampler

from sppcls.data.decoding.resize import MAX_ASPECT, Shape

SizeSchedule = Literal["alternate", "random", "grow"]

MAX_ASPECT_SPREAD = 1.25  # between the widest and the narrowest image that share a shape
GROWTH_FRACTION = 0.8  # of the epochs. The rest have the largest size


class PlannedBatch(NamedTuple):
    indices: np.ndarray
    shape: Shape


class MultiSizeSampler(BatchSampler):
    """A batch sampler that changes the image size each epoch (section 2.3 of the paper).

    Each batch is a list of `(index, (height, width))`, which a DataLoader hands to the dataset's
    `__getitem__`. The size travels with the index, so persistent workers follow it too. Every
    image comes once an epoch, in batches of nearly equal length, at most `batch_size`. Each pass
    is a new epoch, until the caller takes over with `set_epoch`.

    Args:
        sizes: the image sizes to alternate between, or the bounds of the "random" and "grow" schedules.
        epochs: if given, the alternation is aligned so that the last epoch has the largest size. "grow" needs it.
        aspects: each image's width over its height. If given, images are batched by aspect ratio,
            in shapes with the area of the epoch's square.
        rank, world_size: this process and their number; by default, torch.distributed's. All get equally many batches.
        sampler: unused. Under DDP, Lightning rebuilds a batch sampler with one of its own.
    """

    def __init__(
        self,
        num_images: int,
        batch_size: int,
        sizes: Sequence[int] = (180, 224),
        *,
        schedule: SizeSchedule = "alternate",
        epochs: int | None = None,
        aspects: Sequence[float] | np.ndarray | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        sampler: object = None,
    ) -> None:
        if batch_size < 1 or len(sizes) == 0 or min(sizes) < 1:
            raise ValueError(f"batch_size and sizes must be positive; got {batch_size} and {sizes}")
        if schedule not in get_args(SizeSchedule) or (schedule == "grow" and epochs is None):
            raise ValueError(f"schedule must be 'alternate', 'random' or, with epochs, 'grow'; got {schedule!r}")
        if not 0 <= (rank or 0) < (1 if world_size is None else world_size) <= num_images:
            raise ValueError(f"need rank < world_size ≤ num_images; got {rank}, {world_size} and {num_images}")
        if aspects is not None and len(aspects) != num_images:
            raise ValueError(f"aspects has {len(aspects)} entries for {num_images} images")
        self.sizes, self.schedule = tuple(sizes), schedule
        self.seed, self.batch_size = seed, batch_size
        self._fixed_rank = None if world_size is None else (rank or 0, world_size)
        self.sampler = self  # type: ignore[assignment]  # Lightning calls `set_epoch` on this, never on a batch sampler
        self.keeps_aspect = aspects is not None
        self._growth_epochs = math.floor(GROWTH_FRACTION * (epochs or 0))
        self._phase = 0 if epochs is None else self.sizes.index(max(sizes)) - (epochs - 1)
        self._groups = group_by_aspect(np.ones(num_images) if aspects is None else np.asarray(aspects))
        self.epoch = 0
        self._advances = True

    @property
    def rank(self) -> int:
        return self._get_rank_and_world_size()[0]

    @property
    def world_size(self) -> int:
        return self._get_rank_and_world_size()[1]

    def _get_rank_and_world_size(self) -> tuple[int, int]:
        """Queried at each use, since a sampler may be created before the process group."""
        is_distributed = dist.is_available() and dist.is_initialized()
        return self._fixed_rank or ((dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1))

    @property
    def _batch_counts(self) -> list[int]:
        return _count_batches([len(members) for members, _ in self._groups], self.batch_size, self.world_size)

    def set_epoch(self, epoch: int) -> None:
        """Select `epoch` for the following passes, which then no longer advance it."""
        self.epoch, self._advances = epoch, False

    def get_size(self, epoch: int) -> int:
        """Return the image size of `epoch`, in pixels."""
        if self.schedule == "random":
            generator = np.random.default_rng([self.seed, epoch, 1])
            return int(generator.integers(min(self.sizes), max(self.sizes), endpoint=True))
        if self.schedule == "grow" and epoch < self._growth_epochs:
            return min(self.sizes) + (max(self.sizes) - min(self.sizes)) * epoch // self._growth_epochs
        if self.schedule == "grow":
            return max(self.sizes)
        return self.sizes[(epoch + self._phase) % len(self.sizes)]

    def get_shapes(self, size: int) -> list[Shape]:
        """Return the (height, width) of each aspect-ratio group in an epoch of `size`."""
        return [(round(size / math.sqrt(aspect)), round(size * math.sqrt(aspect))) for _, aspect in self._groups]

    def count_batch_shapes(self, epochs: range) -> Counter[tuple[int, int, int]]:
        """Return how often each (batch size, height, width) occurs in `epochs`, over all ranks."""
        shape_counts: Counter[tuple[int, int, int]] = Counter()
        for size, epoch_count in Counter(map(self.get_size, epochs)).items():
            for (members, _), count, shape in zip(self._groups, self._batch_counts, self.get_shapes(size), strict=True):
                length, remainder = divmod(len(members), count)
                shape_counts[length, *shape] += epoch_count * (count - remainder)
                shape_counts[length + 1, *shape] += epoch_count * remainder
        return +shape_counts

    def plan_batches(self, epoch: int) -> list[PlannedBatch]:
        """Return this rank's batches in `epoch`."""
        generator = np.random.default_rng([self.seed, epoch])
        groups = zip(self._groups, self._batch_counts, self.get_shapes(self.get_size(epoch)), strict=True)
        batches = [
            PlannedBatch(indices, shape)
            for (members, _), count, shape in groups
            for indices in np.array_split(generator.permutation(members), count)
        ]
        order = generator.permutation(len(batches))
        return [batches[i] for i in order[self.rank :: self.world_size][: len(self)]]

    def __len__(self) -> int:
        return sum(self._batch_counts) // self.world_size

    def __iter__(self) -> Iterator[list[tuple[int, Shape]]]:  # type: ignore[override]
        batches = self.plan_batches(self.epoch)
        self.epoch += self._advances
        for indices, shape in batches:
            yield [(index, shape) for index in indices.tolist()]


def group_by_aspect(aspects: np.ndarray) -> list[tuple[np.ndarray, float]]:
    """Return the indices of each group of similar (N,) `aspects`, with the group's aspect ratio."""
    order = aspects.argsort(kind="stable")
    ordered = aspects[order].clip(1 / MAX_ASPECT, MAX_ASPECT)
    groups, start = [], 0
    while start < len(order):
        stop = int(ordered.searchsorted(ordered[start] * MAX_ASPECT_SPREAD, side="right"))
        groups.append((order[start:stop], math.sqrt(ordered[start] * ordered[stop - 1])))
        start = stop
    return groups


def _count_batches(lengths: list[int], batch_size: int, world_size: int) -> list[int]:
    """Return the batch count of each group of `lengths`, increased until `world_size` divides the sum."""
    counts = [math.ceil(length / batch_size) for length in lengths]
    while sum(counts) % world_size and sum(counts) < sum(lengths):
        counts[max(range(len(counts)), key=lambda group: lengths[group] / counts[group])] += 1
    return counts
