"""What a user's own kernel computes, as a value that tells compiled programs apart."""

from collections.abc import Hashable

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, take
from jaxmcmc.core.random import Stream
from jaxmcmc.core.target import Target
from jaxmcmc.core.transition import MoveTuner, Transition, WarmupSchedule, Window
from jaxmcmc.tracing.staging import by_value, stage


def behaviour_of(kernel: Transition, target: Target) -> Hashable:
    """None for the library's kernels, which read nothing but their fields."""
    if not _runs_user_code(kernel):
        return None
    word = jax.ShapeDtypeStruct((), np.uint32)
    data = jax.tree.map(
        lambda x: x if isinstance(x, jax.Array) else np.asarray(x), (kernel, target)
    )
    staged = stage(_rehearse, word, target.template, name="the kernel", data=data)
    return staged.trace, *map(by_value, staged.constants)


def _runs_user_code(tree: PyTree) -> bool:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Transition))
    kernels = [node for node in nodes if isinstance(node, Transition)]
    return any(kernel.runs_user_code or _runs_user_code(vars(kernel)) for kernel in kernels)


def _rehearse(word: jax.Array, position: PyTree, job: tuple[Transition, Target]) -> PyTree:
    """Every method that a driver compiles, once."""
    kernel, target = job
    point, stream = kernel.locate(target, position), Stream((word, word), word, target.dtype)
    tuning, tuner = kernel.init_among(target, take(point, None)), kernel.tuner(target)
    moved = kernel.move(target, kernel.noise(target, stream, tuning), point, tuning)
    if not tuner or isinstance(tuner, MoveTuner):
        return moved, tuning
    clock = word.astype(np.int32)
    shared = tuner.start(target, tuning, WarmupSchedule(clock, clock > 0, clock > 0, 1, 1))
    noise, scratch = tuner.noise(target, stream, shared), tuner.scratch(target, shared)
    _, info, scratch, seen = tuner.explore(target, noise, point, shared, scratch)
    window = Window(take(seen, (None, None)), take(info.accepted, (None, None)), clock, clock)
    return moved, tuner.pool(target, shared, take(scratch, None), window)
