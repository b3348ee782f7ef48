"""Where to send scouts: where the density, along rays and at mirror images, hints at a mode."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmcmc.hmc.warmup.settings import SETTINGS
from jaxmcmc.modes.rays import RAYS, VALLEY, directions_of, mirror_images, radii_of

type Reader = Callable[[np.ndarray], np.ndarray]
"""The log density at rows of unconstrained coordinates; -inf where it is not finite."""

MOST_POINTS = 512
"""In one reading of the density. With the scouts, they add about a tenth to a short run."""

_SCOUTS, _LIKELY_SCOUTS = 2, 6
"""From the highest peaks; the second counts those as high as a mode that matters."""
_SLOW_FALL = 0.7
"""Of the curvature near the mode. Less than that far out suggests a wider mode."""
_MANY_DIMENSIONS, _MISFIT = 12, 0.1
"""With more, a curved ridge shows false valleys. So unless the mode is nearly normal, only a mirror
image that is about as high is followed up."""
_STRETCHES = np.array([[0, 3, 5], [12, 15, 17]])
"""The points of a ray that show whether it is a parabola."""
_ASYMMETRY = 0.01
"""The share of a fall in the log density by which its mirror image may differ."""


def find_leads(
    read: Reader, centre: np.ndarray, scale: np.ndarray, sizes: list[int], generator: Any
) -> tuple[np.ndarray, bool]:
    """Also whether the density is rugged."""
    size, (rays, radii) = len(centre), _rays(centre, scale, generator)
    mirrors = distant_images(centre, scale, sizes)[: (MOST_POINTS - 1 - radii.size) // 2]
    top, along, mirrored, halfway = _read_all(read, centre, rays, mirrors, (centre + mirrors) / 2)
    mirrored = np.where(mirrored > halfway + VALLEY, mirrored, -np.inf)
    if size > _MANY_DIMENSIONS and not _is_nearly_normal(top - along, radii):
        images = mirrors[mirrored > top - SETTINGS.negligible]
        return _symmetric(read, centre, images, top)[:_LIKELY_SCOUTS], False

    peaks = np.where(along > np.minimum.accumulate(along, axis=1) + VALLEY, along, -np.inf)
    curvature = (top - along) / radii**2
    fall = np.where((curvature > 0) & (curvature[:, :1] > 0), curvature / curvature[:, :1], np.inf)
    places = np.concatenate([rays[np.arange(len(rays)), peaks.argmax(axis=1)], mirrors])
    heights = np.append(peaks.max(axis=1), mirrored)
    likely = np.sum(heights > top - SETTINGS.negligible - size)
    count = min(np.clip(likely, _SCOUTS, _LIKELY_SCOUTS), np.sum(heights > -np.inf))
    slowest = rays.reshape(-1, size)[[fall.argmin()] * int(fall.min() < _SLOW_FALL)]
    slopes = np.diff(along[RAYS:], prepend=top)
    rises = ((slopes[:, 1:] > 1) & (slopes[:, :-1] < 0)).sum(axis=1).reshape(2, -1).sum(axis=0)
    order = np.argsort(-heights)[:count]
    return np.concatenate([places[order], slowest]), any(rises > 1)


def is_curved(read: Reader, centre: np.ndarray, scale: np.ndarray, generator: Any) -> bool:
    """Whether valleys seen from there may be false."""
    if len(centre) <= _MANY_DIMENSIONS:
        return False
    rays, radii = _rays(centre, scale, generator)
    top, along = _read_all(read, centre, rays)
    return not _is_nearly_normal(top - along, radii)


def distant_images(centre: np.ndarray, scale: np.ndarray, sizes: list[int]) -> np.ndarray:
    """The mirror images that lie outside the mode."""
    images = mirror_images(centre, scale, sizes)
    return images[(abs(images - centre) > 4 * scale).any(axis=1)]


def _read_all(read: Reader, *points: np.ndarray) -> list[np.ndarray]:
    """In one reading. Each array has the coordinates along its last axis."""
    rows = [each.reshape(-1, each.shape[-1]) for each in points]
    pieces = np.split(read(np.concatenate(rows)), np.cumsum([len(each) for each in rows[:-1]]))
    return [piece.reshape(each.shape[:-1]) for piece, each in zip(pieces, points)]


def _rays(centre: np.ndarray, scale: np.ndarray, generator: Any) -> tuple[np.ndarray, np.ndarray]:
    directions = directions_of(scale, generator)
    radii = radii_of(directions, scale, generator)
    return centre + radii[..., None] * directions[:, None], radii


def _is_nearly_normal(falls: np.ndarray, radii: np.ndarray) -> bool:
    """Whether most rays have the same second differences over two stretches: near the mode, or far
    out, where the widest normal of a mixture has taken over."""
    falls, radii = falls[:, _STRETCHES], radii[:, _STRETCHES]
    inner, outer = (np.diff(falls / radii) / np.diff(radii)).T
    misfits = np.median(abs(outer / inner - 1), axis=1)
    return any(misfits < _MISFIT)


def _symmetric(read: Reader, centre: np.ndarray, images: np.ndarray, top: Any) -> np.ndarray:
    """A true symmetry holds twice as far out too. On a plateau, heights can match by chance."""
    if not len(images):
        return images
    own, theirs = _read_all(read, 2 * centre, 2 * images)
    return images[~(abs(theirs - own) > SETTINGS.negligible + _ASYMMETRY * abs(top - own))]
