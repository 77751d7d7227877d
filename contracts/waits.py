"""What a signal may be called, and how the end of a sleep may be written."""

import re
from contextlib import suppress
from datetime import datetime

from callboard.contracts.base import Json
from callboard.contracts.values import as_text

SIGNAL_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.:-]{0,127}$"
SIGNALLED = "signalled"
"""How people are shown the end of a wait that a signal ended. It is stored as `approve`."""
LONGEST_KEY = 256
MOST_KEPT_SIGNALS = 1000
_LATEST_TIME = 10**10
"""In the year 2286. A later number is probably in milliseconds."""


def signal_fault(name: object, key: object = None) -> str | None:
    if not (isinstance(name, str) and re.fullmatch(SIGNAL_NAME, name)):
        return f"{str(name)[:70]!r} is no name for a signal. Use up to 128 letters, digits and _.:-"
    if key is not None and not (isinstance(key, str) and 0 < len(key) <= LONGEST_KEY):
        return f"A signal's key is text of 1 to {LONGEST_KEY} characters."
    return None


def time_of(value: Json) -> float:
    """Return the seconds since 1970, or raise ValueError with the cause and the cure."""
    moment = value
    if isinstance(value, str):
        with suppress(ValueError):
            moment = datetime.fromisoformat(value.strip())
    if isinstance(moment, datetime):
        if moment.tzinfo is None:
            raise ValueError(f"{value!r} has no time zone. End it with Z or an offset, as +01:00.")
        moment = moment.timestamp()
    if isinstance(moment, bool) or not isinstance(moment, int | float) or moment >= _LATEST_TIME:
        raise ValueError(
            f"{as_text(value)[:70]!r} is not a time. Give one such as 2027-01-05T09:00:00Z, or "
            "the seconds since 1970."
        )
    return float(moment)
