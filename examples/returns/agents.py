"""The agents that need no model: each does one thing, in the same way every time."""

from typing import Any

from callboard import Context


async def book(request: dict[str, Any], context: Context) -> dict[str, Any]:
    order = request["order"]
    label = await context.call("book_label", order=order)
    await context.call("send_mail", order=order, text=f"Use label {label} within 14 days.")
    return {"order": order, "label": label}


async def remind(booking: dict[str, Any], context: Context) -> None:
    text = f"Your parcel has not reached us. Label {booking['label']} is good for 7 more days."
    await context.call("send_mail", order=booking["order"], text=text)


async def pay(booking: dict[str, Any], context: Context) -> str:
    return str(await context.call("refund", order=booking["order"]))
