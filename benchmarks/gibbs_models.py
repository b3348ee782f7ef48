"""The models of gibbs.py: as a log density, as written conditionals, for JAGS and for NumPyro."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd
from jax.scipy import stats

import jaxmcmc as mc
from jaxmcmc import constraints as c
from jaxmcmc import targets
from jaxmcmc.dist import Categorical, Dirichlet, Gamma, InverseGamma, Normal, Poisson


class Model(NamedTuple):
    logdensity: Any
    init: dict
    data: dict
    constraints: dict
    draws: int
    numpyro: Any
    jags: str | None = None
    written: dict | None = None
    """Each block's conditional, which reads `statistics(data)`."""
    statistics: Any = None
    summed: Any = None
    """The density with its labels summed out by hand."""


def normal():
    def logdensity(p, data):
        prior = Normal(0, 2**0.5).log_prob(p["mu"]) + InverseGamma(1, 1).log_prob(p["sigma2"])
        return prior + Normal(p["mu"], jnp.sqrt(p["sigma2"])).log_prob(data["y"]).sum()

    def model(data):
        mu = numpyro.sample("mu", nd.Normal(0, 2**0.5))
        sigma2 = numpyro.sample("sigma2", nd.InverseGamma(1, 1))
        numpyro.sample("y", nd.Normal(mu, jnp.sqrt(sigma2)), obs=data["y"])

    return Model(
        logdensity,
        {"mu": 0.0, "sigma2": 1.0},
        {"y": np.random.default_rng(0).normal(3, 2**0.5, 10_000)},
        {"sigma2": c.positive},
        5000,
        model,
        """for (i in 1:length(y)) { y[i] ~ dnorm(mu, precision) }
        mu ~ dnorm(0, 0.5); precision ~ dgamma(1, 1); sigma2 <- 1 / precision""",
        {"mu": targets.mean_conditional, "sigma2": targets.variance_conditional},
        lambda data: targets.normal_statistics(data["y"]),
    )


def groups(count=100, size=10):
    def logdensity(p, data):
        lp = Normal(0, 10).log_prob(p["mu"])
        lp += InverseGamma(1, 1).log_prob(p["tau2"]) + InverseGamma(1, 1).log_prob(p["sigma2"])
        lp += Normal(p["mu"], jnp.sqrt(p["tau2"])).log_prob(p["theta"]).sum()
        return lp + Normal(p["theta"][data["g"]], jnp.sqrt(p["sigma2"])).log_prob(data["y"]).sum()

    def model(data):
        mu = numpyro.sample("mu", nd.Normal(0, 10))
        tau2 = numpyro.sample("tau2", nd.InverseGamma(1, 1))
        sigma2 = numpyro.sample("sigma2", nd.InverseGamma(1, 1))
        theta = numpyro.sample("theta", nd.Normal(mu, jnp.sqrt(tau2)).expand([count]))
        numpyro.sample("y", nd.Normal(theta[data["g"]], jnp.sqrt(sigma2)), obs=data["y"])

    def statistics(data):
        n = np.bincount(data["g"]).astype(float)
        means = np.bincount(data["g"], data["y"]) / n
        return {"n": n, "means": means, "within": np.sum((data["y"] - means[data["g"]]) ** 2)}

    def theta(p, s):
        v = 1 / (s["n"] / p["sigma2"] + 1 / p["tau2"])
        return Normal(v * (s["n"] * s["means"] / p["sigma2"] + p["mu"] / p["tau2"]), jnp.sqrt(v))

    def mu(p, s):
        v = 1 / (count / p["tau2"] + 1 / 100)
        return Normal(v * p["theta"].sum() / p["tau2"], jnp.sqrt(v))

    def tau2(p, s):
        return InverseGamma(1 + count / 2, 1 + jnp.sum((p["theta"] - p["mu"]) ** 2) / 2)

    def sigma2(p, s):
        squares = s["within"] + jnp.sum(s["n"] * (s["means"] - p["theta"]) ** 2)
        return InverseGamma(1 + count * size / 2, 1 + squares / 2)

    rng, g = np.random.default_rng(0), np.repeat(np.arange(count), size)
    return Model(
        logdensity,
        {"mu": 0.0, "tau2": 1.0, "sigma2": 1.0, "theta": np.zeros(count)},
        {"y": rng.normal(rng.normal(2, 1, count)[g], 1), "g": g},
        {"tau2": c.positive, "sigma2": c.positive},
        20_000,
        model,
        f"""for (i in 1:length(y)) {{ y[i] ~ dnorm(theta[g[i] + 1], within) }}
        for (j in 1:{count}) {{ theta[j] ~ dnorm(mu, between) }}
        mu ~ dnorm(0, 0.01); within ~ dgamma(1, 1); between ~ dgamma(1, 1)
        sigma2 <- 1 / within; tau2 <- 1 / between""",
        {"theta": theta, "mu": mu, "tau2": tau2, "sigma2": sigma2},
        statistics,
    )


def mixture(size=1000):
    def logdensity(p, data):
        lp = Normal(0, 10).log_prob(p["mu"]).sum() + InverseGamma(1, 1).log_prob(p["sigma2"]).sum()
        z = p["z"]
        lp += Dirichlet(jnp.ones(3)).log_prob(p["w"]) + jnp.log(p["w"])[z].sum()
        return lp + Normal(p["mu"][z], jnp.sqrt(p["sigma2"])[z]).log_prob(data["y"]).sum()

    def model(data):
        mu = numpyro.sample("mu", nd.Normal(0, 10).expand([3]).to_event())
        sigma2 = numpyro.sample("sigma2", nd.InverseGamma(1, 1).expand([3]).to_event())
        w = numpyro.sample("w", nd.Dirichlet(jnp.ones(3)))
        with numpyro.plate("rows", size):
            z = numpyro.sample("z", nd.Categorical(w))
            numpyro.sample("y", nd.Normal(mu[z], jnp.sqrt(sigma2)[z]), obs=data["y"])

    def summed(p, data):
        lp = Normal(0, 10).log_prob(p["mu"]).sum() + InverseGamma(1, 1).log_prob(p["sigma2"]).sum()
        components = Normal(p["mu"][:, None], jnp.sqrt(p["sigma2"])[:, None]).log_prob(data["y"])
        return lp + jax.nn.logsumexp(jnp.log(p["w"])[:, None] + components, axis=0).sum()

    def totals(p, values):
        return jnp.sum(jnp.where(p["z"] == jnp.arange(3)[:, None], values, 0), axis=1)

    def z(p, data):
        components = Normal(p["mu"][:, None], jnp.sqrt(p["sigma2"])[:, None])
        return Categorical(logits=(jnp.log(p["w"])[:, None] + components.log_prob(data["y"])).T)

    def mu(p, data):
        v = 1 / (totals(p, 1.0) / p["sigma2"] + 1 / 100)
        return Normal(v * totals(p, data["y"]) / p["sigma2"], jnp.sqrt(v))

    def sigma2(p, data):
        squares = totals(p, (data["y"] - p["mu"][:, None]) ** 2)
        return InverseGamma(1 + totals(p, 1.0) / 2, 1 + squares / 2)

    rng, centres = np.random.default_rng(0), np.array([-4.0, 0.0, 4.0])
    y = rng.normal(rng.choice(centres, size, p=[0.3, 0.3, 0.4]), 1)
    return Model(
        logdensity,
        {"mu": centres, "sigma2": np.ones(3), "w": np.ones(3) / 3, "z": np.digitize(y, [-2, 2])},
        {"y": y},
        {"sigma2": c.positive, "w": c.simplex, "z": c.integer(0, 2)},
        5000,
        model,
        """for (i in 1:length(y)) { z[i] ~ dcat(w); y[i] ~ dnorm(mu[z[i]], precision[z[i]]) }
        for (k in 1:3) { mu[k] ~ dnorm(0, 0.01); precision[k] ~ dgamma(1, 1)
                         sigma2[k] <- 1 / precision[k]; ones[k] <- 1 }
        w ~ ddirch(ones)""",
        {"z": z, "w": lambda p, data: Dirichlet(1 + totals(p, 1.0)), "mu": mu, "sigma2": sigma2},
        lambda data: data,
        summed,
    )


def capture_recapture(size=400, visits=5):
    """A population of unknown size, by data augmentation, as it is written for BUGS."""

    def logdensity(p, data):
        members = stats.bernoulli.logpmf(p["z"], p["omega"]).sum()
        return members + stats.binom.logpmf(data["y"], visits, p["z"] * p["p"]).sum()

    def summed(p, data):
        present = jnp.log(p["omega"]) + stats.binom.logpmf(data["y"], visits, p["p"])
        absent = jnp.where(data["y"] == 0, jnp.log1p(-p["omega"]), -jnp.inf)
        return jnp.logaddexp(present, absent).sum()

    def model(data):
        omega, p = (numpyro.sample(name, nd.Uniform(0, 1)) for name in ("omega", "p"))
        with numpyro.plate("animals", size):
            z = numpyro.sample("z", nd.Bernoulli(omega))
            # NumPyro's gradient is NaN at a probability of 0.
            numpyro.sample("y", nd.Binomial(visits, jnp.where(z, p, 1e-12)), obs=data["y"])

    rng, unit = np.random.default_rng(0), c.interval(0, 1)
    return Model(
        logdensity,
        {"omega": 0.5, "p": 0.5, "z": np.ones(size, int)},
        {"y": rng.binomial(visits, 0.15 * (rng.random(size) < 0.4))},
        {"omega": unit, "p": unit, "z": c.integer(0, 1)},
        5000,
        model,
        summed=summed,
    )


def change_point(years=112):
    def rates(early, late, change):
        return jnp.where(jnp.arange(years) < change, early, late)

    def logdensity(p, data):
        prior = Gamma(1, 1).log_prob(p["early"]) + Gamma(1, 1).log_prob(p["late"])
        return prior + Poisson(rates(**p)).log_prob(data["y"]).sum()

    def model(data):
        early, late = (numpyro.sample(name, nd.Gamma(1, 1)) for name in ("early", "late"))
        change = numpyro.sample("change", nd.Categorical(logits=jnp.zeros(years)))
        with numpyro.plate("years", years):
            numpyro.sample("y", nd.Poisson(rates(early, late, change)), obs=data["y"])

    return Model(
        logdensity,
        {"early": 1.0, "late": 1.0, "change": years // 2},
        {"y": np.random.default_rng(0).poisson(np.where(np.arange(years) < 40, 3, 1))},
        {"early": c.positive, "late": c.positive, "change": c.integer(0, years - 1)},
        5000,
        model,
    )


def written_kernel(model):
    return mc.Gibbs({name: mc.Conditional(fn) for name, fn in model.written.items()})


MODELS = {
    "normal": normal,
    "groups": groups,
    "mixture": mixture,
    "change": change_point,
    "capture": capture_recapture,
}
