"""The state of one tempered chain, and what it has learnt about the evidence and its own travel."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, namespace, repeat, select, take
from jaxmcmc.core.report import Reporter
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point
from jaxmcmc.modes.bridge import Bridge

_ENOUGH_TRIPS = 3
"""For each chain, on average."""
_FEWEST_ARRIVALS = 12
"""Beyond the two for each rung that renew a ladder, so that a short one is not judged by luck."""


class SwapStatistics(Struct):
    """Sums over sweeps. A link joins a rung to the one before, or the first to the reference."""

    sweeps: Any
    round_trips: Any
    rejections: Any
    """For each link."""
    bridges: Bridge
    """For each link, and last for the jumps."""

    @classmethod
    def empty(cls, rungs: int, dtype: Any) -> SwapStatistics:
        zero = jnp.int32(0)
        return cls(zero, zero, jnp.zeros(rungs, dtype), Bridge.empty(rungs + 1, dtype))

    def __add__(self, other: SwapStatistics) -> SwapStatistics:
        return SwapStatistics(*(a + b for a, b in zip(vars(self).values(), vars(other).values())))

    def swap_rates(self) -> Any:
        """Like `evidence`, over a chain axis."""
        sweeps = self.sweeps.sum(-1).astype(self.rejections.dtype)
        return 1 - self.rejections.sum(-2) / sweeps[..., None]

    def evidence(self) -> tuple[Any, Any]:
        """Along the ladder, or across the jumps if that is more precise; and its standard error."""
        xp, bridges = namespace(self), self.bridges
        sweeps = self.sweeps.astype(bridges.total.dtype)[..., None]

        def routes(links: Any) -> Any:
            return xp.stack([links[..., :-1].sum(-1), links[..., -1]])

        with np.errstate(all="ignore"):
            estimates, variances = map(routes, bridges.summed(-3).estimate(sweeps.sum(-2)))
            if (chains := sweeps.shape[-2]) > 1:  # their spread allows for autocorrelation
                spread = routes(bridges.estimate(sweeps)[0]).var(-1, ddof=1) / chains
                variances = xp.where(spread >= 0, xp.maximum(variances, spread), np.inf)
        by_jumps = variances[1] < variances[0]
        return xp.where(by_jumps, estimates[1], estimates[0])[()], xp.sqrt(variances.min(0))


class Replicas(Point):
    """`x` and `lp` are the coldest replica's.

    A swap leaves the target invariant only if the hot replicas are in equilibrium too. So after a
    start without warm-up the coldest stays out of the swaps, until draws of the reference have
    renewed the rest of the ladder.
    """

    values: PyTree = None
    """Natural values, from the hottest rung to the coldest."""
    inbound: Any = None
    """Whether each came from the reference, and has yet to reach the cold end."""
    awaited: Any = None
    """Counts down their arrivals. At 0 the coldest takes part."""
    statistics: Any = None

    @classmethod
    def at(cls, value: PyTree, lp: jax.Array, rungs: int) -> Replicas:
        return cls(
            value,
            lp,
            values=repeat(value, rungs),
            inbound=jnp.zeros(rungs, bool),
            awaited=jnp.int32(2 * rungs + _FEWEST_ARRIVALS),
            statistics=SwapStatistics.empty(rungs, lp.dtype),
        )

    def recording(self, entry: SwapStatistics) -> Replicas:
        """After a sweep, with its `entry` and its arrival at the cold end counted."""
        rungs, waiting, total = len(self.inbound), self.awaited > 0, self.statistics + entry
        end = jnp.arange(rungs) == jnp.where(waiting, rungs - 2, rungs - 1)
        # A replica that has just arrived is no fair draw, so the last tick is a set time: 2^k.
        on_time, arrived = total.sweeps & (total.sweeps - 1) == 0, jnp.any(self.inbound & end)
        tick = jnp.where(self.awaited > 1, arrived, waiting & on_time)
        awaited = self.awaited - tick.astype(jnp.int32)
        total = select(waiting & (awaited == 0), entry, total)  # without the transient
        return self.replace(inbound=self.inbound & ~end, awaited=awaited, statistics=total)


class LadderReporter(Reporter):
    inner: Reporter

    def describe(self, tuning: Any) -> str:
        lines = [f"Tempering: {len(tuning.betas)} rungs from beta = {tuning.betas[0]:.2g}"]
        if tuning.mixture is not None and tuning.mixture.count:
            lines[0] += f", {tuning.mixture.describe()}"
        coldest = self.inner.describe(take(tuning.tunings, -1))
        return "\n".join(lines + [f"On the coldest rung, {line}" for line in coldest.splitlines()])

    def figures(self, points: Replicas) -> dict[str, Any]:
        log_evidence, error = points.statistics.evidence()
        return {
            "log_evidence": log_evidence,
            "log_evidence_error": error,
            "round_trips": points.statistics.round_trips,
            "swap_rates": points.statistics.swap_rates(),
        }

    @property
    def blocks(self) -> dict[str, Reporter]:
        return self.inner.blocks

    def problems(self, points: Replicas) -> Iterator[tuple[str, str]]:
        trips, rates = points.statistics.round_trips, points.statistics.swap_rates()
        if trips.sum() >= _ENOUGH_TRIPS * trips.size:
            return
        worst = np.argmin(rates)
        if rates[worst] >= 0.2:
            advice = "Take more draws (`thin` saves memory), or use a kernel that mixes faster."
            advice += " Give this start a warmup." * bool(np.any(points.awaited))
        elif worst == 0 and np.median(rates) >= 0.2:
            advice = (
                f"Only {rates[0]:.1%} of the reference's draws enter the ladder: declare the "
                "target's bounds as constraints, or give a reference within them."
            )
        else:
            advice = (
                f"Some neighbours swap only {rates[worst]:.0%} of the time: use more rungs, a "
                "longer warmup or a closer reference."
            )
        yield (
            "round_trips",
            f"The replicas do not travel: {trips.size} chain(s) made {trips.sum()} round trips "
            f"between the reference and the target, and should make {_ENOUGH_TRIPS} each at "
            f"least. Modes may be missing, or have the wrong weights. {advice}",
        )


def swap(
    gaps: jax.Array, log_ratios: jax.Array, log_uniforms: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Try every even link and then every odd one, which keeps replicas going the way they were.

    Returns the order of the replicas afterwards, and each link's chance of a refusal before.
    """
    links, order = jnp.arange(len(gaps)), jnp.arange(len(log_ratios))
    chances = jnp.nan_to_num(jnp.exp(jnp.minimum(gaps * (log_ratios[:-1] - log_ratios[1:]), 0)))
    for parity in 0, 1:
        here = log_ratios[order]
        taken = (links % 2 == parity) & (log_uniforms < gaps * (here[:-1] - here[1:]))
        taken = taken.astype(order.dtype)
        order = order[jnp.arange(len(order)) + jnp.pad(taken, (0, 1)) - jnp.pad(taken, (1, 0))]
    return order, 1 - chances
