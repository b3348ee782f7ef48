"""Yearly counts whose rate changes once, in an unknown year. The defaults handle the integer."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmcmc as mc
from jaxmcmc import constraints
from jaxmcmc.dist import Gamma, Poisson


def joint(p, data):
    rate = jnp.where(data["year"] < p["change"], p["before"], p["after"])
    prior = Gamma(1, 1).log_prob(p["before"]) + Gamma(1, 1).log_prob(p["after"])
    return prior + Poisson(rate).log_prob(data["count"]).sum()


def simulate():
    year = np.arange(1900, 2000)
    return {"year": year, "count": np.random.default_rng(0).poisson(np.where(year < 1940, 3, 1))}


def fit(data):
    first, last = data["year"].min(), data["year"].max()
    return mc.sample(
        jax.random.key(0),
        joint,
        {"change": last, "before": 1.0, "after": 1.0},
        data=data,
        constraints={
            "change": constraints.integer(first + 1, last),
            "before": constraints.positive,
            "after": constraints.positive,
        },
    )


if __name__ == "__main__":
    result = fit(simulate())
    print(result.summary())
    for year, count in zip(*np.unique(result.draws["change"], return_counts=True)):
        if (share := count / result.draws["change"].size) > 0.02:
            print(f"The new rate began in {year}: {share:.0%}")
