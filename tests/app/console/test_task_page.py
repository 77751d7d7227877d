"""A task's page in Chromium."""

import asyncio
import json

import pytest
from playwright.async_api import expect

from support.browser import accessible, sign_in
from support.gateway import Gateway
from support.model_server import calls, echo, raw

pytestmark = pytest.mark.full

TOOLS = """
import pathlib, time

def pay() -> str:
    "Pay."
    while not pathlib.Path(__file__).with_name("paid").exists():
        time.sleep(0.02)
    return "paid"

def refund(arguments, result):
    pass
"""


@pytest.fixture
def let_it_pay(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    yield (tmp_path / "paid").touch
    (tmp_path / "paid").touch()


def region(page, name):
    return page.get_by_role("region", name=name)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def test_what_becomes_of_a_call_after_a_cancel_is_shown(tmp_path, page, let_it_pay):
    team = {"tools": {"pay": {"python": "tools.py:pay"}}, "agents": {"a": {"tools": ["pay"]}}}
    async with Gateway(tmp_path, team, lambda _: calls(("pay", {}))) as gateway:
        await gateway.client.submit("hi", id="t")
        await sign_in(page, gateway, "task?id=t", "boss")
        actions, call = region(page, "Actions"), page.locator(".span[data-kind=tool]")
        await expect(actions).to_contain_text("running")
        await call.click()
        page.on("dialog", lambda dialog: dialog.accept())
        await button(page, "Cancel task").click()
        await expect(page.locator("h1 .badge")).to_have_text("cancelled")
        await expect(page.get_by_text("1 action may have taken effect")).to_be_visible()
        await accessible(page)

        let_it_pay()

        await expect(actions.locator(".badge")).to_have_text("done")
        await expect(call).to_have_attribute("data-state", "completed")
        await expect(region(page, "Details").locator(".badge")).to_have_text("completed")
        await expect(page.get_by_text("may have taken effect")).to_have_count(0)
        await page.goto("about:blank")


async def test_an_undo_after_the_end_is_shown(tmp_path, page, let_it_pay):
    pay = {"python": "tools.py:pay", "undo": "tools.py:refund", "timeout": 1}
    team = {"tools": {"pay": pay}, "agents": {"a": {"tools": ["pay"]}}}
    async with Gateway(tmp_path, team, lambda _: calls(("pay", {}))) as gateway:
        result = await gateway.run(id="t")
        while result.status == "waiting":
            await gateway.client.reject(result.waiting_for[0].id)
            result = await gateway.client.task("t").result()
        await sign_in(page, gateway, "task?id=t")
        await expect(page.locator("h1 .badge")).to_have_text("failed")
        await expect(region(page, "Actions")).to_contain_text("unknown")

        let_it_pay()

        await expect(region(page, "Actions").locator(".badge")).to_have_text(["done", "undone"])
        await page.goto("about:blank")


async def test_buttons_follow_rights_and_a_cancel_is_acknowledged_with_no_actors(tmp_path, page):
    team = {"agents": {"a": {}}, "flows": {"main": [{"wait": "go"}, "a"], "plain": "a"}}
    async with Gateway(tmp_path, team, actors=False) as gateway:
        gateway.bind("both", None, ["submit", "read"])
        await gateway.submit(id="t", by="alice")
        for identity, may in [("auditor", 0), ("both", 0), ("boss", 1), ("alice", 1)]:
            if identity != "auditor":
                await button(page, "Sign out").click()
                await expect(page.get_by_label("Token")).to_be_visible()
            await sign_in(page, gateway, "task?id=t", identity)
            await expect(page.locator("h1 .badge")).to_have_text("queued")
            await expect(button(page, "Cancel task")).to_have_count(may)
            await expect(page.get_by_text("Send a signal early")).to_have_count(may)

        page.on("dialog", lambda dialog: dialog.accept())
        await button(page, "Cancel task").click()
        await expect(page.get_by_text("The cancel is stored.")).to_be_visible()
        await page.reload()
        await expect(page.get_by_text("The cancel is stored.")).to_be_visible()
        await expect(button(page, "Cancel task")).to_have_count(0)

        await gateway.submit(id="no-wait", flow="plain", by="alice")
        await page.evaluate("location.hash = location.hash.replace('id=t', 'id=no-wait')")
        await expect(page.locator("h1")).to_contain_text("no-wait")
        await expect(button(page, "Cancel task")).to_be_visible()
        await expect(page.get_by_text("Send a signal early")).to_have_count(0)
        await page.goto("about:blank")


async def test_a_failure_is_traced_to_its_step_and_prompt_and_mended_in_a_fork(tmp_path, page):
    def script(request):
        name = request["messages"][0]["content"]
        return raw(400, {"error": {"message": f"{name} broke"}}) if name in "AC" else echo(request)

    team = {
        "agents": {name: {"instructions": name.upper(), "retries": 0} for name in "abc"},
        "flows": {"main": [{"parallel": ["a", "b"], "join": {"need": 1}}, "c"]},
    }
    async with Gateway(tmp_path, team, script) as gateway:
        await gateway.run("Pay \u202eme", id="t")
        await sign_in(page, gateway, "task?id=t")
        details = region(page, "Details")
        await expect(page.locator(".notice")).to_contain_text("Failed at: c.")
        await expect(page.locator(".notice")).not_to_contain_text("A broke")

        await page.locator(".span[data-kind=model][data-state=completed]").click()
        await expect(details.get_by_label("Message 1, system")).to_have_text("B")
        await expect(details.get_by_label("Message 2, user")).to_have_text("Pay \\u202eme")
        await expect(details.get_by_label("reply")).to_have_text("B(Pay \\u202eme)")
        await accessible(page)
        for name, key in [("Download the whole prompt", "messages"), ("Download record", "roster")]:
            async with page.expect_download() as download:
                await button(page, name).click()
            assert key in json.loads((await (await download.value).path()).read_text())

        await button(page, "Inspect").click()
        await details.get_by_text("Fork from this step").click()
        await details.get_by_label("It is JSON").check()
        await details.get_by_label("Corrected output").fill('{"price": 5.0')
        await button(page, "Fork with this output").click()
        await expect(details.get_by_role("alert")).to_contain_text("not JSON")
        await accessible(page)
        await details.get_by_label("Corrected output").fill('{"price": 5.0}')
        await button(page, "Fork with this output").dblclick()

        await expect(page.locator("h1 .badge")).to_have_text("completed")
        await expect(details.get_by_label("output", exact=True)).to_contain_text('"price": 5.0')
        assert len(await gateway.client.tasks()) == 2
        await expect(page.locator(".span", has_text="kept").first).to_contain_text("b agent")
        await page.locator(".facts").get_by_role("link", name="t", exact=True).click()
        await expect(page.locator("h1 .badge")).to_have_text("failed")
        await page.goto("about:blank")


async def test_any_item_of_a_map_is_reached_and_an_early_signal_is_kept(tmp_path, page):
    flow = [{"map": "input", "do": {"value": "{{ item }}"}}, {"wait": "first"}, {"wait": "second"}]
    async with Gateway(tmp_path, {"agents": {"a": {}}, "flows": {"main": flow}}) as gateway:
        await gateway.run([*(f"thing {n}" for n in range(129)), None], id="t")
        await sign_in(page, gateway, "task?id=t")
        details, items = region(page, "Details"), page.locator(".span .item")
        await button(page, "Next").click()
        await expect(items).to_have_text([f"item {n}" for n in range(40, 80)])
        await items.first.click()
        await expect(details.get_by_label("input")).to_have_text("thing 40")

        let_through = asyncio.Event()

        async def hold(route):
            await let_through.wait()
            await route.continue_()

        await page.route("**/api/node?*", hold)
        await page.get_by_label("Item's number").fill("129")
        await page.keyboard.press("Enter")
        await expect(details).to_have_text("DetailsLoading…")
        let_through.set()
        await expect(details).to_contain_text("item 129")
        await expect(details.locator("pre")).to_have_text(["null", "null"])
        await expect(items.last).to_have_text("item 129")

        await page.get_by_text("Send a signal early").click()
        await page.get_by_label("Signal's name").fill("second")
        await page.get_by_label("Its value").fill("2.0")
        await button(page, "Send early").dblclick()
        await expect(page.get_by_text("Signals kept")).to_be_visible()
        await accessible(page)
        await button(page, "Send signal").click()
        await expect(page.locator("h1 .badge")).to_have_text("completed")
        result = await gateway.client.task("t").result()
        assert (repr(result.output), result.degraded) == ("2.0", [])
        await page.goto("about:blank")
