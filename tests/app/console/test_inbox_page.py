"""The inbox in Chromium: its forms, its keys, its pages, and decisions that others make first."""

import msgspec
import pytest
from playwright.async_api import expect

from support.browser import PHONE, accessible, sign_in
from support.gateway import Gateway
from support.model_server import calls
from support.remote import URL, FakeRemote

pytestmark = pytest.mark.full

TOOLS = '''
from typing import Literal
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
'''
PARCEL = {
    "order": 2**53 + 1,
    "to": {"city": "Zürich", "floor": 3},
    "lines": [{"sku": "lamp", "price": 20.0}, {"sku": "bulb", "price": 2.5}],
    "speed": "standard",
    "insured": False,
    "note": "Ring twice",
}
LONG_QUESTION = "Before I sign:\n\n1. Which court?\n2. <b>Which law?</b>"
TEAM = {
    "tools": {
        "ship": {"python": "tools.py:ship", "effect": "once", "approval": "human"},
        "checked": {"python": "tools.py:ship", "effect": "once", "approval": ["checker", "human"]},
    },
    "agents": {
        "clerk": {"instructions": "ship", "tools": ["ship"]},
        "junior": {"instructions": "checked", "tools": ["checked"]},
        "checker": {"instructions": "CHECKER"},
    },
    "flows": {
        "main": ["clerk"],
        "checked": ["junior"],
        "gated": [{"gate": "blocking"}],
        "each": [{"map": "{{ input }}", "do": [{"gate": "blocking"}], "concurrency": 200}],
    },
}


def script(request):
    system, last = request["messages"][0]["content"], request["messages"][-1]
    if system.startswith("CHECKER"):
        return '{"approve": true, "reason": "Fine."}'
    return last["content"] if last["role"] == "tool" else calls((system.split()[0], PARCEL))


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
