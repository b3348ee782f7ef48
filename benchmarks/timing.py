"""What the benchmarks share: timing, and running a peer's chains as an expert would on a CPU."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxmcmc.core.backend import cores


def timed(call):
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - began, result


def fastest(call, patience):
    """The best time of up to five calls, or of those that start within `patience` seconds."""
    times = []
    while len(times) < 5 and sum(times) < patience:
        output = None  # so that two are never held at once
        seconds, output = timed(call)
        times.append(seconds)
    return min(times), output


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


def nested_scan(step, key, state, draws, inner=1000):
    """The rows of `state, row = step(key, state)`. XLA fuses only short loops, so there are two."""
    keys = jax.random.split(key, draws).reshape(-1, math.gcd(draws, inner))

    def block(state, keys):
        return jax.lax.scan(lambda state, key: step(key, state), state, keys)

    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), jax.lax.scan(block, state, keys)[1])


def peer_chains(step, state, record, chains, draws):
    """A call that runs `step(key, state)` in nested scans, batched, with a thread for each core."""

    def one(key, state):
        state = step(key, state)
        return state, record(state)

    inner = 1000 if chains < 100 else 50
    run = jax.jit(jax.vmap(lambda key: nested_scan(one, key, state, draws, inner)))
    keys = jax.random.split(jax.random.key(1), chains)
    batches = [keys[i :: cores()] for i in range(min(chains, cores()))]
    return lambda: on_every_core(run, batches)
