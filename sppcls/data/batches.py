"""The training loader: the sampler plans each batch, which is cropped from the image cache on the device."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sppcls.data.augment import Augmentation
from sppcls.data.sampler import MultiSizeSampler, PlannedBatch
from sppcls.data.split import Split
from sppcls.ops.crop import adjust_saturation, crop_batch
from sppcls.runtime.memory import get_device_budget
from sppcls.runtime.prefetch import prefetch_map
from sppcls.runtime.resources import get_cpu_count

log = logging.getLogger(__name__)


class TrainingLoader:
    """Loads augmented batches of `split` and its `targets` onto `device`, in the order that `sampler` plans."""

    def __init__(
        self,
        split: Split,
        targets: np.ndarray,
        sampler: MultiSizeSampler,
        augmentation: Augmentation,
        device: torch.device,
    ) -> None:
        self.split, self.sampler, self.augmentation, self.device = split, sampler, augmentation, device
        self.targets = targets
        is_raw = split.image_cache.form == "raw"
        # The whole image cache, if the device can address it. Otherwise each batch's images are copied to the device.
        self._resident_pixels = torch.from_numpy(split.image_cache.blob) if is_raw and device.type == "cpu" else None
        self._upload_pending = is_raw and device.type == "cuda"

    def iterate_epoch(self, epoch: int, start: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (N, 3, H, W) images in [0, 1] and their targets on the device, from batch index `start` of `epoch`."""
        steps = list(enumerate(self.sampler.plan_batches(epoch)))[start:]
        if self._upload_pending:
            yield from self._load_batches(epoch, steps[:1])
            steps = steps[1:]
            self._upload_cache_if_fits(self.sampler.get_size(epoch))
        yield from self._load_batches(epoch, steps)

    def _load_batches(self, epoch: int, steps: list[tuple[int, PlannedBatch]]) -> Iterator[tuple[Tensor, Tensor]]:
        def load(step: tuple[int, PlannedBatch]) -> list[Tensor]:
            return self._prepare_inputs(epoch, step[0], step[1].indices)

        worker_count = max(1, get_cpu_count() // self.sampler.world_size)
        is_resident = self._resident_pixels is not None
        inputs = map(load, steps) if is_resident else prefetch_map(load, steps, worker_count, worker_count + 1)
        for (_, batch), tensors in zip(steps, inputs, strict=True):
            # Only pinned memory may be released during an asynchronous copy.
            pixels, layout, boxes, colors, saturations, targets = (
                tensor.to(self.device, non_blocking=self.device.type == "cuda") for tensor in tensors
            )
            images = crop_batch(pixels, layout, boxes, colors, batch.shape)
            yield adjust_saturation(images, saturations) if self.augmentation.saturation else images, targets

    def _prepare_inputs(self, epoch: int, step: int, indices: np.ndarray) -> list[Tensor]:
        """Return the pixels, layout, boxes, colors, saturations and targets of the images at `indices`."""
        cache, rows, pin_memory = self.split.image_cache, self.split.rows[indices], self.device.type == "cuda"
        shapes, offsets = cache.records["shape"][rows].astype(np.int64), cache.records["offset"][rows]
        pixels = self._resident_pixels
        if pixels is None:
            lengths = 3 * shapes.prod(axis=1)
            offsets = lengths.cumsum() - lengths
            pixels = torch.empty(int(lengths.sum()), dtype=torch.uint8, pin_memory=pin_memory)
            np.concatenate([cache.read_cached(row).ravel() for row in rows], out=pixels.numpy())
        generator = np.random.default_rng([self.sampler.seed, epoch, step, self.sampler.rank, 1])
        arrays = (
            np.column_stack([offsets, shapes]),
            self.augmentation.sample_boxes(shapes, self.sampler.keeps_aspect, generator),
            self.augmentation.sample_colors(len(rows), generator),
            self.augmentation.sample_saturations(len(rows), generator),
            self.targets[indices],
        )
        tensors = map(torch.from_numpy, arrays)
        return [pixels, *(tensor.pin_memory() if pin_memory else tensor for tensor in tensors)]

    def _upload_cache_if_fits(self, image_size: int) -> None:
        """Copy the image cache to the GPU if it fits. The first step, at `image_size`, has measured the peak memory."""
        self._upload_pending = False
        blob = self.split.image_cache.blob
        step_bytes = torch.cuda.max_memory_reserved(self.device) * (max(self.sampler.sizes) / image_size) ** 2
        # Reserve the memory of one more step each for the CUDA graphs and for validation.
        if blob.nbytes < get_device_budget(self.device, reserved_bytes=int(2 * step_bytes)):
            self._resident_pixels = torch.from_numpy(blob).to(self.device)
        log.info(f"The image cache stays in {'host' if self._resident_pixels is None else 'GPU'} memory.")
