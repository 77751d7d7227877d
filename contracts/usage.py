"""Token usage, prices and budget amounts."""

import math

from callboard.contracts.base import Frozen

NANO = 10**9


class Usage(Frozen, frozen=True, omit_defaults=False):
    """Model calls that were answered. `usd` is None if the price of any is unknown."""

    model_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = 0.0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.model_calls + other.model_calls,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            None if self.usd is None or other.usd is None else round(self.usd + other.usd, 9),
        )


def used_since(earlier: Usage, now: Usage) -> Usage:
    return Usage(
        now.model_calls - earlier.model_calls,
        now.input_tokens - earlier.input_tokens,
        now.output_tokens - earlier.output_tokens,
        None if now.usd is None or earlier.usd is None else now.usd - earlier.usd,
    )


class Amount(Frozen, frozen=True):
    """An amount of budget, in integers so that sums are exact."""

    tokens: int = 0
    nano_usd: int = 0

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
    """USD per million tokens."""

    input: float
    output: float


def cost(price: Price | None, input_tokens: int, output_tokens: int) -> Amount:
    nano_usd = (input_tokens * price.input + output_tokens * price.output) * 1000 if price else 0
    return Amount(input_tokens + output_tokens, math.ceil(round(nano_usd, 3)))
