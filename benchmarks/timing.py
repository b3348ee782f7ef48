"""What the benchmarks share: timing, and running a peer's chains as an expert would on a CPU."""

import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxmcmc.drivers.crew import cores


def timed(call):
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - began, result


def best_seconds(*calls, repeats=5):
    """Each call's fastest time once compiled. They take turns, so that drift affects all alike."""
    for call in calls:
        timed(call)
    return np.min([[timed(call)[0] for call in calls] for _ in range(repeats)], axis=0)


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def on_every_core(function, batches):
    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(lambda batch: jax.block_until_ready(function(batch)), batches))


def peer_chains(step, state, record, chains, draws):
    """A call that runs `step(key, state)` in nested scans, batched, with a thread for each core."""
    inner = 1000 if chains < 100 else 50  # XLA fuses only short loops

    def one(state, key):
        state = step(key, state)
        return state, record(state)

    @jax.jit
    @jax.vmap
    def run(key):
        keys = jax.random.split(key, (draws // inner, inner))
        return jax.lax.scan(lambda state, keys: jax.lax.scan(one, state, keys), state, keys)[1]

    keys = jax.random.split(jax.random.key(1), chains)
    batches = [keys[i :: cores()] for i in range(min(chains, cores()))]
    return lambda: on_every_core(run, batches)
