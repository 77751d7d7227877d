"""The guards: one on what customers send, and one on what billing answers."""

import re
from typing import Any

from callboard import File, ToolError

# Thirteen digits or more. There is no checksum, since a mistyped card number is a secret too.
CARD = re.compile(r"\d(?:[\s.-]{0,3}\d){12,}")
PROMISE = re.compile(r"\b(?:guarantee|promise)", re.IGNORECASE)


def mask_cards(value: Any) -> Any:
    if isinstance(value, str):
        return CARD.sub("[card]", value)
    if isinstance(value, int) and CARD.search(str(value)):
        return "[card]"
    if isinstance(value, list):
        return [mask_cards(part) for part in value]
    if isinstance(value, dict):
        return {mask_cards(key): mask_cards(part) for key, part in value.items()}
    if isinstance(value, File):
        if not value.media_type.startswith("image/") or value.media_type == "image/svg+xml":
            raise ToolError("Only photos can be attached, since a document may show your card.")
        return File(value.data, value.media_type, mask_cards(value.name))
    return value


def no_promises(answer: str) -> str:
    if PROMISE.search(answer):
        raise ToolError("Do not use the words promise or guarantee. Say only what has happened.")
    return answer
