"""A checkpoint of format version 1, built key by key. Every later release must compute the same logits from it."""

import torch
import torch.nn.functional as F

import sppcls

SPEC = {
    "family": "paper",
    "name": "zf",
    "classes": ("cat", "dog"),
    "levels": (1, 2),
    "pool": "max",
    "bins": "adaptive",
    "norm": "batch",
    "hidden": (8,),
    "dropout": 0.5,
    "normalise_features": True,
    "multi_label": False,
    "crop_size": 224,
    "short_side": 256,
    "bit_depth": None,
}
CONVOLUTIONS = [(96, 3, 7, 2, 1), (256, 96, 5, 2, 0), (384, 256, 3, 1, 1), (384, 384, 3, 1, 1), (256, 384, 3, 1, 1)]


def test_format_version_1_gives_the_reference_logits(tmp_path):
    torch.manual_seed(0)
    images = torch.rand(2, 3, 70, 100)
    state = {"mean": torch.rand(3, 1, 1), "std": torch.rand(3, 1, 1) + 0.5}
    x = (images - state["mean"]) / state["std"]
    for index, (out_channels, in_channels, kernel, stride, padding) in enumerate(CONVOLUTIONS, start=1):
        weight = state[f"backbone.layers.conv{index}.weight"] = (
            torch.randn(out_channels, in_channels, kernel, kernel) / 30
        )
        norm = {name: torch.rand(out_channels) + 0.1 for name in ("running_mean", "running_var", "weight", "bias")}
        for name, tensor in {**norm, "num_batches_tracked": torch.tensor(1)}.items():
            state[f"backbone.layers.norm{index}.{name}"] = tensor
        x = F.conv2d(x, weight, None, stride, padding)
        x = F.batch_norm(F.max_pool2d(x, 3, 2, ceil_mode=True) if index < 3 else x, **norm).relu()
    for name, shape in (("hidden.0.0", (8, 1280)), ("classifier", (2, 8))):
        state |= {f"{name}.weight": torch.randn(shape), f"{name}.bias": torch.randn(shape[0])}
    x = torch.cat([F.adaptive_max_pool2d(x, level).flatten(1) for level in (1, 2)], dim=1)
    x = 20 * F.normalize(F.linear(x, state["hidden.0.0.weight"], state["hidden.0.0.bias"]).relu())
    checkpoint = {"format_version": 1, "spec": SPEC, "state_dict": state, "trained_on": torch.tensor([7])}
    torch.save(checkpoint, tmp_path / "v1.ckpt")
    expected = F.linear(x, state["classifier.weight"], state["classifier.bias"])
    torch.testing.assert_close(sppcls.load(tmp_path / "v1.ckpt")(images), expected, atol=1e-3, rtol=0)
