"""Formats values, durations and amounts for people."""

import msgspec

from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.usage import Usage


def in_full(value: Json, indent: int = 2) -> str:
    if isinstance(value, str):
        return value
    return msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()


def brief(value: Json, limit: int = 100) -> str:
    """Shorten a value to one line, so that it cannot fake a line of our output."""
    whole = in_full(value, indent=0)
    line = " ".join(whole[: 4 * limit].split())
    return line if len(line) <= limit and len(whole) <= 4 * limit else line[: limit - 1] + "…"


def name(id: str) -> str:
    """Return an id in full, on one line."""
    return id.replace("\n", "\\n").replace("\t", "\\t")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    seconds = max(seconds, 0)
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if hours < 1:
        return f"{minutes}m {int(seconds % 60)}s"
    return f"{hours}h {minutes % 60}m" if hours < 24 else f"{hours // 24}d {hours % 24}h"


def money(usd: float | None) -> str:
    if usd is None:
        return "cost unknown"
    if usd == 0:
        return "$0"
    return f"${usd:,.2f}" if usd >= 1 else f"${usd:.4f}" if usd >= 0.001 else f"${usd:.6f}"


def usage(used: Usage) -> str:
    if not used.model_calls:
        return "no model calls"
    tokens = f"{used.input_tokens:,} tokens in, {used.output_tokens:,} out"
    return f"{count(used.model_calls, 'model call')}, {tokens}, {money(used.usd)}"


def failure(why: Failure) -> str:
    where = f" in {why.step}" if why.step else ""
    return f"{why.code}{where}: {brief(why.message, 2000)}"
