"""A regression with an intercept for each group, whose spread has a prior that is not conjugate.

`plan` draws what it can exactly, and leaves the spread to the default sampler.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmcmc as mc
from jaxmcmc.dist import InverseGamma, Normal

GROUPS, SLOPES = 40, np.array([1.5, -0.7])


def joint(p, data):
    lp = Normal(0, 10).log_prob(p["mean"]) + Normal(0, 10).log_prob(p["slopes"]).sum()
    lp += Normal(0, 2).log_prob(p["spread"]) + InverseGamma(1, 1).log_prob(p["sigma2"])
    lp += Normal(p["mean"], p["spread"]).log_prob(p["intercepts"]).sum()
    fitted = p["intercepts"][data["group"]] + data["x"] @ p["slopes"]
    return lp + Normal(fitted, jnp.sqrt(p["sigma2"])).log_prob(data["y"]).sum()


def simulate(rows=400):
    rng = np.random.default_rng(0)
    group, x = rng.integers(GROUPS, size=rows), rng.normal(5, 1, (rows, len(SLOPES)))
    return {"group": group, "x": x, "y": rng.normal(rng.normal(2, 1, GROUPS)[group] + x @ SLOPES)}


def fit(data):
    init = {"mean": 0.0, "spread": 1.0, "sigma2": 1.0}
    init |= {"intercepts": np.zeros(GROUPS), "slopes": np.zeros(len(SLOPES))}
    positive = dict.fromkeys(("spread", "sigma2"), mc.constraints.positive)
    kernel = mc.plan(joint, init, data=data, constraints=positive)
    print(kernel)
    return mc.sample(jax.random.key(0), joint, init, kernel, data=data, constraints=positive)


if __name__ == "__main__":
    print(fit(simulate()).summary())
