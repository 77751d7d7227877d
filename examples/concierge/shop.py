"""The shop's tools. A table stands in for its orders, and a folder for its ledger."""

import asyncio
from pathlib import Path
from typing import Any

from callboard import Context, File, ToolError

REFUNDS = Path(__file__).with_name("refunds")
ORDERS: dict[int, dict[str, Any]] = {
    17: {"item": "kettle", "cents": 3499, "parcel": "PX-204"},
    18: {"item": "toaster", "cents": 2750, "parcel": "PX-311"},
}
PARCELS = {
    "PX-204": "was delivered on Monday",
    "PX-311": "is at the Leeds depot, due on Friday",
}
CARRIER_SECONDS = 1.0


def find_order(number: int) -> dict[str, Any]:
    """Look an order up: its item, price in cents and parcel, and whether it has been refunded."""
    if number not in ORDERS:
        raise ToolError(f"There is no order {number}.")
    return ORDERS[number] | {"refunded": (REFUNDS / f"{number}.txt").exists()}


async def track_order(number: int, context: Context) -> str:
    """Ask the carrier where an order is."""
    order = find_order(number)
    parcel = order["parcel"]
    context.progress(f"Asking the carrier about {parcel}")
    await asyncio.sleep(CARRIER_SECONDS)  # Stands for the carrier's slow service.
    return f"The {order['item']} of order {number} {PARCELS[parcel]}."


def refund(number: int, photo: File, seen: str, context: Context) -> str:
    """Pay back a whole order, given the customer's photo of the damage and what it shows."""
    # The amount comes from the order, so neither a customer nor a model can choose it.
    cents = find_order(number)["cents"]
    context.progress(f"Paying back {cents / 100:.2f}")
    REFUNDS.mkdir(exist_ok=True)
    try:
        # Two conversations about one order are the ledger's to refuse.
        with (REFUNDS / f"{number}.txt").open("x", encoding="utf-8") as receipt:
            receipt.write(f"{cents}\n{seen}\n")
    except FileExistsError:
        raise ToolError(f"Order {number} has already been refunded.") from None
    (REFUNDS / f"{number}.photo").write_bytes(photo.data)
    return f"Paid back {cents / 100:.2f}."
