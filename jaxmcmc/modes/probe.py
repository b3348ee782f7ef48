"""What `run` can do about other modes with fixed shapes and no more to compile than a density.

It reads the density along rays from the warm-up's draws, and at their mirror images. It cannot go
to a mode that it sees, so that is reported.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.backend import chain_width
from jaxmcmc.core.target import Target
from jaxmcmc.modes.rays import VALLEY, directions_of, mirror_images, radii_of
from jaxmcmc.tracing.batching import in_batches

_FAR = 10.0
"""Standard deviations from the draws' centre. A curved ridge is no longer high so far out."""
_LOWER = 4.0
"""How far under the draws' typical log density a point may lie, and still show a mode."""
_MOST_MIRRORS = 64


def sees_another_mode(
    target: Target, typical: jax.Array, centre: jax.Array, sd: jax.Array
) -> jax.Array:
    """From the draws' mean log density, and their unconstrained means and standard deviations."""
    generator, sizes = np.random.default_rng(0), list(map(math.prod, target.free_shapes))
    directions = directions_of(sd, generator)
    radii, mirrors = radii_of(directions, sd, generator), mirror_images(centre, sd, sizes)
    rays = (centre + radii[..., None] * directions[:, None]).reshape(-1, len(centre))

    def suspects(along: jax.Array) -> jax.Array:
        """The top of a parabola through each ray's second peak, which is exact for a normal."""
        along = along.reshape(radii.shape)
        rises = jnp.where(along > lax.cummin(along, axis=1), along, -jnp.inf)
        three = jnp.clip(rises.argmax(axis=1), 1, along.shape[1] - 2)[:, None] + np.arange(-1, 2)
        r, height = (jnp.take_along_axis(x, three, axis=1).T for x in (radii, along))
        left, right = jnp.diff(height, axis=0) / jnp.diff(r, axis=0)
        top = (r[0] + r[1] + left * (r[2] - r[0]) / (left - right)) / 2
        tops = centre + jnp.where(left > right, top, r[1])[:, None] * directions
        return jnp.concatenate([tops, mirrors[:_MOST_MIRRORS]])

    def read(rows: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        """Twice, in a loop, so that the density compiles once: the rays, and then the suspects."""
        values = in_batches(target.evaluate, chain_width(len(rows)))(rows).logdensity
        places = suspects(jnp.nan_to_num(values, nan=-np.inf))
        following = rows.at[: 2 * len(places)].set(jnp.concatenate([places, (places + centre) / 2]))
        return following, (values, places)

    values, (places, _) = lax.scan(read, rays, length=2)[1]
    there, halfway = values[1, : 2 * len(places)].reshape(2, -1)
    far = (abs(places - centre) > _FAR * sd).any(axis=1)
    high = (there > typical - _LOWER) & (there < np.inf)
    return jnp.any(far & high & (halfway < jnp.minimum(there, typical) - VALLEY))
