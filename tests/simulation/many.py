"""Runs many seeds of the simulation, on every core."""

import argparse
import asyncio
import gc
import itertools
import logging
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import Counter, defaultdict, deque
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool

from support.simulation import SCENARIOS, ViolationError, scenarios_of, simulate

PROGRESS_SECONDS = 30
QUEUED_FOR_EACH_JOB = 20
SEEDS_TO_A_FULL_COLLECTION = 100
_attempts = itertools.count(1)


def prepare_worker():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    logging.disable(logging.WARNING)
    gc.disable()  # Nearly all that a run keeps, it keeps to its end. `attempt` collects then.


def attempt(only, seed):
    """How often each situation came about in each scenario, and the kinds of violation."""
    counts, kinds = {}, {}
    for name in [only] if only else scenarios_of(seed):
        try:
            counts[name] = simulate(seed, name).counts()
        except ViolationError as error:
            print(error, *error.__notes__, sep="\n", end="\n\n", file=sys.stderr)
            kinds |= error.kinds
        except (Exception, asyncio.CancelledError) as error:
            print(traceback.format_exc(), file=sys.stderr)
            kinds[f"{type(error).__name__} in {name}"] = None
    gc.collect(0 if next(_attempts) % SEEDS_TO_A_FULL_COLLECTION else 2)
    return counts, list(kinds)


def outcomes_of(seeds, only, jobs):
    """Yields them in order, until Ctrl-C, SIGTERM or the death of a worker."""
    signals = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    with ProcessPoolExecutor(jobs, initializer=prepare_worker) as pool:
        futures = (pool.submit(attempt, only, seed) for seed in seeds)
        try:
            queued = deque(itertools.islice(futures, jobs * QUEUED_FOR_EACH_JOB))
            while queued and not signals:
                if wait([queued[0]], timeout=0.2).done:
                    yield queued.popleft().result()
                    queued.extend(itertools.islice(futures, 1))
        except BrokenProcessPool:
            print("A worker process was killed.", file=sys.stderr)
        finally:
            for worker in multiprocessing.active_children():
                worker.kill()


class Totals:
    def __init__(self):
        self.done = self.failed = 0
        self.situations = defaultdict(Counter)
        self.violations, self.first_seeds = Counter(), {}

    def add(self, seed, counts, kinds):
        self.done += 1
        self.failed += bool(kinds)
        for name, seen in counts.items():
            self.situations[name] += seen
        for kind in kinds:
            self.violations[kind] += 1
            self.first_seeds.setdefault(kind, seed)

    def report(self):
        for name, seen in self.situations.items():
            print(f"{name}:", *(f"{n:>9,} {what}" for what, n in sorted(seen.items())), sep="\n")
        for kind, n in sorted(self.violations.items()):
            print(f"{kind}: in {n:,} of the seeds, first {self.first_seeds[kind]}")
        print(f"{self.done:,} seeds, {self.failed:,} failed")


def run(seeds, only, jobs):
    """Prints the progress and the totals, and returns the exit status."""
    totals = Totals()
    started = shown = time.monotonic()
    for index, outcome in enumerate(outcomes_of(seeds, only, jobs)):
        totals.add(seeds[index], *outcome)
        if (now := time.monotonic()) - shown >= PROGRESS_SECONDS:
            shown, minutes = now, (now - started) / totals.done * (len(seeds) - totals.done) / 60
            progress = f"{totals.done:,} of {len(seeds):,} seeds, {totals.failed:,} failed"
            print(f"{progress}, about {minutes:.0f} min left", file=sys.stderr)
    totals.report()
    if left := seeds[totals.done :]:
        again = f"scripts/simulate {len(left)} --start {left[0]}" + f" --only {only}" * bool(only)
        print(f"Stopped before seed {left[0]}. Carry on with: {again}")
    return 1 if totals.failed else 130 if left else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
    parser.add_argument("count", nargs="?", type=int, default=20_000)
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--seed", type=int, help="run only this one")
    parser.add_argument("--only", choices=SCENARIOS, help="play only this scenario")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    seeds = range(args.start, args.start + args.count) if args.seed is None else [args.seed]
    sys.exit(run(seeds, args.only, args.jobs))
