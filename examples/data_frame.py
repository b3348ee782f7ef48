"""A logistic regression whose `data` is a pandas data frame, such as `pd.read_csv` returns."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxmcmc as mc
from jaxmcmc.dist import Bernoulli, Normal

SLOPES = {"dose": 1.0, "age": -0.5}


def logdensity(p, table):
    # Here the table's columns are JAX arrays.
    logits = p["intercept"] + table[list(SLOPES)].to_numpy() @ p["slopes"]
    prior = Normal(0, 2.5).log_prob(jnp.append(p["slopes"], p["intercept"])).sum()
    return prior + Bernoulli(logits=logits).log_prob(table["recovered"]).sum()


def simulate(rows=500):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.normal(size=rows) for name in SLOPES})
    return table.assign(recovered=rng.logistic(size=rows) < 0.3 + table @ pd.Series(SLOPES))


def fit(table):
    init = {"intercept": 0.0, "slopes": np.zeros(len(SLOPES))}
    return mc.sample(jax.random.key(0), logdensity, init, data=table)


if __name__ == "__main__":
    print(fit(simulate()).summary())
