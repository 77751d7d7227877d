"""The console's list of schedules, in Chromium."""

import time
from datetime import UTC, datetime

import pytest
from playwright.async_api import expect

from callboard.actors.router.schedule.timer import stored_timetable
from callboard.bus.base import Bus
from support.browser import accessible, sign_in
from support.gateway import Gateway
from support.world import until

pytestmark = pytest.mark.full

TEAM = {"agents": {"a": {}}, "flows": {"main": "a", "report": [{"value": "Done."}]}}
SCHEDULES = {
    "nightly": {"cron": "0 3 * * *", "timezone": "Asia/Tokyo", "flow": "report"},
    "yearly": {"cron": "0 0 1 6 *"},
}


async def test_schedules_are_listed_if_there_are_any_and_the_viewer_may_see_them(
    tmp_path, page, monkeypatch
):
    def set_clock(day):
        ahead = datetime(2040, 1, day, tzinfo=UTC).timestamp() - time.time()
        monkeypatch.setattr(Bus, "now", lambda _: time.time() + ahead)

    def shown(day):
        due = f"new Date('2040-01-0{day}T03:00+09:00')"
        return page.evaluate(
            due + ".toLocaleString(undefined, {dateStyle: 'medium', timeStyle: 'short'})"
        )

    async def expect_no_page(gateway, identity):
        await sign_in(page, gateway, "schedules", identity)
        await expect(page.locator("h1")).to_have_text("Tasks")
        await expect(page.get_by_role("link", name="Schedules")).to_have_count(0)
        await page.get_by_role("button", name="Sign out").click()
        await expect(page.get_by_label("Token")).to_be_visible()
        await page.goto("about:blank")

    (tmp_path / "none").mkdir()
    async with Gateway(tmp_path / "none", TEAM, actors=False) as gateway:
        await expect_no_page(gateway, "operator")

    set_clock(1)
    async with Gateway(tmp_path, TEAM | {"schedules": SCHEDULES}) as gateway:
        signed = gateway.client._service.connection.signed

        async def is_kept():
            return (await stored_timetable(signed, "nightly")).timing

        await until(is_kept)

    set_clock(4)
    async with Gateway(tmp_path, actors=False) as gateway:
        gateway.bind("acme", "acme")
        assert (await gateway.http("acme").get("/console/api/schedules")).status_code == 403
        await expect_no_page(gateway, "acme")
        await expect_no_page(gateway, "boss")

        await sign_in(page, gateway, identity="auditor")
        await page.get_by_role("link", name="Schedules").click()
        cells = page.get_by_role("row", name="nightly").get_by_role("cell")
        about = ["nightly", "0 3 * * *", "Asia/Tokyo", "report"]
        await expect(cells).to_have_text(
            [*about, f"overdue since {await shown(2)}", "none yet", ""]
        )
        await accessible(page)

        async with Gateway(tmp_path):
            last, skipped = f"{await shown(4)} completed", f"{await shown(2)} to {await shown(3)}"
            await expect(cells).to_have_text([*about, await shown(5), last, skipped])
            await cells.get_by_role("link").click()
            await expect(page.locator("h1 bdi")).to_have_text("nightly@2040-01-03T18:00:00Z")
        await page.close()  # Or it would go on polling a gateway that has stopped.
