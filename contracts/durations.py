"""Durations as people write them, such as 30s or 3d."""

import re

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST_SECONDS = 36_500 * 86400


def seconds_of(duration: object) -> float:
    written = str(duration).strip()
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e[+-]\d+)?)\s?(ms|s|m|h|d|)", written)
    if not match:
        raise ValueError(
            f"{written[:70]!r} is not a duration. Write 30s, 2m, 3d or a number of seconds"
        )
    seconds = float(match[1]) * _UNIT_SECONDS[match[2]]
    if seconds > _LONGEST_SECONDS:
        raise ValueError(f"{written[:70]!r} is too long a duration. The limit is 36500d")
    return seconds


def duration_of(seconds: float) -> str:
    unit = next((each for each in "dhm" if seconds and not seconds % _UNIT_SECONDS[each]), "s")
    return f"{seconds / _UNIT_SECONDS[unit]:.12g}{unit}"
