"""How a density depends on one block, worked out once for each trace."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import is_float, is_traced
from jaxmcmc.core.target import Target
from jaxmcmc.gibbs.proofs.branches import Step, find_steps, hoist_branches, tabulate
from jaxmcmc.gibbs.proofs.forms import Term, find_terms
from jaxmcmc.gibbs.proofs.owners import TANGLED, Owners, as_sum, find_owners, shares, terms_of
from jaxmcmc.gibbs.proofs.ranges import simplify
from jaxmcmc.gibbs.proofs.uniform import at_one_value
from jaxmcmc.tracing.graph import SUMS, Node, evaluate, graph_of, is_linear, upstream
from jaxmcmc.tracing.jaxpr import input_types
from jaxmcmc.tracing.sharding import varying
from jaxmcmc.tracing.staging import Staged, Trace


class Proof(NamedTuple):
    """Facts that hold for all data and all values of the other blocks."""

    independent: bool = False
    """Whether the block's elements are independent of each other, given the rest."""
    terms: frozenset[Term] | None = None
    """Functions of the block of which the log density is a linear combination."""
    tests: tuple[float | None, ...] = ()
    """What was decided of each test in the density."""
    inputs: Sequence[Node] = ()
    leaves: Sequence[Node] = ()
    output: Node | None = None
    owners: Owners | None = None
    steps: dict[Node, Step] | None = None
    """For a change point, the terms that compare it with something."""

    def lp(self, target: Target, values: Sequence[jax.Array]) -> jax.Array:
        """The log density, without the tests of support and the custom derivatives in it."""
        assert self.output
        return evaluate([self.output], self._known(target, values))[0]

    def shares(self, target: Target, values: Sequence[jax.Array]) -> list[jax.Array]:
        """Each independent element's own log density, up to a constant."""
        assert self.independent and self.output and self.owners
        known = self._known(target, values)
        return shares(self.output, self.leaves, self.owners, known, target.dtype)

    def shares_at(self, target: Target, values: Sequence[jax.Array]) -> list[jax.Array]:
        """`shares`, where each leaf is filled with one value. It can be differentiated."""
        assert self.output and self.owners
        known = self._known(target, [jnp.zeros(x.shape, x.dtype) for x in self.leaves])
        at_one_value(terms_of(self.output, self.owners), dict(zip(self.leaves, values)), known)
        return shares(self.output, self.leaves, self.owners, known, target.dtype)

    def rest(self, target: Target) -> jax.Array:
        """The constant that `shares` and `table` leave out."""
        assert self.output and self.owners
        known = self._known(target, [jnp.zeros(x.shape, x.dtype) for x in self.leaves])
        total, zeros = as_sum(self.output, self.owners, known, target.dtype)
        return total(zeros)

    def table(self, target: Target, values: jax.Array) -> jax.Array:
        """A change point's log density at each of the increasing `values`, up to a constant."""
        assert self.steps and self.output and self.owners
        known, [leaf] = self._known(target, [values[0]]), self.leaves
        return tabulate(self.output, leaf, self.owners, self.steps, known, values, target.dtype)

    def _known(self, target: Target, values: Sequence[jax.Array]) -> dict[Node, Any]:
        assert target.density
        given = target.density.inputs(target.spread(list(values)))
        return {
            node: jnp.asarray(x, node.dtype) for node, x in zip(self.inputs, given, strict=True)
        }


@dataclasses.dataclass(frozen=True)
class Premises:
    """The density's numbers, which a proof may rely on and a compiled program cannot read.

    Two sets of them are equal, and so share a program, if they lead to the same proof.
    """

    numbers: tuple[float, ...] = dataclasses.field(default=(), compare=False)
    conclusions: Any = None

    @classmethod
    def of(cls, target: Target, support: str) -> Premises:
        proof = prove(target, support, premises := cls(_numbers(target)))
        return cls(premises.numbers, (proof.terms, proof.tests))


def prove(target: Target, support: str = "real", premises: Premises | None = None) -> Proof:
    """About the moving leaves, on a support: "real", "positive", "unit" or "simplex".

    A kernel for real leaves must give its `premises`. Proofs about integers rely on no number.
    """
    if not (density := _readable(target)):
        return Proof()
    places = tuple(density.first_argument + index for index in target.moving.indices)
    numbers = _numbers(target) if premises is None else premises.numbers
    real = is_float(target.moving_leaves[0][0].dtype)
    return _prove(density.trace, places, support, numbers if real else ())


def _numbers(target: Target) -> tuple[float, ...]:
    density = _readable(target)
    known = density.numbers if density and not is_traced(density.numbers) else ()
    return tuple(number for vector in known for number in vector.tolist())


@functools.lru_cache(1024)
def _prove(
    trace: Trace, places: tuple[int, ...], support: str, numbers: tuple[float, ...]
) -> Proof:
    real = is_float(graph_of(trace).inputs[places[0]].dtype)
    graph = graph_of(trace, textbook=True) if real else graph_of(trace)
    leaves = [graph.inputs[place] for place in places]
    output, fixed, tests = simplify(graph.output, leaves, support, dict(zip(graph.inputs, numbers)))
    output = output if real else hoist_branches(output, leaves)
    owners = find_owners(output, leaves)
    terms = find_terms(output, leaves, owners, fixed, support != "real")
    independent, counts = owners.get(output) != TANGLED, leaves[0].dtype.kind == "i"
    steps = find_steps(output, leaves[0], owners) if independent and counts else None
    return Proof(independent, terms, tests, graph.inputs, leaves, output, owners, steps)


def factors(target: Target) -> dict[frozenset[int], int]:
    """The factor graph: the sets of leaves that share a term, each with that term's size."""
    if not (density := _readable(target)):
        return {frozenset(range(len(target.leaves))): target.size}
    return _factors(density.trace, density.first_argument, len(target.leaves))


@functools.lru_cache(32)
def _factors(trace: Trace, first: int, count: int) -> dict[frozenset[int], int]:
    graph = graph_of(trace)
    reads = {graph.inputs[first + index]: frozenset({index}) for index in range(count)}
    sizes: dict[Node, int] = {}
    for node in upstream([graph.output]):
        reads.setdefault(node, frozenset().union(*(reads[each] for each in node.inputs)))
        # An array is as large as the largest that went into it and read as many leaves.
        sizes[node] = max([node.size, *(sizes[x] for x in node.inputs if reads[x] == reads[node])])

    def adds_up(node: Node) -> bool:
        return node.name in SUMS or is_linear(node, [bool(reads[each]) for each in node.inputs])

    found: dict[frozenset[int], int] = {}
    for term in upstream([graph.output], adds_up):
        if not adds_up(term):
            found[reads[term]] = max(sizes[term], found.get(reads[term], 0))
    return found


def _readable(target: Target) -> Staged | None:
    """The density, unless it is derived from the user's, or typed for `shard_map`."""
    density = target.density
    if type(target) is not Target or type(density) is not Staged:
        return None
    return None if any(map(varying, input_types(density.trace.jaxpr))) else density
