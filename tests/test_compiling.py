"""What a first call compiles, and what later calls, threads and processes need not."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as mc

pytestmark = pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")
KEY = jax.random.key(0)


def fit(size, scale=1.0, **settings):
    def logdensity(x):
        return jax.scipy.stats.norm.logpdf(x, 2, scale).sum() - jnp.log(scale)

    return mc.sample(KEY, logdensity, np.zeros(size), **settings)


def test_threads_share_a_first_call_and_its_four_programs(compiling):
    with compiling() as compiled, ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(lambda _: fit(7, draws=50).draws, range(8))
    assert sum("of_leaves" in each["fun_name"] for each in compiled) == 4
    assert all(np.array_equal(first, each) for each in others)


def test_a_new_scale_or_length_of_warm_up_compiles_nothing(compiling, expect):
    fit(7, 1.5)
    with compiling() as compiled:
        narrow, wide = fit(7, 0.01), fit(7, 30.0, warmup=500)
    assert not compiled
    expect(((narrow.draws - 2) / 0.01) ** 2, 1), expect(((wide.draws - 2) / 30) ** 2, 1)


SCRIPT = """
import collections, jax, jaxmcmc as mc
events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.split("/")[-1]]))
result = mc.sample(jax.random.key(0), mc.targets.mixture, 0.0)
print(events["cache_misses"], events["cache_hits"], result.draws.sum())
"""


@pytest.mark.slow
def test_with_the_persistent_cache_a_second_process_compiles_nothing(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    (compiled, _, first), (misses, hits, second) = (
        subprocess.check_output([sys.executable, "-c", SCRIPT], env=os.environ | settings).split()
        for _ in range(2)
    )
    assert int(misses) == 0 and int(hits) == int(compiled) >= 3 and first == second
