"""A quick look for other modes, in NumPy, from programs that a run has compiled anyway.

The density is read along rays from a known mode, and at its mirror images. From where it rises
again, or falls too slowly, scouts go through the warm-up's burn-in. A scout has found a mode if a
valley parts it from the known one, and its region may hold mass that matters.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmcmc.hmc.warmup.settings import SETTINGS

MOST_POINTS = 512
"""In one reading of the density. With the scouts, they add about a tenth to a short run."""

_RADII, _RAYS = 20, 12
_FAR_WIDTHS, _FAR_UNITS = 1000.0, 200.0
"""How far the rays go: in widths of the known mode, or else in units."""
_VALLEY = 3.0
"""A dip in the log density that a chain would seldom cross."""
_SCOUTS, _LIKELY_SCOUTS = 2, 6
"""From the highest peaks; the second counts those as high as a mode that matters."""
_SLOW_FALL = 0.7
"""Of the curvature near the mode. Less than that far out suggests a wider mode."""
_FEW_DIMENSIONS = 6
"""Up to here rays go along the axes too. If one rises twice, or there is another mode, they are"""
_SCAN, _SPACING = 4096, 4.0
"""then scanned at so many points, this many widths apart."""
_SCANNED_DEPTH = 30.0
"""A peak of that scan that is lower than the highest by more than this is not fitted."""
_MOST_ROUNDS, _SCOUT_ROUNDS = 5, 3
_MANY_DIMENSIONS, _MISFIT = 12, 0.1
"""With more, a curved ridge shows false valleys. So unless the mode is nearly normal, only a mirror
image that is about as high is followed up."""
_SEGMENT = np.linspace(0, 1, 8)[:, None]


class Scouts(NamedTuple):
    """Chains after a round of burn-in."""

    centre: np.ndarray
    scale: np.ndarray
    height: np.ndarray
    climbing: np.ndarray
    state: Any

    def take(self, index: Any) -> Scouts:
        centre, scale, height, climbing = (x[index] for x in self[:-1])
        return Scouts(centre, scale, height, climbing, [self.state[i] for i in index])


class Tools(NamedTuple):
    read: Callable[[np.ndarray], np.ndarray]
    """The log density at rows of unconstrained coordinates; -inf where it is not finite."""
    send: Callable[[np.ndarray, np.ndarray], Scouts]
    """From these rows, scattered by these scales."""
    resume: Callable[[Scouts], Scouts]


class Findings(NamedTuple):
    best: Scouts
    """The one scout that went highest."""
    rows: np.ndarray
    """Points to fit modes from. If there is just one, nothing else was seen that matters."""
    moved: bool
    """Whether that one is elsewhere than the mode that the starts lead to."""


def look_for_modes(
    tools: Tools, starts: np.ndarray, sizes: list[int], periodic: np.ndarray, generator: Any
) -> Findings:
    """`sizes` are the leaves' lengths. `periodic` marks the coordinates that a sine reads."""
    own = _settled(tools, starts, np.ones_like(starts))
    home = own.take([np.argmax(own.height)])
    if not np.isfinite(home.height[0]):
        return Findings(home, home.centre, False)
    leads, rugged = _leads(tools, home.centre[0], home.scale[0], sizes, generator)
    others = [own.take([i]) for i in np.flatnonzero(len(starts) > 1 and _apart(tools, own, home))]
    others += _arrivals(tools, leads, home) if len(leads) else []

    best = max([home, *others], key=lambda scout: scout.height[0])
    # Scouts may share a mode, and the valley is known only between each and home.
    found = [
        each.centre
        for each in [home, *others]
        if each is not best
        and (_matters(each, best) & (best is home or _apart(tools, each, best)))[0]
    ]
    if 0 < periodic.sum() <= _FEW_DIMENSIONS // 2:
        found.append(_scanned(tools, best, starts[0], np.flatnonzero(periodic), sizes))
    elif rugged or (found and len(periodic) <= _FEW_DIMENSIONS):
        found.append(_scanned(tools, best, starts[0], np.arange(len(periodic)), sizes))
    rows = np.concatenate([best.centre, *found])
    cells = np.round((rows - best.centre) / (2 * _SPACING * best.scale))
    first = np.unique(cells, axis=0, return_index=True)[1]
    return Findings(best, rows[np.sort(first)], best is not home)


def _arrivals(tools: Tools, leads: np.ndarray, home: Scouts) -> list[Scouts]:
    """The scouts that come to rest beyond a valley. The others are dropped as soon as can be."""
    scouts, arrived = tools.send(leads, np.broadcast_to(home.scale / 10, leads.shape)), []
    for left in reversed(range(_SCOUT_ROUNDS)):
        apart = _apart(tools, scouts, home)
        going = apart & scouts.climbing & bool(left)
        arrived += [scouts.take([i]) for i in np.flatnonzero(apart & ~going)]
        if not going.any():
            break
        scouts = tools.resume(scouts.take(np.flatnonzero(going)))
    return arrived


def _settled(tools: Tools, rows: np.ndarray, scales: np.ndarray) -> Scouts:
    scouts = tools.send(rows, scales)
    for _ in range(_MOST_ROUNDS - 1):
        scouts = tools.resume(scouts) if scouts.climbing.any() else scouts
    return scouts


def _scanned(
    tools: Tools, home: Scouts, start: np.ndarray, axes: np.ndarray, sizes: list[int]
) -> np.ndarray:
    """The highest peaks along some axes, through the start, the best mode and its mirror images."""
    offsets = _SPACING * (np.arange(_SCAN)[:, None] - _SCAN // 2)
    centre, scale = home.centre[0], home.scale[0]
    for _ in range(_MOST_ROUNDS):
        origins = np.vstack([centre, start, _mirrors(centre, scale, sizes)[: _FEW_DIMENSIONS + 2]])
        lines = (origins[:, None, None] + offsets * np.diag(scale)[axes, None]).reshape(
            -1, len(scale)
        )
        along = tools.read(lines).reshape(-1, _SCAN)
        is_peak = (along >= np.roll(along, 1, axis=1)) & (along > np.roll(along, -1, axis=1))
        heights = np.where(is_peak, along, -np.inf).ravel()
        peaks = lines[np.argsort(-heights)[: np.sum(heights > heights.max() - _SCANNED_DEPTH)]]
        if not len(peaks) or heights.max() < along[0, _SCAN // 2] + _VALLEY:
            break
        scout = _settled(tools, peaks[:1], scale[None] / 10)
        stayed = scout.height[0] > heights.max() - _VALLEY - len(scale)
        centre, scale = (scout.centre[0], scout.scale[0]) if stayed else (peaks[0], scale / 2)
    return peaks


def _leads(
    tools: Tools, centre: np.ndarray, scale: np.ndarray, sizes: list[int], generator: Any
) -> tuple[np.ndarray, bool]:
    """Where to send scouts, and whether the density is rugged."""
    size = len(centre)
    directions = generator.normal(size=(_RAYS, size))
    directions[::2] *= scale
    directions[:2] = [[1], [-1]]
    if size <= _FEW_DIMENSIONS:
        directions = np.concatenate([directions, np.eye(size), -np.eye(size)])
    each = np.arange(len(directions))
    width = 1 / np.linalg.norm(directions / scale, axis=1, keepdims=True)
    near = (2 + math.sqrt(size)) * width
    far = np.maximum(_FAR_WIDTHS * width, _FAR_UNITS / abs(directions).max(axis=1, keepdims=True))
    shares = (np.arange(_RADII) + generator.random((len(each), 1))) / _RADII
    radii = near * (far / near) ** shares
    rays = centre + radii[..., None] * directions[:, None]
    mirrors = _mirrors(centre, scale, sizes)[: (MOST_POINTS - 1 - radii.size) // 2]
    rows = [centre[None], rays.reshape(-1, size), mirrors, (centre + mirrors) / 2]
    top, along, mirrored, halfway = np.split(
        tools.read(np.concatenate(rows)), np.cumsum([len(each) for each in rows[:-1]])
    )

    along = along.reshape(radii.shape)
    if size > _MANY_DIMENSIONS and not _is_nearly_normal(top - along, radii):
        images = (mirrored > halfway + _VALLEY) & (mirrored > top - SETTINGS.negligible)
        return mirrors[images][:_LIKELY_SCOUTS], False
    peaks = np.where(along > np.minimum.accumulate(along, axis=1) + _VALLEY, along, -np.inf)
    curvature = (top - along) / radii**2
    fall = np.where((curvature > 0) & (curvature[:, :1] > 0), curvature / curvature[:, :1], np.inf)
    fall = np.where(fall > 0, fall, np.inf)
    places = np.concatenate([rays[each, peaks.argmax(axis=1)], mirrors])
    heights = np.append(
        peaks.max(axis=1), np.where(mirrored > halfway + _VALLEY, mirrored, -np.inf)
    )
    likely = np.sum(heights > top - SETTINGS.negligible - size)
    count = min(np.clip(likely, _SCOUTS, _LIKELY_SCOUTS), np.sum(heights > -np.inf))
    slowest = rays.reshape(-1, size)[[fall.argmin()] * int(fall.min() < _SLOW_FALL)]
    slopes = np.diff(along[_RAYS:], prepend=top[0])
    rises = ((slopes[:, 1:] > 1) & (slopes[:, :-1] < 0)).sum(axis=1).reshape(2, -1).sum(axis=0)
    leads = np.concatenate([places[np.argsort(-heights)[:count]], slowest])
    return leads, bool(np.any(rises > 1))


def _is_nearly_normal(falls: np.ndarray, radii: np.ndarray) -> bool:
    """Whether most rays have the same second differences over two stretches near the mode."""
    near = np.s_[:, [0, 3, 5]]
    inner, outer = (np.diff(falls[near] / radii[near]) / np.diff(radii[near])).T
    return bool(np.median(abs(outer / inner - 1)) < _MISFIT)


def _mirrors(centre: np.ndarray, scale: np.ndarray, sizes: list[int]) -> np.ndarray:
    """With the signs of all, of one leaf or of one coordinate changed; and with labels swapped."""
    size, leaf = len(centre), np.repeat(np.arange(len(sizes)), sizes)
    single = np.argsort(-abs(centre) / scale)[:MOST_POINTS, None] == np.arange(size)
    vectors = np.flatnonzero(np.greater(sizes, 1))
    flips = np.concatenate([np.ones((1, size), bool), leaf == vectors[:, None], single])
    pieces = np.split(centre, np.cumsum(sizes)[:-1])
    swaps = [
        np.concatenate([piece[::-1] if len(piece) == length else piece for piece in pieces])
        for length in sorted(set(sizes) - {0, 1})
    ]
    images = np.concatenate([np.reshape(swaps, (-1, size)), np.where(flips, -centre, centre)])
    return images[(abs(images - centre) > 4 * scale).any(axis=1)]


def _apart(tools: Tools, scouts: Scouts, home: Scouts) -> np.ndarray:
    lines = home.centre + _SEGMENT * (scouts.centre - home.centre)[:, None]
    along = tools.read(lines.reshape(-1, lines.shape[-1])).reshape(len(lines), -1)
    return along.min(axis=1) < np.minimum(along[:, 0], along[:, -1]) - _VALLEY


def _matters(scouts: Scouts, home: Scouts) -> np.ndarray:
    """By the bound on a region's mass that `hmc.warmup.stragglers` explains."""
    size = home.centre.shape[1]
    squares = (((scouts.centre - home.centre) / home.scale) ** 2).mean(axis=1)
    bound = scouts.height + size / 2 * np.log(np.maximum(squares, 1))
    return bound > home.height - SETTINGS.negligible
