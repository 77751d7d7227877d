"""Token usage, prices and budget amounts."""

import math
from typing import Annotated

from callboard.contracts.base import Frozen
from callboard.contracts.versions import IGNORABLE

NANO = 10**9


class Usage(Frozen, frozen=True, omit_defaults=False):
    """Model calls whose usage is known. `usd` is None if the price of any is unknown."""

    model_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = 0.0
    cached_tokens: Annotated[int, IGNORABLE] = 0
    """The part of `input_tokens` that was read from the provider's cache."""
    reasoning_tokens: Annotated[int, IGNORABLE] = 0
    """The part of `output_tokens` that was spent on reasoning."""
    unreported_calls: Annotated[int, IGNORABLE] = 0
    """Calls that were cut off, and perhaps billed. They are in none of the other figures."""
    partial_usd: Annotated[float, IGNORABLE] = 0.0
    """If `usd` is None, what the calls that do have a price cost."""

    @property
    def known_usd(self) -> float:
        return self.partial_usd if self.usd is None else self.usd

    def __add__(self, other: "Usage") -> "Usage":
        return self._plus(other, 1)

    def _plus(self, other: "Usage", sign: int) -> "Usage":
        is_whole = self.usd is not None and other.usd is not None
        usd = round(self.known_usd + sign * other.known_usd, 9)
        return Usage(
            self.model_calls + sign * other.model_calls,
            self.input_tokens + sign * other.input_tokens,
            self.output_tokens + sign * other.output_tokens,
            usd if is_whole else None,
            self.cached_tokens + sign * other.cached_tokens,
            self.reasoning_tokens + sign * other.reasoning_tokens,
            self.unreported_calls + sign * other.unreported_calls,
            0.0 if is_whole else usd,
        )

    def __sub__(self, other: "Usage") -> "Usage":
        return self._plus(other, -1)


class Amount(Frozen, frozen=True):
    """An amount of budget, in integers so that sums are exact."""

    tokens: int = 0
    nano_usd: int = 0

    @classmethod
    def limit(cls, tokens: int | None, usd: float | None) -> "Amount | None":
        """Return the budget with these limits, or None if there is neither."""
        if tokens is None and usd is None:
            return None
        nano_usd = UNLIMITED if usd is None else round(min(usd * NANO, UNLIMITED))
        return cls(min(tokens or UNLIMITED, UNLIMITED), nano_usd)

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens + other.tokens, self.nano_usd + other.nano_usd)

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(self.tokens - other.tokens, self.nano_usd - other.nano_usd)

    def covers(self, other: "Amount") -> bool:
        return self.tokens >= other.tokens and self.nano_usd >= other.nano_usd

    def at_least(self, other: "Amount") -> "Amount":
        return Amount(max(self.tokens, other.tokens), max(self.nano_usd, other.nano_usd))

    def at_most(self, other: "Amount") -> "Amount":
        return Amount(min(self.tokens, other.tokens), min(self.nano_usd, other.nano_usd))

    def scaled(self, factor: float) -> "Amount":
        return Amount(int(self.tokens * factor), int(self.nano_usd * factor))

    def reaches(self, limit: "Amount", share: float) -> bool:
        """Whether either part is at least this share of the limit."""
        threshold = limit.scaled(share)
        return self.tokens >= threshold.tokens or self.nano_usd >= threshold.nano_usd

    def described(self, limit: "Amount") -> str:
        """Put into words the parts that this limit has."""
        amount = self.at_least(NOTHING)
        parts = [f"{amount.tokens:,} tokens"] if limit.tokens < UNLIMITED else []
        parts += [f"${amount.nano_usd / NANO:.6g}"] if limit.nano_usd < UNLIMITED else []
        return " and ".join(parts)

    def shown(self) -> dict[str, float | None]:
        """Return the amount with the team file's keys. None means no limit."""
        return {
            "tokens": self.tokens if self.tokens < UNLIMITED else None,
            "usd": self.nano_usd / NANO if self.nano_usd < UNLIMITED else None,
        }


NOTHING = Amount()
UNLIMITED = 2**53
"""Stands for no limit in one part of a budget. JSON readers everywhere hold it exactly."""


class Price(Frozen, frozen=True):
    """The most that a million tokens can cost, in USD."""

    input: float
    output: float


def cost(price: Price | None, input_tokens: int, output_tokens: int) -> Amount:
    nano_usd = (input_tokens * price.input + output_tokens * price.output) * 1000 if price else 0
    return Amount(input_tokens + output_tokens, math.ceil(round(nano_usd, 3)))
