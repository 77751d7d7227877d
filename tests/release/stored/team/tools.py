import asyncio
import os
from pathlib import Path

from callboard import Context, ToolError


def _act(what):
    with Path(__file__).with_name("acted.txt").open("a") as log:
        log.write(f"{what}\n")


def refund(order: str) -> str:
    """Pay money back."""
    _act(f"refund {order}")
    return "paid"


async def notify(text: str) -> str:
    """Send a notice."""
    _act(f"notify {text}")
    if os.environ.get("HANG"):
        await asyncio.Event().wait()
    return "sent"


def manual() -> str:
    """Long enough to be stored as a blob."""
    return "page " * 8000


async def lead(input, context: Context):
    pages = await context.call("manual")
    return await context.ask("writer", f"{input} {len(pages)}")


def broken(input):
    raise ToolError("It never works.")
