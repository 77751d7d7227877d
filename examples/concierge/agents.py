"""The agents that are code. They choose each handoff and tool, and models read, look and write."""

import re
from typing import Any, Literal

from pydantic import BaseModel

from callboard import Context, File, ToolError

QUESTION = "Describe this image in one sentence."
DETAIL = re.compile(r"\d+|\b(?:\w+day|tomorrow|tonight|morning|noon|afternoon|evening)\b")


class Message(BaseModel):
    """What the customer sent, and what `reader` made of it."""

    text: str
    files: list[File]
    topic: Literal["delivery", "damage", "other"]
    order: int | None


async def triage(message: Message, context: Context) -> str:
    if message.topic == "delivery":
        await context.call("transfer_to_delivery")
    if message.topic == "damage":
        await context.call("transfer_to_billing")
    return "I can track an order or take a claim for damage, but cannot help with anything else."


async def delivery(message: Message, context: Context) -> str:
    if message.topic == "damage":
        await context.call("transfer_to_billing")
    if (number := _order(message, context)) is None:
        return "What is the order's number?"
    try:
        facts = str(await context.call("track_order", number=number))
    except ToolError as error:
        return str(error)
    answer = str(await context.ask("delivery_writer", _brief(message, facts)))
    return answer if _details(answer) <= _details(facts) else facts


async def billing(message: Message, context: Context) -> str:
    if message.topic == "delivery":
        await context.call("transfer_to_delivery")
    if (number := _order(message, context)) is None:
        return "Please send the order's number, with a photo of the damage."
    try:
        order = await context.call("find_order", number=number)
    except ToolError as error:
        return str(error)
    if order["refunded"]:
        return f"Order {number} has been refunded."
    facts = f"A claim for the {order['item']} of order {number} needs a photo of the damage."
    return str(await context.ask("billing_writer", _brief(message, facts)))


async def claim(message: Message, context: Context) -> str:
    if (number := _order(message, context)) is None:
        return "Which order is this about? Please send the photo again, with the order's number."
    photo = message.files[0]
    seen = await context.ask("inspector", {"text": QUESTION, "files": [photo]})
    try:
        return str(await context.call("refund", number=number, photo=photo, seen=seen))
    except ToolError as error:
        return f"No refund was paid. {error}"


def _order(message: Message, context: Context) -> int | None:
    """The order's number, unless the customer never wrote it: `reader` may have made it up."""
    said = " ".join([*(_text(earlier) for earlier, _ in context.history), message.text])
    return message.order if str(message.order) in re.findall(r"[1-9]\d*", said) else None


def _details(text: str) -> set[str]:
    """The numbers, days and times of day, which a writer may repeat but not add."""
    return set(DETAIL.findall(text.lower()))


def _brief(message: Message, facts: str) -> str:
    return f"Customer: {message.text}\nFacts: {facts}"


def _text(sent: Any) -> str:
    return str(sent.get("text", "") if isinstance(sent, dict) else sent)
