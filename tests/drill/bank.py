"""The drill's `once` tool, its undo and its function agents. They run in the actors' processes."""

import json
import os
import time
from pathlib import Path

from callboard import Context, ToolError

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


def refund(arguments, result):
    pay(f"{arguments['order']}.undo")


async def porter(job, context: Context):
    await context.call("book", order=f"{context.task_id}.1")
    began = await context.step(time.time)
    await context.sleep(job["seconds"])
    _write("slept", context.task_id, seconds=time.time() - began)
    value = await context.wait("parcel")
    await context.call("book", order=f"{context.task_id}.2")
    return {"first": value, "left": time.time()}


async def napper(given, context: Context):
    _write("slept", context.task_id, seconds=time.time() - given["left"])


async def cashier(given, context: Context):
    _write("signalled", context.task_id, values=given["values"])
    if given["ending"] == "failed":
        raise ToolError("Payment declined.", code="declined")


async def ticker(_, context: Context):
    _write("ticked", context.task_id, at=time.time())
    return await context.call("pay", order=context.task_id)


def _write(what, order, **facts):
    line = {"what": what, "order": order, "process": os.environ["DRILL_PROCESS"], **facts}
    with LEDGER.open("a") as ledger:
        ledger.write(json.dumps(line) + "\n")
