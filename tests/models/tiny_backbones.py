"""timm backbones with few layers. The time of exports and of the simulated GPU grows with the operation count."""

from timm.models import register_model
from timm.models.resnet import BasicBlock, ResNet, downsample_conv
from timm.models.vision_transformer import VisionTransformer
from torch import nn

NORMALIZATION = {"mean": (0.5,) * 3, "std": (0.5,) * 3}


@register_model
def shallow_resnet(pretrained=False, num_classes=0, **options):
    """A stem and one residual block with a projection shortcut: four convolutions with BatchNorm, at stride 16."""
    if options.keys() & {"dynamic_img_size", "strict_img_size"}:
        raise TypeError
    model = ResNet(BasicBlock, (1, 1, 1, 1), num_classes, channels=(32, 32, 32, 32))
    model.conv1, model.bn1 = nn.Conv2d(3, 16, 5, stride=4, padding=2, bias=False), nn.BatchNorm2d(16)
    model.layer2 = nn.Sequential(BasicBlock(16, 32, stride=2, downsample=downsample_conv(16, 32, 1, stride=2)))
    model.layer1, model.layer3, model.layer4 = (nn.Identity() for _ in range(3))
    model.pretrained_cfg = dict(NORMALIZATION)
    return model


@register_model
def shallow_vit(pretrained=False, num_classes=0, **options):
    """timm's test_vit with two blocks instead of six."""
    sizing = {key: value for key, value in options.items() if key.startswith("dynamic_")}
    model = VisionTransformer(
        160, 16, num_classes=num_classes, embed_dim=64, depth=2, num_heads=2, mlp_ratio=3, **sizing
    )
    model.pretrained_cfg = dict(NORMALIZATION)
    return model
