"""A logistic regression on 1,024 short chains, spread over every device that JAX can see.

    python examples/many_devices.py                     # one machine, with all its GPUs
    JAX_NUM_CPU_DEVICES=4 python examples/many_devices.py          # to try it without any

On a cluster, run the same command on each machine, with its own number from 0 up:

    python examples/many_devices.py --coordinator HOST:PORT --processes 2 --process 0
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxmcmc as mc

TRUTH = np.array([1.0, -2.0, 0.5])


def logdensity(beta, data):
    return jnp.sum(jax.nn.log_sigmoid(data["sign"] * (data["x"] @ beta))) - beta @ beta / 50


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--coordinator", help="the address at which process 0 listens")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process", type=int)
    parser.add_argument("--chains", type=int, default=1024)
    options = parser.parse_args(arguments)
    if address := options.coordinator:  # before anything else touches a device
        jax.distributed.initialize(
            address, options.processes, options.process, coordinator_bind_address=address
        )

    # Every process makes the same call, with the same key and data, and gets the whole result.
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 3))
    data = {"x": x, "sign": np.sign(x @ TRUTH + rng.logistic(size=200))}
    sizes = {"chains": options.chains, "draws": 100, "dtype": jnp.float32}
    result = mc.sample(jax.random.key(0), logdensity, np.zeros(3), data=data, **sizes)

    if jax.process_index() == 0:
        print(f"{jax.device_count()} device(s) in {jax.process_count()} process(es)")
        print(result.summary())
    return result, data


if __name__ == "__main__":
    main()
