"""AG-UI through the official client, and from a page on another origin."""

import os
import shutil
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Site
from playwright.async_api import async_playwright

from support.agui import drafting, paid, shop
from support.node import run_script

pytestmark = pytest.mark.full
FLAGS = ["gpu", "quic", "background-networking", "component-update", "sync"]
CALL = """async ([url, token]) => {
    const messages = [{ id: "1", role: "user", content: "hi" }];
    const body = JSON.stringify({ threadId: location.origin, runId: "1", messages });
    const headers = { Authorization: `Bearer ${token}`, "Content-Type": "application/json" };
    return fetch(url, { method: "POST", headers, body }).then((r) => r.text(), (e) => e.name);
}"""


async def play(gateway, *turns, flow="main", by="operator"):
    given = {"url": f"{gateway.url}/v1/ag-ui/{flow}", "token": gateway.tokens[by], "turns": turns}
    # The client warns of any field that it drops.
    return await run_script(Path(__file__).with_name("agui_client.cjs"), given)


def shown(state):
    spoken = [each for each in state["messages"] if each["role"] != "activity"]
    return [(each["role"], each.get("content") or None) for each in spoken]


async def test_a_conversation_with_an_interrupt_that_resumes(tmp_path, bus):
    async with shop(tmp_path, bus=bus) as gateway:
        edit = {"approved": True, "editedArgs": {"order": 2}}
        turns = [{"say": "refund 1"}, {"resume": {"approved": 1}}, {"resume": edit}, {}]
        turns += [{"say": "look_up 1 -1"}, {"say": "transfer me"}]

        asked, refused, resumed, repeated, *_, last = await play(gateway, *turns)

        assert asked["open"][0]["toolCallId"] == asked["messages"][1]["toolCalls"][0]["id"]
        assert (refused["events"][-1]["code"], refused["open"]) == ("bad_decision", asked["open"])
        assert shown(resumed) == [
            ("user", "refund 1"),
            ("assistant", None),
            ("tool", "refunded 2"),
            ("assistant", resumed["events"][-1]["result"]),
        ]
        assert (repeated["messages"], paid(tmp_path)) == (resumed["messages"], ["2"])
        assert last["messages"][-1]["name"] == "expert"
        [fan] = await play(gateway, {"say": "go"}, flow="fan")
        assert len(fan["events"][-1]["result"]) == 3


async def test_a_withdrawn_draft_leaves_the_clients_messages(tmp_path):
    (tmp_path / "seen").touch()
    async with drafting() as (model, seen), shop(tmp_path, model=model) as gateway:
        [state] = await play(gateway, {"say": "How much?", "postOnText": seen})

    assert "It is 99" in [each.get("delta") for each in state["events"]]
    assert shown(state) == [
        ("user", "How much?"),
        ("assistant", "One moment."),
        ("tool", '{"order":0,"total":30}'),
        ("assistant", "It is 30."),
    ]


async def test_a_customer_chats_on_past_an_approval_and_an_abort(tmp_path):
    async with shop(tmp_path) as gateway:
        turns = [{"say": "hi", "abortAt": "RUN_STARTED"}, {}, {"say": "refund 1"}, {"say": "well?"}]

        _, joined, asked, passed = await play(gateway, *turns, by="alice")

        assert shown(joined) == [("user", "hi"), ("assistant", "You said: hi")]
        assert shown(passed)[-1] == ("assistant", "You said: well?")
        assert (passed["open"], paid(tmp_path)) == (asked["open"], [])


async def test_a_page_can_call_from_an_allowed_origin_alone(tmp_path):
    async def blank(_):
        return web.Response(text="<p>Shop</p>", content_type="text/html")

    (app := web.Application()).router.add_get("/", blank)
    async with Site(app) as ours, Site(app) as other, async_playwright() as playwright:
        origins = [f"http://127.0.0.1:{each.port}" for each in (ours, other)]
        path = os.environ.get("CHROMIUM_BIN") or shutil.which("chromium")
        flags = [f"--disable-{flag}" for flag in FLAGS]
        browser = await playwright.chromium.launch(executable_path=path, args=flags)
        async with shop(tmp_path, origins=origins[:1]) as gateway, browser:
            page, replies = await browser.new_page(), []
            for origin in origins:
                await page.goto(origin)
                target = [f"{gateway.url}/v1/ag-ui/main", gateway.tokens["alice"]]
                replies.append(await page.evaluate(CALL, target))

            assert '"result":"You said: hi"' in replies[0] and replies[1] == "TypeError"
            assert len(await gateway.client.tasks()) == 1
