"""A model's price and context window, from the team file or else from genai-prices."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING

from callboard.actors.models.address import address_of
from callboard.contracts.models import ModelReply
from callboard.contracts.team import ModelSpec, PriceSpec
from callboard.contracts.usage import Price

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

Bill = Callable[[ModelReply], float | None]


def price_of(spec: ModelSpec, env: Mapping[str, str]) -> Price | None:
    """Return what a reservation assumes: the highest price of any hour, tier and use of the cache.

    None if the price is unknown.
    """
    if price := spec.price:
        rates = price.input, price.cached_input or 0, price.cache_write or 0
        return Price(max(rates), price.output)
    if spec.local:
        return Price(0, 0)
    model = _listed(spec.name, address_of(spec, env).shown)
    return _highest_price(model, spec) if model else None


def biller(spec: ModelSpec, env: Mapping[str, str]) -> Bill:
    """Return a function that gives what the provider bills for a reply, or None if unknown."""
    if spec.price:
        return partial(_at_given_prices, spec.price)
    model = None if spec.local else _listed(spec.name, address_of(spec, env).shown)
    if model and _highest_price(model, spec):
        return partial(_at_listed_prices, model, _price_context(spec))
    return lambda reply: None


def _at_given_prices(price: PriceSpec, reply: ModelReply) -> float:
    total = reply.input_tokens * price.input + reply.output_tokens * price.output
    written = reply.other_usage.get("cache_write_tokens", 0)
    for tokens, rate in ((reply.cached_tokens, price.cached_input), (written, price.cache_write)):
        total += 0 if rate is None else tokens * (rate - price.input)
    return total / 1e6


def _at_listed_prices(
    model: "ModelInfo", context: dict[str, str] | None, reply: ModelReply
) -> float | None:
    from genai_prices import Usage

    context = {"service_tier": reply.service_tier} if reply.service_tier else context
    usage = Usage(
        input_tokens=reply.input_tokens,
        output_tokens=reply.output_tokens,
        cache_read_tokens=reply.cached_tokens,
        output_reasoning_tokens=reply.reasoning_tokens,
        **reply.other_usage,
    )
    with suppress(ValueError):  # The counts contradict each other, so the highest price applies.
        return float(model.get_prices(datetime.now(UTC), context).calc_price(usage)["total_price"])
    return None


def context_window_of(spec: ModelSpec) -> int | None:
    if spec.context_window or spec.local:
        return spec.context_window
    model = _listed(spec.name, spec.base_url)
    return model.context_window if model else None


def _listed(name: str | None, url: str | None) -> "ModelInfo | None":
    """The entry of the URL's provider for the model, or its maker's if the URL is unknown."""
    if not name:
        return None
    from genai_prices.data_snapshot import get_snapshot

    snapshot, provider = get_snapshot(), None
    if url:
        with suppress(LookupError):
            provider = snapshot.find_provider(None, None, url)
    try:
        return snapshot.find_provider_model(name, provider, None, None)[1]
    except LookupError:
        return None


def _price_context(spec: ModelSpec) -> dict[str, str] | None:
    tier = spec.options.get("service_tier")
    return {"service_tier": tier} if isinstance(tier, str) else None


def _highest_price(model: "ModelInfo", spec: ModelSpec) -> Price | None:
    context, asks_for_an_hour = _price_context(spec), "cache_control" in spec.options
    now = datetime.now(UTC)
    # Some providers charge by the time of day.
    day = [model.get_prices(now + timedelta(hours=hour), context) for hour in range(24)]
    inputs, outputs = _rates(day, "input_mtok"), _rates(day, "output_mtok")
    if inputs and outputs:
        inputs += _rates(day, "cache_write_mtok")
        inputs += _rates(day, "cache_write_1h_mtok") if asks_for_an_hour else []
        return Price(max(inputs), max(outputs + _rates(day, "output_reasoning_mtok")))
    is_free = not any(rate for prices in day for rate in vars(prices).values())
    return Price(0, 0) if is_free else None


def _rates(day: "list[ModelPrice]", unit: str) -> list[float]:
    from genai_prices.types import TieredPrices

    rates = []
    for prices in day:
        rate = vars(prices).get(unit)
        if isinstance(rate, TieredPrices):
            rates += [float(rate.base), *(float(tier.price) for tier in rate.tiers)]
        elif rate is not None:
            rates.append(float(rate))
    return rates
