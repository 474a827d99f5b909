"""A detector of format version 2, written out key by key. It must load like this in every later release."""

import torch
import torch.nn.functional as F

import sppcls
from sppcls.models.backbones.base import Features
from sppcls.models.sppnet import build_backbone
from sppcls.tasks.detection.inference import DetectorInference
from sppcls.tasks.detection.proposal_method import DetectionInputs

SPEC = {
    "family": "paper",
    "name": "zf",
    "classes": ("cat",),
    "levels": (2,),
    "pool": "max",
    "bins": "adaptive",
    "norm": "batch",
    "hidden": (8,),
    "dropout": 0.0,
    "bit_depth": None,
    "scales": (224,),
    "context": (1,),
    "layer_norm": True,
    "density": 0,
    "scoring": "svm",
    "regressor": "head",
    "nms": 0.4,
    "max_detections": 100,
    "category_ids": (1,),
}
LAYERS = {"hidden.0.0": (8, 1280), "hidden.0.1": (8,), "classifier": (2, 8), "offsets": (4, 8), "svms": (1, 8)}


def test_a_version_2_checkpoint_gives_the_reference_detections(tmp_path):
    torch.manual_seed(0)
    state = {f"backbone.{name}": x for name, x in build_backbone("paper", "zf").state_dict().items()}  # as in version 1
    state |= {"mean": torch.zeros(3, 1, 1), "std": torch.ones(3, 1, 1)}
    state |= {"map_mean": torch.rand(256, 1, 1), "map_std": torch.rand(256, 1, 1) + 0.5}
    for name, shape in LAYERS.items():
        state |= {f"{name}.weight": torch.randn(shape) / 2, f"{name}.bias": torch.rand(shape[0])}
    checkpoint = {"format_version": 2, "spec": SPEC, "state_dict": state, "trained_on": torch.tensor([7])}
    torch.save(checkpoint, tmp_path / "v2.ckpt")

    def get_parameters(name):
        return state[f"{name}.weight"], state[f"{name}.bias"]

    feature_map = torch.randn(1, 256, 13, 13).bfloat16()
    x = ((feature_map - state["map_mean"]) / state["map_std"]).bfloat16().float()
    roi, context_roi = x[..., 4:8, 4:8], x[..., 2:10, 2:10]  # location j is centered on pixel 16·j + 20
    x = torch.cat([F.adaptive_max_pool2d(roi, 2).flatten(), context_roi.amax(dim=(0, 2, 3))])
    x = F.layer_norm(F.linear(x, *get_parameters("hidden.0.0")), (8,), *get_parameters("hidden.0.1")).relu()
    shift, log_scale = F.linear(x, *get_parameters("offsets")).split(2)
    center, half_size = 108.5 + 64 * 0.1 * shift, 32 * (0.2 * log_scale).exp()
    scores = {
        "softmax": F.linear(x, *get_parameters("classifier")).softmax(0)[:1],
        "svm": (2 * F.linear(x, *get_parameters("svms"))).sigmoid(),
    }
    for scoring, expected in scores.items():
        inference = DetectorInference(sppcls.load(tmp_path / "v2.ckpt").network, "32-true", scoring)
        inputs = DetectionInputs(
            (224, 224), {224: Features(feature_map, None, None)}.get, torch.tensor([[75.0, 75, 140, 140]])
        )
        detections, _ = inference.detect(inputs)
        torch.testing.assert_close(detections.scores, expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(
            detections.boxes[0], torch.cat([center - half_size, center + half_size]), atol=1e-2, rtol=0
        )
