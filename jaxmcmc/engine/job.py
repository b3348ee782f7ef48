"""A kernel and a target, checked and fitted to each other."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcmc.constraints import Constraint, Integer, real
from jaxmcmc.core.arrays import PyTree, default_int, float_for, is_float, is_traced, namespace
from jaxmcmc.core.backend import Cost, policy
from jaxmcmc.core.inputs import stage_density
from jaxmcmc.core.names import named_leaves
from jaxmcmc.core.struct import Struct, static
from jaxmcmc.core.target import Leaf, Part, Target
from jaxmcmc.core.transition import MoveTuner, Transition, Tuner, require_kernel
from jaxmcmc.engine.behaviour import behaviour_of
from jaxmcmc.tracing.staging import Staged, stage, traces_in


class Default(NamedTuple):
    """In place of a kernel: the rule that picks one, once the density is staged."""

    choose: Callable[[Target], Transition]


class Job(Struct):
    """Everything that a compiled program reads. Its structure identifies that program."""

    kernel: Transition
    target: Target
    keep: Staged | None = None
    behaviour: Hashable = static(default=None)
    """What the user's own kernels compute today: like a density, they may read a global."""

    @property
    def tuner(self) -> Tuner | None:
        return self.kernel.tuner(self.target)

    @property
    def kernels(self) -> list[Transition]:
        """The kernel itself, or each block of a sweep."""
        return [kernel for kernel, _ in self.kernel.innermost(self.target)]

    @property
    def uses_density(self) -> bool:
        return any(kernel.uses_density for kernel in self.kernels)

    @property
    def ragged(self) -> bool:
        return any(kernel.ragged for kernel in self.kernels)

    @property
    def stepwise(self) -> bool:
        """Whether it takes the loops of `engine.stepwise`, which can watch a warm-up."""
        return self.kernel.flattens or isinstance(self.tuner, MoveTuner)

    @property
    def flat(self) -> bool:
        return self.kernel.flattens and not policy().branches

    @property
    def cost(self) -> Cost:
        size, traces = self.target.size, traces_in(self.kernel) + self.target.traces
        return Cost(
            size,
            largest=max(1, size, *(trace.largest for trace in traces)),
            work=size + sum(trace.work for trace in traces),
            ragged=self.ragged,
            in_step=all(kernel.in_step or not kernel.ragged for kernel in self.kernels),
            blackbox=self.target.is_blackbox,
        )

    @property
    def evaluations(self) -> int:
        """Of the density, in one step of the costliest kernel."""
        return max(each.evaluations(block) for each, block in self.kernel.innermost(self.target))

    @property
    def kept_template(self) -> PyTree:
        return self.target.template if self.keep is None else self.keep.output

    def position(self, x: PyTree) -> PyTree:
        return self.kernel.value(self.target, x)

    def kept(self, x: PyTree) -> PyTree:
        return self.position(x) if self.keep is None else self.keep(self.position(x))

    def conform(self, positions: PyTree) -> PyTree:
        """Positions, with any leading axes, in the dtypes that the job settled on."""

        def convert(leaf: Leaf, x: Any) -> Any:
            if not is_float(leaf.dtype) and not is_traced(x) and np.any(np.round(x) != x):
                raise ValueError(
                    f"{leaf.name!r} is an integer, so it must start at a whole number."
                )
            return namespace(x).asarray(x, leaf.dtype)

        leaves, structure = jax.tree.flatten(positions)
        return jax.tree.unflatten(structure, map(convert, self.target.leaves, leaves))


def make_job(
    logdensity: Callable[..., Any] | None,
    template: PyTree,
    kernel: Transition | Default,
    data: PyTree,
    constraints: PyTree,
    keep: Callable[[PyTree], PyTree] | None = None,
    dtype: np.dtype | None = None,
    whole: bool = True,
) -> Job:
    """Trace the user's functions for positions like `template`, whose floats set the dtype.

    `whole` is False for a kernel that only serves another sampler.
    """
    target = bare_target(template, constraints, dtype)
    if isinstance(kernel, Default):
        target = as_declared(target, logdensity, data)
        kernel = kernel.choose(target).prepare(target, data)
    else:
        require_kernel(kernel, "kernel")
        kernel, target = _settle_dtypes(kernel, target, data)
        target = _with_density(target, logdensity, data)
    kernel = kernel.specialize(target)
    kernel.check(target)
    for name, setting in named_leaves(kernel):
        if not isinstance(setting, int | float | np.generic | np.ndarray | jax.Array):
            raise TypeError(f"The kernel's field {name!r} is not a number. Declare it mc.static().")
    if whole:
        kernel, target = kernel.as_sampler(target)
    kept = None if keep is None else stage(keep, target.template, name="keep")
    return Job(kernel, target, kept, behaviour_of(kernel, target))


def bare_target(template: PyTree, constraints: PyTree, dtype: np.dtype | None) -> Target:
    """With no density yet, and the dtypes of `template`."""
    leaves = tuple(Leaf(name, x.shape, x.dtype) for name, x in named_leaves(template))
    dtype = float_for(leaves) if dtype is None else dtype
    whole = Part(jax.tree.structure(template), tuple(range(len(leaves))))
    target = Target(None, (real,) * len(leaves), None, leaves, whole, whole, dtype)
    return target.constrained(constraints)


def as_declared(target: Target, logdensity: Callable[..., Any] | None, data: PyTree) -> Target:
    """The full target, in which only the leaves that are declared so are discrete."""
    return _with_density(_retyped(target, _declared_integers(target)), logdensity, data)


def _with_density(target: Target, logdensity: Callable[..., Any] | None, data: PyTree) -> Target:
    if logdensity is None:
        return target
    return target.replace(density=stage_density(logdensity, target.template, data, target.dtype))


def _declared_integers(target: Target) -> set[int]:
    return {i for i, c in enumerate(target.constraints) if isinstance(c, Integer)}


def _retyped(target: Target, discrete: set[int]) -> Target:
    def typed(index: int, leaf: Leaf) -> Leaf:
        whole = leaf.dtype if leaf.dtype == bool else default_int()
        return leaf._replace(dtype=whole if index in discrete else target.dtype)

    return target.replace(leaves=tuple(typed(*each) for each in enumerate(target.leaves)))


def _settle_dtypes(kernel: Transition, target: Target, data: PyTree) -> tuple[Transition, Target]:
    """A leaf is discrete if it is declared so, or if its block draws integers."""
    declared = _declared_integers(target)
    free = {i for i, c in enumerate(target.constraints) if type(c) is Constraint}

    def prepare(discrete: set[int]) -> tuple[Transition, Target]:
        retyped = _retyped(target, discrete)
        return kernel.prepare(retyped, data), retyped

    # The user's functions may index with one whole-number start and do float arithmetic on another.
    discrete = declared | {i for i in free if not is_float(target.leaves[i].dtype)}
    try:
        prepared, typed = prepare(discrete)
    except TypeError, ValueError:
        if discrete == declared:
            raise
        prepared, typed = prepare(discrete := declared)
    for _ in target.leaves:
        drawn = prepared.integers(typed)
        if declared | drawn == discrete:
            break
        prepared, typed = prepare(discrete := declared | drawn)
    return prepared, typed
