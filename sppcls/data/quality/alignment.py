"""Compares the images of two DCT spectra, invariant to orientation, small warps and exposure.

P is the number of pairs, and T of a spectrum's terms (see perceptual_hash.py).
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sppcls.data.quality.perceptual_hash import FREQUENCY, TERMS, compute_dct_basis

GRID = 24  # side in pixels of an image reconstructed from its spectrum
MAX_WARP = 0.15  # for each of the two images, in radians or half sides
ROTATION_STEP = math.radians(7)  # descriptors are also compared at plus and minus this angle
COARSE_TERM_COUNT = int((FREQUENCY <= 10).sum())  # the terms that are robust to a slight rotation or shift

_TRANSPOSED = torch.from_numpy((TERMS[:, None] == TERMS[:, ::-1]).all(2).argmax(1))
_FLIPS = torch.tensor((-1.0) ** (np.array([(0, 0), (0, 1), (1, 0), (1, 1)]) @ TERMS.T)).float()  # (4, T)
_COSINES = compute_dct_basis(GRID)
_BASIS = torch.tensor(_COSINES[TERMS[:, 0], :, None] * _COSINES[TERMS[:, 1], None, :]).flatten(1)
_TAPER = torch.tensor(np.exp(-((FREQUENCY / 16) ** 2)))  # against ringing
_PIXELS = (torch.arange(GRID) + 0.5) * 2 / GRID - 1
_Y, _X = torch.cartesian_prod(_PIXELS, _PIXELS).T
_COORDINATES = torch.stack([_X, _Y, torch.ones_like(_X)])  # (3, GRID²)
_RADIUS = torch.hypot(_X, _Y)
_BLUR = F.normalize(torch.exp(-(((_PIXELS[:, None] - _PIXELS) * 3) ** 2)), p=1)


class AlignmentResult(NamedTuple):
    """The residual between two aligned images, in units of their local contrast. Each field is (P,)."""

    error: Tensor  # root mean square
    peak: Tensor
    median: Tensor
    warp: Tensor  # the relative rotation, shear or zoom: in radians, or as a fraction of the size


def compute_descriptors(spectra: Tensor) -> Tensor:
    """Return (N, COARSE_TERM_COUNT) unit vectors of (N, T) `spectra`, whose dot products are correlations."""
    return F.normalize(spectra[:, :COARSE_TERM_COUNT] * _TAPER[:COARSE_TERM_COUNT])


def compute_invariants(descriptors: Tensor) -> Tensor:
    """Return unit vectors of `descriptors` that flips and rotations preserve: each ring's harmonics."""
    rings = [(radius, order) for radius in np.linspace(0.1, 0.85, 6) for order in range(round(2 + 9 * radius))]
    angle = torch.atan2(_Y, _X)
    harmonics = [torch.polar(torch.exp(-(((_RADIUS - radius) / 0.12) ** 2)), order * angle) for radius, order in rings]
    basis = _BASIS[:COARSE_TERM_COUNT].to(torch.complex64) @ F.normalize(torch.stack(harmonics)).T
    return F.normalize(torch.hypot(descriptors @ basis.real, descriptors @ basis.imag))


def correlate(descriptors: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """Return the best correlation of (N, D) `descriptors` with (N, K, D) `others`, and its orientation: (N, K) each."""
    rotated = F.normalize(descriptors @ _build_rotation_matrices(), dim=2).transpose(0, 1)
    best, orientation = (others @ list_orientations(rotated).flatten(1, 2).mT).max(2)
    return best, orientation % 8


def list_orientations(spectra: Tensor) -> Tensor:
    """Return (..., 8, terms): (..., terms) `spectra` or descriptors under each flip and 90° rotation."""
    terms = spectra.shape[-1]
    both = torch.stack([spectra, spectra[..., _TRANSPOSED[:terms]]], -2)
    return (both[..., None, :] * _FLIPS[:, :terms]).flatten(-3, -2)


def render_spectra(spectra: Tensor) -> Tensor:
    """Return the blurred zero-mean (..., GRID²) images of (..., T) `spectra`."""
    return (spectra * _TAPER / torch.from_numpy(FREQUENCY)) @ _BASIS


def align(first: Tensor, second: Tensor, steps: int) -> AlignmentResult:
    """Fit an affine warp and a cubic tone curve between the (P, T) spectra `first` and `second`.

    It takes `steps` Lucas–Kanade iterations. Each image is warped halfway, so their order does not matter.
    """
    images = F.normalize(render_spectra(torch.stack([first, second], 1)), dim=2) * GRID  # (P, 2, GRID²)
    warp, weights = torch.zeros(len(first), 2, 3), torch.ones(1)
    for step in range(steps):
        shift = warp @ _COORDINATES
        coordinates = torch.stack([_COORDINATES[:2] + shift, _COORDINATES[:2] - shift], 1)  # (P, image, x and y, GRID²)
        warped = _sample(images.flatten(0, 1), coordinates.flatten(0, 1)).view_as(images) if step else images
        mean = warped.mean(1, keepdim=True)
        dy, dx = torch.gradient(mean.unflatten(2, (GRID, GRID)), spacing=2 / GRID, dim=(2, 3))
        jacobian = [dx.flatten(2) * _COORDINATES, dy.flatten(2) * _COORDINATES]
        rows = torch.cat([*jacobian, mean, mean**2, mean**3, warped.diff(dim=1)], 1)  # (P, 10, GRID²)
        # Shading is removed, since it is strong and similar in unrelated images.
        rows -= (_BLUR @ rows.unflatten(2, (GRID, GRID)) @ _BLUR.T).flatten(2)
        overlap = ((1 - coordinates.abs().amax((1, 2))) * GRID / 2 + 0.5).clamp(0, 1)
        rows *= (overlap * (5 - 4 * _RADIUS).clamp(0, 1))[:, None]  # corners may still hold some fill
        regressors, difference = rows[:, :-1], rows[:, -1:]
        gram = ((regressors * weights) @ rows.mT).double()
        solution = torch.linalg.solve(gram[..., :-1] + 0.1 * torch.eye(9), gram[..., -1]).float()
        warp = (warp + solution[:, :6].view_as(warp) / 2).clamp(-MAX_WARP, MAX_WARP)
        residual = (difference - solution[:, None] @ regressors).abs()
        if step:  # Geman and McClure's weights, so that the warp follows the scene and not a part that differs
            weights = (1 + (residual / (3 * residual.mean(2, keepdim=True) + 1e-6)) ** 2) ** -2
    residual = residual[:, 0] * GRID / regressors[:, 6].norm(dim=1, keepdim=True)
    warp_size = 2 * warp[..., :2].abs().amax((1, 2))
    return AlignmentResult(residual.norm(dim=1) / GRID, residual.amax(1), residual.median(1).values, warp_size)


def _sample(images: Tensor, coordinates: Tensor) -> Tensor:
    """Sample (N, GRID²) `images` at (N, 2, GRID²) `coordinates`: x and y, from −1 to 1."""
    return F.grid_sample(images.view(-1, 1, GRID, GRID), coordinates.mT[:, None], "bicubic", "border", False).flatten(1)


@functools.cache
def _build_rotation_matrices() -> Tensor:
    """Return the (3, D, D) matrices that rotate a descriptor by 0 and by ±ROTATION_STEP."""
    basis = _BASIS[:COARSE_TERM_COUNT]
    matrices = [torch.eye(COARSE_TERM_COUNT)]
    for angle in (ROTATION_STEP, -ROTATION_STEP):
        rotation = torch.tensor([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        coordinates = (rotation @ _COORDINATES[:2]).expand(COARSE_TERM_COUNT, 2, -1)
        matrices.append(_sample(basis, coordinates) @ basis.T / GRID**2)
    return torch.stack(matrices)
