"""A session as a conversation: its route, and its page in Chromium."""

import asyncio

import pytest
from playwright.async_api import expect

from callboard._serve.console.conversation import MAX_CHARACTERS
from support.browser import accessible, sign_in
from support.dictation import dictated_model
from support.gateway import Gateway, refusal

TEAM = {
    "agents": {"w": {"instructions": "W"}},
    "flows": {"main": "w", "gated": [{"gate": "blocking"}]},
}


@pytest.mark.parametrize("actors", [True, False])
async def test_inputs_are_given_in_order_and_only_to_who_sees_their_tasks(tmp_path, bus, actors):
    async with Gateway(tmp_path, TEAM, bus=bus, actors=actors) as gateway:
        for id, input in [("1", {"n": 1}), ("2", "x" * (MAX_CHARACTERS + 1))]:
            await (gateway.run if actors else gateway.submit)(input, id=id, by="alice")
        path = "/console/api/inputs?id=2&id=1"

        assert (await gateway.http("alice").get(path)).json() == [
            {"value": "x" * MAX_CHARACTERS, "is_cut": True},
            {"value": {"n": 1}, "is_cut": False},
        ]
        assert refusal(await gateway.http("bob").get(path)) == (404, "unknown_task")
        listed = (await gateway.http("alice").get("/v1/tasks")).json()
        assert [task["queued"] for task in listed] == [not actors] * 2


@pytest.mark.full
async def test_a_session_is_read_and_written_in(tmp_path, page):
    pieces = asyncio.Queue()
    async with dictated_model(pieces) as url:
        team = TEAM | {"model": {"base_url": url, "stream": True}}
        async with Gateway(tmp_path, team) as gateway:
            gateway.bind("sam", None, ["submit", "read"])
            await gateway.run("<b>Refund</b>", id="1", flow="gated", session="..", tenant="acme")
            said, answers = (page.locator(f".bubble.{kind}") for kind in ("said", "answer"))

            async def send(text, if_busy):
                await page.get_by_label("Message", exact=True).fill(text)
                await page.get_by_label("If busy").select_option(if_busy)
                await page.get_by_label("Message", exact=True).press("Control+Enter")

            await sign_in(page, gateway)
            await expect(page.get_by_role("link", name="acme/..")).to_be_visible()
            await page.get_by_role("link", name="acme/1").click()
            await page.locator(".facts").get_by_role("link", name="acme/..").click()
            await expect(said).to_contain_text(["<b>Refund</b>"])
            review = answers.get_by_role("link", name="Review")
            await expect(review).to_have_attribute("href", "#/inbox?task=acme%2F1")
            await page.get_by_label("Run flow").select_option("main")

            await send("Now?", "reject")
            await expect(page.locator("form .problem")).to_contain_text("or change if_busy.")
            async with page.expect_response("**/events"):
                await send("Now?", "overtake")
            pieces.put_nowait("It is <i>being</i> ")
            await expect(answers.nth(1)).to_contain_text("It is <i>being</i>")
            for piece in ("checked.", None):
                pieces.put_nowait(piece)
            await expect(answers.nth(1).locator(".badge")).to_have_text("completed")
            await expect(answers.nth(1).locator("pre")).to_have_text("It is <i>being</i> checked.")

            await expect(page.get_by_label("If busy")).to_have_value("queue")
            await send("And then?", "queue")
            await expect(answers.nth(2)).to_contain_text("Queued behind acme/")
            await expect(said.locator("pre")).to_have_text(["<b>Refund</b>", "Now?", "And then?"])
            assert len(await gateway.client.tasks(tenant="acme", session="..")) == 3
            await accessible(page)

            await page.get_by_role("button", name="Sign out").click()
            await page.get_by_label("Token").fill(gateway.tokens["sam"])
            await page.keyboard.press("Enter")
            await expect(said).to_have_count(3)
            await expect(page.get_by_role("button", name="Send").or_(review)).to_have_count(0)
            await page.goto("about:blank")
    page.errors[:] = [error for error in page.errors if "status of 409" not in error]
