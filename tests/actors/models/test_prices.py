from decimal import Decimal

import pytest
from genai_prices import types
from genai_prices.data_snapshot import DataSnapshot, set_custom_snapshot

from callboard.actors.models.prices import context_window_of, price_of
from callboard.contracts.team import ModelSpec
from callboard.contracts.usage import Price


@pytest.fixture
def two_sellers():
    def seller(name, input_mtok, **more):
        prices = types.ModelPrice(input_mtok=input_mtok, output_mtok=Decimal(8))
        model = types.ModelInfo("m", types.ClauseEquals("m"), context_window=900, prices=prices)
        return types.Provider(name, name, f"https://{name}", models=[model], **more)

    tiered = types.TieredPrices(Decimal(1), [types.Tier(1000, Decimal(2))])
    sellers = [seller("maker", tiered, model_match=types.ClauseEquals("m"))]
    set_custom_snapshot(DataSnapshot([*sellers, seller("shop", Decimal(5))], False))
    yield
    set_custom_snapshot(None)


@pytest.mark.parametrize(
    ("spec", "url", "price"),
    [
        ({"name": "m", "price": {"input": 3, "output": 4}}, "https://shop", Price(3, 4)),
        ({"local": "a/b"}, "https://shop", Price(0, 0)),
        ({"name": "m"}, "https://shop", Price(5, 8)),
        ({"name": "m"}, "https://proxy", Price(2, 8)),
        ({"name": "unheard-of"}, "https://shop", None),
    ],
)
def test_the_price_is_the_files_or_the_sellers_highest(two_sellers, spec, url, price):
    assert price_of(ModelSpec(**spec), {"OPENAI_BASE_URL": url}) == price


def test_the_context_window_is_the_files_or_the_listed_one(two_sellers):
    assert context_window_of(ModelSpec(name="m", context_window=50)) == 50
    assert context_window_of(ModelSpec(name="m")) == 900
    assert context_window_of(ModelSpec(name="unheard-of")) is None


def test_the_bundled_data_knows_a_common_model():
    price = price_of(ModelSpec(name="gpt-4o"), {})
    assert 0 < price.input < price.output
