"""Sequential Monte Carlo, with adaptive tempering."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import PyTree, bytes_of, select, take
from jaxmcmc.core.inputs import as_data, count, require_memory
from jaxmcmc.core.kernel import Kernel, cast
from jaxmcmc.core.noise import CHECKING, STARTING, Seed, Stream
from jaxmcmc.core.shards import shardwise
from jaxmcmc.core.struct import Struct, is_valid
from jaxmcmc.core.target import Target
from jaxmcmc.drivers.job import Job, make_job
from jaxmcmc.importance.result import ImportanceResult, fault_problems
from jaxmcmc.importance.weigher import MAX_PROPOSALS, Weigher, blame_data, spoil, weighing
from jaxmcmc.importance.weights import normalise, resample, shuffle
from jaxmcmc.modes.atlas import Atlas
from jaxmcmc.modes.bridge import optimal_bridge
from jaxmcmc.modes.search import MOST_EFFORT, THOROUGH_SIZE, search, surprises
from jaxmcmc.problems import Problem, warn
from jaxmcmc.tempering.path import require_temperable, tempered, tilt
from jaxmcmc.tempering.population import MOST_MOVES, Mixing, mix, over_particles, retune

MOST_STAGES = 1000
_KEPT = 0.6
"""Each stage's weights keep this share of the particles' effective number."""
_JUMPS, _JUMP_TRIES = 3, 7
_ENOUGH = 100


class SMCResult(ImportanceResult):
    log_evidence_error: Any
    """A standard error, which is too small if the particles mix badly."""
    stages: Any
    beta: Any
    """The last stage's: 1, unless the run failed."""
    ess: Any
    """The lowest effective sample size of any stage's weights."""
    nan: Any
    infinite: Any
    """How many of the proposal's draws had a log density of NaN, and of +inf."""
    mixing: Mixing
    """Of the last stage."""
    valid_settings: Any

    def report(self) -> str:
        return (
            f"log evidence {self.log_evidence:.4f} ± {self.log_evidence_error:.4f}, "
            f"{self.stages} stages"
        )

    def own_problems(self) -> Iterator[Problem]:
        particles = len(jax.tree.leaves(self.draws)[0])
        if not self.valid_settings:
            yield Problem("setting", "A setting of the kernel or of a constraint is out of range.")
        if not self.ess:
            yield Problem(
                "no_weight",
                f"None of the {particles:,} particles has a valid weight: {self.nan:,} are NaN, "
                f"{self.infinite:,} infinite and the rest zero. Check the density, and use a "
                "proposal that covers the target.",
            )
            return
        yield from fault_problems(self.nan, self.infinite, particles)
        if self.beta < 1:
            yield Problem(
                "stages",
                f"After {self.stages:,} stages the particles had not reached the target. Check "
                "that the density is proper, and use a proposal that is closer to it.",
            )
        if self.ess < _ENOUGH:
            yield Problem(
                "ess",
                f"At one stage the effective sample size (ESS) was {self.ess:.0f}, and should be "
                f"at least {_ENOUGH}. Use more particles, or a proposal closer to the target.",
            )
        if not self.mixing.mixed:
            yield Problem(
                "mixing",
                f"Poor mixing: the last stage's moves, of {MOST_MOVES} at most, left the particles "
                "near where they were. Use a kernel that tunes itself, or reparameterise.",
            )
        yield from self.mixing.problems()


def smc(
    key: jax.Array,
    logdensity: Callable[..., Any],
    proposal: Any,
    *,
    particles: int,
    kernel: Kernel | None = None,
    data: PyTree = None,
    constraints: PyTree = None,
    dtype: Any = None,
) -> SMCResult:
    """Lead draws of a proposal to the target in stages: weigh, resample and move.

    Works under `jit` and `vmap`.

    Args:
        key: A JAX random key. The same key and arguments give the same bits.
        logdensity: `logdensity(position)`, or `logdensity(position, data)` if `data` is given. It
            is the whole unnormalised density, the prior included.
        proposal: A distribution from `mc.dist`, another object with `sample(key)` and
            `log_prob(x)`, or a pytree of them. It should cover every mode, as a prior does.
        particles: How many, which is also the number of draws.
        kernel: How particles move. It is tuned again at each stage.
        data: A pytree for the user's functions. New values do not compile again.
        constraints: Leaves from `mc.constraints`, arranged like the position; the rest are real.
        dtype: float64 by default at the top level, and the caller's precision under a trace.
    """
    particles = count(particles, "particles", least=2)
    if particles > MAX_PROPOSALS:
        raise ValueError(f"particles must be at most {MAX_PROPOSALS:,}.")
    settings = kernel, constraints
    with weighing(key, logdensity, proposal, data, dtype, settings) as (weigher, top_level):
        template, dtype = weigher.template, weigher.dtype
        job = make_job(logdensity, template, kernel, as_data(data, dtype), constraints, dtype=dtype)
        require_temperable(job.kernel, job.target, weigher.law, "smc")
        if not top_level:
            return _smc(job, weigher, particles)
        require_memory(particles * (8 * bytes_of(template) + 96), "Use fewer particles.")
        result = jax.tree.map(lambda x: np.asarray(x)[()], _smc(job, weigher, particles))
        if not result.ess:
            raise ValueError(result.problems[-1] + blame_data(data))
    warn(result.problems)
    return result


class _Stage(Struct):
    """Equally weighted particles at `beta`, and what was gathered on the way."""

    values: PyTree
    tilts: jax.Array
    beta: jax.Array
    number: jax.Array
    log_evidence: jax.Array
    variance: jax.Array
    ess: jax.Array
    tuning: PyTree
    atlas: Atlas | None
    mixing: Mixing


@functools.partial(jax.jit, static_argnums=2)
@shardwise
def _smc(job: Job, weigher: Weigher, particles: int) -> SMCResult:
    target, law, dtype = job.target, weigher.law, weigher.dtype
    seed, numbers = weigher.reseeded(STARTING).seed, jnp.arange(particles, dtype=jnp.int32)
    batch = weigher.batch_size(particles)
    each = functools.partial(over_particles, batch=batch)
    weigh = jax.jit(each(lambda value: tilt(target, law, value)))

    def advance(stage: _Stage) -> _Stage:
        stream = Stream(seed, stage.number, dtype)
        gap = _next_gap(stage.tilts, 1 - stage.beta)
        beta = jnp.where(gap < 1 - stage.beta, stage.beta + gap, 1)
        weights, log_total = normalise(gap * stage.tilts)
        ess = _ess(weights)
        values = take(stage.values, resample(stream.seed(), 0, weights, particles))
        rung = job.replace(target=tempered(target, law, beta))
        tuning = retune(rung, stream.seed(), values, stage.tuning)
        values, mixing = mix(rung, stream.seed(), values, tuning, each)
        stage = _Stage(
            values,
            weigh(values)[0],
            beta,
            stage.number + 1,
            stage.log_evidence + log_total - math.log(particles),
            stage.variance + jnp.maximum(1 / ess - 1 / particles, 0),
            jnp.minimum(stage.ess, ess),
            tuning,
            stage.atlas,
            mixing,
        )
        return stage.replace(atlas=stage.atlas and _search(target, stage, stream, batch))

    def unfinished(stage: _Stage) -> jax.Array:
        return (stage.beta < 1) & (stage.number < MOST_STAGES) & (stage.ess > 0)

    values = each(lambda number: cast(weigher.draw(number), target))(numbers)
    (tilts, lps), zero = weigh(values), jnp.zeros((), dtype)
    alive = jnp.sum(jnp.isfinite(tilts), dtype=dtype)
    learnt = job.kernel.init(target), Atlas.empty(target), Mixing.empty(job)
    last = lax.while_loop(
        unfinished, advance, _Stage(values, tilts, zero, jnp.int32(0), zero, zero, alive, *learnt)
    )
    if last.atlas is not None:
        last = select(
            last.atlas.count > 0, _jump(job, weigher.reseeded(CHECKING).seed, last, each), last
        )
    valid = is_valid(law)
    return SMCResult(
        spoil(take(last.values, shuffle(seed, numbers)), (last.ess == 0) | ~valid),
        jnp.where(last.ess > 0, last.log_evidence, -jnp.inf),
        valid,
        jnp.sqrt(last.variance),
        last.number,
        last.beta,
        last.ess,
        jnp.sum(jnp.isnan(lps)),
        jnp.sum(lps == jnp.inf),
        last.mixing,
        is_valid(job),
    )


def _ess(weights: jax.Array) -> jax.Array:
    return jnp.sum(weights) ** 2 / jnp.maximum(jnp.sum(weights**2), 1)


def _next_gap(tilts: jax.Array, room: jax.Array) -> jax.Array:
    """The longest step in beta that keeps enough of the particles, by bisection on its log."""
    wanted = _KEPT * jnp.sum(jnp.isfinite(tilts), dtype=tilts.dtype)

    def keeps(gap: jax.Array) -> jax.Array:
        return _ess(normalise(gap * tilts)[0]) >= wanted

    def halve(_: int, ends: jax.Array) -> jax.Array:
        middle = jnp.mean(ends)
        return jnp.where(keeps(jnp.exp(middle)), ends.at[0].set(middle), ends.at[1].set(middle))

    ends = jnp.log(jnp.stack([jnp.asarray(jnp.finfo(room.dtype).tiny * 1e3, room.dtype), room]))
    return jnp.where(keeps(room), room, jnp.exp(lax.fori_loop(0, 16, halve, ends)[0]))


def _search(target: Target, stage: _Stage, stream: Stream, batch: int) -> Atlas:
    """Climb from a few particles, and at the end send out scouts, in proportion to the job."""
    assert stage.atlas
    particles, last = len(stage.tilts), stage.beta == 1
    share = particles / target.size**2  # a climb costs about as much as size² particles' moves
    visits, due = min(1 + int(share / 8), 2 + particles // 1000, 16), math.ceil(2 / share)
    picked = take(stage.values, stream.seed((min(particles, batch, 2048),))[0] % particles)
    rows = jax.vmap(target.unconstrain)(picked)
    starts = rows[:visits].at[0].set(rows[jnp.argmax(surprises(target, stage.atlas, rows))])
    climbs = jnp.where(last | (stage.number % due == 0), visits, 0)
    scouts, effort = min(max(4, int(share)), 300), min(2**10 * particles, MOST_EFFORT)
    if target.size <= THOROUGH_SIZE:  # however few the particles, since here it can succeed
        scouts, effort = max(scouts, 12 * target.size**2), MOST_EFFORT
    return search(
        target, stage.atlas, stream.seed(), starts, climbs, jnp.where(last, scouts, 0), effort
    )


def _jump(job: Job, seed: Seed, stage: _Stage, each: Any) -> _Stage:
    """Restore the weights of modes that the heat had starved, and bridge to the evidence."""
    target, atlas, numbers = job.target, stage.atlas, jnp.arange(len(stage.tilts))
    assert atlas

    def jump_all(values: PyTree, index: jax.Array) -> PyTree:
        own = Stream(seed, index, target.dtype).seed()

        def jump(number: jax.Array, value: PyTree) -> PyTree:
            return atlas.jump(target, Stream(own, number, target.dtype), value, _JUMP_TRIES)

        values, _, log_weights = each(jump)(numbers, values)
        return values, log_weights

    values, log_weights = lax.scan(jump_all, stage.values, jnp.arange(_JUMPS))
    drawn, held = log_weights[:, :, 1:].ravel(), log_weights[-1, :, 0]
    estimate, variance = optimal_bridge(drawn, held, stage.log_evidence)
    bridged = stage.replace(log_evidence=estimate, variance=variance)
    return select(variance < stage.variance, bridged, stage).replace(values=values)
