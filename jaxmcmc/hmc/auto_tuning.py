"""The default sampler's mix of moves, and how warm-up chooses it. Cost is counted, never timed."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import branch, namespace
from jaxmcmc.core.backend import draw_overhead
from jaxmcmc.core.target import Target
from jaxmcmc.core.transition import WarmupSchedule
from jaxmcmc.hmc.independence import StudentProposal
from jaxmcmc.hmc.trajectory import MAX_REFINEMENTS, unroll_for
from jaxmcmc.hmc.tuning import Tuning
from jaxmcmc.hmc.warmup.settings import SETTINGS
from jaxmcmc.hmc.warmup.tuner import GradientTuner, Shared


class AutoTuning(Tuning):
    brief: Any
    """The chance of a much shorter trajectory, which can get out of a corner between walls."""
    refinements: Any
    """How many times an unstable trajectory is tried again with smaller steps."""
    repeats: Any
    """Trajectories in each step."""
    independence_rate: Any
    """The chance that an independence proposal comes before a trajectory."""
    proposal: StudentProposal

    @classmethod
    def untuned(cls, target: Target, kernel: str) -> AutoTuning:
        zero, ones = target.dtype.type(0), jnp.ones(target.size, target.dtype)
        counts = np.int32(MAX_REFINEMENTS), np.int32(1)
        return cls.initial(target, kernel, zero, *counts, zero, StudentProposal(0 * ones, ones))

    @property
    def moments(self) -> tuple[Any, Any]:
        """The means and standard deviations of the warm-up's draws."""
        return self.proposal.centre, self.proposal.spread * jnp.sqrt(self.metric.variances)

    def describe(self) -> str:
        words = [
            f"{super().describe()} that solve the Gaussian part exactly",
            f"{self.repeats} trajector{'y' if self.repeats == 1 else 'ies'} of length "
            f"{self.shortest:.2g} to {self.longest:.2g} for each draw",
        ]
        if (rate := self.independence_rate) >= 0.005:
            words.append(f"a Student-t independence proposal before {rate:.0%} of them")
        words.append("smaller steps where unstable" if self.refinements else "all chains in step")
        return ", ".join(words)


class AutoTuner(GradientTuner):
    def start(self, target: Target, tuning: AutoTuning, schedule: WarmupSchedule) -> Shared:
        shared = super().start(
            target, tuning.replace(refinements=np.int32(MAX_REFINEMENTS)), schedule
        )
        if schedule.chains < SETTINGS.many_chains:
            return shared
        # Smaller steps make refinement needless, which would hold up a batch.
        return shared.replace(step=shared.step.replace(rejection=shared.step.rejection / 3))

    def choose_moves(self, target: Target, shared: Shared) -> AutoTuning:
        tuning, step, fit = super().choose_moves(target, shared), shared.step, shared.fit
        xp, walled = namespace(step), step.shortening < 1
        # Costs are in turns of the integrator's loop, of which a proposal takes one.
        work = target.size + sum(trace.work for trace in target.traces)
        overhead = draw_overhead(work, shared.schedule.chains)
        turns = xp.maximum(step.cost / unroll_for(target), 1)

        # The proposal frees a chain from the tails. Where one step turns a quarter, few are needed.
        wanted = xp.where(walled, 1, xp.clip(turns - 1.2 + (overhead - 1) / 2, 0.1, 1))
        success = (step.independent_accepted + 0.1) / (step.independent + 0.2)
        rate = wanted * xp.clip(3 * success * (turns + 1), SETTINGS.least_proposals, 1)
        rate *= target.context is None  # a block's conditional moves, so no fit to it holds

        # Where one step turns a quarter, theory knows the decay better than a short history does.
        theory = -xp.log1p(-SETTINGS.gaussian_decay * step.passing / fit.width**2)
        decay = xp.maximum(fit.decay, xp.where((step.cost < 1.5) & ~walled, theory, 0))
        # This maximises tanh(decay * repeats / 2), the ESS of a draw, over its cost.
        cost = turns + rate
        fixed = overhead / cost + SETTINGS.warmup_share
        best = xp.maximum(2 * xp.cbrt(0.75 * decay * fixed), SETTINGS.least_decay) / decay
        most = xp.minimum(SETTINGS.budget // (step.dearest + rate), 2 * tuning.repeats)
        # Paths that have shrunk to nothing, as at an undeclared integer, gain nothing by repeats.
        useful = (shared.rounds >= SETTINGS.young) & (step.shortening > 1e-6)
        repeats = xp.maximum(xp.where(useful, xp.minimum(xp.round(best), most), 1), 1)
        return tuning.replace(
            brief=xp.minimum(1.5 * (1 - step.passing), SETTINGS.most_brief),
            repeats=repeats.astype(np.int32),
            independence_rate=rate,
            proposal=StudentProposal(fit.centre, fit.spread),
        )

    def finish(self, target: Target, shared: Shared) -> AutoTuning:
        tuning = super().finish(target, shared)
        rough, most = shared.step.lost > SETTINGS.single_step_loss, SETTINGS.rough_step
        tuning = tuning.replace(
            step_size=branch(
                rough & (tuning.step_size > most), target.dtype.type(most), tuning.step_size
            )
        )
        if (unroll := unroll_for(target)) > 1:  # a turn's spare steps are paid for, so use them
            finest = namespace(tuning).minimum(tuning.step_size, tuning.longest / unroll)
            tuning = tuning.replace(step_size=finest)
        if shared.schedule.chains < SETTINGS.many_chains:
            return tuning
        needed = shared.step.refined >= SETTINGS.rare_refinement
        return tuning.replace(refinements=tuning.refinements * needed.astype(np.int32))
