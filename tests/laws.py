"""Many densities in one function. `data` picks among them, so they share a compiled program."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxmcmc as mc

SIZE = 10


def normal(z):
    return -jnp.sum(z**2) / 2


def funnel(z, shape=None):
    """Neal's, in which the log variance has sd 3, less `shape[0]`."""
    sd = 3 if shape is None else 3 - shape[0]
    return normal(z[0] / sd) - (len(z) - 1) * z[0] / 2 + normal(z[1:]) * jnp.exp(-z[0])


def draw_funnel(key):
    z = jax.random.normal(key, (SIZE,))
    return jnp.append(3 * z[0], jnp.exp(1.5 * z[0]) * z[1:])


def two_modes(z, shape):
    """A standard normal, and another of the given log mass and width, far along the first axis."""
    log_mass, width = shape
    second = normal(z.at[0].add(-100 * width) / width) - len(z) * jnp.log(width)
    return jnp.logaddexp(normal(z), log_mass + second)


def misleading(z, shape):
    """A standard normal whose gradient comes out multiplied by `shape[0]`."""
    return shape[0] * normal(z) + (1 - shape[0]) * lax.stop_gradient(normal(z))


SCALARS = {
    "normal": lambda z, shape: normal(z),
    "mixture": lambda z, shape: mc.targets.mixture(z),
    "Cauchy": lambda z, shape: -jnp.log1p(z**2),
    "Laplace": lambda z, shape: -jnp.sqrt(z**2),
    "exponential": lambda z, shape: jnp.where(z > 0, -z, -jnp.inf),
    "unguarded gamma": lambda z, shape: 2 * jnp.log(z) - z,
    "infinite band": lambda z, shape: jnp.where(abs(z - 1) < 0.01, jnp.inf, normal(z)),
    "flat": lambda z, shape: 0 * z,
    "two wells": lambda z, shape: normal((abs(z) - 2) / 1e-4),
    "sums": lambda z, shape: -(shape[1] - 2 * z * shape[0] + 10**6 * z**2) / 2,
}

VECTORS = {
    "normal": lambda z, shape: normal(z),
    "Student": lambda z, shape: -2 * jnp.sum(jnp.log1p(z**2 / 3)),
    "ridge": lambda z, shape: normal(z.at[1].set((z[1] - z[0] ** 2) / 0.3)),
    "walls": lambda z, shape: jnp.where(jnp.all(z[:3] > 0), normal(z), -jnp.inf),
    "funnel": funnel,
    "two modes": two_modes,
    "misleading": misleading,
}


def logdensity(x, data):
    laws = VECTORS if x.ndim else SCALARS
    z = (x - data["centre"]) / data["scale"]
    return lax.switch(data["law"], list(laws.values()), z, data["shape"])


def choose(name, like, centre=0.0, scale=1.0, shape=(0.0, 0.0)):
    """The data that select a law for a position of this shape."""
    return {
        "law": np.int32(list(VECTORS if like else SCALARS).index(name)),
        "centre": np.full(like, centre, float),
        "scale": np.full(like, scale, float),
        "shape": np.array(shape, float),
    }


def fit(name, init, kernel=None, *, seed=0, centre=0.0, scale=1.0, shape=(0.0, 0.0), **settings):
    stacked = getattr(init, "stacked", getattr(init, "position", None))
    like = np.shape(init) if stacked is None else np.shape(stacked)[1:]
    data = choose(name, like, centre, scale, shape)
    return mc.sample(jax.random.key(seed), logdensity, init, kernel, data=data, **settings)


def kinds(result):
    return [problem.kind for problem in result.problems]


def may_warn(test):
    """For a test that reads `result.problems` itself, in a module where warnings are errors."""

    @functools.wraps(test)
    def quiet(*arguments, **fixtures):
        with warnings.catch_warnings(action="ignore", category=mc.SamplingWarning):
            test(*arguments, **fixtures)

    return quiet
