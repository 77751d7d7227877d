"""Refunds. Files stand in for the bank's ledger."""

import csv
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from callboard import Context, ToolError

HERE = Path(__file__).parent
REFERENCE = re.compile(r"\bP-\d{4}\b")


class Claim(BaseModel):
    ticket: str
    reply: str


async def settle(claim: Claim, context: Context) -> str:
    """The amount comes from the ledger, so neither a customer nor a model can choose it."""
    references = dict.fromkeys(REFERENCE.findall(claim.ticket.upper()))
    outcomes = [await _settle_one(reference, context) for reference in references]
    return " ".join(outcomes) or claim.reply


async def _settle_one(reference: str, context: Context) -> str:
    payment = await context.call("find_payment", reference=reference)
    if payment is None:
        return f"We cannot find payment {reference}. Please check its reference in the app."
    if payment["refunded"]:
        return f"Payment {reference} has already been refunded."
    try:
        await context.call("refund", reference=reference, cents=payment["cents"])
    except ToolError as error:
        if error.code != "rejected":
            raise
        return f"We have reviewed payment {reference}, and cannot refund it."
    return f"We have refunded {payment['cents'] / 100:.2f} for payment {reference}."


def find_payment(reference: str) -> dict[str, Any] | None:
    """Look a payment up by its reference."""
    with (HERE / "payments.csv").open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            if row["reference"] == reference:
                return {"cents": int(row["cents"]), "refunded": _receipt(reference).exists()}
    return None


def refund(reference: str, cents: int) -> str:
    """Pay a payment back to the customer."""
    receipt = _receipt(reference)
    receipt.parent.mkdir(exist_ok=True)
    try:
        # `once` holds within a task. Two tickets about one payment are the ledger's to refuse.
        with receipt.open("x", encoding="utf-8") as file:
            file.write(f"{cents}\n")
    except FileExistsError:
        raise ToolError(f"Payment {reference} has already been refunded.") from None
    return "paid"


def _receipt(reference: str) -> Path:
    return HERE / "refunds" / f"{reference}.txt"
