from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from sppcls import MultiSizeSampler
from sppcls.data.augment import Augmentation


class ZeroDataset(torch.utils.data.Dataset):
    def __getitem__(self, key):
        return torch.zeros(key[1])


@pytest.mark.parametrize("workers", [0, 1])
def test_sizes_alternate_in_a_dataloader_with_and_without_persistent_workers(workers):
    loader = DataLoader(
        ZeroDataset(), batch_sampler=MultiSizeSampler(8, 4), num_workers=workers, persistent_workers=workers > 0
    )
    assert [{batch.shape for batch in loader} for _ in range(3)] == [{(4, side, side)} for side in (180, 224, 180)]


def test_set_epoch_fixes_the_epoch_also_through_the_sampler_attribute():
    sampler = MultiSizeSampler(20, 4)
    sampler.sampler.set_epoch(3)
    assert list(sampler) == list(sampler) != list(MultiSizeSampler(20, 4))
    assert next(iter(sampler))[0][1] == (224, 224)


@given(st.integers(1, 30), st.permutations([160, 180, 224]))
def test_the_last_planned_epoch_has_the_largest_size(epochs, sizes):
    sampler = MultiSizeSampler(8, 4, sizes, epochs=epochs)
    assert sampler.get_size(epochs - 1) == 224
    assert sorted(sampler.get_size(epochs + i) for i in range(3)) == [160, 180, 224]


def test_the_random_schedule_covers_its_range():
    sampler = MultiSizeSampler(8, 4, schedule="random")
    assert {sampler.get_size(epoch) for epoch in range(600)} == set(range(180, 225))


@given(
    st.integers(8, 200), st.integers(2, 40), st.integers(1, 4), st.booleans(), st.sampled_from(["alternate", "random"])
)
def test_ranks_share_every_image_once_in_equally_many_batches_of_one_size(
    images, batch_size, ranks, keep_aspect, schedule
):
    aspects = np.exp(np.random.default_rng(images).normal(0, 0.2, images)) if keep_aspect else None
    samplers = [
        MultiSizeSampler(images, batch_size, schedule=schedule, aspects=aspects, rank=rank, world_size=ranks)
        for rank in range(ranks)
    ]
    rank_batches = [list(sampler) for sampler in samplers]
    assert {len(own_batches) for own_batches in rank_batches} == {len(samplers[0])}
    batches = [batch for own_batches in rank_batches for batch in own_batches]
    assert sorted(index for batch in batches for index, _ in batch) == list(range(images))
    assert samplers[0].count_batch_shapes(range(1)) == Counter((len(batch), *batch[0][1]) for batch in batches)
    assert all(0 < len(batch) <= batch_size and len({shape for _, shape in batch}) == 1 for batch in batches)
    for index, (height, width) in (item for batch in batches for item in batch):
        assert height * width == pytest.approx(samplers[0].get_size(0) ** 2, rel=0.01)
        assert width / height == pytest.approx(aspects[index] if keep_aspect else 1, rel=0.13)


@given(st.integers(1, 2000), st.integers(1, 2000), st.booleans(), st.sampled_from(["random", "corners"]))
def test_crops_stay_inside_the_image_and_keep_their_form(height, width, keep_aspect, crop):
    augmentation = Augmentation(crop, area=(0.35, 1.0), stretch=1.33, flip=True)
    x1, y1, x2, y2 = augmentation.sample_boxes(
        np.array([[height, width]] * 200), keep_aspect, np.random.default_rng(0)
    ).T
    assert min(x1.min(), x2.min(), y1.min()) >= -1e-3
    assert max(x1.max(), x2.max()) <= width + 1e-3 and y2.max() <= height + 1e-3
    assert 0.3 < (x1 > x2).mean() < 0.7 and (y1 < y2).all()
    stretch = abs(x2 - x1) / (y2 - y1) / (width / height if keep_aspect else 1)
    assert (abs(np.log(stretch)) < np.log(1.34)).all()


def test_crops_of_a_long_image_reach_both_ends():
    boxes = Augmentation(area=(0.35, 1.0)).sample_boxes(np.array([[100, 400]] * 500), False, np.random.default_rng(0))
    assert boxes[:, 0].min() < 5 and boxes[:, 2].max() > 395


def test_the_papers_crops_come_from_the_center_or_a_corner_of_the_whole_image():
    boxes = Augmentation("corners").sample_boxes(np.array([[256, 400]] * 100), False, np.random.default_rng(0))
    assert {tuple(box) for box in boxes.tolist()} == {
        (x, y, x + 224, y + 224) for x, y in [(88, 16), (0, 0), (176, 0), (0, 32), (176, 32)]
    }


def test_under_ddp_it_finds_its_rank_and_survives_lightnings_rebuilding(monkeypatch):
    # Imported here, because a DataLoader worker imports this module.
    from lightning_fabric.utilities.data import _replace_dunder_methods
    from pytorch_lightning.utilities.data import _update_dataloader

    with _replace_dunder_methods(DataLoader, "dataset"), _replace_dunder_methods(torch.utils.data.BatchSampler):
        loader = DataLoader(ZeroDataset(), batch_sampler=MultiSizeSampler(20, 4, sizes=[32]))
    for name, value in (("is_initialized", True), ("get_rank", 1), ("get_world_size", 2)):
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    rebuilt = _update_dataloader(loader, torch.utils.data.SequentialSampler(range(20))).batch_sampler
    assert list(rebuilt) == list(MultiSizeSampler(20, 4, sizes=[32], rank=1, world_size=2))
