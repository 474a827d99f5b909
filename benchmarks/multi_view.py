"""96 views and two full images pooled from feature maps, against a forward pass for each of the 96 crops."""

import time

import numpy as np
import torch

from benchmarks.evaluation import load_network, load_validation_split
from benchmarks.harness import DEVICE, BenchmarkContext, print_comparison
from sppcls.inference.evaluator import chunk_by_shape, load_chunks
from sppcls.inference.views import (
    CENTER_AND_ENDS,
    GRID_3X3,
    MultiViewInference,
    ResizedImages,
    get_chunk_size,
    get_square_rois,
)
from sppcls.runtime.hardware import keep_freed_memory


def run(context: BenchmarkContext) -> None:
    keep_freed_memory()
    inference, split = MultiViewInference(load_network(context)), load_validation_split(context, 50)
    short_sides, labels = inference.get_short_sides("multi_view"), inference.network.task.get_targets(split)

    def predict_from_crops(images: list[ResizedImages]) -> torch.Tensor:
        crops = [
            image[size][y1:y2, x1:x2]
            for image in images
            for size in short_sides
            for x1, y1, x2, y2 in get_square_rois(
                image[size].shape[:2], 224, CENTER_AND_ENDS if size == 224 else GRID_3X3
            )
        ]
        return inference.compute_scores([inference.build_batches(crops, len(images), mirror=True)]).probabilities

    methods = [
        lambda images: inference.compute_scores(inference.prepare_batches(images, "multi_view")).probabilities,
        predict_from_crops,
    ]
    seconds, correct_counts = np.zeros(2), np.zeros(2)
    chunks = chunk_by_shape(split, get_chunk_size(["multi_view"], DEVICE))
    with inference.enter_inference_mode():  # as in `Evaluator.predict_top_k`
        for chunk, images in zip(chunks, list(load_chunks(split, chunks, short_sides, None)), strict=True):
            for i, method in enumerate(methods):
                start = time.perf_counter()
                correct_counts[i] += (method(images).argmax(dim=1).cpu().numpy() == labels[chunk]).sum()
                seconds[i] += time.perf_counter() - start
    accuracies = f"top-1 {correct_counts[0] / len(split):.1%} against {correct_counts[1] / len(split):.1%}"
    print_comparison(f"{len(split)} images, {accuracies}", *(len(split) / seconds), unit="images/s")
