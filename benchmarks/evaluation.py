"""Full-image evaluation batched by shape, against an unbatched loop. Both start from decoded pixels."""

import torch

from benchmarks.harness import DEVICE, ON_GPU, BenchmarkContext, print_comparison, time_interleaved
from sppcls.data.builder import build_dataset
from sppcls.data.image_cache_builder import ImageCacheBuilder
from sppcls.data.options import DataOptions
from sppcls.data.split import Split
from sppcls.inference.evaluator import Evaluator
from sppcls.inference.views import ClassifierEnsemble
from sppcls.models import checkpoint as checkpoints
from sppcls.models.sppnet import SPPNet
from sppcls.runtime.distributed import DistributedContext
from sppcls.runtime.hardware import autocast, keep_freed_memory


def load_network(context: BenchmarkContext) -> SPPNet:
    """Load the network as the commands do: with requires_grad, so that autocast caches the cast weights.

    The baselines benefit from that too.
    """
    return checkpoints.restore(checkpoints.read(context.get_checkpoint())).to(DEVICE)


def load_validation_split(context: BenchmarkContext, images_per_class: int | None) -> Split:
    """Return the first `images_per_class` validation images of each class, or all if that is None."""
    options = DataOptions((context.make_subset(val=images_per_class) if images_per_class else context.data) / "val")
    return build_dataset(options, ImageCacheBuilder(context.scratch / "cache", 256), "pool").train


def run(context: BenchmarkContext) -> None:
    keep_freed_memory()
    network, split = load_network(context), load_validation_split(context, None if ON_GPU else 30)

    def predict_unbatched() -> None:
        with torch.no_grad(), autocast("auto", DEVICE):
            for row in split.rows:
                image = torch.from_numpy(split.image_cache.read_full(row, 256)).to(DEVICE)
                network(image.permute(2, 0, 1)[None] / 255).topk(5)

    durations = time_interleaved(
        lambda: Evaluator(ClassifierEnsemble([network]), split, ["full"], DistributedContext()).predict_top_k(),
        predict_unbatched,
        repeat_count=2,
    )
    print_comparison(f"{len(split):,} full images", *(len(split) / seconds for seconds in durations), unit="images/s")
