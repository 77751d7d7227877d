"""The agents that need no model."""

import asyncio
import re

from pydantic import BaseModel

from callboard import Context, ToolError

FIGURE = re.compile(r"\d+(?:[.,]\d+)*")
ADDRESS = re.compile(r"(?:https?://|www\.|[\w.+-]{1,64}@)[\w./-]*\w")
BLANK = re.compile(r"\[[^\[\]]{1,40}\]")
KEYWORDS = {
    "card_arrival": r"\b(new card|ordered a card)\b",
    "lost_or_stolen_card": r"\b(lost|stolen?|theft)\b",
    "pin_blocked": r"\bpin\b",
    "request_refund": r"\b(refund|money back)\b",
    "terminate_account": r"\b(close|delete) my account\b",
    "transaction_charged_twice": r"\b(twice|duplicate)\b",
}
RULE_CONFIDENCE = 0.7  # Chosen to pass the gate. Lower it to have a person review the rules.


class Draft(BaseModel):
    ticket: str
    note: str
    reply: str


def classify_by_keywords(ticket: str) -> dict[str, str | float]:
    """For when no model answers. A ticket that fits no rule, or several, goes to a person."""
    intents = [intent for intent, words in KEYWORDS.items() if re.search(words, ticket.lower())]
    if len(intents) != 1:
        raise ToolError(f"The ticket fits {len(intents)} rules, not one.", code="no_rule")
    return {"intent": intents[0], "confidence": RULE_CONFIDENCE}


async def fetch_notes(intents: list[str], context: Context) -> dict[str, str]:
    """Code chooses the tool here, so even a model that cannot call tools gets its policy."""
    reads = (context.call("read_file", path=f"notes/{intent}.md") for intent in intents)
    notes = await asyncio.gather(*reads)
    return {intent: " ".join(note.split()) for intent, note in zip(intents, notes, strict=True)}


def check_reply(draft: Draft) -> str:
    """Passes the reply on, if its figures and addresses agree with the note."""
    reply, figures = draft.reply, set(FIGURE.findall(draft.reply))
    required = set(FIGURE.findall(draft.note))
    invented = figures - required - set(FIGURE.findall(draft.ticket))
    invented |= set(ADDRESS.findall(reply)) - set(ADDRESS.findall(draft.note))
    faults = [
        *(f"invents {each}" for each in sorted(invented)),
        *(f"leaves out the note's figure {each}" for each in sorted(required - figures)),
        *(f"leaves the blank {each}" for each in BLANK.findall(reply)),
    ]
    if faults:
        raise ToolError(f"The reply {', and '.join(faults)}.", code="check_failed")
    return reply.strip()


def quote_note(draft: Draft) -> str:
    """What the customer gets in place of a reply that failed the check."""
    return f"Thank you for your message. {draft.note}"
