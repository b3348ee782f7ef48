"""Feeds groups of chains through the compiled programs, from their starts to their last draw."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, template_of
from jaxmcmc.core.random import SAMPLING, WARMING, Seed, chain_seeds
from jaxmcmc.engine.job import Job
from jaxmcmc.engine.loop import first_row
from jaxmcmc.engine.phases import Schedule, Warmup
from jaxmcmc.sampling.crew import Crew
from jaxmcmc.sampling.legs import CHUNK_SECONDS, Chains, Leg
from jaxmcmc.sampling.programs import programs_for
from jaxmcmc.sampling.stores import InMemory

_LONGEST_LEG = 2.0  # seconds


class Place(NamedTuple):
    """All that a run needs in order to go on. It is replaced whole, so Ctrl-C cannot tear it."""

    tuning: PyTree
    groups: list[Chains]
    """Their steps are the warm-up's until `warmed` is set, and count from 0 again after that."""
    rounds: Warmup | None = None
    """While a tuner is at work, its state, which holds the chains."""
    warmed: int | None = None
    """The length of the warm-up, once it is over."""

    @property
    def steps(self) -> int:
        """Since the warm-up."""
        return 0 if self.warmed is None else self.groups[0].steps


class Stepper:
    """Its generators yield the `Place` wherever all the chains are level and their rows stored."""

    def __init__(
        self, job: Job, schedule: Schedule, seed: Seed, keep_warmup: bool, store: InMemory
    ) -> None:
        self.job, self.schedule, self.seed, self.store = job, schedule, seed, store
        self.programs, self.leaves = programs_for(job, schedule.chains)
        self.groups, self.keep_warmup = self.programs.groups, keep_warmup
        self.sampler = self.programs.sampler(schedule.thin)
        tunes = job.tuner and schedule.warmup
        self.rounds = (
            self.programs.tuner(job, schedule.round_length, keep_warmup) if tunes else None
        )
        self.row = template_of(self.sampler.program.output[-1], skip_axes=2)
        self._began = time.perf_counter()

    def seeds(self, purpose: np.uint32) -> list[Seed]:
        return self.groups.split(chain_seeds(self.seed, purpose, self.schedule.chains))

    def chunk(self, tuning: PyTree, seeds: Seed, points: PyTree, start: int, stop: int) -> PyTree:
        return self.sampler.program(self.leaves, tuning, seeds, points, np.int32([start, stop]))

    def warm_up(self, place: Place, crew: Crew) -> Iterator[Place]:
        if place.warmed is not None:
            return
        if self.rounds:
            yield from self._tune(place, crew)
            return
        table, steps = "warmup" if self.keep_warmup else None, self.schedule.warmup
        for place in self._advance(place, crew, WARMING, steps, table):  # noqa: B020
            yield place
        yield Place(place.tuning, [Chains(0, each.points) for each in place.groups], warmed=steps)

    def sample(self, place: Place, crew: Crew, draws: int) -> Iterator[Place]:
        return self._advance(place, crew, SAMPLING, draws * self.schedule.thin, "draws")

    def _advance(
        self, place: Place, crew: Crew, purpose: np.uint32, steps: int, table: str | None
    ) -> Iterator[Place]:
        seeds, thin, tuning = self.seeds(purpose), self.schedule.thin, place.tuning

        def chunk(group: int, points: PyTree, start: int, stop: int) -> PyTree:
            return self.chunk(tuning, seeds[group], points, start, stop)

        def collect(group: int, rows: PyTree, start: int, stop: int) -> None:
            chains, base = self.groups.span(group), first_row(start, self.sampler.block, thin)
            if table:
                fresh = slice(start // thin - base, stop // thin - base)
                rows = rows if table == "draws" else rows[0]
                _copy(window, rows, chains, start // thin - first, fresh)
            crew.report((stop - start) * (chains.stop - chains.start))

        while (done := place.groups[0].steps) < steps:
            first, limit = done // thin, steps
            if table:
                window, rows = self.store.window(table, first, steps // thin - first)
                limit = steps if first + rows == steps // thin else (first + rows) * thin
            seconds = min((time.perf_counter() - self._began) / 10, _LONGEST_LEG)
            leg = Leg(self.programs, self.sampler, chunk, collect, place.groups, limit, thin)
            interrupt = leg.run(crew, max(seconds, self.store.shortest_leg))
            if table:
                self.store.append(table, window, leg.end // thin - first)
            yield (place := place._replace(groups=leg.groups))
            if interrupt:
                raise interrupt

    def _tune(self, place: Place, crew: Crew) -> Iterator[Place]:
        assert self.rounds
        schedule, groups = self.schedule, self.groups
        seeds, warmup = chain_seeds(self.seed, WARMING, schedule.chains), place.rounds
        if warmup is None:
            agenda = np.int32([schedule.warmup, schedule.flexible])
            points = groups.join([each.points for each in place.groups])
            warmup = self.rounds.start(self.leaves, place.tuning, points, agenda)
        if self.rounds.together:
            stretches = self._together(seeds, warmup)
        else:
            stretches = self._apart(seeds, warmup, crew)
        before = int(warmup.done)
        for stretch in stretches:
            warmup, tuning, draws = stretch
            done, total = int(warmup.done), int(warmup.total)
            if self.keep_warmup:
                self._keep_round(draws, before, done)
            crew.report(schedule.chains * (done - before))
            before = done
            if done < total:
                yield place._replace(rounds=warmup)
        crew.expect(schedule.chains * (done - schedule.warmup))
        points = self.joined(warmup).chains[0]
        yield Place(tuning, [Chains(0, each) for each in groups.split(points)], warmed=done)

    def joined(self, warmup: Warmup) -> Warmup:
        """With all the chains in one array on the host, as a warm-up starts."""
        if isinstance(warmup.chains, list):
            return warmup.replace(chains=self.groups.join(warmup.chains))
        return warmup.replace(chains=jax.tree.map(np.asarray, warmup.chains))

    def _together(self, seeds: Seed, warmup: Warmup) -> Iterator[tuple[Warmup, PyTree, PyTree]]:
        assert self.rounds and self.rounds.together
        work = self.schedule.chains * self.job.work * self.job.evaluations
        longest = 1 if self.keep_warmup else 2**27 // work
        stride = 1 if self.store.checkpoint else longest
        while (done := int(warmup.done)) < (total := int(warmup.total)):
            until, began = np.int32(min(total, done + max(1, stride))), time.perf_counter()
            warmup, tuning, draws = self.rounds.together(self.leaves, seeds, warmup, until)
            if self.store.checkpoint:
                speed = (int(warmup.done) - done) / (time.perf_counter() - began)
                stride = min(longest, int(speed * CHUNK_SECONDS))
            yield warmup, tuning, draws

    def _apart(
        self, seeds: Seed, warmup: Warmup, crew: Crew
    ) -> Iterator[tuple[Warmup, PyTree, PyTree]]:
        assert self.rounds and self.rounds.apart
        (explore, pool), seeds = self.rounds.apart, jax.device_put(self.groups.split(seeds))
        warmup = warmup.replace(chains=self.groups.split(self.joined(warmup).chains))

        def one_round(group: int) -> PyTree:
            own = warmup.replace(chains=warmup.chains[group])
            return jax.block_until_ready(explore(self.leaves, seeds[group], own))

        while int(warmup.done) < int(warmup.total):
            parts = crew.map(one_round)
            seen, draws = [part[:2] for part in parts], [part[2] for part in parts]
            warmup, tuning = pool(self.leaves, warmup.replace(chains=None), seen)
            yield warmup, tuning, self.groups.join(draws) if self.keep_warmup else None

    def _keep_round(self, draws: PyTree, start: int, stop: int) -> None:
        thin, chains = self.schedule.thin, slice(0, self.schedule.chains)
        first, step = start // thin, (-start - 1) % thin
        while first < stop // thin:
            window, rows = self.store.window("warmup", first, stop // thin - first)
            _copy(window, draws, chains, 0, slice(step, step + (rows - 1) * thin + 1, thin))
            self.store.append("warmup", window, rows)
            first, step = first + rows, step + rows * thin


def _copy(into: PyTree, rows: PyTree, chains: slice, first: int, which: slice) -> None:
    for whole, part in zip(jax.tree.leaves(into), jax.tree.leaves(rows), strict=True):
        part = np.asarray(part)[: chains.stop - chains.start, which]
        whole[chains, first : first + part.shape[1]] = part
