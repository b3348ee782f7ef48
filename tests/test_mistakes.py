"""The usual mistakes get a quick error in the user's terms."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmcmc as mc
from jaxmcmc import constraints, dist

KEY = jax.random.key(0)
WALK = mc.RandomWalk(scale=1.0)
PAIR = {"mu": 0.0, "sigma": 1.0}
CLASH = {"a": {"b": 1.0}, "a.b": -1.0}


def normal(x, *data):
    return -sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves((x, data))) / 2


def exponential(x):
    return jnp.where(x > 0, -x, -jnp.inf)


def sample(logdensity=normal, init=0.0, kernel=WALK, key=KEY, **settings):
    return mc.sample(key, logdensity, init, kernel, **settings)


def conditional(fn, init=0.0, **settings):
    return sample(None, init, mc.Conditional(fn), **settings)


def hastings(propose, *log_proposal, **settings):
    return sample(kernel=mc.MetropolisHastings(propose, *log_proposal, **settings))


def step(state):
    return WALK.bind(normal).step(KEY, state)


class Unmarked(mc.Kernel):
    mode: str = "fast"


def look_up(x, groups):
    return normal(x[groups])


TABLE, ROUNDED = pd.DataFrame({"y": [1.0, 2.0], "group": ["a", "b"]}), jnp.zeros(2)

MISTAKES = {
    r"key.*comes first.*sample\(key, logdensity, init, kernel": lambda: mc.sample(normal, 0.0),
    "must be a function, not dict. The call is": lambda: mc.sample(KEY, PAIR, normal),
    "position comes before the kernel": lambda: mc.sample(KEY, normal, WALK, 0.0),
    "no argument 'num_samples'. Did you mean 'draws'": lambda: sample(num_samples=9),
    "no argument 'chain'. Did you mean 'chains'": lambda: sample(chain=2),
    r"NUTS\(target_acceptance=": lambda: sample(target_accept=0.9),
    "A kernel takes no density": lambda: mc.NUTS(normal),
    "mc.sir has no argument 'n_samples'": lambda: mc.sir(KEY, normal, None, n_samples=9),
    "no argument 'cores'. It takes key, logdensity": lambda: sample(cores=2),
    r"not \(mu, sigma\).*one position": lambda: sample(lambda mu, sigma: mu, PAIR),
    "keep must take 1.*never given `data`": lambda: sample(keep=lambda x, d: x, data=1.0),
    r"given a dict \(a: float64\[3\]\), and then float64\[2\], which is `data`": lambda: sample(
        lambda p, y: p["a"] * y, {"a": np.zeros(3)}, data=[1, 2.0]
    ),
    r"Frame \(y: float64\[2\], group: Series": lambda: sample(lambda x, d: x * d, data=TABLE),
    "pandas objects in `data`": lambda: sample(lambda x: jnp.sum(TABLE["y"] * x)),
    "Two columns": lambda: sample(data=TABLE[["y", "y"]]),
    "belong in a closure": lambda: sample(lambda x, n: jnp.zeros(n).sum(), data=3),
    "unless `constraints` declares it": lambda: sample(lambda k: ROUNDED[k], 0),
    "made outside it is float32": lambda: sample(
        lambda x: jax.lax.scan(lambda c, _: (c * x, None), ROUNDED, length=2)[0].sum()
    ),
    "index 3 of an axis of length 3": lambda: sample(look_up, np.zeros(3), data=[1, 2, 3]),
    "index -4 of an axis of length 3": lambda: sample(look_up, np.zeros(3), data=[0, 1, -4]),
    "index 2 of an axis of length 2": lambda: mc.run(KEY, lambda x: -(x[2] ** 2), np.ones(2), WALK),
    "index 2.*includes high": lambda: sample(
        lambda k: ROUNDED[k], 0, mc.Enumerate(), constraints=constraints.integer(0, 2)
    ),
    "Draw for 'x' ignores its key": lambda: sample(
        kernel=mc.Draw(lambda key, x: np.random.normal())
    ),
    "init ignores its key": lambda: sample(init=lambda key: np.random.normal(size=2)),
    "covers the whole of the array 'x'": lambda: sample(
        init=np.ones(2), constraints=[constraints.real, constraints.positive]
    ),
    "an array, not a list": lambda: sample(init=[0.5, 0.5], constraints=constraints.simplex),
    "chain 0.*gradient": lambda: sample(lambda x: -jnp.sqrt(x**2), kernel=mc.NUTS(0.5)),
    "key must be.*jax.random.key": lambda: sample(key=0),
    "key must be one": lambda: sample(key=jax.random.split(KEY)),
    "logdensity must be a function": lambda: sample(1.0),
    "needs a log density": lambda: sample(None),
    r"scalar.*shape \(3,\)": lambda: sample(lambda x: -(x**2), np.zeros(3)),
    "not NoneType": lambda: sample(lambda x: None),
    "not tuple": lambda: sample(lambda x: (x, x)),
    "cannot trace logdensity.*jax.numpy": lambda: sample(lambda x: math.exp(x)),
    "cannot trace.*jnp.where": lambda: sample(lambda x: x if x > 0 else -x),
    "cannot trace.*scipy": lambda: sample(stats.norm.logpdf),
    "`data` is given": lambda: sample(exponential, data=1.0),
    "no `data` is given": lambda: sample(lambda x, data: x),
    "start from an array": lambda: sample(lambda x: -jnp.sum(x**2), [0.0, 0.0]),
    "init holds no numbers": lambda: sample(init={}),
    "init must hold real numbers": lambda: sample(init={"a": "1"}),
    "pass result.state": lambda: sample(init=sample(draws=5000)),
    "init must take 1": lambda: sample(init=lambda: 0.0),
    "init holds 3 chains": lambda: sample(init=mc.per_chain({"a": [1, 2, 3]}), chains=4),
    "same first axis": lambda: sample(init=mc.per_chain(PAIR)),
    "chain 2 at -50.*-inf": lambda: sample(exponential, mc.per_chain((1, 1, -50, 1))),
    "chain 0.*data.y holds a NaN": lambda: sample(data={"y": np.array([1, np.nan])}),
    "chain 0.*data holds a NaN": lambda: conditional(lambda x, y: dist.Normal(y), data=np.nan),
    "'x' must be finite": lambda: sample(init=np.nan),
    "'x' must be positive": lambda: sample(constraints=constraints.positive),
    "masks": lambda: sample(data=np.ma.masked_invalid([1, np.nan])),
    "draws must be at least 1": lambda: sample(draws=0),
    "draws must be a whole number": lambda: sample(draws=2.5),
    "chains must be at least 1": lambda: sample(chains=0),
    "thin must be at least 1": lambda: sample(thin=0),
    "warmup must be at least 0": lambda: sample(warmup=-1),
    "GiB.*`thin`.*`keep`": lambda: sample(draws=10**13),
    "GiB.*`thin`": lambda: sample(draws=10**30),
    "draws has more than 40 digits": lambda: sample(draws=10**400),
    "warmup has more than 40 digits": lambda: sample(warmup=-(10**5000)),
    "thin has more than 40 digits": lambda: sample(thin=1e300),
    "constraints names 'a.b', which is the dotted path of 2": lambda: sample(
        init=CLASH, constraints={"a": {"b": constraints.positive}}
    ),
    "Gibbs names 'a.b', which is the dotted path of 2": lambda: sample(
        init=CLASH, kernel=mc.Gibbs({"a": WALK, "a.b": WALK})
    ),
    "GiB.*keep": lambda: sample(chains=10**13),
    "fewer chains": lambda: sample(init=jax.random.normal, chains=10**13),
    "at most": lambda: sample(thin=10**12),
    "float32 or float64": lambda: sample(dtype=jnp.float16),
    "keep must be a function": lambda: sample(init=PAIR, keep=["mu"]),
    "use mc.run": lambda: jax.jit(lambda: sample())(),
    "vmap or scan, use mc.run": lambda: jax.vmap(lambda m: sample(lambda x: normal(x - m)))(
        jnp.ones(2)
    ),
    "draws sets an array's shape": lambda: jax.jit(
        lambda n: mc.run(KEY, normal, 0.0, WALK, draws=n)
    )(9),
    "read on the host": lambda: jax.jit(lambda: mc.run(KEY, normal, 0.0, WALK).problems)(),
    "scale must be positive": lambda: mc.RandomWalk(scale=-1),
    "scale must be one number": lambda: sample(init=np.zeros(3), kernel=mc.RandomWalk(np.ones(2))),
    r"call it: RandomWalk\(": lambda: sample(kernel=mc.RandomWalk),
    "must be a kernel": lambda: sample(kernel="nuts"),
    "mc.static": lambda: sample(kernel=Unmarked()),
    "constraints names 'sigam'.*Did you mean 'sigma'": lambda: sample(
        init=PAIR, constraints={"sigam": constraints.positive}
    ),
    "must come from mc.constraints": lambda: sample(init=PAIR, constraints={"sigma": "positive"}),
    "from mc.constraints.*interval": lambda: sample(constraints=constraints.interval),
    "does not suit its Simplex": lambda: sample(constraints=constraints.simplex),
    "sum to 1": lambda: sample(init=np.ones(3), constraints=constraints.simplex),
    "'x' is an integer. Leave the kernel out, or give": lambda: sample(
        constraints=constraints.integer(0, 3)
    ),
    "start at a whole number": lambda: conditional(lambda k: dist.Poisson(3), 0.5),
    "Gibbs names 'sigam'": lambda: sample(init=PAIR, kernel=mc.Gibbs({"mu": WALK, "sigam": WALK})),
    "No Gibbs block moves 'sigma'": lambda: sample(init=PAIR, kernel=mc.Gibbs({"mu": WALK})),
    "names a leaf twice": lambda: sample(init={"a": PAIR}, kernel=mc.Gibbs({("a", "a.mu"): WALK})),
    "block 'mu' must be a kernel.*Conditional": lambda: mc.Gibbs({"mu": lambda p: dist.Normal()}),
    "dict of blocks": lambda: mc.Gibbs([WALK]),
    "Conditional for 'x' must be a function": lambda: conditional(dist.Normal()),
    "must be a distribution.*use Draw": lambda: conditional(lambda x: x + 1),
    "Conditional for 'x' must take 1": lambda: conditional(lambda key, x: dist.Normal()),
    r"draws shape \(2,\)": lambda: conditional(lambda x: dist.Normal(jnp.zeros(2))),
    "a distribution for each leaf": lambda: conditional(lambda p: dist.Normal(), PAIR),
    r"Draw for 'x' must give.*\(3,\)": lambda: sample(
        None, np.zeros(3), mc.Draw(lambda key, x: jax.random.normal(key))
    ),
    "gave a distribution.*Conditional": lambda: sample(
        kernel=mc.Draw(lambda key, x: dist.Normal())
    ),
    "symmetric=True": lambda: hastings(lambda key, x: x),
    "propose must take 2": lambda: hastings(lambda x: x, symmetric=True),
    "propose must give": lambda: hastings(lambda key, x: (x, 0.0), symmetric=True),
    "log_proposal must return": lambda: hastings(lambda key, x: x, lambda to, start: None),
    r"sample\(key\) and log_prob": lambda: sample(kernel=mc.Independence(stats.norm())),
    "10,000,000 chains would take.*fewer chains": lambda: sample(init=np.zeros(1000), chains=10**7),
    "cannot run under jax.disable_jit": lambda: jax.disable_jit()(sample)(),
    "returns a pair": lambda: step(step(WALK.bind(normal).init(KEY, 0.0))),
    "several chains": lambda: step(sample(draws=5000).state),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


def test_a_result_says_what_it_has():
    result = sample(draws=5000)
    with pytest.raises(AttributeError, match=r"no 'samples'. It has draws"):
        _ = result.samples
    with pytest.raises(AttributeError, match="Tempering"):
        _ = result.log_evidence
    with pytest.raises(KeyError, match="'mean' is a column"):
        result.summary()["mean"]
    with pytest.raises(FileNotFoundError, match="no folder nowhere"):
        result.save("nowhere/fit.mcmc")
