"""Hierarchical priors in the many ways that people write them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.linalg import solve_triangular

import jaxmcmc as mc

POSITIVE = mc.constraints.positive
SIZE = 12
DIFFERENCE = np.diff(np.eye(SIZE), axis=0)
PARENT = np.arange(SIZE) // 4


def normal(x, mean=0.0, sd=1.0):
    return stats.norm.logpdf(x, mean, sd).sum()


def covariance(p):
    return p["s"] ** 2 * jnp.array([[1, 0], [0, 2]]) + jnp.tanh(p["m"]) * p["s"] ** 2 / 2 * (
        1 - np.eye(2)
    )


def whitened(p):
    root = jnp.linalg.cholesky(covariance(p))
    z = solve_triangular(root, p["a"].reshape(-1, 2).T, lower=True)
    return normal(z) - SIZE / 2 * jnp.log(jnp.diag(root)).sum()


def autoregression(p):
    a, rho = p["a"], jnp.tanh(p["m"])
    return normal(a[0], 0, p["s"]) + normal(a[1:], rho * a[:-1], p["s"])


def process(p):
    kernel = jnp.exp(-abs(np.arange(SIZE) - np.arange(SIZE)[:, None]) * jnp.exp(p["m"] / 4))
    return stats.multivariate_normal.logpdf(p["a"], np.zeros(SIZE), p["s"] ** 2 * kernel)


# name: (the log density of a given m and s, the form of its block, its shape)
PRIORS = {
    "sd": (lambda p: normal(p["a"], p["m"], p["s"]), "banded", (1, SIZE)),
    "variance": (
        lambda p: -jnp.sum((p["a"] - p["m"]) ** 2) / (2 * p["s"]) - SIZE / 2 * jnp.log(p["s"]),
        "banded",
        (1, SIZE),
    ),
    "precision": (
        lambda p: (SIZE * jnp.log(p["s"]) - p["s"] * p["a"] @ p["a"]) / 2,
        "banded",
        (1, SIZE),
    ),
    "standardised": (
        lambda p: normal(p["a"] * jnp.exp(-p["m"])) - SIZE * p["m"],
        "banded",
        (1, SIZE),
    ),
    "second differences": (
        lambda p: normal(jnp.diff(p["a"], 2), 0, p["s"]) + normal(p["a"][:2]),
        "banded",
        (SIZE, 1),
    ),
    "two walks": (
        lambda p: normal(jnp.diff(p["a"].reshape(-1, 2), axis=0), 0, p["s"]) + normal(p["a"][:2]),
        "banded",
        (SIZE // 2, 2),
    ),
    "autoregression": (autoregression, "banded", (SIZE, 1)),
    "multivariate": (
        lambda p: stats.multivariate_normal.logpdf(
            p["a"].reshape(-1, 2), np.ones(2), covariance(p)
        ).sum(),
        "banded",
        (2, SIZE // 2),
    ),
    "whitened": (whitened, "banded", (2, SIZE // 2)),
    "process": (process, "dense", (SIZE, 1)),
    "penalty": (
        lambda p: (
            ((SIZE - 1) * jnp.log(p["s"]) - p["s"] * p["a"] @ (DIFFERENCE.T @ DIFFERENCE) @ p["a"])
            / 2
            + normal(p["a"][0])
        ),
        "spectral",
        (SIZE, 1),
    ),
}


def with_hyperprior(prior):
    return lambda p: prior(p) + normal(p["m"]) + normal(jnp.log(p["s"])) - jnp.log(p["s"])


def start():
    return {"a": np.zeros(SIZE), "m": 0.0, "s": 1.0}


def counts(p, y):
    """Nested effects, with a Poisson likelihood."""
    prior = normal(p["top"], 0, p["s"][0]) + normal(p["a"], p["top"][PARENT], p["s"][1])
    return prior + normal(p["s"]) + stats.poisson.logpmf(y, jnp.exp(p["a"])).sum()


def draw_counts_prior(key):
    s, top, a = map(jax.random.normal, jax.random.split(key, 3), [(2,), (SIZE // 4,), (SIZE,)])
    s = abs(s)
    return {"s": s, "top": s[0] * top, "a": s[0] * top[PARENT] + s[1] * a}


def groups(p, data):
    prior = normal(p["a"], p["mu"], p["tau"]) + normal(p["mu"], 0, 5) + normal(p["tau"])
    return prior + normal(data["y"], p["a"][data["group"]])


def groups_problem(count, each, tau):
    """The arguments of a fit, and the exact posterior mean of tau and of its logarithm."""
    rng, group = np.random.default_rng(0), np.repeat(np.arange(count), each)
    y = rng.normal(1, tau, count)[group] + rng.normal(size=len(group))
    means, grid = y.reshape(count, each).mean(axis=1), np.geomspace(1e-9, 8, 40_000)
    variance = grid**2 + 1 / each
    common = variance + 25 * count
    log_p = -(count - 1) * np.log(variance) - np.log(common) - grid**2
    log_p -= count * (means.var() / variance + means.mean() ** 2 / common)
    weights = grid * np.exp((log_p - log_p.max()) / 2)
    arguments = {
        "logdensity": groups,
        "init": {"a": np.zeros(count), "mu": 0.0, "tau": 1.0},
        "data": {"y": y, "group": group},
        "constraints": {"tau": POSITIVE},
    }
    return arguments, np.average([grid, np.log(grid)], 1, weights)
