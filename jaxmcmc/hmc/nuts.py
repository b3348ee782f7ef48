"""The No-U-Turn sampler: multinomial, with the U-turn checks across subtrees."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import PyTree, matmul, select, take
from jaxmcmc.core.backend import policy
from jaxmcmc.core.inputs import count
from jaxmcmc.core.random import Seed, Stream
from jaxmcmc.core.struct import Struct, static
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info
from jaxmcmc.hmc.base import GradientKernel
from jaxmcmc.hmc.integrator import DIVERGENCE, Coefficients, IntegratorState, Leapfrog
from jaxmcmc.hmc.trajectory import UNSTABLE, info_of
from jaxmcmc.hmc.tuning import Feedback, Tuning
from jaxmcmc.tracing.flattening import flattenable_loop


class NUTS(GradientKernel):
    """Doubles each trajectory until it turns back on itself, at most `max_depth` times."""

    max_depth: int = static(default=10, kw_only=True)
    in_step = False
    flattens = True

    def __post_init__(self) -> None:
        if count(self.max_depth, "max_depth") > 30:
            raise ValueError(f"max_depth must be at most 30; got {self.max_depth}.")
        super().__post_init__()

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> Seed:
        return stream.fork()

    def transition(
        self, target: Target, noise: Seed, point: Point, tuning: Tuning
    ) -> tuple[Point, Info]:
        leapfrog = Leapfrog(target, tuning.metric)
        start = leapfrog.start(point, Stream(noise, 0, target.dtype).normal((target.size,)))
        tree = _grow(leapfrog, noise, start, tuning.step_size, int(self.max_depth))
        steps, sound = tree.steps.astype(target.dtype), ~tree.diverging
        walled = ~jnp.isfinite(tree.last_lp) & sound
        feedback = Feedback(
            trajectories=1,
            acceptance=tree.acceptance / steps,
            smooth_acceptance=(tree.acceptance + walled) / steps,
            unstable=tree.worst_error > UNSTABLE,
            diverging=tree.diverging,
            evaluations=steps,
            accepted=tree.acceptance / steps,
            nan=jnp.isnan(tree.last_lp) & sound,
            infinite=(tree.last_lp == jnp.inf) & sound,
        )
        info = info_of(tree.chosen.point, tree.chosen.energy, feedback.pack(target.dtype))
        stats = {"reached_max_treedepth": ~tree.stopped, "tree_depth": tree.depth}
        faults = info.faults | {"max_depth": ~tree.stopped}
        return tree.chosen.point, info.replace(faults=faults, stats=info.stats | stats)


class Choice(Struct):
    """One leaf, drawn from a subtree in proportion to exp(-energy)."""

    point: Point
    energy: jax.Array
    log_weight: jax.Array


class Tree(Struct):
    near: IntegratorState
    """The end that grew last."""
    far: IntegratorState
    forward: jax.Array
    """Whether `near` is the later end."""
    spans: jax.Array
    """By depth, each subtree that awaits its twin: its first, last and summed momenta."""
    chosen: Choice
    depth: jax.Array
    steps: jax.Array
    acceptance: jax.Array
    worst_error: jax.Array
    last_lp: jax.Array
    diverging: jax.Array
    stopped: jax.Array


class _Half(NamedTuple):
    """A doubling in progress."""

    tree: Tree
    choice: Choice
    broken: jax.Array
    """Whether the new half diverged or turned within itself, and so is not to be drawn from."""


class _Subtree(NamedTuple):
    depth: jax.Array
    total: jax.Array
    """Of its momenta."""
    turned: Any


def _grow(
    leapfrog: Leapfrog, seed: Seed, start: IntegratorState, size: jax.Array, max_depth: int
) -> Tree:
    dtype = size.dtype

    def uniforms(tree: Tree, count: int) -> jax.Array:
        # Leaves take the odd steps of the stream, and doublings the even ones after the momentum.
        return Stream(seed, 2 * tree.steps + count, dtype).uniform((count,))

    def double(tree: Tree) -> Tree:
        toss, uniform = uniforms(tree, 2)
        forward = toss < 0.5
        near, far = select(forward == tree.forward, (tree.near, tree.far), (tree.far, tree.near))
        ends = jnp.stack([far.momentum, near.momentum])[None]
        spans = lax.dynamic_update_slice_in_dim(tree.spans, ends, tree.depth, 0)
        coefficients = Coefficients.leapfrog(jnp.where(forward, size, -size))
        leaves = jnp.int32(1) << tree.depth

        def add_leaf(half: _Half) -> _Half:
            tree, choice, _ = half
            leaf = leapfrog.step(tree.near, coefficients)
            error = leaf.energy - start.energy
            inside = jnp.isfinite(leaf.point.logdensity)
            # At a wall the density cannot say whether the dynamics blew up, but the speed can.
            error = jnp.where(inside, error, leaf.kinetic - tree.near.kinetic)
            diverging = ~(error < DIVERGENCE)
            log_weight = jnp.where(inside & ~diverging, -error, -jnp.inf)
            total = jnp.logaddexp(choice.log_weight, log_weight)
            takes = uniforms(tree, 1)[0] < jnp.exp(log_weight - total)
            choice = select(takes, Choice(leaf.point, leaf.energy, total), choice).replace(
                log_weight=total
            )
            overlap = matmul(tree.near.momentum, leaf.momentum)
            opposed = 2 * jnp.minimum(tree.near.kinetic, leaf.kinetic) + overlap <= 0
            spans, turned_at = _merge(
                tree.spans, tree.steps + 1, tree.near.momentum, leaf.momentum, opposed
            )
            broken = diverging | ~inside | (turned_at < tree.depth)
            tree = tree.replace(
                near=leaf,
                spans=spans,
                steps=tree.steps + 1,
                acceptance=tree.acceptance + jnp.exp(jnp.minimum(log_weight, 0)),
                worst_error=jnp.fmax(tree.worst_error, jnp.where(inside | diverging, error, 0)),
                last_lp=leaf.point.lp,
                diverging=diverging,
                stopped=broken | (turned_at == tree.depth),
            )
            return _Half(tree, choice, broken)

        def unfinished(half: _Half) -> jax.Array:
            return ~half.tree.stopped & (half.tree.steps < 2 * leaves - 1)

        old = tree.chosen
        tree = tree.replace(near=near, far=far, forward=forward, spans=spans)
        first = _Half(tree, old.replace(log_weight=jnp.asarray(-jnp.inf, dtype)), tree.stopped)
        tree, new, broken = flattenable_loop(unfinished, add_leaf, first)
        # Favouring the new half moves the chain farther, and is still exact.
        takes = ~broken & (uniform < jnp.exp(new.log_weight - old.log_weight))
        total = jnp.logaddexp(old.log_weight, new.log_weight)
        return tree.replace(
            chosen=select(takes, new, old).replace(log_weight=total), depth=tree.depth + 1
        )

    zero, none, no = jnp.zeros((), dtype), jnp.int32(0), jnp.asarray(False)
    spans = lax.empty((max_depth + 1, 3, len(start.momentum)), dtype)
    chosen = Choice(start.point, start.energy, zero)
    tree = Tree(start, start, no, spans, chosen, none, none, zero, zero, zero, no, no)
    return flattenable_loop(lambda tree: ~tree.stopped & (tree.depth < max_depth), double, tree)


def _merge(
    spans: jax.Array, number: jax.Array, previous: jax.Array, latest: jax.Array, opposed: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Join leaf `number` to the subtrees that it completes, one for each trailing 1 in its binary.

    Takes the last two momenta and whether they make a U-turn. Returns the spans, and the depth of
    the first two subtrees that make one, or a depth past any if none do.
    """

    def first_of(spans: jax.Array, depth: jax.Array) -> jax.Array:
        return jnp.where(depth == 1, previous, spans[depth - 1, 0])

    def join(spans: jax.Array, subtree: _Subtree) -> _Subtree:
        depth, total, _ = subtree
        earlier_first, earlier_last, earlier_total = spans[depth]
        first, whole = first_of(spans, depth), earlier_total + total
        turned = _turns(
            (earlier_first, latest, whole),
            (earlier_first, first, earlier_total + first),
            (earlier_last, latest, total + earlier_last),
        )
        return _Subtree(depth + 1, whole, turned)

    def completes(subtree: _Subtree) -> jax.Array:
        return ((number >> subtree.depth) & 1 == 1) & ~subtree.turned

    pair, unturned = _Subtree(jnp.int32(1), previous + latest, opposed), jnp.int32(len(spans))
    if not policy().branches:  # every depth at once, since a loop would wait for the deepest chain
        depths = jnp.arange(1, len(spans) + 1, dtype=np.int32)
        totals = jnp.cumsum(jnp.concatenate([pair.total[None], spans[1:, 2]]), axis=0)
        joined = jax.vmap(join, (None, 0))(spans, _Subtree(depths[:-1], totals[:-1], None))
        every = _Subtree(depths, totals, jnp.append(opposed, joined.turned))
        depth, total, turned = take(every, jnp.argmin(completes(every)))
        odd, span = number & 1 == 1, jnp.stack([first_of(spans, depth), latest, total])
        spans = jnp.where((odd & (depths - 1 == depth))[:, None, None], span, spans)
        return spans, jnp.where(odd & turned, depth - 1, unturned)

    def join_all(_: int, state: PyTree) -> PyTree:
        spans, _ = state
        depth, total, turned = lax.while_loop(completes, functools.partial(join, spans), pair)
        span = lax.optimization_barrier((first_of(spans, depth), latest, total))
        for row, momentum in enumerate(span):
            spans = lax.dynamic_update_slice(
                spans, momentum[None, None], (depth, *np.int32([row, 0]))
            )
        return spans, jnp.where(turned, depth - 1, unturned)

    # An even leaf waits for the next. Unlike a branch, a loop of no turns leaves `spans` uncopied.
    return lax.fori_loop(0, number & 1, join_all, (spans, unturned))


def _turns(*checks: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
    """Whether any (end, end, sum) of momenta points back on itself."""
    sums = (matmul(end, total) for *ends, total in checks for end in ends)
    return functools.reduce(jnp.minimum, sums) <= 0
