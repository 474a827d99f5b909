"""The paper's Tables 9 and 12, for a small CNN on a fixed subset of VOC 2007."""

import sys
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import cast, get_args
from unittest.mock import patch

import sppcls
from benchmarks.harness import DEVICE, BenchmarkContext, run_process
from sppcls.config.schema import get_default_cache_dir
from sppcls.data.builder import build_dataset
from sppcls.data.image_cache_builder import ImageCacheBuilder
from sppcls.data.options import DataOptions
from sppcls.data.split import Split
from sppcls.runtime.hardware import keep_freed_memory, resolve_precision
from sppcls.tasks.detection.average_precision import Detections
from sppcls.tasks.detection.feature_dataset import DetectionFeatureDataset
from sppcls.tasks.detection.inference import DetectorEnsemble, DetectorInference
from sppcls.tasks.detection.network import Detector, Scoring
from sppcls.tasks.detection.selective_search import roi_pooling

IMAGE_COUNT = 500
FIRST_BACKBONE, SECOND_BACKBONE = "resnet18.a1_in1k", "resnet18.tv_in1k"
# The paper fine-tunes ImageNet's fc layers at a low rate. These are trained from scratch on a tenth of its data.
HEAD_OVERRIDES = ["model.hidden=[512,512]", "recipe.optimizer=adamw", "recipe.lr=2e-4", "recipe.min_steps=1500"]
RECIPE = ["recipe=paper", "proposals.density=0", *HEAD_OVERRIDES]

DetectionsByVariant = dict[tuple[Scoring, bool], list[Detections]]  # by scoring, and whether boxes are regressed


def run(context: BenchmarkContext) -> None:
    keep_freed_memory()
    options = DataOptions(make_voc_subset(context, IMAGE_COUNT))
    cache = ImageCacheBuilder(get_default_cache_dir(), 64, "files")
    single_scale, second = (train_detector(context, name, "scales=[688]") for name in (FIRST_BACKBONE, SECOND_BACKBONE))
    multi_scale = train_detector(context, FIRST_BACKBONE)
    classes, pixel_range = single_scale.classes, single_scale.spec.pixel_range
    test = build_dataset(options, cache, "score", boxes=True, classes=classes, mapping=pixel_range).scored
    targets = single_scale.task.get_targets(test)

    def print_row(title: str, detections: list[Detections]) -> None:
        metrics, _ = single_scale.task.compute_metrics(detections, targets)
        print(f"  {title:<70} {100 * metrics['map']:.1f} mAP", flush=True)

    best = []
    for network in (multi_scale, single_scale, second):
        variants = detect_all_variants(network, test)
        for (scoring, regression), detections in variants.items():
            title = f"{network.spec.name}, scales {network.spec.scales}, {scoring}{', regression' * regression}"
            print_row(title, detections)
        best.append(variants["svm", True])
    ensemble = DetectorEnsemble([DetectorInference(single_scale), DetectorInference(second)])
    print_row("both at one scale, combined", [ensemble.combine(pair) for pair in zip(*best[1:], strict=True)])


def detect_all_variants(network: Detector, test: Split) -> DetectionsByVariant:
    """Return the detections for each scoring, without and with box regression. Pooling and fc layers run once."""
    network.embed = lru_cache(1)(network.embed)
    dataset = DetectionFeatureDataset(network, test, resolve_precision("auto", DEVICE), get_default_cache_dir())
    detections: DetectionsByVariant = {variant: [] for variant in product(get_args(Scoring), (False, True))}
    with patch.object(roi_pooling, "pool_boxes", lru_cache(1)(roi_pooling.pool_boxes)):
        for inputs in map(dataset.get_inputs, range(len(dataset))):  # the LRU caches compare tensors by identity
            for (scoring, regression), images in detections.items():
                images.append(DetectorInference(network, "auto", scoring, regression).detect(inputs)[0])
    return detections


def make_voc_subset(context: BenchmarkContext, test_image_count: int) -> Path:
    """Return a VOC directory with the first IMAGE_COUNT trainval images and `test_image_count` test images."""
    root = context.make_directory()
    (root / "ImageSets/Main").mkdir(parents=True)
    for directory in ("Annotations", "JPEGImages"):
        (root / directory).symlink_to(context.data / directory)
    for split, count in (("trainval", IMAGE_COUNT), ("test", test_image_count)):
        list_file = f"ImageSets/Main/{split}.txt"
        (root / list_file).write_text("\n".join((context.data / list_file).read_text().split()[:count]))
    return root


def train_detector(context: BenchmarkContext, name: str, *overrides: str) -> Detector:
    directory, root = (
        context.make_directory(),
        make_voc_subset(context, test_image_count=5),
    )  # `run` evaluates the full subset
    arguments = [*RECIPE, f"model.name={name}", f"data.root={root}", f"output_dir={directory}", *overrides]
    run_process([sys.executable, "-m", "sppcls", "train-detector", *arguments])
    return cast(Detector, sppcls.load(directory / "last.ckpt", DEVICE).network)
