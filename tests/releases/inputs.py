"""The data, backbones and arguments from which earlier releases wrote the stored files."""

import numpy as np
from PIL import Image
from timm.models import register_model
from timm.models.resnet import BasicBlock, ResNet
from timm.models.vision_transformer import VisionTransformer

from tests.detection.synthetic import write_voc

MODEL = ["model=timm", "model.name=narrow_resnet", "model.pretrained=false", "logger=csv"]
TRANSFORMER = ["model=pretrained", "model.name=narrow_vit", "model.pretrained=false", "recipe=top", "logger=csv"]
EXACT = ["trainer.accelerator=cpu", "trainer.precision=32"]
RUN = [*EXACT, "trainer.max_epochs=2", "resume=true"]
CLASSIFIER = ["train", *MODEL, *RUN, "sampler.sizes=[48,64]", "data.val_fraction=0.4", "recipe.optimizer=adamw"]
PROBE = ["probe", *MODEL, *EXACT, "short_side=64"]
DETECTOR = ["train-detector", *MODEL, *RUN, "scales=[128]", "model.hidden=[8]", "recipe.images=2"]


@register_model
def narrow_resnet(pretrained=False, num_classes=0, **options):
    """Small enough to keep its checkpoints in the repository."""
    if options.keys() & {"dynamic_img_size", "strict_img_size"}:
        raise TypeError
    model = ResNet(BasicBlock, (1, 1, 1, 1), num_classes, channels=(16, 8, 8, 16), stem_width=8, stem_type="deep")
    model.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.25,) * 3}
    return model


@register_model
def narrow_vit(pretrained=False, num_classes=0, **options):
    sizing = {key: value for key, value in options.items() if key.startswith("dynamic_")}
    model = VisionTransformer(32, 8, num_classes=num_classes, embed_dim=8, depth=4, num_heads=2, mlp_ratio=1, **sizing)
    model.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.25,) * 3}
    return model


# The writers use uncompressed formats, whose bytes no library version changes.


def save_blocks(path, channel, index):
    """Save random 8×8 blocks that are brighter in `channel`."""
    blocks = np.random.default_rng([channel, index]).integers(0, 160, (8, 10, 3), dtype=np.uint8)
    blocks[..., channel] += 90
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(blocks.repeat(8, axis=0).repeat(8, axis=1)).save(path)


def write_boxes(root):
    for file in sorted(write_voc(root, range(1, 9)).glob("JPEGImages/*")):
        Image.open(file).save(file.with_suffix(".ppm"))
        file.unlink()
    return root


def write_duplicates(root):
    """Each image comes in two formats."""
    for channel, name in enumerate(("red", "green")):
        for index in range(8):
            for suffix in ("bmp", "ppm"):
                save_blocks(root / name / f"{index}.{suffix}", channel, index)
    return root


def write_subdirectories(root):
    """Release 0.5.0 did not group by subdirectory, and excluded the image with a marked border and its original."""
    for channel, name in enumerate(("red", "green")):
        for index in range(24):
            save_blocks(root / name / f"{name}_video{index // 4}" / f"{index}.ppm", channel, index)
    marked = Image.open(root / "red/red_video0/1.ppm")
    marked.paste(0, (0, 20, 2, 40))
    marked.save(root / "green/green_video0/marked.ppm")
    return root


def write_multi_label_table(root):
    """Release 0.5.0 did not group by patient_id."""
    rows = ["image,patient_id,tags"]
    for index in range(48):
        save_blocks(root / f"{index}.ppm", index % 3, index)
        rows.append(f"{index}.ppm,p{index // 4},{('a', 'b', 'a;b')[index % 3]}")
    (root / "labels.csv").write_text("\n".join(rows))
    return root


# The directory of each stored run: the function that writes its data, and its command.
RUNS = {
    "0.3.0/classifier": (write_duplicates, CLASSIFIER),
    "0.3.0/probe": (write_duplicates, PROBE),
    "0.3.0/detector": (write_boxes, DETECTOR),
    "0.5.0/classifier": (write_subdirectories, CLASSIFIER),
    "0.5.0/pretrained": (write_multi_label_table, ["train", *TRANSFORMER, *RUN, "sampler.sizes=[32]"]),
    "0.5.0/probe": (write_duplicates, PROBE),
    "0.5.0/detector": (write_boxes, DETECTOR),  # with a proposal network of 8 channels, to keep the file small
}
