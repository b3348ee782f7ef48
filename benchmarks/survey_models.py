"""What the survey's tables share: the form of a case, and models that appear nowhere else."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxmcmc as mc
from jaxmcmc.dist import Gamma, MultivariateNormal, Normal, Poisson


class Race(NamedTuple):
    ours: dict[str, Callable[[], Any]]
    """A call for each way in, such as "sample" and "run"."""
    peer: Callable[[], Any]
    work: Callable[[Any], float] = lambda output: 1
    """How many units of work either side's output stands for."""


class Case(NamedTuple):
    family: str
    peer: str
    unit: str
    build: Callable[[], Race]
    ways: Sequence[str] = ("",)
    size: int | None = None

    def name(self, way):
        return " ".join(filter(None, (self.family, self.size and str(self.size), way)))


def sweep(family, peer, unit, build, sizes, ways=("",)):
    return [Case(family, peer, unit, functools.partial(build, size), ways, size) for size in sizes]


class Model(NamedTuple):
    logdensity: Callable[[Any, Any], Any]
    init: Any
    data: Any
    constraints: Any = None
    keep: Callable[[Any], Any] | None = None
    width: float = 0.7
    """Roughly the posterior's standard deviation, for the kernels that tune nothing."""

    def given(self, data):
        return lambda position: self.logdensity(position, data)


def blur_likelihood(x, y):
    return -3 * jnp.sum(jnp.log1p((y - x - jnp.roll(x, 1) / 2) ** 2 / 5))


def blur_density(x, y):
    return blur_likelihood(x, y) - jnp.sum(x**2) / 2


def blur(size):
    """A standard normal signal, seen through a blur and Student-t noise."""
    rng = np.random.default_rng(11)
    return Model(blur_density, 0.7 * rng.normal(size=size), rng.standard_t(5, size))


def blur_leaves(size):
    """The same law, as a dict of scalars."""
    model = blur(size)
    names = [f"x{i:04}" for i in range(size)]
    return model._replace(
        logdensity=lambda p, y: blur_density(jnp.stack([p[name] for name in names]), y),
        init=dict(zip(names, model.init)),
    )


def smooth_covariance(size):
    return 0.9 ** abs(np.subtract.outer(np.arange(size), np.arange(size)))


def smooth(size):
    """The same blur, of a signal with a dense normal prior."""
    prior = MultivariateNormal(0.0, smooth_covariance(size))
    model = blur(size)._replace(init=np.zeros(size))
    return model._replace(logdensity=lambda x, y: blur_likelihood(x, y) + prior.log_prob(x))


def counts(rows):
    """A Poisson regression on five predictors."""
    rng = np.random.default_rng(12)
    x, truth = rng.normal(size=(rows, 5)), rng.normal(0, 0.2, 5)

    def logdensity(beta, data):
        log_rate = data["x"] @ beta
        return jnp.sum(data["y"] * log_rate - jnp.exp(log_rate)) - jnp.sum(beta**2) / 2

    y = rng.poisson(np.exp(x @ truth)).astype(float)
    return Model(logdensity, truth, {"x": x, "y": y}, width=0.8 / rows**0.5)


def outliers(rows):
    """A regression with Student-t noise, written with a weight for each row: all conjugate."""
    rng = np.random.default_rng(13)
    x = rng.normal(size=(rows, 3))

    def logdensity(p, data):
        prior = Normal(0, 1).log_prob(p["beta"]).sum() + Gamma(2, 2).log_prob(p["w"]).sum()
        noise = Normal(data["x"] @ p["beta"], (p["tau"] * p["w"]) ** -0.5)
        return prior + Gamma(1, 1).log_prob(p["tau"]) + noise.log_prob(data["y"]).sum()

    return Model(
        logdensity,
        {"beta": np.zeros(3), "tau": 1.0, "w": np.ones(rows)},
        {"x": x, "y": x @ rng.normal(size=3) + rng.standard_t(4, rows)},
        {"tau": mc.constraints.positive, "w": mc.constraints.positive},
        lambda p: (p["beta"], p["tau"]),
    )


def failures(rows):
    """Ten Poisson rates with a shared gamma prior. Twenty sums hold all that the rows say."""
    rng = np.random.default_rng(14)
    group, hours = rng.integers(10, size=rows), rng.uniform(1, 3, rows)

    def logdensity(p, data):
        prior = Gamma(1, 1).log_prob(p["b"]) + Gamma(2, p["b"]).log_prob(p["rate"]).sum()
        return prior + Poisson(p["rate"][data["group"]] * data["hours"]).log_prob(data["y"]).sum()

    return Model(
        logdensity,
        {"b": 1.0, "rate": np.ones(10)},
        {"group": group, "hours": hours, "y": rng.poisson(rng.gamma(2, 1, 10)[group] * hours)},
        {"b": mc.constraints.positive, "rate": mc.constraints.positive},
    )


def level_terms(z, gap, y):
    return -((y - gap * z) ** 2) / 2 - z / 4


def levels(rows):
    """Each row lies on one of six evenly spaced levels."""
    rng = np.random.default_rng(15)
    z = rng.integers(6, size=rows)
    return Model(
        lambda p, y: level_terms(p["z"], p["gap"], y).sum() - p["gap"] ** 2 / 8,
        {"gap": 2.0, "z": z},
        rng.normal(2 * z, 1),
        {"z": mc.constraints.integer(0, 5)},
        lambda p: p["gap"],
        width=0.3 / rows**0.5,
    )
