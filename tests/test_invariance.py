"""Every kernel leaves its target invariant: 10^6 exact starts, 10 steps, 4 standard errors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as mc
from jaxmcmc import constraints as c
from jaxmcmc import dist


class Model(NamedTuple):
    logdensity: Any
    exact: Any
    constraints: Any = None


def draw_mixture(key):
    u, z = jax.random.normal(key, (2,))
    return jnp.where(jax.scipy.special.ndtr(u) < 0.438978, 3 + 5**0.5 * z, 10 + 1.5**0.5 * z)


MIXTURE = Model(mc.targets.mixture, draw_mixture)


def pair_density(p):
    return -(p["x"] ** 2 - 1.8 * p["x"] * p["y"] + p["y"] ** 2) / (2 * 0.19)


def draw_pair(key):
    x, z = jax.random.normal(key, (2,))
    return {"x": x, "y": 0.9 * x + 0.19**0.5 * z}


PAIR = Model(pair_density, draw_pair)


def bounded_density(p):
    """rate ~ Gamma(2, 1), share ~ Beta(2, 1) and weights ~ Dirichlet(1, 1, 2)."""
    return jnp.log(p["rate"]) - p["rate"] + jnp.log(p["share"]) + jnp.log(p["weights"][2])


def draw_bounded(key):
    e = jax.random.exponential(key, (7,))
    weights = jnp.stack([e[3], e[4], e[5] + e[6]])
    return {"rate": e[0] + e[1], "share": jnp.exp(-e[2] / 2), "weights": weights / weights.sum()}


BOUNDED = Model(
    bounded_density,
    draw_bounded,
    {"rate": c.positive, "share": c.interval(0, 1), "weights": c.simplex},
)


def mixed_density(p):
    """k is uniform on 0..3, x ~ N(k, 1), on ~ Bernoulli(sigmoid(x - 1)) and s ~ Exponential(1)."""
    x = p["inner"]["x"]
    return (
        -((x - p["k"]) ** 2) / 2 + jax.nn.log_sigmoid((2 * p["on"] - 1) * (x - 1)) - p["inner"]["s"]
    )


def draw_mixed(key):
    u = jax.random.uniform(key, (4,))
    k = (4 * u[0]).astype(int)
    x = k + jax.scipy.special.ndtri(u[1])
    return {"k": k, "on": u[2] < jax.nn.sigmoid(x - 1), "inner": {"x": x, "s": -jnp.log(u[3])}}


MIXED = Model(mixed_density, draw_mixed, {"k": c.integer(0, 3), "inner": {"s": c.positive}})

DRIFTING = mc.MetropolisHastings(
    lambda key, x: dist.Normal(x + 1, 5.0).sample(key),
    lambda to, start: dist.Normal(start + 1, 5.0).log_prob(to),
)
HOPPING = mc.MetropolisHastings(
    lambda key, k: k + 2 * jax.random.bernoulli(key) - 1, symmetric=True
)
Y_GIVEN_X = mc.Conditional(lambda p: dist.Normal(0.9 * p["x"], 0.19**0.5))
X_GIVEN_Y = mc.Draw(lambda key, p: 0.9 * p["y"] + 0.19**0.5 * jax.random.normal(key))

KERNELS = {
    "fixed walk": (MIXTURE, mc.RandomWalk(scale=5.0)),
    "tuned walk": (MIXTURE, mc.RandomWalk()),
    "tuned walk, constraints": (BOUNDED, mc.RandomWalk()),
    "walk with a covariance": (PAIR, mc.RandomWalk(covariance=np.array([[1, 0.5], [0.5, 2]]))),
    "Metropolis-Hastings": (MIXTURE, DRIFTING),
    "independence": (MIXTURE, mc.Independence(dist.Normal(7.0, 5.0))),
    "MALA": (PAIR, mc.MALA(0.5)),
    "HMC": (MIXTURE, mc.HMC(1.8, steps=2)),
    "NUTS": (PAIR, mc.NUTS(0.5)),
    "Auto": (MIXTURE, mc.Auto()),
    "Gibbs, exact blocks": (PAIR, mc.Gibbs({"y": Y_GIVEN_X, "x": X_GIVEN_Y})),
    "Gibbs, every kind of leaf": (
        MIXED,
        mc.Gibbs(
            {
                "k": HOPPING,
                "on": mc.Conditional(lambda p: dist.Bernoulli(logits=p["inner"]["x"] - 1)),
                "inner": mc.Gibbs({"s": mc.RandomWalk(), "x": mc.Independence(dist.Normal(1, 3))}),
            }
        ),
    ),
}


def marked(quick, slow):
    """The kernels that are in neither list are for an exhaustive run."""
    marks = {name: [] for name in quick} | dict.fromkeys(slow, pytest.mark.slow)
    return [pytest.param(name, marks=marks.get(name, pytest.mark.exhaustive)) for name in KERNELS]


QUICK = ["fixed walk", "Metropolis-Hastings", "Auto", "Gibbs, exact blocks"]


@pytest.mark.parametrize("name", marked([], ["fixed walk", "NUTS", "Auto", "Gibbs, exact blocks"]))
@pytest.mark.parametrize("chains", [10**5, pytest.param(10**6, marks=pytest.mark.exhaustive)])
def test_kernel_is_invariant_in_an_accelerators_loops(name, chains, accelerator):
    test_kernel_is_invariant(name, chains)


@pytest.mark.parametrize("name", marked(QUICK, KERNELS.keys() - QUICK))
def test_kernel_is_invariant(name, chains=10**6):
    (logdensity, exact, constraints), kernel = KERNELS[name]
    report = mc.testing.invariance(
        jax.random.key(0),
        logdensity,
        exact,
        kernel,
        constraints=constraints,
        chains=chains,
        steps=10,
    )
    assert report.limit == 4
    assert report


@pytest.mark.slow
def test_tempering_is_invariant_from_its_first_step():
    """Fewer chains, since each holds a ladder that the first step has to spread out."""
    kernel = mc.Tempering(mc.RandomWalk(2.0), reference=dist.Normal(0, 10), rungs=4)
    assert mc.testing.invariance(jax.random.key(0), *MIXTURE[:2], kernel, chains=10**5, steps=10)
