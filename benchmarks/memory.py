"""Peak memory of `sample` beyond JAX's own, against the draws and stats that it keeps (Linux)."""

import resource
import subprocess
import sys
import warnings

CASES = {  # chains, draws, dimensions, thin, warm-up
    "one long variable": (4, 5_000_000, 1, 1, None),
    "many chains": (1024, 20_000, 1, 1, None),
    "many variables": (4, 10_000, 1000, 1, 1000),
    "thinned": (4, 1000, 1000, 100, 10_000),
    "thinned, long warm-up": (4, 1000, 1000, 100, 100_000),
}


def measure(name):
    import jax
    import numpy as np

    import jaxmcmc as mc
    from jaxmcmc.core.arrays import bytes_of

    chains, draws, size, thin, warmup = CASES[name]
    warnings.simplefilter("ignore", mc.SamplingWarning)

    def peak_after(draws, warmup, diagnose):
        job = (jax.random.key(0), lambda x: -x @ x / 2, np.zeros(size), mc.RandomWalk())
        sizes = {"chains": chains, "draws": draws, "thin": thin, "warmup": warmup}
        result = mc.sample(*job, **sizes, diagnose=diagnose)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        return peak, bytes_of((result.draws, result.stats)) / 2**20

    compiled, _ = peak_after(10, warmup and min(warmup, 2000), False)
    (bare, kept), (diagnosed, _) = peak_after(draws, warmup, False), peak_after(draws, warmup, True)
    print(f"{name:24}{kept:8.0f}{bare - compiled:8.0f}{diagnosed - compiled:18.0f}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1])
    else:
        print(f"{'MiB':24}    kept    peak  with diagnostics", flush=True)
        for case in CASES:
            subprocess.run([sys.executable, __file__, case], check=True)
