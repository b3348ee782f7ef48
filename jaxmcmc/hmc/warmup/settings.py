"""The constants of the warm-up, each with its reason. d is the dimension."""

from typing import NamedTuple


class Settings(NamedTuple):
    round_length: int = 10
    """Steps between updates: enough for a variance, and few enough to react quickly."""
    many_chains: int = 200
    """From here on a round says all that matters, and the chains are likely to be short."""
    superchains: int = 32
    """The groups that many chains start in, for nested R-hat (Margossian et al.)."""

    # Burn-in
    burn_in_rounds: int = 5
    """By then a diagonal metric has done what it can, and a pooled, dense one does better."""
    scatter_radii: tuple[float, ...] = (1.0, 0.3, 0.05, 3e-3, 1e-4, 1e-6)
    """Tried in turn to leave a shared start. Each burn-in step takes as many gradients."""
    scatter_cost: float = 10.0
    """The log density that scattering may lose for each dimension: a few standard deviations."""
    scale_gain: float = 0.75
    """The power of a secant's correction to a chain's own scales. Under 1, it damps their noise."""

    # Stragglers
    climb: float = 3.0
    """A change of `climb` (1 + sqrt d) in the log density is no chance: its sd is sqrt(d / 2)."""
    climbing_share: float = 0.1
    straggling_share: float = 0.02
    """Among many chains, this many seem to climb, or to lag, by chance."""
    negligible: float = 15.0
    """A mode whose log mass is lower by this, beyond the noise, would never get a draw."""
    catch_up_rounds: int = 4
    """A straggler that would not draw level in this many rounds has stalled."""

    # Metric
    history_chains: int = 64
    history_rows: tuple[tuple[int, int], ...] = ((512, 160_000), (128, 2**21))
    """(rows, numbers): many rows while they are cheap, and a fair number while memory allows."""
    history_share: float = 0.75
    """Of the rounds so far. The first quarter may still be a transient."""
    separate_modes: float = 50.0
    """Chains whose means differ by this many variances are in different modes."""
    steep: float = 25.0
    """A squared score this many times the geometric mean is rare for a normal, even if d = 1."""
    young: int = 3
    """Rounds after which the draws say something of the spread, and the step size is near right."""
    inflation: tuple[float, float] = (100.0, 4.0)
    """How far the curvature may overrule the draws' variance, before and after `young` rounds."""
    always_refit: int = 16
    """Above this d a fit costs more than a round, and waits until the history has grown by 40%."""
    needed_draws: tuple[int, int] = (60, 2)
    """Effective draws that fix a metric, as a + b d. A density far from Gaussian needs up to"""
    needed_factor: float = 2.5
    """this many times more, since it has tails to find."""
    full_history: float = 0.35
    """Effective draws for each row of the history, past which waiting gains little."""
    autocorrelation_times: int = 10
    """How many of them must pass before the start counts as forgotten."""
    saturated: int = 20
    """Rounds after which many chains have shown all that the history can hold."""
    step_size_rounds: int = 4
    """At the end of a warm-up of fixed length, for the step size under the final metric."""

    # A hierarchy's map
    remap_chains: int = 16
    first_fits: int = 3
    """To an earlier warm-up's draws. Each sets the next one's secants, and its deeper blocks."""
    least_change: float = 0.03
    """New sites cost the history, so they must differ by this for each time that they have."""
    great_change: float = 0.5
    """Past this, chains need another burn-in to find the new coordinates' scales."""

    # Step size
    largest_step: float = 1.9
    """The leapfrog is unstable for a standard normal from 2 on."""
    deep: float = 0.5
    """A chain that needs this many more refinements than the average is somewhere narrower."""
    stricter: float = 0.8
    least_rejection: float = 0.02
    """Each round with divergences multiplies the target rejection rate so, down to this."""
    wall_acceptance: float = 0.4
    """The share of trajectories that should get past walls, near a random walk's optimum."""
    steady: float = 0.75
    """A step size that changes by less than this factor has converged."""
    memory: float = 0.85
    """The weight that running averages give to the rounds before."""

    # Trajectories
    growth: int = 16
    """Leapfrog steps that each round adds to the longest trajectory, while the metric is poor."""
    widest: float = 100.0
    """The most that the draws may show a direction to be wider than the metric says."""
    budget: int = 500
    """Evaluations to plan for each draw. Where warm-up missed a narrow region, twice as many."""

    # The default sampler's mix
    rare_refinement: float = 0.0005
    """Many chains stop refining their steps if a smaller share of trajectories needs it."""
    single_step_loss: float = 0.03
    rough_step: float = 1.35
    """Trajectories of one step are refused mostly in the tails, where chains then stick. So if they
    lose more than that share, the step is at most this, and most trajectories take two."""
    least_proposals: float = 0.02
    """Independence proposals go on at this rate, in case a chain needs one to leave a tail."""
    gaussian_decay: float = 0.85
    """The share of a Gaussian's square that a trajectory of about a quarter turn forgets."""
    warmup_share: float = 0.6
    """The warm-up's trajectories for each of a default run's draws. More repeats amortise them."""
    least_decay: float = 0.9
    """Draws whose autocorrelation exceeds exp(-0.9) = 0.4 are not worth storing."""
    most_brief: float = 0.35
    """The share of trajectories that may be very short, between walls."""


SETTINGS = Settings()
