"""The shop's tools. Files in `office/` stand in for its carrier, its mail and its ledger."""

from pathlib import Path
from typing import Any

from callboard import Context, ToolError

OFFICE = Path(__file__).with_name("office")
CENTS = {17: 3499, 18: 2750}


def book_label(order: int, context: Context) -> str:
    """Book a return label with the carrier, and give its code."""
    if order not in CENTS:
        raise ToolError(f"There is no order {order}.")
    if _path("refunds", order).exists():
        raise ToolError(f"Order {order} has already been refunded.")
    # The key is the same on every attempt, so a crash cannot book a second label.
    label = f"R{order}-{context.idempotency_key[-8:]}"
    _path("labels", label).write_text(f"For order {order}.\n", encoding="utf-8")
    return label


def cancel_label(arguments: dict[str, Any], label: str) -> None:
    """Undo `book_label`, given its arguments and its result."""
    _path("labels", label).unlink()


def send_mail(order: int, text: str, context: Context) -> None:
    """Write to the customer who placed an order."""
    _path("mail", f"{order}-{context.idempotency_key[-8:]}").write_text(text, encoding="utf-8")


def refund(order: int) -> str:
    """Pay back a whole order."""
    try:
        # Two returns of one order are the ledger's to refuse.
        with _path("refunds", order).open("x", encoding="utf-8") as receipt:
            receipt.write(f"{CENTS[order]}\n")
    except FileExistsError:
        raise ToolError(f"Order {order} has already been refunded.") from None
    return f"Paid back {CENTS[order] / 100:.2f}."


def _path(folder: str, name: object) -> Path:
    (OFFICE / folder).mkdir(parents=True, exist_ok=True)
    return OFFICE / folder / f"{name}.txt"
