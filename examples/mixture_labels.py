"""A mixture of three normals, with a label for each observation. All the labels move at once."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmcmc as mc
from jaxmcmc import constraints
from jaxmcmc.dist import Categorical, Dirichlet, InverseGamma, Normal

CENTRES, WEIGHTS = np.array([-5.0, 0.0, 5.0]), np.array([0.2, 0.3, 0.5])
CONSTRAINTS = {
    "label": constraints.integer(0, 2),
    "weights": constraints.simplex,
    "sigma2": constraints.positive,
}


def joint(p, y):
    lp = Normal(0, 10).log_prob(p["centres"]).sum() + InverseGamma(1, 1).log_prob(p["sigma2"])
    lp += Dirichlet(jnp.ones(3)).log_prob(p["weights"])
    lp += Categorical(p["weights"]).log_prob(p["label"]).sum()
    return lp + Normal(p["centres"][p["label"]], jnp.sqrt(p["sigma2"])).log_prob(y).sum()


def simulate(rows=1000):
    rng = np.random.default_rng(0)
    return rng.normal(rng.choice(CENTRES, rows, p=WEIGHTS))


def fit(y):
    # Any renaming of the components fits as well, so start every chain with them in one order.
    centres = np.quantile(y, [0.1, 0.4, 0.9])
    label = np.argmin(abs(y[:, None] - centres), axis=1)
    init = {"centres": centres, "label": label, "weights": np.ones(3) / 3, "sigma2": 1.0}
    print(mc.plan(joint, init, data=y, constraints=CONSTRAINTS))
    return mc.sample(
        jax.random.key(0),
        joint,
        init,
        data=y,
        constraints=CONSTRAINTS,
        keep=lambda p: {name: x for name, x in p.items() if name != "label"},
    )


if __name__ == "__main__":
    print(fit(simulate()).summary())
