"""Health names what has gone wrong, with real processes, in Chromium."""

import asyncio
from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from callboard._identities.changes import issue_token
from support.browser import accessible, sign_in
from support.gateway import Gateway
from support.model_server import HANG, ModelServer, raw
from support.processes import SYSTEM, Site, until
from support.servers import NatsServer, free_port

pytestmark = pytest.mark.full

EXPIRED = raw(401, {"error": {"message": "This API key has expired.", "code": "invalid_api_key"}})
NO_CREDIT = raw(429, {"error": {"message": "Your balance is 0.", "code": "insufficient_quota"}})


async def expect_problem(page, *texts):
    for text in texts:
        await expect(page.get_by_role("region", name="Problems")).to_contain_text(text)
    await expect(page.locator("h1")).to_contain_text("needs attention")


async def expect_healthy(page):
    await expect(page.locator("h1")).to_contain_text("healthy")
    await expect(page.locator(".notice")).to_have_count(0)


async def test_a_wrong_key_a_killed_agent_and_a_stopped_nats_are_each_named(tmp_path, page):
    def answer(request):
        return HANG if request["messages"][0]["content"] == "holder" else EXPIRED

    with (
        NatsServer(tmp_path / "nats") as nats,
        ModelServer(answer) as model,
        Site(tmp_path / "team", model.url) as site,
    ):
        site.write(["holder", "caller"], bus=nats.url, flows={"main": "holder", "call": "caller"})
        team, port = site.team(), free_port()
        token = issue_token(team._deployment.keys(), "operator")
        gateway = SimpleNamespace(url=f"http://127.0.0.1:{port}", tokens={"operator": token})
        server = site.start("serve", "--port", str(port))
        holder, _ = await asyncio.to_thread(site.actors, ["holder"], [*SYSTEM, "caller"])
        await asyncio.to_thread(until, lambda: "Serving on" in server.stderr)
        async with team.connect() as client:
            await client.submit("hi")
            await model.arrived(1)
            await sign_in(page, gateway, "health")
            await expect_healthy(page)
            holder.kill()
            await client.submit("hi", flow="call")

        await expect_problem(page, "refuses the key of caller", "Work waits for holder")
        await expect(page.locator(".notice code").first).to_have_text("callboard actor holder")
        await expect(page.locator("main")).not_to_contain_text("`")
        await expect(page.get_by_role("row", name="holder")).to_contain_text("none")
        await accessible(page)

        nats.kill()
        await expect_problem(page, "NATS has not answered")
        await expect(page.get_by_role("row", name="router")).to_have_count(0)
        assert (await page.request.get(f"{gateway.url}/metrics")).status == 503
        await page.get_by_role("link", name="Tasks").click()
        await expect(page.locator("#trouble")).to_contain_text("Start NATS")

        await asyncio.to_thread(nats.start)
        await expect(page.locator("#trouble")).to_be_empty()
        await page.get_by_role("link", name="Health").click()
        await expect(page.get_by_role("row", name="router")).to_contain_text("1 up")

        server.kill()
        await expect(page.locator("h1")).to_contain_text("unknown")
        await page.goto("about:blank")
    page.errors[:] = [e for e in page.errors if "status of 503" not in e and "net::ERR_" not in e]


@pytest.mark.parametrize(
    ("refusal", "said", "cure"),
    [(EXPIRED, "has expired", "Correct the key"), (NO_CREDIT, "balance is 0", "top it up")],
    ids=["expired key", "empty account"],
)
async def test_a_key_or_account_that_stops_working_is_named_until_it_is_mended(
    tmp_path, page, refusal, said, cure
):
    replies, team = ["Hello"], {"agents": {"a": {}}, "breaker": {"cooldown": "1s"}}
    async with Gateway(tmp_path, team, lambda _: replies[-1]) as gateway:
        assert (await gateway.run()).status == "completed"
        replies.append(refusal)
        assert (await gateway.run(id="late")).status == "failed"

        await sign_in(page, gateway, "task?id=late")
        await expect(page.locator(".notice").first).to_contain_text(said)
        await page.get_by_role("link", name="Health").click()
        await expect_problem(page, "model:default", said, cure)
        await expect(page.locator(".totals")).to_contain_text("tasks2failed1")

        replies.append("Hello")
        async with asyncio.timeout(30):
            while (await gateway.run()).status != "completed":  # Until a trial call is due.
                await asyncio.sleep(0.2)
        await expect_healthy(page)
        await page.goto("about:blank")


async def test_health_does_not_stay_green_while_the_gateway_gives_no_answer(tmp_path, page):
    async with Gateway(tmp_path, {"agents": {"a": {}}}, actors=False) as gateway:
        await page.clock.install()
        await sign_in(page, gateway, "health")
        await expect_healthy(page)
        await expect(page.locator("main")).to_contain_text("Some actors are not running")

        held = asyncio.Queue()
        await page.route("**/api/health", lambda route: held.put_nowait(route))
        async with asyncio.timeout(30):
            request = await held.get()
        await page.clock.fast_forward(10_000)
        await expect(page.locator("h1")).to_contain_text("unknown")

        await request.continue_()
        await expect_healthy(page)
        await page.goto("about:blank")
