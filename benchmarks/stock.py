"""The training baseline: ZF-5 with a pyramid, trained as in the tutorials of Lightning and torchvision.

It has sppcls's network, image sizes and batch size, the cheapest optimizer, one worker per core and,
on a GPU, pinned memory and channels-last. Worker startup is excluded from its time.
"""

import argparse
import json
import time

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from timm.data import create_loader
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.harness import ON_GPU
from sppcls.runtime.resources import get_cpu_count


def build_stage(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, padding: int = 1
) -> list[nn.Module]:
    pool = [nn.MaxPool2d(3, 2, ceil_mode=True)] if stride == 2 else []
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    return [convolution, *pool, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]


def pool_adaptive_pyramid(feature_maps: Tensor) -> Tensor:
    return torch.cat([F.adaptive_max_pool2d(feature_maps, level).flatten(1) for level in (1, 2, 3, 6)], dim=1)


class BaselineModule(pl.LightningModule):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self.options = options
        self.memory_format = torch.channels_last if options.channels_last else torch.contiguous_format
        stages = [(3, 96, 7, 2), (96, 256, 5, 2, 0), (256, 384), (384, 384), (384, 256)]
        layers = [layer for arguments in stages for layer in build_stage(*arguments)]
        self.features = nn.Sequential(*layers).to(memory_format=self.memory_format)
        width = options.hidden
        hidden = [nn.Linear(12800, width), nn.ReLU(), nn.Dropout(), nn.Linear(width, width), nn.ReLU(), nn.Dropout()]
        self.head = nn.Sequential(*hidden, nn.Linear(width, len(ImageFolder(options.data_root).classes)))
        self.epochs: list[dict[str, float]] = []

    def train_dataloader(self) -> DataLoader:
        options = self.options
        size = (224, 180)[(options.epochs - 1 - self.current_epoch) % 2]
        if options.timm_loader:
            return create_loader(
                ImageFolder(options.data_root), (3, size, size), options.batch_size, is_training=True,
                scale=(0.35, 1.0), color_jitter=None, num_workers=get_cpu_count(), pin_memory=ON_GPU,
                device=self.device,
            )  # fmt: skip
        transform_list = [
            transforms.RandomResizedCrop(size, scale=(0.35, 1.0)),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.5] * 3, [0.25] * 3),
        ]
        images = ImageFolder(options.data_root, transforms.Compose(transform_list))
        return DataLoader(images, options.batch_size, shuffle=True, num_workers=get_cpu_count(), pin_memory=ON_GPU)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        if batch_idx == 0:
            self.epochs.append({"images": 0, "seconds": -time.perf_counter()})
        images, labels = batch
        self.epochs[-1]["images"] += len(labels)
        feature_maps = self.features(images.contiguous(memory_format=self.memory_format))
        return F.cross_entropy(self.head(pool_adaptive_pyramid(feature_maps)), labels)

    def on_train_epoch_end(self) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.epochs[-1]["seconds"] += time.perf_counter()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9, fused=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root")
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--timm-loader", action="store_true")
    module = BaselineModule(parser.parse_args())
    pl.Trainer(
        devices=1,
        max_epochs=module.options.epochs,
        precision=module.options.precision,
        benchmark=True,
        reload_dataloaders_every_n_epochs=1,
        barebones=True,
    ).fit(module)
    print(json.dumps(module.epochs))
