"""A run that sends itself SIGKILL: python killed_run.py PATH warm-up|sampling|save CACHE."""

import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxmcmc as mc
from jaxmcmc.results.storage import checkpoint
from jaxmcmc.sampling import stepper, stores

WEIGHTS = np.array([1.0, 2.0])


def logdensity(p, data):
    looped = jax.lax.fori_loop(0, 2, lambda i, total: total + jax.nn.softplus(p["x"][i]), 0.0)
    return -jnp.sum(WEIGHTS * (p["x"] - data["centre"]) ** 2) - looped - p["sd"]


def fit(path):
    return mc.sample(
        jax.random.key(0),
        logdensity,
        {"x": np.zeros(2), "sd": 1.0},
        mc.RandomWalk(),
        data={"centre": [1.0, 2.0], "label": "text"},
        constraints={"sd": mc.constraints.positive},
        draws=2000,
        warmup=400,
        keep_warmup=True,
        checkpoint=path,
    )


def die_in(owner, name, calls):
    original, counted = getattr(owner, name), iter(range(calls))

    def call(*arguments):
        if next(counted, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments)

    setattr(owner, name, call)


if __name__ == "__main__":
    _, path, moment, cache = sys.argv
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    checkpoint._LONGEST_WAIT, stores.BUFFER_BYTES = 0, 20_000
    places = {
        "warm-up": (stepper.Stepper, "_keep_round", 3),
        "sampling": (stepper.Stepper, "chunk", 18),
        "save": (os, "fsync", 6),  # between an index and its header
    }
    die_in(*places[moment])
    fit(path)
