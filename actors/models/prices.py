"""A model's price and context window, from the team file or else from genai-prices."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from callboard.actors.models.address import address_of
from callboard.contracts.team import ModelSpec
from callboard.contracts.usage import Price

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice


def price_of(spec: ModelSpec, env: Mapping[str, str]) -> Price | None:
    """None if unknown. A listed price is the highest of any hour and prompt length."""
    if spec.price:
        return Price(spec.price.input, spec.price.output)
    if spec.local:
        return Price(0, 0)
    model = _listed(spec.name, address_of(spec, env).shown)
    return _highest_price(model, spec.options.get("service_tier")) if model else None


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


def _highest_price(model: "ModelInfo", service_tier: object) -> Price | None:
    context = {"service_tier": service_tier} if isinstance(service_tier, str) else None
    now = datetime.now(UTC)
    # Some providers charge by the time of day.
    day = [model.get_prices(now + timedelta(hours=hour), context) for hour in range(24)]
    inputs, outputs = _rates(day, "input_mtok"), _rates(day, "output_mtok")
    if inputs and outputs:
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
