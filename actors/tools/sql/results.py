"""Rows as JSON that fits in a prompt."""

import json
import math
from collections.abc import Iterable, Sequence
from decimal import Decimal

from callboard.contracts.base import Json

MAX_VALUE_CHARACTERS = 10_000
MAX_RESULT_CHARACTERS = 200_000


def table_of(
    columns: list[str], rows: Iterable[Sequence[object]], max_rows: int
) -> dict[str, Json]:
    """The result, read no further than it fits. `cut` says what was left out."""
    kept: list[Json] = []
    cuts: dict[str, None] = {}
    room = MAX_RESULT_CHARACTERS
    for row in rows:
        if len(kept) == max_rows:
            cuts[f"There are more than these {max_rows} rows. Filter, aggregate or page."] = None
            break
        values = [_json_value(value) for value in row]
        for n, value in enumerate(values):
            if isinstance(value, str) and len(value) > MAX_VALUE_CHARACTERS:
                values[n] = value[:MAX_VALUE_CHARACTERS] + "…"
                cuts[f"Values were cut at {MAX_VALUE_CHARACTERS:,} characters."] = None
        room -= len(json.dumps(values, ensure_ascii=False))
        if room < 0:
            cuts[f"Only {len(kept)} rows fit in a result. Select fewer or shorter columns."] = None
            break
        kept.append(values)
    return {"columns": columns, "rows": kept, **({"cut": " ".join(cuts)} if cuts else {})}


def _json_value(value: object) -> Json:
    if isinstance(value, bytes):
        return f"\\x{value.hex()}"
    if isinstance(value, Decimal):
        # Money must not be rounded: it is a number only where that loses nothing.
        exact = value.is_finite() and Decimal(str(float(value))) == value
        return float(value) if exact else str(value)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
