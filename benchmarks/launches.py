"""Count the kernels in each loop of a program that is compiled for an H100. It needs no GPU.

    pip install "jax[cuda13]" && python benchmarks/launches.py

A `while` makes the host read its condition back at each turn, and a `scan` does not.
"""

import os
import re

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}

import jax
import numpy as np
from jax.experimental import topologies
from many_chains import schools

import jaxmcmc as mc
from jaxmcmc import targets

CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 2**10,
    "threads_per_core_limit": 2**11,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3352 * 10**9,
    "device_memory_size": 79 * 2**30,
}
SWEEP = mc.Gibbs(
    {
        "mu": mc.Conditional(targets.mean_conditional),
        "sigma2": mc.Conditional(targets.variance_conditional),
    }
)
NORMAL = {"init": {"mu": 0.0, "sigma2": 1.0}, "data": targets.normal_statistics(np.arange(9.0))}
SCHOOLS = {"logdensity": schools, "init": np.zeros(10, np.float32)}
JOBS = {
    "The default, 8 gradients a turn": SCHOOLS,
    "NUTS, 1 gradient a turn": SCHOOLS | {"kernel": mc.NUTS()},
    "RandomWalk, 32 steps a turn": {
        "logdensity": targets.mixture,
        "init": 0.0,
        "kernel": mc.RandomWalk(5.0),
    },
    "Gibbs, 32 sweeps a turn": NORMAL | {"logdensity": None, "kernel": SWEEP},
}


def h100():
    jax.devices()  # which loads the plugin
    limits = " ".join(f"{name}: {value}" for name, value in CARD.items())
    config = (
        'platform_name: "CUDA" device_description_str: "H100" dnn_version_info { major: 9 } '
        f"gpu_device_info {{ cuda_compute_capability {{ major: 9 }} {limits} }}"
    )
    return topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x1").devices[
        0
    ]


def loops(computations, name):
    """The kernels of a computation, and then the same for each loop or branch in it."""
    lines, found = computations[name], []
    for line in lines:
        if body := re.search(r" while\(.*body=%([\w.\-]+)", line):
            kind = "scan" if "known_trip_count" in line else "while"
            found.append(f"{kind}({loops(computations, body[1])})")
        found += ["conditional"] * (" conditional(" in line)
    kernels = [line for line in lines if re.search(r" (fusion|copy|custom-call|sort)\(", line)]
    return " + ".join([str(len(kernels)), *found])


def count(job, device, stats):
    def draws(key):
        result = mc.run(key, **job, chains=4096, draws=256, warmup=0)
        return (result.draws, result.stats, result.acceptance_rate) if stats else result.draws

    key = jax.eval_shape(jax.random.key, 0).update(
        sharding=jax.sharding.make_single_device_sharding(device)
    )
    text = jax.jit(draws).lower(key).compile({"xla_gpu_autotune_level": 0}).as_text()
    parts = re.split(r"^(?:ENTRY )?%([\w.\-]+) .*\{$", text, flags=re.MULTILINE)
    computations = {name: body.splitlines() for name, body in zip(parts[1::2], parts[2::2])}
    return loops(computations, re.search(r"^ENTRY %([\w.\-]+)", text, re.MULTILINE)[1])


if __name__ == "__main__":
    device = h100()
    jax.default_backend = lambda: "gpu"  # so that the accelerator's loops are traced
    for name, job in JOBS.items():
        print(f"{name}: {count(job, device, False)}; with stats, {count(job, device, True)}")
