"""The kernel protocol, and the one accept step."""

from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import PyTree, branch, computed_once, is_float, select
from jaxmcmc.core.random import Stream
from jaxmcmc.core.report import Reporter
from jaxmcmc.core.struct import Struct, static
from jaxmcmc.core.target import Point, Target

WARMUP = 1000
"""The default warm-up, in steps, of a kernel that does not ask for its own."""


class Info(Struct):
    """What happened in one step."""

    accepted: Any
    """Whether the proposal was taken, or the share that were; None for an exact draw."""
    faults: dict[str, Any]
    """Events that drivers count over every step and report, such as "nan"."""
    stats: dict[str, Any]
    """Small values that are stored beside each kept draw."""
    blocks: dict[str, Info] | None = None
    """For a Gibbs sweep, the same for each block."""
    feedback: Any = None
    """What the kernel's warm-up reads of the step, if `accepted` is not enough."""


class WarmupSchedule(Struct):
    """The outline of a warm-up."""

    total: jax.Array
    flexible: jax.Array
    """Whether it may end before `total` steps."""
    scatter: jax.Array
    """Whether several chains start from one point."""
    chains: int = static()
    round_length: int = static()


class Window(Struct):
    """One round of warm-up, over all chains."""

    seen: PyTree
    """What `Tuner.explore` reported, by default each `Point`, with leading (chain, step) axes."""
    accepted: jax.Array
    """Shaped (chain, step)."""
    done: jax.Array
    """Warm-up steps so far, this round included."""
    total: jax.Array


class Transition(Struct):
    """A Markov transition: settings alone, with no target. Subclasses must define `move`.

    `point.x` is one unconstrained vector, whatever the position's structure and constraints.
    """

    uses_gradient: ClassVar[bool] = False
    """Whether points carry their gradient."""
    ragged: ClassVar[bool] = False
    """Whether a step's work varies so much that a CPU should take the chains one by one."""
    in_step: ClassVar[bool] = False
    """Whether, though ragged, most chains do the same work, so that many make a good batch."""
    flattens: ClassVar[bool] = False
    """Whether an accelerator should flatten its loops, so that no chain waits for another's."""
    uses_density: ClassVar[bool] = True
    """False for a draw from a conditional that the user wrote."""
    marginal: ClassVar[bool] = False
    """Whether `point.lp` has some leaves summed out."""

    @property
    def runs_user_code(self) -> bool:
        """Whether it runs code that is not staged, and so may read a global that has changed."""
        return not type(self).__module__.startswith("jaxmcmc.")

    def evaluations(self, target: Target) -> int:
        """Roughly how many times a step evaluates the density."""
        return 4 if self.ragged else 1

    def move(
        self, target: Target, noise: PyTree, point: Point, tuning: PyTree
    ) -> tuple[Point, Info]:
        """One step of one chain, which must leave the target invariant."""
        raise NotImplementedError(f"{type(self).__name__} must define move()")

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> PyTree:
        """The part of a step that does not depend on the chain. Drivers make it in bulk."""
        return stream.key()

    def init(self, target: Target) -> PyTree:
        """The tuning before any warm-up. All chains share it."""
        return None

    def init_among(self, target: Target, starts: Point) -> PyTree:
        """The same, where a driver has all the chains' starts to hand."""
        return self.init(target)

    def adapt(self, target: Target, tuning: PyTree, window: Window) -> PyTree:
        """New tuning after a round of warm-up."""
        return tuning

    def tuner(self, target: Target) -> Tuner | None:
        """What runs the warm-up; None if there is nothing to learn."""
        return None if type(self).adapt is Transition.adapt else Tuner(self)

    def reporter(self, target: Target) -> Reporter:
        """What a result says of this kernel."""
        return Reporter()

    def innermost(self, target: Target) -> Iterator[tuple[Transition, Target]]:
        """The kernels that do the moving, with their targets, through any Gibbs sweeps."""
        yield self, target

    def prepare(self, target: Target, data: PyTree) -> Transition:
        """Fit the settings to the target's shapes, and stage the user's functions."""
        return self

    def specialize(self, target: Target) -> Transition:
        """The prepared kernel, with what it reads from the staged density."""
        return self

    def as_sampler(self, target: Target) -> tuple[Transition, Target]:
        """The kernel and its target, if it is the whole sampler and so may change coordinates."""
        return self, target

    def tuned(self, target: Target, tuning: PyTree) -> Target:
        """That target, with whatever `tuning` says of those coordinates."""
        return target

    def check(self, target: Target) -> None:
        """Raise if the prepared kernel cannot move this target."""
        target.require_density(type(self).__name__)
        target.require_continuous(type(self).__name__)

    def integers(self, target: Target) -> set[int]:
        """The indices of the leaves for which the prepared kernel draws integers."""
        return set()

    def locate(self, target: Target, value: PyTree, lp: Any = None) -> Point:
        """The point at a natural value. `lp` is the density there, if it is known."""
        x = target.unconstrain(value)
        if self.uses_gradient:
            return target.evaluate(x, gradient=True)
        return Point(x, target.lp(value) if lp is None else lp, target.constrain(x)[1])

    def restore(self, target: Target, point: Point, earlier: Point) -> Point:
        """`point`, just located, with whatever else the chain carries over from an earlier run."""
        return point

    def value(self, target: Target, x: PyTree) -> PyTree:
        """The natural value at a point's `x`."""
        return target.constrain(x)[0]

    def value_after(self, target: Target, value: PyTree, before: Point, after: Point) -> PyTree:
        """Where a move from `value` ended. A refused one is not rounded by the constraints."""
        moved = self.value(target, after.x)
        if after.log_jacobian is None:
            return moved
        return select(jnp.any(after.x != before.x), moved, value)


class Tuner(Struct):
    """Warm-up as rounds: chains `explore` apart, then `pool` what they saw.

    `shared` is common to all chains and fixed during a round. `scratch` is each chain's own, and
    may change at every step. Neither outlives the warm-up. The base class moves with the kernel
    and pools with its `adapt`.
    """

    kernel: Transition
    stops_early: ClassVar[bool] = False
    """Whether the default warm-up ends once `settled` says so."""

    def steps(self, target: Target, chains: int) -> int:
        """The length of the default warm-up."""
        return WARMUP

    def round_length(self, target: Target) -> int:
        return 50

    def start(self, target: Target, tuning: PyTree, schedule: WarmupSchedule) -> PyTree:
        """The first `shared`."""
        return tuning

    def scratch(self, target: Target, shared: PyTree) -> PyTree:
        return None

    def noise(self, target: Target, stream: Stream, shared: PyTree) -> PyTree:
        return self.kernel.noise(target, stream, shared)

    def explore(
        self, target: Target, noise: PyTree, point: Point, shared: PyTree, scratch: PyTree
    ) -> tuple[Point, Info, PyTree, PyTree]:
        """One step, which need not be invariant: the point, info, scratch and what was seen."""
        point, info = self.kernel.move(target, noise, point, shared)
        return point, info, scratch, point

    def pool(
        self, target: Target, shared: PyTree, scratch: PyTree, window: Window
    ) -> tuple[PyTree, PyTree]:
        """New `shared` and `scratch`; the second has a leading chain axis."""
        return self.kernel.adapt(target, shared, window), scratch

    def sources(self, shared: PyTree) -> jax.Array | None:
        """After `pool`, the chain whose point each chain goes on from; None for its own."""
        return None

    def settled(self, shared: PyTree) -> Any:
        return False

    def finish(self, target: Target, shared: PyTree) -> PyTree:
        """The tuning to sample with."""
        return shared


class MoveTuner(Tuner):
    """A warm-up that, after a burn-in, needs only the kernel's own moves and NumPy.

    So `sample` compiles one program for warm-up and sampling, and pools on the host. `start`,
    `scratch`, `pool` and `finish` must take NumPy arrays as well as traced ones.
    """

    def burning_in(self, shared: PyTree) -> Any:
        """Whether the next round is one of `burn_in`."""
        raise NotImplementedError

    def burn_in(
        self, target: Target, noise: PyTree, point: Point, shared: PyTree, scratch: PyTree
    ) -> tuple[Point, Info, PyTree, PyTree]:
        """`explore`, for such a round."""
        raise NotImplementedError

    def move(
        self, target: Target, noise: PyTree, point: Point, shared: PyTree, scratch: PyTree
    ) -> tuple[Point, Info, PyTree, PyTree]:
        """`explore`, for any other round."""
        raise NotImplementedError

    def current(self, shared: PyTree) -> PyTree:
        """The tuning of the next round's moves."""
        raise NotImplementedError

    def observe(self, point: Point, info: Info) -> tuple[Any, ...]:
        """What `pool` sees of a move."""
        raise NotImplementedError

    def places(self, seen: tuple[Any, ...]) -> PyTree:
        """From that, `point.unmapped`."""
        raise NotImplementedError

    def remaps(self, target: Target) -> bool:
        """Whether the coordinates are learnt too. Then the next three follow each `pool`."""
        return False

    def remap_is_due(self, shared: PyTree) -> Any:
        raise NotImplementedError

    def remap(self, target: Target, tuning: PyTree, seen: PyTree, points: Point) -> PyTree:
        """A proposal, and all the chains' points under it. This is always compiled."""
        raise NotImplementedError

    def adopt(self, shared: PyTree, proposal: PyTree) -> tuple[PyTree, Any]:
        """The next `shared`, and whether it took the proposal."""
        raise NotImplementedError

    def idle_until(self, shared: PyTree) -> Any:
        """The step before which `pool` changes nothing, so that rounds can be run together."""
        raise NotImplementedError


def accept(
    log_uniform: jax.Array, current: Point, proposal: Point, log_correction: Any = 0.0
) -> tuple[Point, Info]:
    """The Metropolis-Hastings choice. Proposals with a NaN or +inf density are refused and counted.

    `log_correction` is log q(current | proposal) - log q(proposal | current).
    """
    proposal = proposal.replace(lp=computed_once(proposal.lp))
    infinite = proposal.lp == jnp.inf
    nan = jnp.isnan(proposal.lp)
    log_ratio = proposal.logdensity - current.logdensity
    if not isinstance(log_correction, float) or log_correction:
        nan |= (proposal.lp > -jnp.inf) & ~jnp.less(log_correction, jnp.inf)
        log_ratio += log_correction
    accepted = (log_uniform < log_ratio) & ~infinite & ~nan
    info = Info(accepted, {"nan": nan, "infinite": infinite}, {"accepted": accepted})
    return branch(accepted, proposal, current), info


def integer_leaves(target: Target, drawn: PyTree) -> set[int]:
    """The indices of the moving leaves that are not floats in the template `drawn`."""
    leaves = zip(target.moving.indices, jax.tree.leaves(drawn))
    return {index for index, leaf in leaves if not is_float(leaf.dtype)}


def cast(value: PyTree, target: Target) -> PyTree:
    return jax.tree.map(lambda x, like: x.astype(like.dtype), value, target.template)


def require_kernel(kernel: Any, name: str) -> None:
    if isinstance(kernel, type) and issubclass(kernel, Transition):
        raise TypeError(f"{name} is a class; call it: {kernel.__name__}(...).")
    if not isinstance(kernel, Transition):
        raise TypeError(
            f"{name} must be a kernel, such as mc.RandomWalk() or mc.Conditional(fn); "
            f"got {kernel!r}."
        )
