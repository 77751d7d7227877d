"""Runs many seeds of the simulation, on every core."""

import argparse
import logging
import sys
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from support.simulation import SCENARIOS, ViolationError, scenarios_of, simulate


def attempt(only, seed):
    """How often each situation came about in each scenario, and the kinds of violation."""
    logging.disable(logging.WARNING)
    counts, kinds = {}, {}
    for name in [only] if only else scenarios_of(seed):
        try:
            counts[name] = simulate(seed, name).counts()
        except ViolationError as error:
            print(error, *error.__notes__, sep="\n", end="\n\n", file=sys.stderr)
            kinds |= error.kinds
        except Exception as error:
            print(traceback.format_exc(), file=sys.stderr)
            kinds[f"{type(error).__name__} in {name}"] = None
    return counts, list(kinds)


def report(seeds, outcomes):
    """Prints the totals, and returns how many seeds failed."""
    totals, violations, failed = defaultdict(Counter), defaultdict(list), 0
    for seed, (counts, kinds) in zip(seeds, outcomes, strict=True):
        failed += bool(kinds)
        for name, seen in counts.items():
            totals[name] += seen
        for kind in kinds:
            violations[kind].append(seed)
    for name, seen in totals.items():
        print(f"{name}:", *(f"{n:>9,} {what}" for what, n in sorted(seen.items())), sep="\n")
    for kind, found in sorted(violations.items()):
        print(f"{kind}: in {len(found):,} of the seeds, first {found[0]}")
    print(f"{len(seeds):,} seeds, {failed:,} failed")
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
    parser.add_argument("count", nargs="?", type=int, default=20_000)
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--seed", type=int, help="run only this one")
    parser.add_argument("--only", choices=SCENARIOS, help="play only this scenario")
    parser.add_argument("--jobs", type=int)
    args = parser.parse_args()
    seeds = range(args.start, args.start + args.count) if args.seed is None else [args.seed]
    with ProcessPoolExecutor(args.jobs) as pool:
        failed = report(seeds, pool.map(partial(attempt, args.only), seeds, chunksize=10))
    sys.exit(failed > 0)
