"""Formats values, durations and amounts for people."""

import time

import msgspec

from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.files import KEY, is_stored, stored_in
from callboard.contracts.messages import QUOTA, Outage
from callboard.contracts.status import Result
from callboard.contracts.usage import Usage


def in_full(value: Json, indent: int = 2) -> str:
    if isinstance(value, str):
        return value
    return msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()


def brief(value: Json, limit: int = 100) -> str:
    """Shorten a value to one line, so that it cannot fake a line of our output."""
    whole = in_full(files_named(value), indent=0)
    line = " ".join(whole[: 4 * limit].split())
    return line if len(line) <= limit and len(whole) <= 4 * limit else line[: limit - 1] + "…"


def file(stored: Json) -> str:
    fields = stored[KEY]
    return f"{brief(fields['name'])} ({brief(fields['media_type'])}, {size(fields['size'])})"


def files_named(value: Json) -> Json:
    """Put a few words in the place of each stored file."""

    def named(part: Json) -> Json:
        if is_stored(part):
            return f"<{file(part)}>"
        if isinstance(part, dict):
            return {key: named(each) for key, each in part.items()}
        return list(map(named, part)) if isinstance(part, list) else part

    return named(value) if any(stored_in(value)) else value


def size(length: int) -> str:
    if not 1024 <= length < 2**40:
        return count(length, "byte")
    return f"{length / 1024:.1f} KiB" if length < 2**20 else f"{length / 2**20:.1f} MiB"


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


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))


def due(moment: float, now: float) -> str:
    left = f"in {duration(moment - now)}" if moment > now else "which has passed"
    return f"{clock(moment)}, {left}"


def awaited(result: Result) -> str:
    """Say what a waiting task waits for."""
    names = list(dict.fromkeys(each.signal for each in result.waiting_for if each.signal))
    signals = f"the signal {names[0]}" if len(names) == 1 else count(len(names), "signal")
    if not names:
        return "a person"
    return signals if all(each.signal for each in result.waiting_for) else f"a person and {signals}"


def money(usd: float) -> str:
    if usd == 0:
        return "$0"
    places = 2 if usd >= 1 else 4 if usd >= 0.001 else 6 if usd >= 0.000001 else 9
    return f"${usd:,.{places}f}"


def cost(used: Usage) -> str:
    if used.usd is not None:
        return money(used.usd)
    if used.partial_usd:
        return f"{money(used.partial_usd)} (partial: some calls have no price)"
    return "cost unknown"


def usage(used: Usage) -> str:
    parts = []
    if used.model_calls:
        parts += [count(used.model_calls, "model call"), tokens(used), cost(used)]
    if used.unreported_calls:
        parts.append(f"{'and ' * bool(parts)}{unreported(used)} (cut off, and perhaps billed)")
    return ", ".join(parts) or "no model calls"


def tokens(used: Usage, runs: int = 1, unit: str = "tokens ") -> str:
    """Return the tokens in and out, averaged over the runs."""
    cached = f" ({used.cached_tokens / runs:,.0f} cached)" * bool(used.cached_tokens)
    reasoning = f" ({used.reasoning_tokens / runs:,.0f} reasoning)" * bool(used.reasoning_tokens)
    read, written = used.input_tokens / runs, used.output_tokens / runs
    return f"{read:,.0f} {unit}in{cached}, {written:,.0f} out{reasoning}"


def unreported(used: Usage) -> str:
    return count(used.unreported_calls, "unreported call")


def cell(figure: str | None, used: Usage) -> str:
    """Return a table's figure. `?` stands for what is unknown, such as unreported calls' part."""
    if figure is None or (used.unreported_calls and not used.model_calls):
        return "?"
    return figure + "+?" * bool(used.unreported_calls)


def cost_cell(used: Usage) -> str:
    if used.usd is None:
        return f"{money(used.partial_usd)}+?" if used.partial_usd else "?"
    return cell(money(used.usd), used)


def service(name: str) -> str:
    """Turn `model:default` into words."""
    kind, _, which = brief(name, 80).partition(":")
    return f"the {which}'s quota" if kind == QUOTA else f"the {kind} {which}"


def outage(each: Outage, now: float) -> str:
    what, left = service(each.service), duration(each.until - now)
    return f"{each.agent} waits for {what}, up to {left} more: {brief(each.reason, 400)}"


def failure(why: Failure) -> str:
    where = f" in {why.step}" if why.step else ""
    return f"{why.code}{where}: {brief(why.message, 2000)}"
