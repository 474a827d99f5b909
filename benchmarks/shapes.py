"""End-to-end throughput for other backbones, image sizes and batch sizes, against the model step alone."""

import timm
import torch
import torch.nn.functional as F

from benchmarks.harness import DEVICE, ON_GPU, BenchmarkContext, compute_throughput, print_comparison, time_interleaved
from sppcls.runtime import hardware

CASES = [
    ("resnet18", 224, 256, 32),
    ("resnet18", 96, 64, 64),
    ("convnext_atto", 160, 128, 32),
    ("vit_tiny_patch16_224", 224, 128, 16),
]


def run(context: BenchmarkContext) -> None:
    hardware.keep_freed_memory()  # the baseline uses the same allocator setting
    root = context.data if ON_GPU else context.make_subset(train=32, val=1)
    for name, size, gpu_batch_size, cpu_batch_size in CASES:
        batch_size = gpu_batch_size if ON_GPU else cpu_batch_size
        model = ["model=timm", f"model.name={name}", "model.pretrained=false", f"sampler.sizes=[{size}]"]
        arguments = [*model, f"data.root={root}", f"data.batch_size={batch_size}", "trainer.max_epochs=2"]
        arguments += ["trainer.limit_val_batches=0"] if ON_GPU else []
        baseline = measure_step_throughput(name, size, batch_size)
        for optimizer in ("muon", "sgd"):  # the default, and the baseline's optimizer
            ours = compute_throughput(context.train(*arguments, f"recipe.optimizer={optimizer}")["epochs"], 1)
            print_comparison(f"{name}, {size} px, batch {batch_size}, {optimizer}", ours, baseline, unit="images/s")


def measure_step_throughput(name: str, size: int, batch_size: int) -> float:
    """Return the images per second of SGD steps of the timm model `name` on one batch that is on the device."""
    torch.backends.cudnn.benchmark = True
    model = timm.create_model(name, num_classes=10).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
    images = torch.rand(batch_size, 3, size, size).to(DEVICE, memory_format=torch.channels_last)
    labels, step_count = torch.zeros(batch_size, dtype=torch.long, device=DEVICE), 20 if ON_GPU else 2

    def run_steps() -> None:
        for _ in range(step_count):
            with hardware.autocast("auto", DEVICE):
                loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return step_count * batch_size / time_interleaved(run_steps, repeat_count=3)[0]
