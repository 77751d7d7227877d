import pytest
from playwright.async_api import expect

from support.browser import PHONE, accessible, sign_in
from support.gateway import Gateway

TEAM = {"agents": {"a": {"instructions": "A"}}}


async def test_the_page_is_told_the_callers_rights(tmp_path):
    async with Gateway(tmp_path, TEAM, actors=False) as gateway:
        gateway.bind("ann", "acme", ["read"])

        async def rights(identity):
            may = (await gateway.http(identity).get("/console/api/me")).json()["may"]
            return {right for right, has in may.items() if has}

        assert await rights("alice") == {"submit", "cancel"}
        assert await rights("auditor") == {"see_all", "see_prompts", "see_usage", "monitor"}
        assert await rights("ann") == {"see_all", "see_prompts", "see_usage"}
        assert await rights("boss") & {"submit", "cancel", "decide"} == {"cancel", "decide"}


@pytest.mark.full
async def test_each_identity_is_named_and_offered_only_the_pages_that_will_open(tmp_path, page):
    async with Gateway(tmp_path, TEAM, actors=False) as gateway:
        gateway.bind("sam", None, ["submit", "read"])
        gateway.bind("ann", "acme" * 15)
        await page.set_viewport_size(PHONE)
        for identity, offered, closed in [
            ("boss", ["Tasks", "Inbox"], "usage"),
            ("auditor", ["Tasks", "Usage", "Health"], "inbox"),
            ("sam", ["Tasks", "Usage", "Health"], "inbox"),
            ("ann", ["Tasks", "Inbox", "Usage"], "health"),
        ]:
            await sign_in(page, gateway, closed, identity)
            await expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(offered)
            await expect(page.locator("main")).to_contain_text(f"The roles of {identity} do not")
            await expect(page.get_by_role("banner").get_by_text(identity)).to_be_visible()
            await accessible(page)
            await page.get_by_role("button", name="Sign out").click()
            await expect(page.get_by_label("Token")).to_be_visible()
            await page.goto("about:blank")
