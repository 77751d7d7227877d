import asyncio
import sys
from pathlib import Path

from pydantic import BaseModel, field_validator

from callboard import Context

HERE = Path(__file__).parent


def _act(what):
    with (HERE / "acted.txt").open("a") as log:
        log.write(f"{what}\n")


def refund(order: str) -> str:
    """Pay money back."""
    _act(f"refund {order}")
    return "paid"


async def notify(text: str) -> str:
    """Send a notice."""
    _act(f"notify {text}")
    while (HERE / "hold").exists():
        await asyncio.sleep(0.02)
    return "sent"


def lookup(order: str) -> str:
    """Find an order."""
    raise ValueError("no such order")


def charge(order: str) -> str:
    """Take a payment."""
    _act(f"charge {order}")
    raise ValueError("no such card")


def account(order: str, context: Context) -> str:
    """Say whose account this is."""
    return context.deps["account"]


class Quote(BaseModel):
    currency: str

    @field_validator("currency")
    @classmethod
    def _code(cls, text):
        if len(text) != 3:
            raise ValueError("give a three-letter code")
        return text.upper()


def origin(input):
    """The file of each module of callboard that this process has loaded."""
    ours = [each for name, each in list(sys.modules.items()) if name.split(".")[0] == "callboard"]
    return sorted(module.__file__ for module in ours)


async def lead(order, context: Context):
    """Two branches, of which one gets as far as an approval."""

    async def branch(first, then, **arguments):
        return await context.call(then, **arguments), await context.ask("writer", first)

    await context.call("notify", text="begun")
    await context.call("notify", text="begun")
    return await asyncio.gather(
        branch("a", "notify", text=order), branch("b", "refund", order=order)
    )
