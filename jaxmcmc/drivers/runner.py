"""The host loop behind `sample`: it feeds groups of chains through the compiled programs."""

import time
from typing import Any

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, bytes_of, take, template_of
from jaxmcmc.core.inputs import nan_in, require_memory
from jaxmcmc.core.noise import CHECKING, SAMPLING, WARMING, Seed, chain_seeds
from jaxmcmc.drivers.crew import Crew
from jaxmcmc.drivers.job import Job
from jaxmcmc.drivers.loop import Tally, first_row
from jaxmcmc.drivers.phases import Schedule, Warmup, round_steps
from jaxmcmc.drivers.probes import probe
from jaxmcmc.drivers.programs import programs_for
from jaxmcmc.drivers.starts import Starts, require_footing
from jaxmcmc.problems import Flags, wrong_conditionals
from jaxmcmc.result import Result, State

MEMORY_ADVICE = "Store fewer draws with `thin`, or less of each draw with `keep`."

_CHUNK_SECONDS = 0.1  # short enough for a live progress bar and a prompt Ctrl-C


class Runner:
    """One call of `sample`. Lists hold an entry for each group of chains."""

    def __init__(
        self, job: Job, schedule: Schedule, seed: Seed, keep_warmup: bool, progress: bool | None
    ) -> None:
        self.job, self.schedule, self.seed, self.progress = job, schedule, seed, progress
        self.programs, self.leaves = programs_for(job, schedule.chains)
        self.groups = self.programs.groups
        tunes = job.tuner and schedule.warmup
        self.rounds = (
            self.programs.tuner(job, schedule.round_length, keep_warmup) if tunes else None
        )
        self.auditor = self.programs.auditor(job)
        self.sampler = self.programs.sampler(schedule.thin)
        row = template_of(self.sampler.program.output[-1], skip_axes=2)
        warmup_rows = schedule.warmup // schedule.thin if keep_warmup else 0
        needed = schedule.draws * bytes_of(row) + warmup_rows * bytes_of(row[0])
        require_memory(schedule.chains * needed, MEMORY_ADVICE)
        self.rows = self._allocate(row, schedule.draws)
        self.warmup_draws = self._allocate(row[0], warmup_rows) if keep_warmup else None

    def run(self, starts: Starts, data: PyTree) -> Result:
        schedule, groups = self.schedule, self.groups
        total = schedule.chains * (schedule.warmup + schedule.steps)
        with Crew(groups.number, total, self.progress) as self.crew:
            self._begin(starts, data)
            if self.rounds:
                self._tune()
            elif schedule.warmup:
                self._advance(WARMING, schedule.warmup, self.warmup_draws)
            positions, tally = self._advance(SAMPLING, schedule.steps, self.rows)
        uses_density = self.job.uses_density
        rounding, improper = probe(positions, self._evaluate) if uses_density else (None, None)
        flags = Flags(tally, np.True_, rounding, improper, self._audit(positions), schedule.steps)
        state = State.of_chains(
            positions,
            groups.join(self.points),
            jax.device_get(self.tuning),
            np.ones(schedule.chains, bool),
        )
        derived = self.job.keep is not None
        return Result(*self.rows, state, flags, self.warmup_draws, derived=derived)

    def _allocate(self, row: PyTree, rows: int) -> PyTree:
        return jax.tree.map(
            lambda x: np.empty((self.schedule.chains, rows, *x.shape), x.dtype), row
        )

    def _seeds(self, purpose: np.uint32) -> list[Seed]:
        return self.groups.split(chain_seeds(self.seed, purpose, self.schedule.chains))

    def _evaluate(self, probes: list[PyTree]) -> np.ndarray:
        return np.stack([self.programs.begin(self.leaves, positions)[1].lp for positions in probes])

    def _audit(self, positions: PyTree) -> dict[str, Any]:
        if not self.auditor:
            return {}
        first = take((chain_seeds(self.seed, CHECKING, 1), positions), 0)
        return jax.device_get(self.auditor(self.leaves, self.tuning, *first))

    def _begin(self, starts: Starts, data: PyTree) -> None:
        points, footing, untuned = self.programs.begin(self.leaves, starts.positions)
        self.points = self.groups.split(jax.tree.map(np.asarray, points))
        self.first_points = points
        self.tuning = jax.device_put(starts.tuning) if starts.resumed else untuned
        require_footing(self.job, footing, starts.positions, data)
        if wrong := wrong_conditionals(self._audit(starts.positions)):
            raise ValueError(wrong)
        if self.job.target.density is None and (name := nan_in(data)):
            # With no density to evaluate, a trial sweep shows whether the NaN matters.
            tally = self._chunk(self._seeds(CHECKING)[0], self.points[0], 0, 1)[2]
            for block, counts in tally.items():
                if np.any(counts["invalid"]):
                    raise ValueError(
                        f"Cannot start chain {np.argmax(counts['invalid'])}: the draw of "
                        f"{block!r} is not valid, and {name} holds a NaN. Drop or fill it."
                    )

    def _tune(self) -> None:
        assert self.rounds
        schedule, groups = self.schedule, self.groups
        plan = np.int32([schedule.warmup, schedule.flexible])
        warmup = self.rounds.start(self.leaves, self.tuning, self.first_points, plan)
        seeds = chain_seeds(self.seed, WARMING, schedule.chains)
        rounds = self._tune_together if self.rounds.together else self._tune_apart
        steps, self.points = rounds(seeds, warmup)
        self.crew.excuse(schedule.chains * (schedule.warmup - steps))
        self.warmup_draws = take(self.warmup_draws, np.s_[:, : steps // schedule.thin])

    def _tune_together(self, seeds: Seed, warmup: Warmup) -> tuple[int, list[PyTree]]:
        assert self.rounds and self.rounds.together
        done, total, length = 0, self.schedule.warmup, self.schedule.round_length
        stride = (
            1 if self.warmup_draws is not None else 2**26 // (self.schedule.chains * self.job.work)
        )
        while done < total:
            until = np.int32(min(total, done + max(1, stride)))
            warmup, self.tuning, draws = self.rounds.together(self.leaves, seeds, warmup, until)
            before, done, total = done, int(warmup.done), int(warmup.total)
            self._store_round(draws, slice(0, self.schedule.chains), before, done)
        return done, self.groups.split(jax.tree.map(np.asarray, warmup.chains[0]))

    def _tune_apart(self, seeds: Seed, warmup: Warmup) -> tuple[int, list[PyTree]]:
        assert self.rounds and self.rounds.apart
        (explore, pool), seeds = self.rounds.apart, jax.device_put(self.groups.split(seeds))
        warmup = warmup.replace(chains=self.groups.split(jax.tree.map(np.asarray, warmup.chains)))

        def one_round(group: int) -> PyTree:
            own = warmup.replace(chains=warmup.chains[group])
            chains, seen, draws = explore(self.leaves, seeds[group], own)
            jax.block_until_ready(seen)
            stop = done + round_steps(done, total, self.schedule.round_length)
            self._store_round(draws, self.groups.span(group), done, stop)
            return chains, seen

        while (done := int(warmup.done)) < (total := int(warmup.total)):
            parts = self.crew.map(one_round)
            warmup, self.tuning = pool(self.leaves, warmup.replace(chains=None), parts)
        return done, [points for points, _ in warmup.chains]

    def _store_round(self, draws: PyTree, chains: slice, start: int, stop: int) -> None:
        thin = self.schedule.thin
        kept = slice((-start - 1) % thin, stop - start, thin)
        _store(self.warmup_draws, draws, chains, start // thin, kept)
        self.crew.report((stop - start) * (chains.stop - chains.start))

    def _advance(self, purpose: np.uint32, steps: int, into: PyTree) -> tuple[PyTree, Tally]:
        """Step every chain with fixed tuning. Returns the last positions and the tally."""
        seeds, thin = self._seeds(purpose), self.schedule.thin
        _, block, capacity = self.sampler

        def advance(group: int) -> PyTree:
            start, tallies, finished, chains = 0, [], None, self.groups.span(group)

            def collect(rows: PyTree, start: int, stop: int) -> None:
                base = first_row(start, block, thin)
                if into is not None:
                    fresh = slice(start // thin - base, stop // thin - base)
                    rows = rows if purpose == SAMPLING else rows[0]
                    _store(into, rows, chains, start // thin, fresh)
                self.crew.report((stop - start) * (chains.stop - chains.start))

            while start < steps and not self.crew.stopped:
                stride = max(1, int(self.programs.steps_per_second * _CHUNK_SECONDS))
                stop = min(steps, start + stride, (first_row(start, block, thin) + capacity) * thin)
                began = time.perf_counter()
                chunk = self._chunk(seeds[group], self.points[group], start, stop)
                self.points[group], positions, tally, rows = chunk
                if finished:  # copied while the next chunk runs
                    collect(*finished)
                tallies = [jax.tree.map(_add, tally, *tallies)]
                if stop - start == stride:
                    self.programs.steps_per_second = stride / (time.perf_counter() - began)
                start, finished = stop, (rows, start, stop)
            if finished and not self.crew.stopped:
                collect(*finished)
                return positions, tallies[0]

        return self.groups.join(self.crew.map(advance))

    def _chunk(self, seeds: Seed, points: PyTree, start: int, stop: int) -> PyTree:
        return self.sampler.program(
            self.leaves, self.tuning, seeds, points, np.int32([start, stop])
        )


def _store(into: PyTree, rows: PyTree, chains: slice, first: int, which: slice) -> None:
    for whole, part in zip(jax.tree.leaves(into), jax.tree.leaves(rows), strict=True):
        part = np.asarray(part)[: chains.stop - chains.start, which]
        whole[chains, first : first + part.shape[1]] = part


def _add(counted: jax.Array, earlier: Any = 0) -> np.ndarray:
    return earlier + np.asarray(counted)
