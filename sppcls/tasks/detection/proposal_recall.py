"""The fraction of ground-truth boxes that proposals cover."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from sppcls.ops.boxes import compute_max_iou
from sppcls.tasks.base import Metrics
from sppcls.tasks.detection.average_precision import MATCH_IOU, GroundTruth

MIN_RECALL = 0.9  # below this, the proposals limit a detector

# One image's proposal count, then the label of each object that is not difficult, and whether a proposal matches it.
ProposalMatches = tuple[int, np.ndarray, np.ndarray]


def match_proposals(proposals: Tensor, truth: GroundTruth) -> ProposalMatches:
    """Match one image's (R, 4) `proposals` with its ground `truth`, at MATCH_IOU."""
    ious, _ = compute_max_iou(truth.boxes[~truth.difficult], proposals)
    return len(proposals), truth.labels[~truth.difficult].numpy(), (ious >= MATCH_IOU).numpy()


def summarize_recall(matches: Sequence[ProposalMatches], classes: Sequence[str], density: int | None) -> Metrics:
    """Return the metrics of all images' `matches`. `recall` is the mean over `classes`; an RPN has no `density`."""
    counts, labels, is_matched = map(np.hstack, zip(*matches, strict=True))
    recalls = {classes[label]: float(is_matched[labels == label].mean()) for label in np.unique(labels)}
    recall = sum(recalls.values()) / max(1, len(recalls))
    return {"density": density, "per_image": float(counts.mean()), "recall": recall, "recall_by_class": recalls}
