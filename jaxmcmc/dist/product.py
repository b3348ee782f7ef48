"""One interface to whatever users pass as a distribution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.random import Shape, Stream, key_template
from jaxmcmc.core.struct import Struct, static
from jaxmcmc.core.target import conform
from jaxmcmc.dist.base import Distribution
from jaxmcmc.tracing.conversions import own_views
from jaxmcmc.tracing.staging import Staged, stage


class Foreign(Struct):
    """Any other object with `sample(key)` and `log_prob(x)`, staged."""

    draw: Staged
    log_prob: Staged

    def noise(self, stream: Stream, shape: Shape) -> PyTree:
        return stream.key()

    def template(self, shape: Shape) -> PyTree:
        return self.draw.output


class Product(Struct):
    """Independent distributions that together draw one pytree."""

    parts: tuple[Distribution | Foreign, ...]
    shapes: tuple[Shape, ...] = static()
    structure: Any = static()

    @property
    def template(self) -> PyTree:
        return self.structure.unflatten(p.template(s) for p, s in zip(self.parts, self.shapes))

    def noise(self, stream: Stream) -> PyTree:
        return [part.noise(stream, shape) for part, shape in zip(self.parts, self.shapes)]

    def draw(self, noise: PyTree) -> PyTree:
        return self.structure.unflatten(part.draw(n) for part, n in zip(self.parts, noise))

    def log_prob(self, value: PyTree) -> jax.Array:
        pieces = zip(self.parts, self.structure.flatten_up_to(value))
        return sum((jnp.sum(part.log_prob(x)) for part, x in pieces), start=jnp.asarray(0.0))


def as_product(source: Any, template: PyTree, name: str) -> Product:
    """A distribution, or a pytree of them, as the distribution of a value shaped like `template`.

    With no template, the value has the distributions' own shapes.
    """
    structure: Any
    parts, structure = jax.tree.flatten(source, is_leaf=_is_distribution)
    if not parts or not all(map(_is_distribution, parts)):
        got = "an array" if isinstance(source, jax.Array) else type(source).__name__
        raise TypeError(
            f"{name} must be a distribution, such as mc.dist.Normal(0, 1), or another object "
            f"with sample(key) and log_prob(x); got {got}."
        )
    try:
        likes = [None] * len(parts) if template is None else structure.flatten_up_to(template)
    except ValueError:
        raise ValueError(
            f"{name} must be arranged like its value, {jax.tree.map(np.shape, template)}."
        ) from None
    fitted, shapes = zip(*(_fit(part, like, name) for part, like in zip(parts, likes)))
    return own_views(Product(fitted, shapes, structure))


def _is_distribution(node: Any) -> bool:
    return hasattr(node, "sample") and hasattr(node, "log_prob")


def _fit(part: Any, like: PyTree, name: str) -> tuple[Distribution | Foreign, Shape]:
    if isinstance(part, type):
        raise TypeError(f"{name} is the class {part.__name__}; call it with its parameters.")
    if not isinstance(part, Distribution):
        draw = stage(
            part.sample,
            key_template(),
            name=name,
            then=lambda value: value if like is None else conform(value, like, name),
        )
        return Foreign(draw, stage(part.log_prob, draw.output, name=name)), ()
    if like is None:
        return part.for_reuse(), part.shape
    if not isinstance(like, jax.ShapeDtypeStruct):
        raise ValueError(
            f"{name} is one distribution, but its value is {jax.tree.map(np.shape, like)}. "
            "Give a distribution for each leaf, arranged in the same way."
        )
    if not part.fills(like.shape):
        raise ValueError(f"{name} draws shape {part.shape}, but its value has shape {like.shape}.")
    return part.for_reuse(), like.shape
