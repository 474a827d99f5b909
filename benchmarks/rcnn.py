"""Detection time per image, against R-CNN, which warps each proposal and runs it through the same network."""

from functools import partial
from typing import cast

import numpy as np
from torch import Tensor
from torchvision.ops import roi_align

import sppcls
from benchmarks.harness import DEVICE, BenchmarkContext, print_comparison, time_interleaved
from sppcls.data.sources.directory import list_image_files
from sppcls.inference.predictor import InferenceOptions
from sppcls.runtime import hardware
from sppcls.tasks.detection.network import Detector
from sppcls.tasks.detection.predictor import DetectorPredictor

IMAGE_COUNT, WARPED_SIZE = 10, 224


def run(context: BenchmarkContext) -> None:
    if context.checkpoint is None:
        raise SystemExit("rcnn requires --checkpoint, the path of a detector.")
    hardware.keep_freed_memory()
    network = cast(Detector, sppcls.load(context.checkpoint, DEVICE).network)
    predictor = DetectorPredictor([network], InferenceOptions())
    files, proposal_counts, durations = list(list_image_files(context.data / "JPEGImages")), [], []
    for index, file in enumerate(files[:: len(files) // IMAGE_COUNT][:IMAGE_COUNT]):
        detect = partial(predictor.ensemble.members[0].detect, *predictor.read_input(file))
        image, boxes = sppcls.read_image(file).to(DEVICE)[None] / 255, detect()[1]
        if index == 0:
            run_rcnn_backbone(network, image, boxes[:256])
        baseline = partial(run_rcnn_backbone, network, image, boxes)
        durations.append(time_interleaved(detect, baseline, repeat_count=1, warm_up=False))
        proposal_counts.append(len(boxes))
    title = f"{network.spec.name}, {np.mean(proposal_counts):,.0f} proposals"
    print_comparison(title, *(1e3 * np.mean(durations, axis=0)), unit="ms")


def run_rcnn_backbone(network: Detector, image: Tensor, boxes: Tensor) -> None:
    """Run the backbone on the warped `boxes` of `image` in batches, without the head, NMS or proposal search."""
    with hardware.enter_inference_mode("auto", DEVICE):
        for batch in boxes.to(DEVICE).split(256 if DEVICE.type == "cuda" else 16):
            network.compute_feature_maps(roi_align(image, [batch], WARPED_SIZE, sampling_ratio=1, aligned=True))
