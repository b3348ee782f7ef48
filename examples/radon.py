"""A radon-style analysis, from the prior predictive to model comparison, on simulated data.

Homes are measured in counties, some of which have few. Does a level for each county predict better
than one level for all? It needs NumPyro and ArviZ, and writes two pictures to plots/.
"""

from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import arviz as az  # isort: skip  (its lazy import of NumPyro would lose a submodule)
import jaxmcmc as mc

COUNTIES, FLOOR = [f"County {letter}" for letter in "ABCDEFGHIJKLMNOPQRST"], -0.7


def simulate(homes=300):
    random = np.random.default_rng(0)
    county = random.choice(len(COUNTIES), homes, p=random.dirichlet(np.ones(len(COUNTIES))))
    upstairs = (random.random(homes) < 0.2).astype(float)
    levels = random.normal(1.4, 0.5, len(COUNTIES))
    return county, upstairs, random.normal(levels[county] + FLOOR * upstairs, 0.7)


def observe(level, upstairs, log_radon):
    floor, sd = numpyro.sample("floor", dist.Normal()), numpyro.sample("sd", dist.HalfNormal())
    with numpyro.plate("home", len(upstairs)):
        numpyro.sample("log_radon", dist.Normal(level + floor * upstairs, sd), obs=log_radon)


def complete(county, upstairs, log_radon=None):
    observe(numpyro.sample("mean", dist.Normal(1, 1)), upstairs, log_radon)


def partial(county, upstairs, log_radon=None):
    """In its centred form: the sampler removes the funnel."""
    mean, spread = (
        numpyro.sample("mean", dist.Normal(1, 1)),
        numpyro.sample("spread", dist.HalfNormal()),
    )
    with numpyro.plate("county", len(COUNTIES)):
        level = numpyro.sample("level", dist.Normal(mean, spread))
    observe(level[county], upstairs, log_radon)


def main(plots=Path("plots")):
    plots.mkdir(exist_ok=True)
    keys, data = iter(jax.random.split(jax.random.key(0), 6)), simulate()
    pooled, posterior = mc.from_numpyro(complete, *data), mc.from_numpyro(partial, *data)

    before = posterior.to_arviz(next(keys))
    az.plot_ppc_dist(before, group="prior_predictive").savefig(plots / "radon_prior.png")

    result = posterior.sample(next(keys))
    print(result.summary(["mean", "spread", "floor", "sd"]))
    trees = {
        "partial": posterior.to_arviz(next(keys), result, coords={"county": COUNTIES}),
        "complete": pooled.to_arviz(next(keys), pooled.sample(next(keys))),
    }
    az.plot_ppc_dist(trees["partial"]).savefig(plots / "radon_posterior.png")
    print(comparison := az.compare(trees))

    # Two new homes in the fourth county: one measured in the basement, and one upstairs.
    new = posterior.predict(next(keys), result, np.array([3, 3]), np.array([0.0, 1.0]))
    print("Chance of more than 4 pCi/L:", np.mean(new["log_radon"] > np.log(4), axis=(0, 1)))
    return trees, comparison, new["log_radon"]


if __name__ == "__main__":
    main()
