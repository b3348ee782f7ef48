"""Time the diagnostics against ArviZ 1.x, and measure their peak memory.

python benchmarks/diagnostics.py                # 4 chains x 1,000 draws x 1,000 variables
python benchmarks/diagnostics.py 4 1000000 1 --repeats 1 --only convergence
"""

import argparse
import functools
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
from arviz_stats.base import array_stats as arviz
from scipy.signal import lfilter
from timing import best_seconds

from jaxmcmc import diagnostics

Job = Callable[[np.ndarray], Any]
AXES = {"chain_axis": 0, "draw_axis": 1}


def jobs(chains: int) -> dict[str, tuple[Job, Job]]:
    """Ours and ArviZ's. Its array interface is the quicker one, as it leaves out xarray."""
    labels = np.arange(chains) % 2
    pairs: dict[str, tuple[Job, Job]] = {
        "rhat": (diagnostics.rhat, lambda x: arviz.rhat(x, **AXES)),
        "ess_bulk": (diagnostics.ess, lambda x: arviz.ess(x, **AXES)),
        "ess_tail": (
            lambda x: diagnostics.ess(x, "tail"),
            lambda x: arviz.ess(x, method="tail", prob=0.05, **AXES),
        ),
        "ess_mean": (
            lambda x: diagnostics.ess(x, "mean"),
            lambda x: arviz.ess(x, method="mean", **AXES),
        ),
        "mcse": (diagnostics.mcse, lambda x: arviz.mcse(x, **AXES)),
        "nested_rhat": (
            lambda x: diagnostics.nested_rhat(x, labels),
            lambda x: arviz.rhat_nested(x, labels, **AXES),
        ),
        "autocorrelation": (diagnostics.autocorrelation, lambda x: arviz.autocorr(x, axis=1)),
    }
    three = [pairs[name][1] for name in diagnostics.Convergence._fields]
    return pairs | {"convergence": (diagnostics.convergence, lambda x: [job(x) for job in three])}


def make_draws(shape: list[int], repeated: float) -> np.ndarray:
    """AR(1) chains with coefficient 0.5, in which a share of the steps repeat the last draw."""
    rng = np.random.default_rng(0)
    x = lfilter([1], [1, -0.5], rng.normal(size=shape), axis=1)
    moves = np.where(rng.random(shape[:2]) < repeated, 0, np.arange(shape[1]))
    return np.take_along_axis(x, np.maximum.accumulate(moves, axis=1)[..., None], axis=1).copy()


def peak_bytes(job: Job, x: np.ndarray) -> int:
    tracemalloc.start()
    job(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", nargs="*", type=int, default=[4, 1000, 1000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--repeated", type=float, default=0, help="share of rejected steps")
    parser.add_argument("--only", nargs="+", choices=list(jobs(2)))
    args = parser.parse_args()
    if len(args.shape) != 3:
        parser.error("give three sizes: chains, draws and variables")

    x = make_draws(args.shape, args.repeated)
    print(f"{' x '.join(map(str, x.shape))} draws, {x.nbytes / 1e6:.1f} MB")
    print(f"{'':16}{'jaxmcmc ms':>11}{'ArviZ ms':>10}{'ratio':>7}{'peak MB':>9}{'difference':>12}")
    for name, (ours, theirs) in jobs(len(x)).items():
        if args.only and name not in args.only:
            continue
        calls = [functools.partial(job, x) for job in (ours, theirs)]
        our_time, their_time = best_seconds(*calls, repeats=args.repeats)
        result, expected = (np.asarray(call()) for call in calls)
        difference = abs(result - expected).max() / abs(expected).max()
        print(
            f"{name:16}{our_time * 1e3:11.1f}{their_time * 1e3:10.1f}{their_time / our_time:7.1f}"
            f"{peak_bytes(ours, x) / 1e6:9.1f}{difference:12.0e}"
        )


if __name__ == "__main__":
    main()
