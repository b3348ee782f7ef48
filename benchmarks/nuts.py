"""NUTS's time for each gradient against BlackJAX's, on one chain with the same fixed steps."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from timing import best_seconds

import jaxmcmc as mc

jax.config.update("jax_enable_x64", True)

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(1000, 25)) / 16, RNG.integers(2, size=1000)


def gaussian(x):
    return -x @ x / 2


def logistic(beta):
    return gaussian(beta) + jnp.sum(Y * (X @ beta) - jax.nn.softplus(X @ beta))


def race(name, logdensity, size, draws, step_size=0.15):
    start = jnp.asarray(RNG.normal(size=size))
    nuts = blackjax.nuts(logdensity, step_size, jnp.ones(size))

    def advance(state, key):
        state, info = nuts.step(key, state)
        return state, (state.position, info.num_integration_steps)

    @jax.jit
    def peer(key):
        return jax.lax.scan(advance, nuts.init(start), jax.random.split(key, draws))[1]

    job = (KEY, logdensity, start, mc.NUTS(step_size))
    sizes = {"chains": 1, "draws": draws, "warmup": 0}
    calls = (
        lambda: peer(KEY)[1],
        lambda: mc.sample(*job, **sizes, progress=False, diagnose=False).stats["n_steps"],
        lambda: mc.run(*job, **sizes).stats["n_steps"],
    )
    times = best_seconds(*calls, repeats=3) / [int(call().sum()) for call in calls] * 1e6
    print(f"{name:22}" + "".join(f"{time:10.2f}" for time in times), flush=True)


if __name__ == "__main__":
    print("µs a gradient           BlackJAX    sample       run")
    for size, draws in ((10, 10_000), (100, 3000), (1000, 500), (10_000, 50)):
        race(f"Gaussian, {size:,}", gaussian, size, draws, step_size=min(0.15, size**-0.25))
    race("logistic, 1,000 x 25", logistic, 25, 500)
