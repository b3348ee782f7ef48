"""The normal model by Gibbs sampling, with no derivation: the conditionals come from the joint."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmcmc as mc
from jaxmcmc.dist import InverseGamma, Normal


def joint(p, x):
    prior = Normal(0, jnp.sqrt(2)).log_prob(p["mu"]) + InverseGamma(1, 1).log_prob(p["sigma2"])
    return prior + Normal(p["mu"], jnp.sqrt(p["sigma2"])).log_prob(x).sum()


def fit(x):
    init = {"mu": 0.0, "sigma2": 1.0}
    model = {"data": x, "constraints": {"sigma2": mc.constraints.positive}}
    # By hand: mc.Gibbs({"mu": mc.Conjugate(Normal), "sigma2": mc.Conjugate(InverseGamma)})
    kernel = mc.plan(joint, init, **model)
    print(kernel)
    return mc.sample(jax.random.key(0), joint, init, kernel, draws=5000, **model)


if __name__ == "__main__":
    print(fit(np.random.default_rng(0).normal(3, np.sqrt(2), 10_000)).summary())
