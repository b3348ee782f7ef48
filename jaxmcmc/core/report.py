"""What a kernel tells a result about itself."""

from collections.abc import Iterator
from typing import Any

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.struct import Struct


class Reporter(Struct):
    """Reads a kernel's tuning and points on the host. It holds no array, so it outlives a trace.

    `tuning` is that of one run, with no chain axis. `points` has one.
    """

    def describe(self, tuning: PyTree) -> str:
        """What warm-up chose, for `result.method`."""
        return ""

    def figures(self, points: PyTree) -> dict[str, Any]:
        """For `result.figures`. A batch of runs has further leading axes, and may be traced."""
        return {}

    def problems(self, points: PyTree) -> Iterator[tuple[str, str]]:
        """The kind and message of each problem that only this kernel can see."""
        return iter(())

    def advice(self, acceptance: float, where: str) -> str | None:
        """A cure for poor mixing, if the acceptance rate shows one. `where` names the block."""
        return None

    def scales(self) -> tuple[str, ...]:
        """The parameters whose funnels the kernel has removed."""
        return ()

    def modes(self, tuning: PyTree) -> tuple[Any, bool] | None:
        """If it jumps between modes, their fitted weights, and whether it had room for no more."""
        return None

    def superchains(self, tuning: PyTree) -> int:
        """If not 0, chains whose numbers are equal modulo this began at one point."""
        return 0

    @property
    def blocks(self) -> dict[str, Reporter]:
        """By Gibbs block, in the order of the sweep. The name is empty outside `Gibbs`."""
        return {"": self}
