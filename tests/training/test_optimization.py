import copy

import pytest
import timm.optim
import torch
from omegaconf import OmegaConf
from torch import nn

from sppcls.training import optimizers
from sppcls.training.recipe import Recipe
from tests.helpers import CHECKOUT


def make_recipe(**changes):
    return Recipe(**{**OmegaConf.load(CHECKOUT / "conf/recipe/fast.yaml").recipe, **changes})


def test_muon_and_adamw_take_the_steps_of_timm_and_torch():
    torch.manual_seed(0)
    layers = [nn.Conv2d(6, 8, 3), nn.Linear(5, 12), nn.Conv2d(6, 8, 3).to(memory_format=torch.channels_last)]
    model = nn.Sequential(*layers)
    reference, initial = copy.deepcopy(model), copy.deepcopy(model)
    groups = [{"params": [x.weight for x in model], "momentum": 0.9}, {"params": [x.bias for x in model]}]
    optimizer_under_test = optimizers.MuonAdamW(groups, lr=0.02, weight_decay=0.05)
    settings = {"nesterov": True, "ns_steps": 4, "ns_coefficients": "original", "adjust_lr_fn": None}
    muon = timm.optim.Muon([x.weight for x in reference], 0.02, 0.05, 0.9, **settings)
    adamw = torch.optim.AdamW([x.bias for x in reference], lr=0.02, weight_decay=0.05)
    for _ in range(3):
        for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
            actual.grad = torch.randn_like(actual) * torch.randn(()).exp()
            expected.grad = actual.grad.clone()
        for optimizer in (optimizer_under_test, muon, adamw):
            optimizer.step()
    for actual, expected, first in zip(model, reference, initial, strict=True):
        assert (actual.weight - expected.weight).norm() < 0.05 * (
            expected.weight - first.weight
        ).norm()  # timm's is bfloat16
        torch.testing.assert_close(actual.bias, expected.bias)


def test_the_linear_schedule_warms_up_and_decays():
    assert [make_recipe().compute_lr_factor(x, []) for x in (0.05, 0.1, 0.55, 1)] == pytest.approx([0.5, 1, 0.5, 0])


def test_plateaus_divide_the_learning_rate_by_ten_at_most_twice():
    paper, scores = make_recipe(schedule="plateau", warmup=0, patience=2), [1, 2, 2, 1, 3, 3, 4, 4, 4, 4, 4, 4]
    factors = [paper.compute_lr_factor(0.5, scores[:count]) for count in range(1, 13)]
    assert factors == pytest.approx([1] * 3 + [0.1] * 5 + [0.01] * 4)


def test_the_batch_size_depends_on_the_image_count_unless_it_is_global():
    assert [make_recipe().get_batch_size(images, 1, 1) for images in (32, 800, 10**6)] == [8, 50, 128]
    assert make_recipe(batch_is_global=True).get_batch_size(10**6, 4, 2) == 16


@pytest.mark.parametrize("in_bf16", [False, True])
@pytest.mark.parametrize("shape", [(2, 64, 576), (1, 300, 20), (1, 32, 32)])
def test_orthogonalization_applies_the_polynomial_to_the_singular_values(shape, in_bf16, monkeypatch):
    monkeypatch.setattr(optimizers, "has_bf16", lambda _: in_bf16)
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape, dtype=torch.float64), full_matrices=False)
    values = torch.logspace(0, -5, min(shape[1:]), dtype=torch.float64)  # as uneven as a gradient's
    actual, values = optimizers.orthogonalize((1e-3 * left * values @ right).float()), values / values.norm()
    for _ in range(4):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    expected = left * values @ right
    assert (actual - expected).norm() < (0.1 if in_bf16 else 0.002) * expected.norm()
