"""Before its warm-up, the default sampler looks for other modes. Only a find compiles more."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import PyTree, blank_of, fetched, put, take, template_of
from jaxmcmc.core.backend import chain_width
from jaxmcmc.core.random import SEARCHING, Seed, chain_seeds
from jaxmcmc.core.target import Point, Target
from jaxmcmc.engine.job import Job
from jaxmcmc.engine.prepare import Setup
from jaxmcmc.hierarchy.target import hierarchy_of
from jaxmcmc.hmc.auto import Auto
from jaxmcmc.hmc.warmup.settings import SETTINGS
from jaxmcmc.modes.kernel import Jumping
from jaxmcmc.modes.leads import MOST_POINTS
from jaxmcmc.modes.mixture import MOST_MODES, Mixture
from jaxmcmc.modes.scouts import Findings, Scouts, Tools, look_for_modes
from jaxmcmc.modes.search import search, thorough_rays
from jaxmcmc.sampling.programs import NUMBER
from jaxmcmc.sampling.rounds import HostRounds, Rounds
from jaxmcmc.tracing.batching import in_batches
from jaxmcmc.tracing.callbacks import OPAQUE
from jaxmcmc.tracing.gradient import why_no_gradient

MOST_DIMENSIONS = 512
"""Above this, jumps by a mixture of normals are hardly ever accepted."""
_MOST_STARTS = 8
_ROWS = 2 * MOST_MODES
"""To fit modes from. Some will lead to the same one."""
_STEPS = 12
"""Of burn-in, between two looks at the scouts."""
_MOST_RAYS, _PATIENCE = 2000, 4
"""The scouts have done most of the finding, so the thorough search is kept short."""
_LEAST_WEIGHT = 1e-4
"""A lighter mode would seldom get a draw."""
_UNKNOWN = -1e30
"""A scout's log density before its first step, which therefore takes any point that is finite."""


def searches(setup: Setup) -> bool:
    """A loop or a callback may not end, or may raise, at a point that the user never asked for."""
    kernel, target = setup.job.kernel, setup.job.target
    fresh = setup.schedule.warmup > 0 and not setup.starts.resumed
    if not (fresh and type(kernel) is Auto and kernel.search and type(target) is Target):
        return False
    bounded = not any(trace.primitives & OPAQUE for trace in target.traces)
    return bounded and target.size <= MOST_DIMENSIONS and not why_no_gradient(target)


class Explorer:
    """Runs the scouts of `modes.scouts` through a job's compiled programs."""

    def __init__(self, setup: Setup, rounds: Rounds | None) -> None:
        assert isinstance(rounds, HostRounds)
        self.setup, self.rounds, self.target = setup, rounds, setup.job.target
        self.programs, self.leaves = rounds.programs, rounds.leaves
        self._rows = jax.ShapeDtypeStruct((MOST_POINTS, self.target.size), self.target.dtype)
        self._reader = self.programs.compiled("read", _read, self._rows, NUMBER, level=2)
        self._seeds, self._done = chain_seeds(setup.seed, SEARCHING, rounds.groups.width), 0

    def look(self, points: Point) -> Findings:
        """From the chains' first points."""
        self._like = blank_of(template_of(points, skip_axes=1))
        generator = np.random.default_rng([int(word[0]) for word in self._seeds])
        sizes = list(map(math.prod, self.target.free_shapes))
        tools = Tools(self._read, self._send, self._resume)
        periodic = hierarchy_of(self.target).terms.periodic
        with np.errstate(all="ignore"):
            return look_for_modes(tools, _spread_out(points.x), sizes, periodic, generator)

    def point_of(self, scout: Scouts) -> Point:
        return self._structure.unflatten(scout.state[0])[0]

    def fitted(self, found: Findings) -> Setup | None:
        """The run to make instead, from the modes that a thorough search fits."""
        seed, job, starts, schedule = self.setup
        rows, scale = (x.astype(self.target.dtype) for x in (found.rows, found.best.scale[0]))
        count, rows = np.int32(min(len(rows), _ROWS)), np.resize(rows, (_ROWS, len(scale)))
        arguments = take(self._seeds, 0), rows, count, scale
        fit = self.programs.compiled("modes", _fit, *template_of(arguments), level=1)
        mixture, centres, sound = fetched(fit(self.leaves, *arguments))
        weights = mixture.weights * sound
        if not (modes := np.sum(weights > _LEAST_WEIGHT)):
            return None
        order = np.resize(np.argsort(-weights)[:modes], schedule.chains)
        kernel = Jumping(job.kernel, mixture) if modes > 1 else job.kernel  # type: ignore[arg-type]
        starts = starts._replace(positions=take(centres, order))
        return Setup(seed, job.replace(kernel=kernel), starts, schedule)

    def _read(self, rows: np.ndarray) -> np.ndarray:
        if len(rows) > MOST_POINTS:
            pieces = np.split(rows, range(MOST_POINTS, len(rows), MOST_POINTS))
            return np.concatenate(list(map(self._read, pieces)))
        padded = np.zeros(self._rows.shape, self._rows.dtype)
        padded[: len(rows)] = rows
        values = np.asarray(self._reader(self.leaves, padded, np.int32(len(rows))))[: len(rows)]
        return np.where(np.isfinite(values), values, -np.inf)

    def _send(self, rows: np.ndarray, scales: np.ndarray) -> Scouts:
        dtype, fresh = self.target.dtype, take(self.rounds.blank.scratch, 0)
        like = self._like.replace(lp=dtype.type(_UNKNOWN))
        chains = [
            (like.replace(x=x), fresh._replace(scale=scale))
            for x, scale in zip(rows.astype(dtype), scales.astype(dtype))
        ]
        self._structure: Any = jax.tree.structure(chains[0])
        return self._burn_in(list(map(jax.tree.leaves, chains)))

    def _resume(self, scouts: Scouts) -> Scouts:
        return self._burn_in(scouts.state)

    def _burn_in(self, chains: list[list[np.ndarray]]) -> Scouts:
        """Each chain is the leaves of its point and scratch."""
        width, length = self.rounds.groups.width, min(self.rounds.length, _STEPS)
        seen: list[PyTree] = []
        for _ in range(_STEPS // length):
            calls = []
            for first in range(0, len(chains), width):
                columns = map(np.array, zip(*chains[first : first + width]))
                group = self._structure.unflatten(
                    np.resize(x, (width, *x.shape[1:])) for x in columns
                )
                end = self.rounds.burn_in(self._seeds, group, self._done, length)
                calls.append([*jax.tree.leaves((end.points, end.scratch)), *end.seen[::2]])
                self._done += length
            *leaves, x, figures = (np.concatenate(each)[: len(chains)] for each in zip(*calls))
            chains = list(map(list, zip(*leaves)))
            seen.append((x[:, :length], figures[:, :length]))
        x, figures = (np.concatenate(each, axis=1) for each in zip(*seen))
        middle, late = np.array_split(figures[..., -1], 3, axis=1)[1:]
        height = np.where(late.min(axis=1) > _UNKNOWN, late.mean(axis=1), -np.inf)
        climbing = height - middle.mean(axis=1) > SETTINGS.climb * (1 + self.target.size**0.5) / 2
        scale = self._structure.unflatten(leaves)[1].scale
        return Scouts(x[:, -late.shape[1] :].mean(axis=1), scale, height, climbing, chains)


def _spread_out(starts: np.ndarray) -> np.ndarray:
    """A few distinct starts, each the farthest from those before, so as to reach every cluster."""
    chosen, gaps = [0], np.full(len(starts), np.inf)
    while len(chosen) < _MOST_STARTS:
        gaps = np.minimum(gaps, np.linalg.norm(starts - starts[chosen[-1]], axis=1))
        if not gaps.any():
            break
        chosen.append(int(gaps.argmax()))
    return starts[chosen]


def _read(job: Job, rows: jax.Array, count: jax.Array) -> jax.Array:
    """The log density at the first `count` rows."""
    width = chain_width(MOST_POINTS)
    read = in_batches(lambda x: job.target.evaluate(x).logdensity, width)

    def fill(index: jax.Array, values: jax.Array) -> jax.Array:
        batch = lax.dynamic_slice_in_dim(rows, index * width, width)
        return put(values, read(batch), index * width, 0)

    return lax.fori_loop(0, (count + width - 1) // width, fill, jnp.zeros_like(rows[:, 0]))


def _fit(
    job: Job, seed: Seed, rows: jax.Array, count: jax.Array, scale: jax.Array
) -> tuple[Mixture, PyTree, Any]:
    """The modes, their centres as positions, and whether a chain can start at each."""
    target, known = job.target, Mixture.empty(job.target, 10 * scale)
    assert known
    rays = min(thorough_rays(target), _MOST_RAYS)
    mixture = search(target, known, seed, rows, count, rays, _PATIENCE)
    centres = jax.vmap(functools.partial(job.kernel.value, target))(mixture.modes.centre)
    return mixture, centres, jnp.isfinite(lax.map(target.lp_inside, centres))
