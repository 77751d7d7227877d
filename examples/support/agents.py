"""The agents that need no model."""

import re

from pydantic import BaseModel

from callboard import Context, ToolError

FIGURE = re.compile(r"\d+(?:[.,]\d+)*")
ADDRESS = re.compile(r"(?:https?://|www\.|[\w.+-]{1,64}@)[\w./-]*\w")
BLANK = re.compile(r"\[[^\[\]]{1,40}\]")


class Draft(BaseModel):
    ticket: str
    note: str
    reply: str


async def fetch_note(intent: str, context: Context) -> str:
    """Code chooses the tool here, so even a model that cannot call tools gets its policy."""
    note = await context.call("read_file", path=f"notes/{intent}.md")
    return " ".join(note.split())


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
