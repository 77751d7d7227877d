"""An input guard that masks a card number, as a function and as a team's file."""

import re
from pathlib import Path

from callboard import File, ToolError

CARD = "4929123456781234"
SOURCE = Path(__file__).read_text()


def mask(value):
    if isinstance(value, dict):
        return {key: mask(part) for key, part in value.items()}
    if isinstance(value, list):
        return [mask(part) for part in value]
    if isinstance(value, File):
        return File(mask(value.data.decode()).encode(), value.media_type, value.name)
    if "rude" in value:
        raise ToolError("Be polite.")
    if "crash" in value:
        raise ValueError(value)
    return re.sub(r"\d{16}", "[card]", value)
