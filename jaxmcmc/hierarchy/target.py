"""A target in coordinates that have no funnel.

Each block is replaced by its distance, in standard deviations, from a normal approximation to its
law given the coordinates above it. That is the user's own prior, at the present scales, times a
*site* that stands in for the likelihood. So a direction is centred where the data are strong, and
non-centred where they are weak (Papaspiliopoulos, Roberts and Sköld 2007; Kleppe 2019).

Effects that are written non-centred are first multiplied by their scales, and then treated alike.

A block's map reads only what comes before it, so the Jacobian is triangular, and the change of
variables is exact whatever the sites are.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import select
from jaxmcmc.core.struct import static
from jaxmcmc.core.target import MappedPoint, Point, Target
from jaxmcmc.hierarchy import factors
from jaxmcmc.hierarchy.blocks import Block, find_blocks, scale_names
from jaxmcmc.hierarchy.factors import Line, Map, Product, Site
from jaxmcmc.hierarchy.prior import log_prior
from jaxmcmc.hierarchy.terms import Terms
from jaxmcmc.tracing.graph import Node, evaluate

_RESOLUTION = 16
"""The fewest floats that must lie within a standard deviation."""

_MOST_RUNS = 16

type Sites = tuple[Site | None, ...]


class Hierarchy(NamedTuple):
    terms: Terms
    blocks: list[Block]
    scales: tuple[str, ...]

    @property
    def fuses(self) -> bool:
        """Whether the map has no loop and no large matrix."""
        return all(x.form == "banded" and len(x.members) <= factors.FEW for x in self.blocks)

    @property
    def has_sites(self) -> bool:
        return not all(block.exact for block in self.blocks)

    @property
    def work(self) -> int:
        """Roughly how many numbers the map computes."""
        powers = {"banded": 1, "spectral": 2, "dense": 3, "ridge": 3}
        return sum(len(x.members) ** powers[x.form] * x.members.shape[1] for x in self.blocks)

    def recentres(self, coordinate: int) -> bool:
        """Whether it is a non-centred effect, the scale of one, or mapped along with them."""
        blocks = [block for block in self.blocks if block.effects]
        read = self.terms.coordinates(each.node for block in blocks for each in block.effects)
        return bool(read[coordinate]) or any(coordinate in block.members for block in blocks)


class Hierarchical(Target):
    """`evaluate` takes the map's coordinates. `constrain` and `unconstrain` are unchanged."""

    sites: Any = None
    """For each block, from the kernel's tuning."""
    recentre: bool = static(default=False)

    @property
    def hierarchy(self) -> Hierarchy:
        return hierarchy_of(self, self.recentre)

    def evaluate(self, x: jax.Array, gradient: bool = False) -> Point:
        return _evaluate(self, x)

    def locate(self, place: jax.Array) -> Point:
        """The point at an unconstrained vector, whose density is not blurred by a round trip."""
        point, z = self.plain.evaluate(place, gradient=True), self.inverse(place)
        (_, log_jacobian), pull = jax.vjp(self.forward, z)
        [gradient] = pull((point.gradient, jnp.ones_like(log_jacobian)))
        return _point(point, z, log_jacobian).replace(gradient=gradient)

    def forward(self, z: jax.Array, first: Any = 0) -> tuple[jax.Array, jax.Array]:
        """The unconstrained vector and the log Jacobian. Depths under `first` are not mapped."""
        x, total = z, jnp.zeros((), z.dtype)
        for block, site in zip(self.hierarchy.blocks, self.sites):
            if (active := block.depth >= first) is False:
                continue
            forward, _, log_jacobian, sd = self._map(x, block, site)
            given = pick(z, block.members)
            theta = forward(given)
            # Where rounding hides z, the density no longer confines it. Such points get no mass.
            blur = abs(theta) * (_RESOLUTION * np.finfo(z.dtype).eps)
            log_jacobian += jnp.where(jnp.all(blur < sd), 0, -np.inf)
            if active is not True:
                theta, log_jacobian = select(active, (theta, log_jacobian), (given, 0))
            x, total = with_values(x, block.members, theta), total + log_jacobian
        return x, total

    def inverse(self, x: jax.Array) -> jax.Array:
        z = x
        for block, site in zip(self.hierarchy.blocks, self.sites):
            z = with_values(
                z, block.members, self._map(x, block, site).inverse(pick(x, block.members))
            )
        return z

    def prior(self, x: jax.Array, block: Block, normal: bool) -> Callable[[jax.Array], jax.Array]:
        """The block's terms as a function of it. If `normal`, heavy tails count as normal."""
        terms, inputs = self.hierarchy.terms, self._inputs

        def prior(theta: jax.Array) -> jax.Array:
            # Only what reads the block is made a function of it, so little is differentiated.
            readers = terms.readers(block.terms, block.members)
            live = dict(
                zip(readers, evaluate(readers, inputs(with_values(x, block.members, theta))))
            )
            return log_prior(terms, block.terms, live, inputs(x), normal)

        return prior

    def quadratic(self, x: jax.Array, block: Block) -> tuple[Product, jax.Array]:
        """The prior's precision and linear term, which read only blocks of a lower depth."""
        prior = self.prior(self._above(x, block), block, normal=True)
        linear, slope = jax.linearize(jax.grad(prior), jnp.zeros(block.members.shape, x.dtype))
        return lambda vector: -slope(vector), linear

    def line(self, x: jax.Array, block: Block) -> Line:
        """The block's non-centred effects, each reduced to one number by least squares."""
        terms, inputs = self.hierarchy.terms, self._inputs(self._above(x, block))
        sources = list(dict.fromkeys(each.source for each in block.effects))

        def half_square(values: list[jax.Array]) -> jax.Array:
            known = inputs | dict(zip(sources, values))
            effects = evaluate([each.node for each in block.effects], known)
            return jnp.stack([(each**2).sum() for each in effects]).sum() / 2

        def by_member(values: list[jax.Array], default: int) -> jax.Array:
            whole = jnp.full_like(x, default)
            for source, value in zip(sources, values):
                whole = with_values(whole, terms.selections[source][..., 0], value)
            return pick(whole, block.members)

        ones = [jnp.ones(each.shape, each.dtype) for each in sources]
        products, squares = jax.jvp(jax.grad(half_square), [[0 * x for x in ones]], [ones])
        slope = jnp.sqrt(abs(by_member(squares, 1)) + np.finfo(x.dtype).tiny ** 0.5)
        shifted = any(each.shifts for each in block.effects)
        return Line(slope, by_member(products, 0) / slope if shifted else None)

    def _map(self, x: jax.Array, block: Block, site: Site | None) -> Map:
        product, linear = self.quadratic(x, block)
        if not (site and block.effects):
            return _factorised(block, product, linear, site)
        line = self.line(x, block)
        ratio, site = line.ratio(site.scale), line.without_intercept(site)
        centred = _factorised(block, lambda v: product(v / ratio) / ratio, linear / ratio, site)
        return centred.divided(ratio)

    def _above(self, x: jax.Array, block: Block) -> jax.Array:
        """`x` with only what a block's map may read."""
        blocks = [each for each in self.hierarchy.blocks if each.depth >= block.depth]
        later = np.sort(np.concatenate([each.members.ravel() for each in blocks]))
        return with_values(x, later, np.zeros(len(later), x.dtype))

    def _inputs(self, x: jax.Array) -> dict[Node, Any]:
        assert self.density
        values = self.density.inputs(jax.tree.leaves(self.constrain(x)[0]))
        return dict(zip(self.hierarchy.terms.graph.inputs, map(jnp.asarray, values)))


def _factorised(block: Block, product: Product, linear: jax.Array, site: Site | None) -> Map:
    if block.form == "banded":
        return factors.banded(product, linear, site, block.width)
    if block.form == "dense":
        return factors.dense(product, linear, site)
    assert site
    return (factors.ridge if block.form == "ridge" else factors.spectral)(product, linear, site)


def mapped(target: Target, recentre: bool = False) -> Target:
    """The target with a map, or as it is if it has no hierarchy."""
    if not jax.sharding.get_abstract_mesh().empty or not hierarchy_of(target, recentre).blocks:
        return target
    return Hierarchical(**vars(target), recentre=recentre)


def pick(x: jax.Array, coordinates: np.ndarray) -> jax.Array:
    """`x[coordinates]`, by slices where it can be, since XLA fuses those."""
    if not (layout := _layout(coordinates)):
        return x[coordinates]
    runs, transposed = layout
    flat = jnp.concatenate([x[start:stop] for start, stop in runs])
    return flat.reshape(coordinates.T.shape).T if transposed else flat.reshape(coordinates.shape)


def with_values(x: jax.Array, coordinates: np.ndarray, values: Any) -> jax.Array:
    """Likewise, `x.at[coordinates].set(values)`."""
    if not (layout := _layout(coordinates)):
        return x.at[coordinates].set(values, unique_indices=True)
    runs, transposed = layout
    flat, pieces, done = (values.T if transposed else values).ravel(), [], 0
    for start, stop in runs:
        pieces += [x[done:start], flat[: stop - start]]
        flat, done = flat[stop - start :], stop
    return jnp.concatenate([piece for piece in (*pieces, x[done:]) if piece.size])


def _layout(coordinates: np.ndarray) -> tuple[list[tuple[int, int]], bool] | None:
    """The runs of consecutive coordinates, if they ascend, and whether they do so by column."""
    for transposed in False, True:
        flat = (coordinates.T if transposed else coordinates).ravel()
        steps = np.diff(flat)
        if np.all(steps > 0) and np.sum(steps > 1) < _MOST_RUNS:
            runs = np.split(flat, np.flatnonzero(steps > 1) + 1)
            return [(int(run[0]), int(run[-1]) + 1) for run in runs], transposed
    return None


def _point(point: Point, z: jax.Array, log_jacobian: jax.Array) -> MappedPoint:
    if point.log_jacobian is not None:
        log_jacobian += point.log_jacobian
    return MappedPoint(z, point.lp, log_jacobian, None, point.x)


@functools.partial(jax.jit, inline=True)
def _evaluate(target: Hierarchical, z: jax.Array) -> MappedPoint:
    def logdensity(z: jax.Array) -> tuple[jax.Array, MappedPoint]:
        place, log_jacobian = target.forward(z)
        point = _point(target.plain.evaluate(place), z, log_jacobian)
        return point.logdensity, point

    gradient, point = jax.grad(logdensity, has_aux=True)(z)
    return point.replace(gradient=gradient)


def hierarchy_of(target: Target, recentre: bool = False) -> Hierarchy:
    leaves, structure = jax.tree.flatten(target.plain)
    return _analysed(structure, tuple(map(np.shape, leaves)), recentre)


@functools.lru_cache(32)
def _analysed(structure: Any, shapes: tuple[tuple[int, ...], ...], recentre: bool) -> Hierarchy:
    target = structure.unflatten([np.broadcast_to(0.0, shape) for shape in shapes])
    blocks = find_blocks(terms := Terms(target), recentre)
    return Hierarchy(terms, blocks, scale_names(target, terms, blocks))
