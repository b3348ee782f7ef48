"""Time every kernel, sampler, diagnostic, plot and save beside a peer or a baseline.

    python benchmarks/survey.py                       # everything
    python benchmarks/survey.py Slice 'NUTS dims'     # the rows that match any of the patterns
    python benchmarks/survey.py --list

"later" is the best time of a compiled call for each unit of work, and "first" is the whole first
call. A ratio is ours over the peer's, so above 1 we are slower. "growth" is our later time over
that in the row before, at about a tenth of the size. Both sides get every core, in float64.
"""

import argparse
import gc
import re
import time
import warnings
from typing import NamedTuple

import jax
import survey_kernels
import survey_results
import survey_samplers
import survey_workflow
from timing import cores, fastest, timed

import jaxmcmc as mc

CASES = [
    *survey_kernels.CASES,
    *survey_samplers.CASES,
    *survey_results.CASES,
    *survey_workflow.CASES,
]
WORST = 15


class Timing(NamedTuple):
    later: float
    first: float


def measure(call, work):
    """Quick calls are repeated more, since they are the more easily disturbed."""
    gc.collect()
    first, output = timed(call)
    units = work(output)
    del output
    return Timing(fastest(call, patience=0.5)[0] / units, first)


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)):
        if seconds >= size or unit == "ns":
            return f"{seconds / size:.{1 if seconds < 100 * size else 0}f} {unit}"


def survey(chosen):
    """Print each row, and yield its name, its peer and its two ratios."""
    print(f"{'':40}{'unit':>9}{'later':>10}{'peer':>10}{'ratio':>7}{'growth':>7}", end="")
    print(f"{'first':>10}{'peer':>10}{'ratio':>7}  peer")
    before = {}
    for case, ways in chosen:
        jax.clear_caches()
        race = case.build()
        timings = {way: measure(race.ours[way], race.work) for way in ways}
        peer = measure(race.peer, race.work)
        for way, ours in timings.items():
            last, before[case.family, way] = before.get((case.family, way)), ours.later
            growth = f"{ours.later / last:.1f}" if last else ""
            later, first = (
                f"{duration(a):>10}{duration(b):>10}{a / b:7.2f}" for a, b in zip(ours, peer)
            )
            name = case.name(way)
            print(f"{name:40}{case.unit:>9}{later}{growth:>7}{first}  {case.peer}", flush=True)
            yield name, case.peer, Timing(ours.later / peer.later, ours.first / peer.first)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", type=re.compile, help="regular expressions")
    parser.add_argument("--list", action="store_true", help="name the rows, and time nothing")
    options = parser.parse_args()

    def wanted(name):
        return not options.patterns or any(pattern.search(name) for pattern in options.patterns)

    chosen = [(case, [way for way in case.ways if wanted(case.name(way))]) for case in CASES]
    chosen = [(case, ways) for case, ways in chosen if ways]
    if not chosen:
        parser.error("no row matches; --list names them all")
    if options.list:
        print(*(case.name(way) for case, ways in chosen for way in ways), sep="\n")
        return

    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", mc.SamplingWarning)
    print(f"{jax.devices()[0].device_kind}, {cores()} cores, JAX {jax.__version__}")
    gc.freeze()  # or a full collection over the imported packages lands in some row's time
    began, rows = time.perf_counter(), list(survey(chosen))
    for place, calls in enumerate(Timing._fields):
        slower = sorted(((r[place], name, peer) for name, peer, r in rows if r[place] > 1))[::-1]
        print(f"\nIn {calls} calls, {len(slower)} of {len(rows)} rows are slower than their peer.")
        for ratio, name, peer in slower[:WORST]:
            print(f"{ratio:9.2f}  {name:40}{peer}")
    print(f"\nThe survey took {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    main()
