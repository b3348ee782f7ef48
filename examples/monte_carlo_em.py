"""Monte Carlo EM with Optax: maximum likelihood for a model whose effects are integrated out.

By Fisher's identity, the gradient of the marginal log likelihood is the mean gradient of the joint
one, over the effects' posterior. Each step draws from that posterior, going on from the last
step's chains, and the whole optimisation is one compiled loop.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.stats import norm

import jaxmcmc as mc

Y, STEPS = np.random.default_rng(0).normal(2, np.hypot(1.5, 1), 50), 300


def joint(effects, parameters):
    prior = norm.logpdf(effects, parameters["mean"], jnp.exp(parameters["log_sd"]))
    return jnp.sum(prior + norm.logpdf(Y, effects))


def loss(parameters, draws):
    each = jax.vmap(joint, (0, None))(draws.reshape(-1, len(Y)), parameters)
    return -each.mean()


@jax.jit
def fit(key):
    kernel, optimiser = (
        mc.HMC(step_size=0.2, steps=6),
        optax.adam(optax.cosine_decay_schedule(0.1, STEPS)),
    )

    def step(carry, key):
        parameters, optimiser_state, positions = carry
        start = mc.per_chain(positions)
        result = mc.run(key, joint, start, kernel, data=parameters, warmup=2, draws=10)
        gradient = jax.grad(loss)(parameters, result.draws)  # the draws are held fixed
        updates, optimiser_state = optimiser.update(gradient, optimiser_state)
        parameters = optax.apply_updates(parameters, updates)
        return (parameters, optimiser_state, result.state.position), None

    parameters = {"mean": jnp.zeros(()), "log_sd": jnp.zeros(())}
    first = parameters, optimiser.init(parameters), jnp.tile(Y, (4, 1))
    (parameters, *_), _ = jax.lax.scan(step, first, jax.random.split(key, STEPS))
    return parameters["mean"], jnp.exp(parameters["log_sd"])


def main():
    mean, sd = fit(jax.random.key(0))
    print(
        f"mean {mean:.2f}, exactly {Y.mean():.2f}; sd {sd:.2f}, exactly {np.sqrt(Y.var() - 1):.2f}"
    )
    return mean, sd


if __name__ == "__main__":
    main()
