"""The state of one tempered chain, and what it has learnt about the evidence and its own travel."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, namespace
from jaxmcmc.core.report import Reporter
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point
from jaxmcmc.modes.bridge import Bridge

_ENOUGH_TRIPS = 3
"""For each chain, on average."""


class Ledger(Struct):
    """Sums over sweeps. A link joins a rung to the one before, or the first to the reference."""

    sweeps: Any
    round_trips: Any
    rejections: Any
    """For each link."""
    bridges: Bridge
    """For each link, and last for the jumps."""

    @classmethod
    def empty(cls, rungs: int, dtype: Any) -> Ledger:
        zero = jnp.int32(0)
        return cls(zero, zero, jnp.zeros(rungs, dtype), Bridge.empty(rungs + 1, dtype))

    def __add__(self, other: Ledger) -> Ledger:
        return Ledger(*(a + b for a, b in zip(vars(self).values(), vars(other).values())))


class Replicas(Point):
    """`x` and `lp` are the coldest replica's. The figures need a chain axis, as in a `Result`."""

    values: PyTree = None
    """Natural values, from the hottest rung to the coldest."""
    inbound: Any = None
    """Whether each came from the reference, and has yet to reach the target."""
    ledger: Any = None
    unmoved: Any = None
    """Whether they are all still at the start."""

    @property
    def round_trips(self) -> Any:
        return self.ledger.round_trips

    @property
    def swap_rates(self) -> Any:
        rejections = self.ledger.rejections
        return (
            1 - rejections.sum(-2) / self.ledger.sweeps.sum(-1).astype(rejections.dtype)[..., None]
        )

    @property
    def log_evidence(self) -> Any:
        return self._evidence()[0]

    @property
    def log_evidence_error(self) -> Any:
        return self._evidence()[1]

    def _evidence(self) -> tuple[Any, Any]:
        """Along the ladder, or across the jumps if that is more precise; and its standard error."""
        xp, bridges = namespace(self.ledger), self.ledger.bridges
        sweeps = self.ledger.sweeps.astype(bridges.total.dtype)[..., None]

        def routes(links: Any) -> Any:
            return xp.stack([links[..., :-1].sum(-1), links[..., -1]])

        with np.errstate(all="ignore"):
            estimates, variances = map(routes, bridges.summed(-3).estimate(sweeps.sum(-2)))
            if (chains := sweeps.shape[-2]) > 1:  # their spread allows for autocorrelation
                spread = routes(bridges.estimate(sweeps)[0]).var(-1, ddof=1) / chains
                variances = xp.where(spread >= 0, xp.maximum(variances, spread), np.inf)
        by_jumps = variances[1] < variances[0]
        return xp.where(by_jumps, estimates[1], estimates[0])[()], xp.sqrt(variances.min(0))

    def problems(self) -> Iterator[tuple[str, str]]:
        trips, rates = self.round_trips, self.swap_rates
        if trips.sum() >= _ENOUGH_TRIPS * trips.size:
            return
        worst = np.argmin(rates)
        if rates[worst] >= 0.2:
            advice = "Take more draws (`thin` saves memory), or use a kernel that mixes faster."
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


class LadderReporter(Reporter):
    inner: Reporter

    def describe(self, tuning: Any) -> str:
        return f"Tempering: {len(tuning.betas)} rungs"

    def figures(self, points: Replicas) -> dict[str, Any]:
        log_evidence, error = points._evidence()
        return {
            "log_evidence": log_evidence,
            "log_evidence_error": error,
            "round_trips": points.round_trips,
            "swap_rates": points.swap_rates,
        }

    def problems(self, points: Replicas) -> Iterator[tuple[str, str]]:
        return points.problems()


def swap(gaps: jax.Array, tilts: jax.Array, log_uniforms: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Try every even link and then every odd one, which keeps replicas going the way they were.

    Returns the order of the replicas afterwards, and each link's chance of a refusal before.
    """
    links, order = jnp.arange(len(gaps)), jnp.arange(len(tilts))
    chances = jnp.nan_to_num(jnp.exp(jnp.minimum(gaps * (tilts[:-1] - tilts[1:]), 0)))
    for parity in 0, 1:
        here = tilts[order]
        taken = (links % 2 == parity) & (log_uniforms < gaps * (here[:-1] - here[1:]))
        taken = taken.astype(order.dtype)
        order = order[jnp.arange(len(order)) + jnp.pad(taken, (0, 1)) - jnp.pad(taken, (1, 0))]
    return order, 1 - chances
