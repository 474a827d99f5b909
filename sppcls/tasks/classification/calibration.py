"""Fitting a classifier's out-of-distribution (OOD) prototypes and its calibration, after training or a linear probe."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from sppcls.data.split import Split
from sppcls.data.splitting import draw_balanced_sample
from sppcls.inference import ood
from sppcls.models.sppnet import SPPNet

if TYPE_CHECKING:
    from sppcls.tasks.classification.linear_probe import FeatureExtractor


def draw_prototype_sample(split: Split, classes: list[str]) -> np.ndarray:
    """Return the indices of the images of `split` to fit prototypes on, balanced over `classes`."""
    return draw_balanced_sample(split, classes, ood.get_prototype_sample_size(len(split), len(classes)))


def fit_prototypes(extractor: "FeatureExtractor", pooled: Tensor) -> None:
    """Fit the prototypes of `extractor.network` to the (N, D) `pooled` features of training images."""
    network, pre_logits = extractor.network, extractor.extract_pre_logits(pooled)
    embeddings = network.compute_ood_embedding(pooled.to(network.device), pre_logits.to(network.device))
    network.prototypes.copy_(ood.find_prototypes(embeddings.cpu(), network.spec.prototypes))


def predict_uncalibrated[Result](network: SPPNet, predict: Callable[[], Result]) -> Result:
    """Return `predict()` while `network` has temperature 1, and its OOD margins are cosines to the prototypes."""
    calibration = network.calibration
    network.calibration = replace(calibration, temperature=1.0, familiar_from=0.0)
    try:
        return predict()
    finally:
        network.calibration = calibration


def set_calibration(network: SPPNet, cosines: np.ndarray | None, **fields: Any) -> None:
    """Set `fields` of the calibration of `network`, and its OOD threshold from the (N,) `cosines` of held-out images.

    `cosines` is None if the prototypes do not belong to the current weights.
    """
    ood_threshold = None if cosines is None else ood.compute_ood_threshold(cosines)
    network.calibration = replace(network.calibration, familiar_from=ood_threshold, **fields)
