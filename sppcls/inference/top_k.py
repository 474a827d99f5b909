"""A classifier's top-k predictions, from which its metrics are computed."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from sppcls.errors import UserError


class TopKPredictions(NamedTuple):
    """The k highest-scoring class indices of each image, in descending order of score."""

    classes: np.ndarray  # (N, k)
    scores: np.ndarray  # (N, k)
    ood_margin: np.ndarray  # (N,): negative for an out-of-distribution image

    @classmethod
    def from_tensor(cls, top_k: Tensor) -> "TopKPredictions":
        """Convert `top_k` (N, 3, k), from `ClassificationTask.select_top_k`. Synchronizes with the device."""
        classes, scores, ood_margin = top_k.cpu().numpy().transpose(1, 0, 2)
        if not np.isfinite(scores).all():
            raise UserError("The network's outputs are NaN: its training has diverged. Lower recipe.lr.")
        return cls(classes.astype(np.int64), scores, ood_margin[:, 0])

    def select_rows(self, rows: np.ndarray | slice) -> "TopKPredictions":
        """Return the predictions at `rows`: indices, a mask or a slice."""
        return TopKPredictions(*(part[rows] for part in self))
