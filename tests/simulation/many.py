"""Runs many seeds of the simulation, on every core."""

import argparse
import logging
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from support.simulation import simulate


def attempt(seed):
    logging.disable(logging.WARNING)
    try:
        run = simulate(seed)
    except Exception:
        print(traceback.format_exc(), file=sys.stderr)
        return Counter({"seeds": 1, "failed seeds": 1})
    story = run.story()
    seen = Counter(f"tasks {result.status}" for result in run.results.values())
    return seen + Counter(
        {
            "seeds": 1,
            "takeovers": story.count('takeover\\":true'),
            "unknown outcomes": story.count('purpose\\":\\"unknown_outcome'),
            "late outcomes": story.count('.settled.v1\\",\\"effect'),
            "payments": run.outside.ledger.total(),
            "model calls": len(run.outside.calls_begun),
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
    parser.add_argument("count", nargs="?", type=int, default=20_000)
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--seed", type=int, help="run only this one")
    parser.add_argument("--jobs", type=int)
    args = parser.parse_args()
    seeds = range(args.start, args.start + args.count) if args.seed is None else [args.seed]
    with ProcessPoolExecutor(args.jobs) as pool:
        totals = sum(pool.map(attempt, seeds, chunksize=10), Counter())
    print(", ".join(f"{count:,} {what}" for what, count in sorted(totals.items())))
    sys.exit(totals["failed seeds"] > 0)
