"""The command line of `scripts/drill`."""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from drill.judge import figures, violations
from drill.run import drill

SHOWN = 10


def count(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


def read_options():
    parser = argparse.ArgumentParser("scripts/drill", description="See docs/guarantees.md.")
    parser.add_argument("--tasks", type=count, default=1000, help="default: 1000")
    parser.add_argument("--faults", type=count, default=200, help="kills and stops; default: 200")
    parser.add_argument("--partitions", type=int, help="on NATS; default: one for 25 faults")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: random")
    parser.add_argument("--bus", choices=["nats", "sqlite"], default="nats", help="default: nats")
    parser.add_argument("--oldest", action="store_true", help="use the oldest supported NATS")
    options = parser.parse_args()
    if options.oldest and options.bus != "nats":
        parser.error("--oldest chooses a nats-server, so it needs --bus nats")
    if options.partitions is None:
        options.partitions = options.faults // 25 if options.bus == "nats" else 0
    if not 0 <= options.partitions <= (options.faults if options.bus == "nats" else 0):
        parser.error("--partitions needs --bus nats, and a number from 0 to that of --faults")
    return options


def main():
    options, started = read_options(), time.monotonic()

    def say(text):
        print(f"{time.monotonic() - started:4.0f} s  {text}", file=sys.stderr)

    # The drill makes its own keys and servers, and must not pick up those of a real team.
    for name in [name for name in os.environ if name.startswith("CALLBOARD_")]:
        del os.environ[name]
    # asyncio turns SIGINT into a cancellation, which cannot fall inside the start of a process.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    folder = Path(tempfile.mkdtemp(prefix="callboard-drill-"))
    say(f"Seed {options.seed}, on {options.bus}, in {folder}")
    try:
        evidence = drill(folder, **vars(options), say=say)
    except KeyboardInterrupt:
        say(f"Interrupted. The logs and stores are in {folder}")
        return 130
    found = violations(evidence)
    rows = {name: len(each) for name, each in found.items()} | figures(evidence)
    for name, figure in rows.items():
        print(f"{name:<36}{figure:>8,}")
    for name, each in found.items():
        for violation in each[:SHOWN]:
            print(f"{name}: {violation}")
    if any(found.values()):
        say(f"FAILED. The logs and stores are in {folder}")
        return 1
    shutil.rmtree(folder)
    say("Passed")
    return 0


if __name__ == "__main__":
    sys.exit(main())
