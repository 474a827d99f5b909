import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sppcls
from sppcls.data.training_fingerprint import TrainingSetFingerprint
from sppcls.errors import UserError
from sppcls.models import checkpoint
from sppcls.models.backbones.paper import PaperBackbone, WithinChannelLRN
from sppcls.models.sppnet import ClassifierSpec, SPPNet, build_backbone, get_default_levels, measure_map_shapes
from sppcls.ops.projection import FeatureAxis, project_boxes

# The feature map sizes after each layer that changes them, for inputs of 224 and 180.
MAP_SIZES = {
    "zf": ([110, 55, 26, 13], [88, 44, 20, 10]),
    "alexnet": ([55, 27, 13], [44, 21, 10]),
    "convnet": ([55, 27, 13], [44, 21, 10]),
    "overfeat5": ([109, 36, 18], [87, 29, 14]),
    "overfeat7": ([109, 36, 18], [87, 29, 14]),
}


@pytest.mark.parametrize("norm", ["batch", "lrn"])
@pytest.mark.parametrize("name", MAP_SIZES)
def test_feature_map_sizes_match_the_paper(name, norm):
    layers = PaperBackbone(name, norm).layers.requires_grad_(False)
    for size, expected in zip((224, 180), MAP_SIZES[name], strict=True):
        x, map_sizes = torch.zeros(1, 3, size, size), []
        for layer in layers:
            x = layer(x)
            map_sizes.append(x.shape[2])
        assert list(dict.fromkeys(map_sizes)) == expected


def test_layer_order_depends_on_the_norm():
    def get_first_layer_names(name, norm):
        return [name for name, _ in PaperBackbone(name, norm).layers.named_children()][:4]

    assert get_first_layer_names("zf", "batch") == ["conv1", "pool1", "norm1", "relu1"]
    assert get_first_layer_names("zf", "lrn") == ["conv1", "relu1", "norm1", "pool1"]
    assert get_first_layer_names("overfeat5", "lrn") == ["conv1", "relu1", "pool1", "norm1"]


def test_zf5_has_the_papers_parameters():
    with torch.device("meta"):
        network = SPPNet(ClassifierSpec("paper", "zf", ("c",) * 1000, (1, 2, 3, 6), norm="lrn", hidden=(4096, 4096)))
    layers = [
        (3 * 49, 96),
        (96 * 25, 256),
        (256 * 9, 384),
        (384 * 9, 384),
        (384 * 9, 256),
        (12800, 4096),
        (4096, 4096),
        (4096, 1000),
    ]
    assert sum(p.numel() for p in network.parameters()) == sum((inputs + 1) * outputs for inputs, outputs in layers)


def test_lrn_is_within_channel():
    x = 200 * torch.rand(1, 2, 4, 5)
    padded, actual = F.pad(x, (1, 1, 1, 1)), WithinChannelLRN()(x)
    for c, i, j in np.ndindex(2, 4, 5):
        mean_square = padded[0, c, i : i + 3, j : j + 3].square().sum() / 9
        torch.testing.assert_close(actual[0, c, i, j], x[0, c, i, j] * (1 + 5e-5 * mean_square) ** -0.75)


@pytest.mark.parametrize("name", MAP_SIZES)
def test_feature_locations_are_at_the_measured_centers_of_their_receptive_fields(name):
    backbone = PaperBackbone(name, "batch").eval()
    for (
        layer_name,
        layer,
    ) in backbone.layers.named_children():  # so that every pixel of the receptive field has a gradient
        if isinstance(layer, nn.Conv2d):
            nn.init.constant_(layer.weight, 0.01)
        if isinstance(layer, nn.MaxPool2d):
            setattr(
                backbone.layers, layer_name, nn.AvgPool2d(layer.kernel_size, layer.stride, ceil_mode=layer.ceil_mode)
            )
    image = torch.ones(1, 3, 64, 320, requires_grad=True)
    feature_maps = backbone(image)
    axis = backbone.get_axis(320, feature_maps.shape[3])
    for location in (9, 12):
        (gradient,) = torch.autograd.grad(feature_maps[0, 0, 1, location], image, retain_graph=True)
        field = gradient.sum(dim=(0, 1, 2)).nonzero()
        assert (field.min() + field.max()) / 2 == axis.stride * location + axis.offset


def test_an_roi_projects_to_the_locations_centered_in_it_or_else_the_nearest():
    axis = FeatureAxis(13, stride=16, offset=20)
    for start, end in [(0, 224), (21, 100), (20, 101), (37, 50), (0, 5), (220, 224)]:
        inside = [j for j in range(13) if start <= 16 * j + 20 < end]
        inside = inside or [min(range(13), key=lambda j: abs(16 * j + 20.5 - (start + end) / 2))]
        assert project_boxes(torch.tensor([[start, start, end, end]]), axis, axis).tolist() == [
            [inside[0]] * 2 + [inside[-1] + 1] * 2
        ]


@pytest.mark.parametrize(
    ("name", "map_shapes"),
    [
        ("resnet18", [(7, 7), (6, 6), (8, 11)]),
        ("convnext_atto", [(7, 7), (5, 5), (8, 10)]),
        ("efficientnet_b0", [(7, 7), (6, 6), (8, 11)]),
        ("mobilenetv3_small_050", [(7, 7), (6, 6), (8, 11)]),
        ("mambaout_femto", [(7, 7), (6, 6), (8, 11)]),
        ("vit_tiny_patch16_224", [(14, 14), (12, 12), (16, 22)]),
        ("vit_small_patch14_reg4_dinov2", [(16, 16), (13, 13), (19, 25)]),
    ],
)
def test_timm_backbones_accept_any_size_use_every_parameter_and_round_trip(name, map_shapes, tmp_path):
    backbone = build_backbone("timm", name)
    assert measure_map_shapes(backbone, [(224, 224), (180, 180), (256, 341)]) == map_shapes
    network = SPPNet(
        ClassifierSpec("timm", name, ("a", "b"), get_default_levels(map_shapes[0][0]), normalise_features=True),
        backbone,
    )
    assert network.mean.flatten().tolist() == pytest.approx(backbone.model.pretrained_cfg["mean"])
    images = torch.rand(2, 3, 70, 90)
    network(images).sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
    checkpoint.write(checkpoint.pack(network, TrainingSetFingerprint.from_parts()), tmp_path / "x.ckpt")
    torch.testing.assert_close(sppcls.load(tmp_path / "x.ckpt")(images), network.eval()(images))


@pytest.mark.parametrize(
    ("family", "name", "blocks"),
    [("paper", "zf", 5), ("timm", "test_resnet", 7), ("timm", "test_convnext", 5), ("timm", "test_vit", 6)],
)
def test_a_backbone_split_at_any_depth_gives_the_same_features(family, name, blocks):
    backbone, images = build_backbone(family, name).eval(), torch.rand(2, 3, 70, 100)
    assert len(backbone.blocks) == blocks
    backbone.register_feature_hooks((1, 3))
    expected = backbone.forward_frozen(images)
    torch.testing.assert_close(expected.maps, backbone(images))
    for depth in range(len(backbone.blocks) + 1):
        torch.testing.assert_close(backbone.forward_trainable(backbone.forward_frozen(images, depth), depth), expected)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return (open, (str(self.path), "w"))


def test_loading_never_runs_code_and_rejects_invalid_files(tmp_path):
    path = tmp_path / "x.ckpt"
    spec = {"family": "timm", "name": "hf-hub:someone/model", "classes": ("a",), "levels": (1,)}
    for content, message in [
        ({"format_version": 1, "spec": Payload(tmp_path / "ran")}, "not an sppcls checkpoint"),
        ({"state_dict": {}}, "not an sppcls checkpoint"),
        ({"format_version": 5, "spec": {}}, "format version 5.*Upgrade"),
        ({"format_version": 1, "spec": spec}, "not a timm model"),
    ]:
        torch.save(content, path)
        with pytest.raises(UserError, match=message):
            sppcls.load(path)
    for corrupt_bytes in (b"", path.read_bytes()[:200], pickle.dumps(Payload(tmp_path / "ran"))):
        path.write_bytes(corrupt_bytes)
        with pytest.raises(UserError, match="damaged"):
            sppcls.load(path)
    assert not (tmp_path / "ran").exists()
