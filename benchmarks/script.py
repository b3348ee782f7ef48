"""The README's example as a whole script, beside the same job in BlackJAX and NumPyro.

Each takes 4 chains of 1,000 draws with its own warm-up, and prints R-hat and ESS. Times are the
best of three fresh processes, first with no compilation cache and then with one.
"""

import os
import subprocess
import sys
import tempfile
import time

MIXTURE = """
import jax, jax.numpy as jnp
def mixture(x):
    return jnp.logaddexp(jnp.log(0.3) - (x - 3) ** 2 / 10, jnp.log(0.7) - (x - 10) ** 2 / 3)
key = jax.random.key(0)
"""
SCRIPTS = {
    "jaxmcmc": "print(jaxmcmc.sample(key, mixture, 0.0).summary())",
    "blackjax": """
def chain(key):
    first, second = jax.random.split(key)
    (state, tuning), _ = blackjax.window_adaptation(blackjax.nuts, mixture).run(first, 0.0)
    nuts = blackjax.nuts(mixture, **tuning)
    return blackjax.util.run_inference_algorithm(second, nuts, 1000, state)[1][0].position
x = jax.jit(jax.vmap(chain))(jax.random.split(key, 4))
print(jax.jit(lambda x: (blackjax.rhat(x), blackjax.ess(x)))(x))
""",
    "numpyro": """
nuts = numpyro.infer.NUTS(potential_fn=lambda p: -mixture(p["x"]))
sizes = dict(num_warmup=1000, num_samples=1000, num_chains=4, chain_method="vectorized")
mcmc = numpyro.infer.MCMC(nuts, **sizes, progress_bar=False)
mcmc.run(key, init_params={"x": jnp.zeros(4)})
mcmc.print_summary()
""",
}


def seconds(script, **settings):
    times = []
    for _ in range(3):
        began, command = time.perf_counter(), [sys.executable, "-W", "ignore", "-c", script]
        subprocess.run(command, check=True, env=os.environ | settings, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - began)
    return min(times)


if __name__ == "__main__":
    print(f"{'':10}{'import':>8}{'script':>8}{'cached':>8}\n{'jax':10}{seconds('import jax'):8.2f}")
    for name, body in SCRIPTS.items():
        script = f"import {name}{MIXTURE}{body}"
        with tempfile.TemporaryDirectory() as folder:
            cache = {"JAX_COMPILATION_CACHE_DIR": folder}
            cached = seconds(script, **cache, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
        print(f"{name:10}{seconds(f'import {name}'):8.2f}{seconds(script):8.2f}{cached:8.2f}")
