"""Random-walk Metropolis."""

from dataclasses import field
from typing import Any

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, as_array, matmul, namespace
from jaxmcmc.core.random import Stream
from jaxmcmc.core.report import Reporter
from jaxmcmc.core.struct import Requirements
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info, Tuner, accept
from jaxmcmc.dist import MultivariateNormal
from jaxmcmc.dist.base import is_positive
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.walk_adaptation import WalkTuner, WalkTuning, initial_tuning, two_humped


class FixedSteps(Reporter):
    """For a walk whose steps the user chose."""

    def advice(self, acceptance: float, where: str) -> str | None:
        if 0.1 <= acceptance <= 0.9:
            return None
        fault, cure = ("small", "larger") if acceptance > 0.9 else ("large", "smaller")
        return (
            f"With {acceptance:.0%} of proposals accepted{where}, the steps look too {fault}: use "
            f"a {cure} scale, or let mc.RandomWalk() tune it, or take more draws."
        )


class RandomWalk(Kernel):
    """Metropolis with symmetric steps on the unconstrained scale.

    With no arguments, warm-up learns the steps' size and covariance. Otherwise they are fixed and
    Gaussian: `scale` is their standard deviation (a number, or a pytree like the position), or
    `covariance` is their covariance, over the position's elements in JAX's order.
    """

    scale: PyTree = None
    covariance: Any = None
    root: Any = field(default=None, init=False, repr=False)
    """The covariance's Cholesky factor, once the kernel is prepared."""

    def __post_init__(self) -> None:
        if self.scale is not None and self.covariance is not None:
            raise TypeError("RandomWalk takes a scale or a covariance, not both.")
        if self.covariance is not None:
            vars(self)["covariance"] = MultivariateNormal(0.0, self.covariance).covariance
        super().__post_init__()

    def requirements(self) -> Requirements:
        for scale in jax.tree.leaves(self.scale):
            yield is_positive(as_array(scale, float)), "scale must be positive and finite"

    def prepare(self, target: Target, data: PyTree) -> Kernel:
        if self.covariance is not None and self.covariance.shape != (target.size,) * 2:
            raise ValueError(
                f"RandomWalk: the covariance has shape {self.covariance.shape}, but the position "
                f"has {target.size} free elements."
            )
        if self.covariance is not None:
            root = namespace(self.covariance).linalg.cholesky(self.covariance)
            return self.replace(root=root.astype(target.dtype))
        return self if self.scale is None else self.replace(scale=_per_element(self.scale, target))

    def init(self, target: Target) -> PyTree:
        return initial_tuning(target) if self._tunes else None

    def tuner(self, target: Target) -> Tuner | None:
        return WalkTuner(self) if self._tunes else None

    def reporter(self, target: Target) -> Reporter:
        return Reporter() if self._tunes else FixedSteps()

    @property
    def _tunes(self) -> bool:
        return self.scale is None and self.covariance is None

    def noise(self, target: Target, stream: Stream, tuning: WalkTuning) -> PyTree:
        if self._tunes:
            step = tuning.unwhiten(two_humped(stream, target.size))
        elif self.covariance is None:
            step = self.scale * stream.normal((target.size,))
        else:
            step = matmul(self.root, stream.normal((target.size,)))
        return step, stream.log_uniform()

    def move(
        self, target: Target, noise: PyTree, point: Point, tuning: PyTree
    ) -> tuple[Point, Info]:
        step, log_uniform = noise
        return accept(log_uniform, point, target.evaluate(point.x + step))


def _per_element(scale: PyTree, target: Target) -> Any:
    xp = namespace(scale)
    if isinstance(scale, int | float | np.generic) or getattr(scale, "ndim", None) == 0:
        return xp.asarray(scale, target.dtype)
    try:
        pieces = zip(target.moving.structure.flatten_up_to(scale), target.free_shapes)
        flat = [xp.broadcast_to(xp.asarray(s, target.dtype), shape).ravel() for s, shape in pieces]
    except TypeError, ValueError:
        shapes = target.moving.structure.unflatten(target.free_shapes)
        raise ValueError(
            f"RandomWalk: scale must be one number, or be arranged like the position, {shapes}."
        ) from None
    return xp.concatenate(flat)
