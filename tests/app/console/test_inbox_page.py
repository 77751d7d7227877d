"""The inbox in Chromium: its forms, its keys, its pages, and decisions that others make first."""

import time

import msgspec
import pytest
from msgspec.structs import replace
from playwright.async_api import expect

from callboard._identities import changes
from support.browser import PHONE, accessible, sign_in
from support.gateway import Gateway
from support.model_server import calls
from support.remote import URL, FakeRemote
from support.statuses import History, status_of

pytestmark = pytest.mark.full

TOOLS = '''
from datetime import date, datetime, time
from typing import Literal
from uuid import UUID
from pydantic import BaseModel, Field

class Address(BaseModel):
    city: str
    floor: int | None = None
    forward_to: "Address | None" = None

class Line(BaseModel):
    sku: str
    price: float

def ship(
    order: int,
    to: Address,
    lines: list[Line],
    speed: Literal["standard", "express"],
    insured: bool,
    note: str | None,
    copies: int = Field(1, ge=1, description="How many labels to print."),
) -> str:
    """Send a parcel."""
    return "sent"

def book(day: date, hour: time, until: datetime, room: UUID) -> str:
    """Book a room."""
    return "booked"
'''
PARCEL = {
    "order": 2**53 + 1,
    "to": {"city": "Zürich", "floor": 3},
    "lines": [{"sku": "lamp", "price": 20.0}, {"sku": "bulb", "price": 2.5}],
    "speed": "standard",
    "insured": False,
    "note": "Ring twice",
}
BOOKING = {"day": "2030-01-01", "hour": "09:00", "until": "2030-01-01T10:00", "room": "0" * 32}
ARGUMENTS = {"book": BOOKING, "ask_human": {"question": "Which room?"}}
LONG_QUESTION = "Before I sign:\n\n1. Which court?\n2. <b>Which law?</b>"
TEAM = {
    "tools": {
        "ship": {"python": "tools.py:ship", "effect": "once", "approval": "human"},
        "checked": {"python": "tools.py:ship", "effect": "once", "approval": ["checker", "human"]},
        "book": {"python": "tools.py:book", "effect": "once", "approval": "human"},
    },
    "agents": {
        "clerk": {"instructions": "ship", "tools": ["ship"]},
        "junior": {"instructions": "checked", "tools": ["checked"]},
        "checker": {"instructions": "CHECKER"},
        "booker": {"instructions": "book", "tools": ["book"]},
        "asker": {"instructions": "ask_human", "tools": ["ask_human"]},
    },
    "flows": {
        "main": ["clerk"],
        "checked": ["junior"],
        "book": ["booker"],
        "ask": ["asker"],
        "gated": [{"gate": "blocking"}],
        "each": [{"map": "{{ input }}", "do": [{"gate": "blocking"}], "concurrency": 200}],
    },
}


def script(request):
    system, last = request["messages"][0]["content"], request["messages"][-1]
    if system.startswith("CHECKER"):
        return '{"approve": true, "reason": "Fine."}'
    tool = system.split()[0]
    return last["content"] if last["role"] == "tool" else calls((tool, ARGUMENTS.get(tool, PARCEL)))


@pytest.fixture
def remote_team(monkeypatch):
    async def consult(task):
        return [await task.ask({"text": LONG_QUESTION})]

    FakeRemote(monkeypatch, consult)
    flows = {"main": ["legal"], "gated": [{"gate": "blocking"}]}
    return {"agents": {"legal": {"a2a": URL}}, "flows": flows}


@pytest.fixture
async def gateway(request, tmp_path, page):
    (tmp_path / "tools.py").write_text(TOOLS)
    team = request.getfixturevalue(request.param) if hasattr(request, "param") else TEAM
    async with Gateway(tmp_path, team, script) as gateway:
        yield gateway
        await page.goto("about:blank")


async def ask(gateway, id, input, flow="gated"):
    result = await (await gateway.client.submit(input, id=id, flow=flow)).result()
    assert result.status == "waiting", result


async def result_of(gateway, id):
    return await gateway.client.task(id).result()


def written(value):
    return msgspec.json.encode(value).decode()


def card_of(page, task):
    return page.get_by_role("article").filter(has=page.get_by_role("link", name=task, exact=True))


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def forgive(page, status):
    """The browser logs each refusal as an error."""
    assert any(f"status of {status}" in error for error in page.errors)
    page.errors[:] = [error for error in page.errors if f"status of {status}" not in error]


async def test_an_approval_is_edited_in_its_schemas_form_on_a_phone(gateway, page):
    await ask(gateway, "parcel", "Send Zoë the lamp", "main")
    await ask(gateway, "checked", "Send another", "checked")
    await page.set_viewport_size(PHONE)
    await sign_in(page, gateway, "inbox", "boss")
    card, checked = card_of(page, "parcel"), card_of(page, "checked")

    def field(name):
        return card.get_by_label(name, exact=True)

    await expect(field("The task's input")).to_have_text("Send Zoë the lamp")
    await field("to.city").fill("Genève")
    await field("Whether to.floor is given").select_option("left out")
    await field("Whether to.forward_to is given").select_option("given")
    await field("to.forward_to.city").fill("Köln")
    await field("Remove lines.2").click()
    await field("Add an item to lines").click()
    await page.keyboard.type("shade")
    await field("speed").select_option("express")
    await field("insured").select_option("true")
    await field("Whether note is given").select_option("null")
    await field("Whether copies is given").select_option("given")
    await expect(field("copies")).to_have_value("1")
    await field("copies").fill("0")
    await button(card, "Approve").click()
    await expect(card.get_by_role("alert")).to_contain_text("lines.3.price must be a number")
    await expect(field("lines.3.price")).to_be_focused()
    await page.keyboard.type("7.0")
    await accessible(page)
    await button(card, "Approve").click()
    await expect(card.locator(".outcome")).to_contain_text("does not fit the schema at $.copies")
    await button(card, "Edit as JSON").click()
    typed = await field("Arguments").input_value()
    await field("Arguments").fill(typed.replace('"copies": 0', '"copies": 2'))
    await button(card, "Edit in a form").click()
    await expect(field("copies")).to_have_value("2")
    await button(card, "Approve").click()
    await expect(card.locator(".outcome")).to_have_text("Approved.")
    [action] = (await result_of(gateway, "parcel")).actions
    assert written(action.arguments) == written(
        {
            "order": 2**53 + 1,
            "to": {"city": "Genève", "forward_to": {"city": "Köln"}},
            "lines": [{"sku": "lamp", "price": 20.0}, {"sku": "shade", "price": 7.0}],
            "speed": "express",
            "insured": True,
            "note": None,
            "copies": 2,
        }
    )

    await expect(checked).to_contain_text("Approved as they are by checker")
    await checked.get_by_label("note").fill("Leave it outside")
    await button(checked, "Approve").click()
    await expect(checked.locator(".outcome")).to_contain_text("cannot be edited")
    await button(checked, "Undo edits").click()
    await button(checked, "Approve").click()
    await expect(checked.locator(".outcome")).to_have_text("Approved.")
    [action] = (await result_of(gateway, "checked")).actions
    assert (action.arguments["note"], action.outcome) == ("Ring twice", "done")
    forgive(page, 400)


async def test_an_empty_answer_and_text_that_the_tool_would_refuse_are_not_sent(gateway, page):
    await ask(gateway, "booking", "Book it", "book")
    await ask(gateway, "asked", "Ask me", "ask")
    await sign_in(page, gateway, "inbox", "boss")
    booking, asked = card_of(page, "booking"), card_of(page, "asked")

    await button(asked, "Send answer").click()
    await expect(asked.locator(".outcome")).to_have_text("Nothing was sent. Type an answer first.")
    await expect(asked.get_by_label("Answer")).to_be_focused()
    for name, wrong, right in [
        ("day", "tomorrow", "2032-02-29"),
        ("day", "2031-02-29", "2032-02-29"),
        ("hour", "25:00", "23:30"),
        ("until", "2032-03-01 noon", "2032-03-01 12:00:00+01:00"),
        ("room", "7", "123E4567-e89b-42d3-a456-426614174000"),
    ]:
        await booking.get_by_label(name, exact=True).fill(wrong)
        await button(booking, "Approve").click()
        await expect(booking.get_by_role("alert")).to_contain_text(f"{name} must be a")
        await booking.get_by_label(name, exact=True).fill(right)
    await expect(button(page, "Clear decided")).to_be_disabled()
    await button(booking, "Approve").click()

    await expect(booking.locator(".outcome")).to_have_text("Approved.")
    await expect(button(page, "Clear decided")).to_be_enabled()
    assert (await result_of(gateway, "booking")).output.startswith("booked")


async def test_whoever_signs_in_after_a_revocation_does_not_inherit_its_edits(gateway, page):
    await ask(gateway, "t", "as proposed")
    await sign_in(page, gateway, "inbox", "boss")
    await page.get_by_label("Value to pass on").fill("as the boss wanted")
    changes.revoke(gateway.keys, "boss")
    await page.get_by_label("Token").fill(gateway.tokens["operator"])
    await page.keyboard.press("Enter")

    await expect(page.get_by_label("Value to pass on")).to_have_value("as proposed")
    await button(page, "Approve").click()
    await expect(page.locator(".outcome")).to_have_text("Approved.")
    forgive(page, 401)


async def test_a_gates_edit_passes_on_what_was_typed_and_leaves_the_rest(gateway, page):
    value = {"who": "Zoë", "total": 5.0, "2025": [1.0], "2024": 10**30, "raw": "a\r\n\u200bb"}
    await ask(gateway, "object", value)
    await ask(gateway, "text", "café\u200b")
    await ask(gateway, "number", 5.0)
    await sign_in(page, gateway, "inbox", "boss")
    object, text, number = (card_of(page, id) for id in ("object", "text", "number"))

    await object.get_by_label("who").fill("Zoë Ångström")
    hidden = text.get_by_label("Value to pass on")
    await expect(hidden).to_have_value('"café\\u200b"')
    await hidden.fill('"café\\u200b crème"')
    await expect(number.get_by_label("Value to pass on")).to_have_value("5.0")
    await number.get_by_label("Value to pass on").fill("0.12345678901234567891")
    await button(number, "Approve").click()
    await expect(number.locator(".outcome")).to_contain_text("so nothing was sent")
    await number.get_by_label("Value to pass on").fill("6.0")
    for card in (object, text, number):
        await button(card, "Approve").click()

    await expect(page.locator(".outcome")).to_have_text(["Approved."] * 3)
    outputs = [(await result_of(gateway, id)).output for id in ("object", "text", "number")]
    assert written(outputs) == written([value | {"who": "Zoë Ångström"}, "café\u200b crème", 6.0])


async def test_whoever_loses_a_race_is_told_who_decided_and_what(gateway, page):
    for id in ("edited", "rejected", "cancelled"):
        await ask(gateway, id, {"amount": 5})
    await sign_in(page, gateway, "inbox", "boss")
    edited, rejected, cancelled = (card_of(page, id) for id in ("edited", "rejected", "cancelled"))
    place = await cancelled.bounding_box()

    async def overtake(route):
        await gateway.client.approve("edited", {"amount": 4.0})
        await route.continue_()

    await page.route("**/v1/approvals/*", overtake)
    await button(edited, "Reject").click()
    await expect(edited).to_contain_text("too late. Already approved with edits by operator.")
    await gateway.client.reject("rejected", "Too much")
    await gateway.client.cancel("cancelled")

    await expect(rejected.locator(".outcome")).to_have_text(
        "Already rejected by operator: Too much"
    )
    await expect(cancelled).to_contain_text("Withdrawn: operator cancelled the task.")
    await page.evaluate("scrollTo(0, 0)")
    assert await cancelled.bounding_box() == place
    await edited.get_by_text("What operator gave").click()
    await expect(edited.get_by_label("Their value")).to_contain_text('"amount": 4.0')
    await accessible(page)
    forgive(page, 409)


@pytest.mark.parametrize("gateway", ["remote_team"], indirect=True)
async def test_the_keys_work_the_inbox_and_none_approves_by_accident(gateway, page):
    for id, flow in [("first", "gated"), ("second", "gated"), ("contract", "main")]:
        await ask(gateway, id, id, flow)
    await sign_in(page, gateway, "inbox", "boss")
    first, remote = card_of(page, "first"), card_of(page, "contract")
    await expect(remote.get_by_role("heading")).to_have_text("legal asks")
    await expect(remote.locator(".badge")).to_have_text(["question", "remote agent"])
    assert await remote.locator(".asked").inner_text() == LONG_QUESTION
    keys = page.keyboard

    await keys.type("jjk")
    await expect(first).to_be_focused()
    await keys.type("Say yay, Ada\n \n")
    await keys.press("e")
    await keys.press("End")
    await keys.type(", jk\n")
    await keys.down("Control")
    await keys.down("Enter")
    await keys.down("Enter")
    await keys.up("Control")
    await keys.down("Enter")  # It is still held, so this is a repeat.
    await keys.up("Enter")
    await expect(button(first, "Approve")).to_be_focused()
    await keys.press("Escape")
    await keys.type("jrNo\n\n")
    await expect(page.locator(".outcome")).to_have_text(["", "Rejected.", ""])
    assert (await result_of(gateway, "first")).status == "waiting"

    for card, typed, said in [(remote, "jeGeneva", "Answered."), (first, "k", "Approved.")]:
        await keys.type(typed)
        await keys.press("Control+Enter")
        await keys.press("Enter")
        await expect(card.locator(".outcome")).to_have_text(said)
    await keys.type("c?")
    await expect(page.get_by_text("Nothing is waiting for a person.")).to_be_visible()
    await expect(page.get_by_text("Next and previous page")).to_be_visible()
    await accessible(page)
    assert (await result_of(gateway, "first")).output == "first, jk\n"
    assert (await result_of(gateway, "contract")).output == "Geneva"


async def test_every_page_is_reached_from_either_end_and_none_skips_a_question(gateway, page):
    await ask(gateway, "oldest", "a")
    await ask(gateway, "many", list(range(110)), "each")
    await ask(gateway, "newest", "z")
    await sign_in(page, gateway, "inbox", "boss")
    top, bottom = (page.get_by_role("group", name=f"Paging, {end}") for end in ("top", "bottom"))
    summary, seen = page.locator(".summary"), []

    async def note(text):
        await expect(summary).to_have_text(text)
        fields = page.get_by_label("Value to pass on")
        seen.extend(await fields.evaluate_all("all => all.map((field) => field.value)"))

    await expect(page.locator("nav .count")).to_have_text("112")
    await button(card_of(page, "oldest"), "Approve").click()
    await note("111 open questions; showing 1 to 49")
    await button(bottom, "Next").click()
    await note("111 open questions; showing 50 to 99")
    await expect(page.get_by_role("article").first).to_be_focused()
    await page.keyboard.press("n")
    await note("111 open questions; showing 100 to 111")
    assert sorted(seen) == sorted(["a", "z", *map(str, range(110))])

    await button(top, "Oldest").click()
    await expect(summary).to_contain_text("showing 1 to 50")
    await button(bottom, "Newest").click()
    await card_of(page, "newest").get_by_role("link").click()
    await expect(page.locator("h1 .badge")).to_have_text("waiting")
    await page.go_back()
    await expect(summary).to_contain_text("showing 62 to 111")


async def test_the_oldest_question_stays_open_behind_a_thousand_newer_ones(gateway, page):
    await ask(gateway, "oldest", "a")
    await sign_in(page, gateway, "inbox", "boss")
    oldest, summary = card_of(page, "oldest"), page.locator(".summary")
    await oldest.get_by_label("Value to pass on").fill("edited")
    await page.get_by_role("link", name="Tasks").click()
    history = History(gateway.client._service.connection.signed, None)
    for number in range(1010):
        status = status_of(f"t{number}", "waiting", time.time())
        asked = [replace(each, id=f"{status.task}.q") for each in status.result.waiting_for]
        await history.put(replace(status, result=replace(status.result, waiting_for=asked)))

    await page.get_by_role("link", name="Inbox").click()
    await expect(summary).to_have_text("1,011 open questions; showing 1 to 50")
    await button(page, "Newest").first.click()
    await expect(summary).to_contain_text("showing 962 to 1,011")
    await expect(card_of(page, "t1009")).to_be_visible()
    await button(page, "Oldest").first.click()
    await button(oldest, "Approve").click()
    await expect(oldest.locator(".outcome")).to_have_text("Approved.")
    assert (await result_of(gateway, "oldest")).output == "edited"
