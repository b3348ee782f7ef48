"""What a checkpoint costs, and whether it survives being killed.

python benchmarks/checkpoint.py cost [seconds]    a run of that length, with and without
python benchmarks/checkpoint.py kills [number]    SIGKILL at random moments, then compare the bits
"""

import collections
import contextlib
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import jax.numpy as jnp
import numpy as np
from timing import timed

import jaxmcmc as mc
from jaxmcmc.results.storage.checkpoint import Checkpoint

RNG = np.random.default_rng(0)
X = RNG.normal(size=(500, 25))
Y = RNG.random(500) < 1 / (1 + np.exp(-X @ RNG.normal(0, 0.3, 25)))


def logistic(w, data):
    logits = data[0] @ w
    return jnp.sum(data[1] * logits - jax.nn.softplus(logits)) - w @ w / 2


def fit(**options):
    job = jax.random.key(0), logistic, np.zeros(25)
    return mc.sample(*job, data=(X, Y), diagnose=False, **options)


def cost(folder, seconds=60):
    saving = []

    def counted(method):
        def call(*arguments):
            spent, result = timed(lambda: method(*arguments))
            saving.append(spent)
            return result

        return call

    for name in "open", "append", "record", "arrays", "finish":
        setattr(Checkpoint, name, counted(getattr(Checkpoint, name)))
    fit()
    draws = int(10_000 * seconds / timed(lambda: fit(draws=10_000))[0])
    plain = timed(lambda: fit(draws=draws))[0]
    saved = timed(lambda: fit(draws=draws, checkpoint=folder / "run"))[0]
    print(f"{draws:,} draws in each chain, {(folder / 'run').stat().st_size / 2**20:.0f} MiB")
    print(f"{plain:.1f} s in memory, {saved:.1f} s with a checkpoint: {saved / plain - 1:+.1%}")
    print(f"{sum(saving):.2f} s of that the chains waited for the file: {sum(saving) / saved:.1%}")


KILLED_JOB = {"warmup": 20_000, "draws": 8000, "thin": 5, "keep_warmup": True}


def life(folder):
    """Says when it has opened the checkpoint, so that no kill is wasted on compiling."""
    opening = Checkpoint.open

    def announce(*arguments):
        print(flush=True)
        return opening(*arguments)

    Checkpoint.open = announce
    fit(checkpoint=folder / "run", kernel=mc.MALA(), **KILLED_JOB)


def kills(folder, number=50):
    path, stages, chance = folder / "run", collections.Counter(), random.Random(0)
    expected, before, runs = fit(kernel=mc.MALA(), **KILLED_JOB), 0, 0

    def compare(a, b):
        jax.tree.map(np.testing.assert_array_equal, a, b)

    command = [sys.executable, __file__, "life", folder]
    while stages.total() < number:
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            time.sleep(chance.uniform(0, 1))
            child.kill()
        assert child.returncode in (0, -9)
        try:
            partial = mc.load(path)
        except ValueError as error:
            assert before == 0 and "nothing has been saved" in str(error)
            stages["before the first save"] += 1
            continue
        warmed, drawn = partial.warmup_draws.shape[1], partial.draws.shape[1]
        compare(partial.warmup_draws, expected.warmup_draws[:, :warmed])
        compare(partial.draws, expected.draws[:, :drawn])
        assert warmed + drawn >= before
        before = warmed + drawn
        stages["sampling" if drawn else "warm-up"] += bool(child.returncode)
        if not partial.interrupted or stages.total() == number:
            compare(fit(checkpoint=path, kernel=mc.MALA(), **KILLED_JOB), expected)
            path.unlink()
            before, runs = 0, runs + 1
    print(f"{number} kills {dict(stages)} in {runs} run(s), each ending on the unbroken run's bits")


if __name__ == "__main__":
    _, command, *rest = sys.argv
    place = contextlib.nullcontext(rest.pop()) if command == "life" else TemporaryDirectory()
    with place as name:
        folder = Path(name)
        jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        {"cost": cost, "kills": kills, "life": life}[command](folder, *map(int, rest))
