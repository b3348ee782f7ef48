"""Normal mixtures whose components are `data`, so that tests share their compiled programs."""

import jax
import jax.numpy as jnp
import numpy as np


def mixture(means, sds, weights):
    given = {"means": means, "sds": sds, "weights": weights}
    return {name: np.asarray(value, float) for name, value in given.items()}


def unequal_pair(size):
    return mixture([[-4] * size, [4] * size], [0.7, 1], [0.3, 0.7])


def scattered(seed):
    """Four modes in three dimensions, tens of units apart, and up to tenfold different in width."""
    rng = np.random.default_rng(seed)
    corners = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    means = corners * rng.uniform(8, 20, (4, 3))
    return mixture(means, 0.2 * np.array([10, 1, 1, rng.uniform(1, 10)]), rng.dirichlet([8] * 4))


def components(x, data):
    squares = jnp.sum((x[None] - data["means"]) ** 2, axis=1) / data["sds"] ** 2
    return jnp.log(data["weights"]) - squares / 2 - x.size * jnp.log(data["sds"] * 2.5066282746)


def logdensity(x, data):
    return jax.nn.logsumexp(components(x, data))


def membership(draws, data):
    """For each draw and component, whether the draw lies in it."""
    distances = np.linalg.norm(np.asarray(draws)[..., None, :] - data["means"], axis=-1)
    return np.argmin(distances / data["sds"], axis=-1)[..., None] == np.arange(len(data["sds"]))


def half_positive(position, data):
    """The same mixture, normalised again, after its last coordinate is exponentiated."""
    log_rate = jnp.log(position["rate"])
    return logdensity(jnp.append(position["x"], log_rate), data) - log_rate


def flattened(draws):
    return np.concatenate([draws["x"], np.log(draws["rate"])[..., None]], axis=-1)
