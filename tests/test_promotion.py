"""Under JAX's strict promotion settings, errors come from the user's code alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as mc
from jaxmcmc import constraints, dist

KEY = jax.random.key(0)
ONES = np.ones(3, np.float32)
WIDE = dist.Normal(0 * ONES, 2.0)


@pytest.fixture(autouse=True)
def strict():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def normal(x):
    return -jnp.sum(x**2) / 2


def labelled(p):
    return jnp.sum(dist.Normal(p["means"][p["labels"]], 1).log_prob(ONES)) + normal(p["means"])


CALLS = {
    "default": lambda: mc.run(KEY, normal, ONES),
    "plan": lambda: mc.run(
        KEY,
        labelled,
        {"means": ONES, "labels": np.zeros(3, int)},
        constraints={"labels": constraints.integer(0, 2)},
    ),
    "step": lambda: (s := mc.NUTS().bind(normal)).step(KEY, s.init(KEY, ONES)),
    "rejection": lambda: mc.rejection(KEY, normal, WIDE, log_bound=9.0, draws=10),
    "sir": lambda: mc.sir(KEY, normal, WIDE, proposals=100, draws=10),
    "smc": lambda: mc.smc(KEY, normal, WIDE, particles=100, kernel=mc.RandomWalk(1.0)),
    "convergence": lambda: mc.diagnostics.convergence(jax.random.normal(KEY, (4, 50, 2))),
    "pareto_k": lambda: mc.diagnostics.pareto_k(jax.random.normal(KEY, (50,))),
}


@pytest.mark.parametrize("name", CALLS)
def test_under_a_trace(name):
    assert jax.tree.leaves(jax.eval_shape(CALLS[name]))


def test_sample_broadcasts_parameters_and_constraints(expect):
    law, init = dist.Dirichlet(2 * ONES), np.ones((2, 3)) / 3
    settings = {"constraints": constraints.simplex, "draws": 5000}
    result = mc.sample(KEY, lambda x: law.log_prob(x).sum(), init, mc.RandomWalk(), **settings)
    expect(result.draws, 1 / 3)


def test_the_users_own_density_is_still_checked():
    with pytest.raises(ValueError, match="rank_promotion"):
        mc.sample(KEY, lambda x: normal(x[:, None] - x), ONES)
