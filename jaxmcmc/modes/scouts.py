"""A quick look for other modes, in NumPy, from programs that a run has compiled anyway.

From each of the `leads`, a scout goes through the warm-up's burn-in. It has found a mode if a
valley parts it from the known one, and its region may hold mass that matters.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmcmc.hmc.warmup.settings import SETTINGS
from jaxmcmc.modes.leads import MOST_POINTS, Reader, distant_images, find_leads, is_curved
from jaxmcmc.modes.rays import FEW_DIMENSIONS, VALLEY

_SCAN, _SPACING = 4096, 4.0
"""If a ray along an axis rises twice, the axes are scanned: so many points, and widths apart."""
_SCANNED_DEPTH = 30.0
"""A peak of that scan that is lower than the highest by more than this is not fitted."""
_MOST_ROUNDS, _SCOUT_ROUNDS, _NEWTON_STEPS = 5, 3, 2
_SHALLOWER = 1 / 4
"""A way round a valley must be less deep than this share of it."""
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
    read: Reader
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
    leads, rugged = find_leads(tools.read, home.centre[0], home.scale[0], sizes, generator)
    others = [own.take([i]) for i in np.flatnonzero(len(starts) > 1 and _apart(tools, own, home))]
    others += _arrivals(tools, leads, home) if len(leads) else []
    others = [each if _matters(each, home)[0] else _polished(tools, each, home) for each in others]

    candidates = [home, *others]
    best = max(candidates, key=lambda scout: scout.height[0])
    # On a curved density, home may only be a slope below the best.
    if best is not home and is_curved(tools.read, best.centre[0], best.scale[0], generator):
        candidates = [x for x in candidates if x.height[0] > best.height[0] - SETTINGS.negligible]
    # Scouts may share a mode, and the valley is known only between each and home.
    found = [
        each.centre
        for each in candidates
        if each is not best
        and (_matters(each, best) & (best is home or _apart(tools, each, best)))[0]
        and not _joined(tools, each, best)
    ]
    if 0 < periodic.sum() <= FEW_DIMENSIONS // 2:
        found.append(_scanned(tools, best, starts[0], np.flatnonzero(periodic), sizes))
    elif rugged or (found and len(periodic) <= FEW_DIMENSIONS):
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


def _polished(tools: Tools, scout: Scouts, home: Scouts) -> Scouts:
    """After Newton's steps by finite differences, since burn-in is slow along a tilted ridge."""
    centre, size = scout.centre[0], len(scout.centre[0])
    first, second = np.triu_indices(size)
    if 1 + size + len(first) > MOST_POINTS:
        return scout
    steps = np.diag(scout.scale[0])
    offsets = np.vstack([0 * centre, steps, steps[first] + steps[second]])
    for _ in range(_NEWTON_STEPS):
        here, once, twice = np.split(tools.read(centre + offsets), [1, 1 + size])
        hessian = np.zeros((size, size))
        hessian[second, first] = twice - once[first] - once[second] + here
        if not np.isfinite(hessian).all():
            return scout
        values, vectors = np.linalg.eigh(hessian)
        slope = once - here - np.diag(hessian) / 2
        newton = slope @ vectors / abs(values)
        line = centre + _SEGMENT * (vectors @ newton @ steps)
        heights = tools.read(line)
        centre = line[heights.argmax()]
    peak = scout._replace(centre=centre[None], height=heights.max(keepdims=True) - size / 2)
    # Only at the top of a nearly normal mode does the height say how much mass is there.
    settled = heights.max() - heights[0] < VALLEY
    return peak if settled and _apart(tools, peak, home)[0] else scout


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
        images = distant_images(centre, scale, sizes)[: FEW_DIMENSIONS + 2]
        origins = np.vstack([centre, start, images])
        lines = (origins[:, None, None] + offsets * np.diag(scale)[axes, None]).reshape(
            -1, len(scale)
        )
        along = tools.read(lines).reshape(-1, _SCAN)
        is_peak = (along >= np.roll(along, 1, axis=1)) & (along > np.roll(along, -1, axis=1))
        heights = np.where(is_peak, along, -np.inf).ravel()
        peaks = lines[np.argsort(-heights)[: np.sum(heights > heights.max() - _SCANNED_DEPTH)]]
        if not len(peaks) or heights.max() < along[0, _SCAN // 2] + VALLEY:
            break
        scout = _settled(tools, peaks[:1], scale[None] / 10)
        stayed = scout.height[0] > heights.max() - VALLEY - len(scale)
        centre, scale = (scout.centre[0], scout.scale[0]) if stayed else (peaks[0], scale / 2)
    return peaks


def _read_chords(tools: Tools, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The log density from each start to its end, shaped (chord, point)."""
    lines = starts[:, None] + _SEGMENT * (ends - starts)[:, None]
    return tools.read(lines.reshape(-1, lines.shape[-1])).reshape(len(lines), -1)


def _apart(tools: Tools, scouts: Scouts, home: Scouts) -> np.ndarray:
    along = _read_chords(tools, home.centre, scouts.centre)
    return along.min(axis=1) < np.minimum(along[:, 0], along[:, -1]) - VALLEY


def _joined(tools: Tools, one: Scouts, other: Scouts) -> bool:
    """Whether a ridge curves round the valley between them.

    Scouts from the valley then land along it, and the path through them is far higher than the
    chord: each halving of a parabola's chord leaves a sixteenth of its depth.
    """
    chord = one.centre + _SEGMENT * (other.centre - one.centre)
    middle = _settled(tools, chord[1:-1], np.tile(other.scale / 10, (len(chord) - 2, 1)))
    landed = middle.height > min(one.height[0], other.height[0]) - SETTINGS.negligible
    stops = np.vstack([one.centre, middle.centre[landed], other.centre])
    (i, j), passes = np.triu_indices(len(stops)), np.empty((len(stops), len(stops)))
    passes[i, j] = passes[j, i] = _read_chords(tools, stops[i], stops[j]).min(axis=1)
    tops = np.minimum.outer(passes.diagonal(), passes.diagonal())
    straight = (tops - passes)[0, -1]
    for stop in range(len(stops)):  # Floyd and Warshall's, for the highest of the lowest points
        through = np.minimum.outer(passes[stop], passes[stop])
        passes = np.maximum(passes, through)
    # Over all pairs, since an end that has not reached its peak would hide a true valley.
    return bool((tops - passes).max() < straight * _SHALLOWER < np.inf)


def _matters(scouts: Scouts, home: Scouts) -> np.ndarray:
    """By the bound on a region's mass that `hmc.warmup.stragglers` explains."""
    size = home.centre.shape[1]
    squares = (((scouts.centre - home.centre) / home.scale) ** 2).mean(axis=1)
    bound = scouts.height + size / 2 * np.log(np.maximum(squares, 1))
    return bound > home.height - SETTINGS.negligible
