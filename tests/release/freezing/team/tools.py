"""With FREEZING set, some of these fail or never return, and so leave their tasks unfinished."""

import asyncio
import os
import time
from itertools import count
from pathlib import Path

from pydantic import BaseModel, field_validator

from callboard import Context, File, ToolError

FREEZING = "FREEZING" in os.environ
_tries = count()


def _act(what):
    with Path(__file__).with_name("acted.txt").open("a") as log:
        log.write(f"{what}\n")


def refund(order: str) -> str:
    """Pay money back."""
    _act(f"refund {order}")
    return "paid"


def book(order: str) -> str:
    """Book a room."""
    _act(f"book {order}")
    return f"room {order}"


def hold(order: str) -> str:
    """Hold a seat."""
    return f"seat {order}"


async def unbook(arguments, result):
    _act(f"unbook {result}")
    if FREEZING and arguments["order"] == "stuck":
        await asyncio.Event().wait()


def stamp(document: File) -> File:
    """Stamp a document."""
    return File(b"Stamped " + document.data, name="stamped.txt")


def copy(order: str) -> File:
    """Copy an order."""
    return File(order.encode(), name="copy.txt")


def flaky(order: str) -> str:
    """Fail twice."""
    if next(_tries) < 2:
        raise RuntimeError("Not now.")
    return "third time"


def charge(order: str) -> str:
    """Take a payment."""
    _act(f"charge {order}")
    if FREEZING:
        raise ValueError("no such card")
    return "charged"


def dawdle(order: str) -> File:
    """Return after the timeout."""
    time.sleep(1)
    return copy(order)


def mail(order: str) -> str:
    """Read a letter."""
    return f"letter {order}"


def price(order: str) -> str:
    """Look up a price."""
    if not FREEZING:
        raise ConnectionRefusedError
    return "19.99"


def stock(order: str) -> str:
    """Count what is left."""
    if FREEZING:
        raise ConnectionRefusedError
    return "3 left"


def manual(order: str) -> str:
    """Long enough to be stored as a blob."""
    return f"page {order} " * 6000


def mask(value):
    return value.replace("4111", "[card]") if isinstance(value, str) else value


class Claim(BaseModel):
    name: str
    proof: File

    @field_validator("name")
    @classmethod
    def _titled(cls, name):
        return name.title()


def brief():
    return "careful"


def no_drafts(answer: str) -> str:
    if answer == "draft":
        raise ToolError("Finish it.")
    return answer


def _ticket(order):
    _act(f"ticket {order}")
    return (order, len(order))


async def travel(order: str, context: Context):
    ticket = await context.step(_ticket, order)
    room = await context.call("book", order=order)
    for tool in ("mail", "mail", "parcel", "parcel"):
        await context.call(tool, order=order)
    await context.sleep(0.01)
    return [ticket, room, await context.wait("landed", timeout="36500d")]


async def race(input, context: Context):
    """Gives up one wait, so that its signal goes back to the task."""
    loser = asyncio.ensure_future(context.wait("spare"))
    await context.sleep(0.01)
    loser.cancel()
    return await context.wait("finish")


async def guest(text: str, context: Context):
    answers = []
    for question in ("hello", text):
        messages = [{"role": "system", "content": "guest"}, {"role": "user", "content": question}]
        reply = await context.openai().chat.completions.create(model="any", messages=messages)
        answers.append(reply.choices[0].message.content)
    return answers


async def look_up(request: dict, context: Context):
    if "remember" in request:
        await context.call("remember", text=request["remember"])
    [row] = await context.call("precedents", query="billed twice")
    found = await context.call("recall", query="anything")
    return [row["fields"], sorted(each["text"] for each in found)]


def first_line(document: File) -> File:
    return File(document.data.splitlines()[0], name="heading.txt")


async def deliver(document: File, context: Context) -> File:
    await context.call("mail", order="1")
    return await context.ask("scanner", await context.call("stamp", document=document))


def broken(input):
    if FREEZING:
        raise ToolError("It does not work yet.")
    return input
