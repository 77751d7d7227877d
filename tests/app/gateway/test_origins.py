"""Calls from pages on other origins."""

import pytest

from callboard import CallboardError
from callboard._serve.origins import checked_origin
from support.cli import Cli
from support.gateway import Gateway

SHOP, ALLOWED = "https://shop.example", "access-control-allow-origin"


async def preflight(gateway, origin):
    asked = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type",
    }
    return await gateway.http(None).options("/v1/tasks", headers=asked)


async def test_no_origin_is_allowed_by_default(idle):
    assert ALLOWED not in (await preflight(idle, SHOP)).headers
    assert ALLOWED not in (await idle.submit(headers={"Origin": SHOP})).headers


async def test_only_the_named_origin_may_read_the_api_and_its_refusals(tmp_path, team):
    team["limits"] = {"body_bytes": 2000}
    async with Gateway(tmp_path, team, actors=False, origins=[SHOP]) as gateway:
        page, asked = {"Origin": SHOP}, await preflight(gateway, SHOP)
        assert (asked.status_code, asked.headers[ALLOWED]) == (200, SHOP)
        assert "authorization" in asked.headers["access-control-allow-headers"]
        assert "access-control-allow-credentials" not in asked.headers
        for status, options in {202: {}, 401: {"by": None}, 413: {"input": "x" * 3000}}.items():
            reply = await gateway.submit(headers=page, **options)
            assert (reply.status_code, reply.headers[ALLOWED]) == (status, SHOP)

        for other in ("http://shop.example", f"{SHOP}:8443", f"{SHOP}.test", "null"):
            assert ALLOWED not in (await preflight(gateway, other)).headers
        assert ALLOWED not in (await gateway.http(None).get("/metrics", headers=page)).headers


def test_an_origin_is_written_as_browsers_write_it():
    assert checked_origin("HTTPS://Shop.Example:443/") == SHOP
    assert checked_origin("http://[::1]:3000") == "http://[::1]:3000"
    for url in ("*", "null", "", "shop.example", "https://*.example", f"{SHOP}/a", f"{SHOP}:99999"):
        with pytest.raises(CallboardError, match="is not an origin"):
            checked_origin(url)


def test_serve_refuses_what_is_not_an_origin(tmp_path):
    ran = Cli(tmp_path)("serve", "--allow-origin", SHOP, "--allow-origin", "*")

    assert ran.code and "'*' is not an origin" in ran.err
