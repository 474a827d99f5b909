"""Out-of-distribution (OOD) detection, by the cosine between an embedding and the nearest training prototype."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

FALSE_POSITIVE_RATE = 0.03  # the target on unseen in-distribution images
IMAGES_PER_PROTOTYPE = 4  # on average, so that a checkpoint stores means and no single image's features
KMEANS_ITERATIONS = 10


def get_prototype_sample_size(image_count: int, class_count: int) -> int:
    """Return how many of `image_count` training images, in `class_count` classes, the prototypes are fitted on."""
    return min(image_count, max(256, 8 * class_count), 4096)


def get_prototype_count(image_count: int, class_count: int) -> int:
    """Return the number of prototypes for `image_count` training images in `class_count` classes."""
    return max(1, get_prototype_sample_size(image_count, class_count) // IMAGES_PER_PROTOTYPE)


def find_prototypes(embeddings: Tensor, count: int) -> Tensor:
    """Return `count` unit-length centroids (count, D) of `embeddings` (N, D), by spherical k-means."""
    points = F.normalize(embeddings)
    centroids = points[torch.linspace(0, len(points) - 1, count).long()]
    for _ in range(KMEANS_ITERATIONS):
        assignments = F.one_hot((points @ centroids.T).argmax(dim=1), count).float()
        centroids = F.normalize(assignments.T @ points + 1e-3 * centroids)  # an empty cluster keeps its centroid
    return centroids


def compute_ood_threshold(cosines: np.ndarray) -> float:
    """Return the OOD threshold for `cosines` (N,), of held-out images to their nearest prototypes.

    This is a conformal quantile: a new image is equally likely to fall into each of the N + 1 intervals between them.
    If N is too small for FALSE_POSITIVE_RATE, the threshold is the minimum less its distance to the median.
    """
    ordered = np.sort(cosines.astype(np.float64))
    flagged_count = int(FALSE_POSITIVE_RATE * (len(ordered) + 1))
    if flagged_count == 0:
        return float(2 * ordered[0] - np.median(ordered)) - 1e-3
    return float(ordered[flagged_count - 1 : flagged_count + 1].mean()) - 1e-5
