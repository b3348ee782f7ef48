"""Where to look for other modes, from a known one's centre and scales. For NumPy or JAX arrays."""

import math
from typing import Any

import numpy as np

from jaxmcmc.core.arrays import namespace

RADII, RAYS = 20, 12
FAR_WIDTHS, FAR_UNITS = 1000.0, 200.0
"""How far the rays go: in widths of the known mode, or else in units."""
VALLEY = 3.0
"""A dip in the log density that a chain would seldom cross."""
FEW_DIMENSIONS = 6
"""Up to here rays go along the axes too."""


def directions_of(scale: Any, generator: Any) -> Any:
    """Up and down the diagonal, and then at random. Every other one has the mode's proportions."""
    size = len(scale)
    directions = generator.normal(size=(RAYS, size))
    directions[:2] = [[1], [-1]]
    if size <= FEW_DIMENSIONS:
        directions = np.concatenate([directions, np.eye(size), -np.eye(size)])
    shaped = np.isin(np.arange(len(directions)), range(2, RAYS, 2))[:, None]
    return directions.astype(scale.dtype) * namespace(scale).where(shaped, scale, 1)


def radii_of(directions: Any, scale: Any, generator: Any) -> Any:
    """Shaped (ray, point), in geometric steps from just outside the mode."""
    xp = namespace(scale)
    width = 1 / xp.linalg.norm(directions / scale, axis=1, keepdims=True)
    near = (2 + math.sqrt(len(scale))) * width
    far = xp.maximum(FAR_WIDTHS * width, FAR_UNITS / abs(directions).max(axis=1, keepdims=True))
    shares = (np.arange(RADII) + generator.random((len(directions), 1))) / RADII
    return near * (far / near) ** shares.astype(scale.dtype)


def mirror_images(centre: Any, scale: Any, sizes: list[int]) -> Any:
    """With labels swapped; and with the signs of all, of one leaf or of one coordinate changed."""
    xp, size, leaf = namespace(centre), len(centre), np.repeat(np.arange(len(sizes)), sizes)
    single = xp.argsort(-abs(centre) / scale)[:, None] == np.arange(size)
    vectors = np.flatnonzero(np.greater(sizes, 1))
    flips = xp.concatenate([np.ones((1, size), bool), leaf == vectors[:, None], single])
    pieces = np.split(np.arange(size), np.cumsum(sizes)[:-1])
    swaps = [
        np.concatenate([piece[::-1] if len(piece) == length else piece for piece in pieces])
        for length in sorted(set(sizes) - {0, 1})
    ]
    swapped = centre[np.array(swaps, np.int32).reshape(-1, size)]
    return xp.concatenate([swapped, xp.where(flips, -centre, centre)])
