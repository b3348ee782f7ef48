"""PyMC models: `mc.from_pymc` beside `pm.sample` with nutpie, by the seconds to an ESS of 1,000.

    python benchmarks/pymc_models.py [models] [--peer-python PATH]

nutpie has no build for Python 3.15, so name an interpreter that has it. Each side runs 4 chains of
1,000 draws in a fresh process with empty caches; the whole script includes the imports. If the
lowest ESS falls short of 1,000, the sampling time is scaled up. The peer gets each hierarchy
non-centred by hand, and jaxmcmc gets it centred.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

RANDOM = np.random.default_rng(0)


def effects(pm, name, sd, size, centred):
    if centred:
        return pm.Normal(name, 0, sd, shape=size)
    return pm.Deterministic(name, sd * pm.Normal(f"{name}_z", shape=size))


def regression(pm, centred):
    x = RANDOM.normal(size=(100, 3))
    y = RANDOM.normal(1 + x @ [1, -2, 0.5])
    mean = pm.Normal("a", 0, 5) + x @ pm.Normal("b", 0, 5, shape=3)
    pm.Normal("y", mean, pm.HalfNormal("sd", 2), observed=y)


def logistic(pm, centred):
    x = RANDOM.normal(size=(5000, 30))
    y = RANDOM.random(5000) < 1 / (1 + np.exp(-x @ RANDOM.normal(0, 0.3, 30)))
    pm.Bernoulli("y", logit_p=x @ pm.Normal("b", shape=30), observed=y)


def radon(pm, centred):
    county, floor = RANDOM.integers(85, size=919), RANDOM.random(919) < 0.2
    y = RANDOM.normal(1.4 + RANDOM.normal(0, 0.3, 85)[county] - 0.7 * floor, 0.7)
    level = effects(pm, "level", pm.HalfNormal("spread"), 85, centred)
    mean = pm.Normal("a", 0, 5) + level[county] + pm.Normal("b", 0, 5) * floor
    pm.Normal("y", mean, pm.HalfNormal("sd"), observed=y)


def counts(pm, centred):
    x, group = RANDOM.normal(size=(2000, 4)), RANDOM.integers(50, size=2000)
    rate = np.exp(1 + x @ [0.3, -0.2, 0, 0.1] + RANDOM.normal(0, 0.4, 50)[group])
    y = RANDOM.negative_binomial(4, 4 / (4 + rate))
    level = effects(pm, "level", pm.HalfNormal("spread"), 50, centred)
    log_mean = pm.Normal("a", 0, 2) + x @ pm.Normal("b", shape=4) + level[group]
    pm.NegativeBinomial("y", mu=pm.math.exp(log_mean), alpha=pm.Gamma("shape", 2, 0.3), observed=y)


def crossed(pm, centred):
    person, item = RANDOM.integers(2000, size=20_000), RANDOM.integers(200, size=20_000)
    odds = np.exp(RANDOM.normal(0, 1, 2000)[person] + RANDOM.normal(0, 0.7, 200)[item])
    skill = effects(pm, "skill", pm.HalfNormal("skill_sd"), 2000, centred)
    ease = effects(pm, "ease", pm.HalfNormal("ease_sd"), 200, centred)
    logit = pm.Normal("a", 0, 2) + skill[person] + ease[item]
    pm.Bernoulli("y", logit_p=logit, observed=RANDOM.random(20_000) < odds / (1 + odds))


MODELS = {each.__name__: each for each in (regression, logistic, radon, counts, crossed)}


def measure(name, sampler, launched):
    """For each call: when it ended, how long it and its sampling took, and its lowest ESS."""
    import pymc as pm

    with pm.Model() as model:
        MODELS[name](pm, centred=sampler == "jaxmcmc")
    if sampler == "jaxmcmc":
        import jax

        import jaxmcmc as mc

        posterior = mc.from_pymc(model)
    calls = []
    for seed in range(3):
        began = time.time()
        if sampler == "jaxmcmc":
            tree = posterior.sample(jax.random.key(seed)).to_arviz()
        else:
            options = {"chains": 4, "cores": os.process_cpu_count(), "progressbar": False}
            tree = pm.sample(model=model, nuts_sampler="nutpie", random_seed=seed, **options)
        calls.append((time.time() - launched, time.time() - began, tree))
    import arviz as az

    def lowest_ess(tree):
        draws = tree.posterior.dataset[[x for x in tree.posterior if not x.endswith("_z")]]
        both = az.ess(draws), az.ess(draws, method="tail", prob=(0.05, 0.95))
        return min(float(x.min()) for each in both for x in each.values())

    later = np.mean([seconds for _, seconds, _ in calls[1:]])
    sampling = calls[-1][2].posterior.attrs.get("sampling_time", later)
    ess = np.mean([lowest_ess(tree) for *_, tree in calls])
    more = sampling * max(1000 / ess - 1, 0)
    return {"script": calls[0][0] + more, "later": later + more, "sampling": sampling, "ess": ess}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", choices=MODELS)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return print(json.dumps(measure(*options.models, options.one[0], float(options.one[1]))))
    for name in options.models or MODELS:
        for sampler, python in ("jaxmcmc", sys.executable), ("nutpie", options.peer_python):
            with tempfile.TemporaryDirectory() as folder:
                cold = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={folder}"}
                command = [python, __file__, name, "--one", sampler, str(time.time())]
                done = subprocess.run(command, env=cold, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            row = json.loads(done.stdout.splitlines()[-1])
            print(
                f"{name:11}{sampler:8} whole script {row['script']:5.1f} s, later call "
                f"{row['later']:5.2f} s (sampling {row['sampling']:.2f} s, ESS {row['ess']:.0f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
