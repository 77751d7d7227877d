"""The drill's `once` tool. It is copied beside the team file, and runs in the actors' processes."""

import json
import os
import time
from pathlib import Path

LEDGER = Path(__file__).with_name("ledger.jsonl")


def pay(order: str) -> str:
    """Pay for an order."""
    # The pauses are where faults are aimed: before the money moves, and before anyone is told.
    _write("entered", order)
    time.sleep(0.15)
    _write("paid", order)
    time.sleep(0.15)
    _write("left", order)
    return "paid"


def _write(what, order):
    line = {"what": what, "order": order, "process": os.environ["DRILL_PROCESS"]}
    with LEDGER.open("a") as ledger:
        ledger.write(json.dumps(line) + "\n")
