"""The console's plots, costs and quotas, and its pages before the first task, in Chromium."""

import time

import pytest
from msgspec.structs import replace
from playwright.async_api import expect

from callboard import _words as words
from callboard.contracts.status import Spent
from callboard.contracts.usage import Usage
from support.browser import accessible, sign_in
from support.gateway import Gateway, write_team
from support.model_server import ModelServer, completion
from support.statuses import History, status_of

pytestmark = pytest.mark.full

TEN_TOKENS = completion("Hello", {"prompt_tokens": 7, "completion_tokens": 3})
HOSTILE = "<img src=x onerror=alert(1)>"


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


async def test_a_small_cost_beside_an_unpriced_model_is_shown_as_partial(tmp_path, page):
    with ModelServer(lambda _: TEN_TOKENS) as model:
        unpriced = {"name": "scripted", "base_url": model.url}
        team = {
            "models": {"default": unpriced | {"price": {"input": 1, "output": 2}}, "own": unpriced},
            "agents": {"paid": {}, "free": {"model": "own"}},
            "flows": {"main": ["paid", "free", "paid"]},
        }
        write_team(tmp_path, team, model.url)
        async with Gateway(tmp_path) as gateway:
            used, partial = (await gateway.run(id="mixed")).usage, "$0.000026 (partial)"
            assert (used.usd, used.partial_usd) == (None, 0.000026)
            assert [total.usage for total in await gateway.client.usage()] == [used]
            assert words.cost_cell(used) == "$0.000026+?"
            assert "$0.000026 (partial" in words.usage(used)

            await sign_in(page, gateway)
            await expect(page.get_by_role("row", name="mixed")).to_contain_text(partial)
            await page.get_by_role("link", name="mixed").click()
            await expect(page.locator(".facts").first).to_contain_text(partial)
            await page.get_by_role("link", name="Health").click()
            await expect(page.locator(".totals")).to_contain_text(partial)
            await page.get_by_role("link", name="Usage").click()
            await expect(page.locator(".totals")).to_contain_text("1 task used a model with no")
            await expect(region(page, "Spend")).to_contain_text("Partial")
            await expect(region(page, "Spend").locator("svg")).to_contain_text("$0.00003")
            await page.get_by_label("Split by").select_option("Model")
            costs = region(page, "By model").locator("td:last-child")
            await expect(costs).to_have_text(["$0.000026", "no price"])
            await page.get_by_label("Split by").select_option("Agent")
            cells = region(page, "By agent").locator("td:first-child, td:last-child")
            await expect(cells).to_have_text(["paid", "$0.000026", "free", "no price"])
            await page.goto("about:blank")


async def test_plots_and_quotas_have_the_numbers_and_a_tenant_sees_only_its_own(tmp_path, page):
    quotas = {
        "team": {"usd": 10, "per": "month"},
        "tenant": {"tokens": 100_000, "per": "month"},
        "tenants": {"globex": {"tokens": 50, "per": "month"}},
    }
    team = {"agents": {"a": {}}, "quotas": quotas, "schedules": {"yearly": {"cron": "0 0 1 6 *"}}}
    async with Gateway(tmp_path, team, lambda _: TEN_TOKENS) as gateway:
        gateway.bind("ann", "acme", ["read"])
        await gateway.run(tenant="acme")
        assert (await gateway.run(tenant="globex")).error.code == "quota_exhausted"
        history, then = History(gateway.client._service.connection.signed, None), time.time() - 2e5
        for n, state in enumerate(["completed", "completed", "completed", "failed"]):
            spent = (Spent("a", "default", Usage(1, 10, 10, 1.0)),)
            old = status_of(f"old{n}", state, then, spent, tenant="globex", flow=HOSTILE)
            await history.put(replace(old, opened_at=then - (131 if n else 8.2)))

        await sign_in(page, gateway, "usage")
        await expect(page.locator(".totals")).to_contain_text("tasks2failed1")
        await page.get_by_label("Range").select_option("Last 30 days")
        await expect(page.locator(".totals")).to_contain_text("cost$4.00tokens90tasks6failed2")
        for name, ticks, cells in [
            ("Tasks", ["0", "1", "2", "3", "4"], "4"),
            ("Failures", ["0", "1"], "1"),
            ("Latency", ["0", "1 min", "2 min", "3 min"], "2m 11s2m 11s"),
            ("Spend", ["0", "$1", "$2", "$3", "$4"], "$4.00"),
        ]:
            axis = region(page, name).locator("svg text[text-anchor=end]")
            await expect(axis).to_have_text(ticks)
            await region(page, name).get_by_text("Table", exact=True).press("Enter")
            day = time.strftime("%b %-d", time.gmtime(then))
            # By its cell, since the row of Dec 3 with a count of 0 also reads "Dec 30".
            cell = page.get_by_role("cell", name=day, exact=True)
            row = region(page, name).get_by_role("row").filter(has=cell)
            await expect(row).to_have_text(day + cells)
        heights = "bars => bars.map((bar) => bar.getAttribute('height'))"
        assert (await region(page, "Tasks").locator("g rect").evaluate_all(heights))[0] == "100.00%"
        await expect(region(page, "Quotas")).to_contain_text("teamcost$0.000013 of $10.00")
        await expect(region(page, "Quotas")).to_contain_text("globexrefusing callstokens0 of 50")
        await expect(region(page, "Quotas")).to_contain_text("acmetokens10 of 100,000")
        await expect(region(page, "Schedules")).to_contain_text("yearly")

        await page.get_by_label("Split by").select_option("Tenant")
        await region(page, "By tenant").get_by_role("link", name="globex").click()
        flows = region(page, "By flow").locator("td:first-child")
        await expect(flows).to_have_text([HOSTILE, "main"])
        await expect(page.locator(".totals")).to_contain_text("tasks5failed2")
        await accessible(page)
        await page.get_by_role("textbox", name="Tenant").fill("a/b")
        await page.keyboard.press("Enter")
        await expect(page.locator("main").get_by_role("alert")).to_contain_text("without / or @")
        await expect(region(page, "Quotas")).to_have_count(0)
        await page.get_by_role("textbox", name="Tenant").fill("acme")
        await page.keyboard.press("Enter")
        await expect(page.locator(".totals")).to_contain_text("tasks1failed0")

        await page.get_by_role("button", name="Sign out").click()
        await expect(page.get_by_label("Token")).to_be_visible()
        await page.goto("about:blank")
        await sign_in(page, gateway, "usage?range=month&by=flow&tenant=globex", "ann")
        await expect(flows).to_have_text(["main"])
        await expect(page.locator(".totals")).to_contain_text("tasks1failed0")
        await expect(region(page, "Quotas").locator("b")).to_have_text(["acme"])
        await expect(page.locator("main")).not_to_contain_text("globex")
        await expect(region(page, "Schedules")).to_have_count(0)
        assert (await gateway.http("alice").get("/console/api/quotas")).status_code == 403
        await page.goto("about:blank")
    page.errors[:] = [error for error in page.errors if "status of 400" not in error]


async def test_every_page_of_a_new_team_says_that_there_is_nothing_yet(tmp_path, page):
    pages = {
        "Tasks": "No tasks yet",
        "Inbox": "Nothing",
        "Schedules": "none yet",
        "Usage": "No task has changed in this time.",
        "Health": "healthy",
    }
    team = {"agents": {"a": {}}, "schedules": {"yearly": {"cron": "0 0 1 6 *"}}}
    async with Gateway(tmp_path, team) as gateway:
        await sign_in(page, gateway)
        links = page.get_by_role("navigation").get_by_role("link")
        await expect(links).to_have_text(list(pages))
        for name, text in pages.items():
            await links.get_by_text(name).click()
            await expect(page.locator("main")).to_contain_text(text)
            for junk in ("NaN", "undefined", "null", "Invalid Date"):
                assert junk not in await page.locator("main").inner_text()
            await expect(page.locator("#trouble")).to_be_empty()
            await accessible(page)
        await page.goto("about:blank")
