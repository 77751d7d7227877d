"""The console in Chromium, against a real gateway and real actors."""

import asyncio

import pytest
from playwright.async_api import expect

from callboard import File
from callboard.bus.base import Outgoing
from callboard.contracts.files import Files
from support.browser import sign_in
from support.chats import obedient
from support.dictation import dictated_model
from support.files import png
from support.gateway import Gateway
from support.model_server import HANG, calls, completion, echo, raw

pytestmark = pytest.mark.full

HOSTILE = '<img src=x onerror="window.hacked=1"><script>window.hacked=1</script>' + "W" * 300
ORDER = 2**53 + 1
TOOLS = '''
import asyncio

async def ship() -> str:
    """Never says what happened."""
    await asyncio.Future()

def refund(order: int, note: str) -> str:
    """Pay money back."""
    return f"refunded {order}: {note}"
'''
TEAM = {
    "tools": {
        "refund": {"python": "tools.py:refund", "effect": "once", "approval": "human"},
        "ship": {"python": "tools.py:ship", "effect": "once", "timeout": 0.1},
    },
    "agents": {
        "clerk": {"instructions": "CLERK", "tools": ["refund"]},
        "shipper": {"instructions": "SHIPPER", "tools": ["ship"]},
        "writer": {"instructions": "WRITER"},
        "broken": {"instructions": "BROKEN", "retries": 0},
        "asker": {"instructions": "ASKER", "tools": ["ask_human"]},
    },
    "flows": {
        "main": ["clerk", "writer"],
        "gated": [{"gate": "blocking"}],
        "failing": [{"parallel": ["writer", "broken"], "join": {"need": 1}}, "broken"],
        "asking": ["asker"],
        "shipping": ["shipper"],
        "writing": ["writer"],
    },
}


def script(request):
    system, last = request["messages"][0]["content"], request["messages"][-1]
    if last["role"] == "tool":
        return last["content"]
    if system.startswith("CLERK"):
        return calls(("refund", {"order": ORDER, "note": last["content"]}))
    if system.startswith("SHIPPER"):
        return calls(("ship", {}))
    if system.startswith("ASKER"):
        return calls(("ask_human", {"question": last["content"]}))
    return raw(400, {"error": {"message": HOSTILE}}) if system == "BROKEN" else echo(request)


@pytest.fixture
async def gateway(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    async with Gateway(tmp_path, TEAM, script) as gateway:
        yield gateway


async def settle(gateway, input, **options):
    return await (await gateway.client.submit(input, **options)).result()


async def tab_to(page, target):
    await expect(target).to_be_visible()
    for _ in range(60):
        await page.keyboard.press("Tab")
        if await target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"Tab never reaches {target}.")


async def press(page, role, name):
    await tab_to(page, page.get_by_role(role, name=name, exact=True))
    await page.keyboard.press("Enter")


def status(page):
    return page.locator("h1 .badge")


async def test_a_task_is_submitted_watched_edited_and_approved_by_keyboard_alone(gateway, page):
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    await sign_in(page, gateway)
    await tab_to(page, page.get_by_label("Input"))
    await page.keyboard.type("It broke")
    await press(page, "button", "Submit")

    await expect(status(page)).to_have_text("waiting")
    await expect(page.locator(".box small")).to_have_text(["waiting", "not reached"])
    id = await page.locator("h1 bdi").inner_text()
    await press(page, "link", "Review")
    await tab_to(page, page.get_by_label("note"))
    await page.keyboard.press("ControlOrMeta+a")
    await page.keyboard.insert_text("Checked")
    await press(page, "button", "Approve")
    await expect(page.locator(".outcome")).to_have_text("Approved.")
    await press(page, "link", id)

    await expect(status(page)).to_have_text("completed")
    await expect(page.get_by_role("group", name="output")).to_contain_text(f"{ORDER}: Checked")
    await tab_to(page, page.locator(".box").first)
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("group", name="instructions")).to_contain_text("CLERK")
    await expect(page.locator(".box").first).to_be_focused()
    await expect(page.get_by_role("region", name="Actions")).to_contain_text("done")
    assert all(url.startswith(gateway.url) for url in addresses)
    assert not any(gateway.tokens["operator"] in url for url in addresses)


async def test_hostile_text_stays_text_and_no_page_scrolls_sideways_on_a_phone(gateway, page):
    id = "<b>a/b?c#d</b>" + "W" * 60
    await settle(gateway, HOSTILE, id=id)
    await settle(gateway, HOSTILE, id="failed", flow="failing")
    await settle(gateway, HOSTILE, id="asked", flow="asking")
    await gateway.client._service.connection.bus.send(
        Outgoing("writer", "work", "router", "x", HOSTILE.encode())
    )
    await page.set_viewport_size({"width": 360, "height": 740})
    await sign_in(page, gateway)

    async def check(text):
        await expect(page.locator("main")).to_contain_text(text)
        assert await page.locator("main img, main script").count() == 0
        assert await page.evaluate("() => window.hacked") is None
        assert await page.evaluate("() => document.documentElement.scrollWidth") <= 360

    await check(HOSTILE[:100])
    await page.get_by_role("link", name=id).click()
    await check(HOSTILE)
    await page.goto(f"{gateway.url}/#/task?id=failed")
    await check("Failed at: broken")
    await check(HOSTILE)
    await expect(page.get_by_role("region", name="Degraded")).to_contain_text("broken")
    await page.get_by_role("link", name="Inbox").click()
    await expect(page.locator(".asked")).to_have_text(HOSTILE)
    await check(HOSTILE)
    await page.get_by_role("link", name="Health").click()
    await page.get_by_role("region", name="Dead letters").locator("summary").click()
    await check(HOSTILE)
    await check("tokens")


async def test_a_refresh_keeps_what_is_typed_and_moves_no_question(gateway, page):
    for id in ("first", "second"):
        await settle(gateway, f"{id} draft", id=id, flow="gated")
    await sign_in(page, gateway, "inbox", "boss")
    first, second = (page.get_by_role("article").nth(n) for n in (0, 1))
    await second.get_by_label("Value to pass on").fill("half a sente")
    place = await second.get_by_role("button", name="Approve").bounding_box()

    await gateway.client.approve("first")
    await settle(gateway, "third draft", id="third", flow="gated")
    await expect(page.get_by_role("article")).to_have_count(3)
    await expect(first).to_contain_text("Already approved by operator.")

    await expect(first.get_by_role("button", name="Approve")).to_be_disabled()
    assert await second.get_by_role("button", name="Approve").bounding_box() == place
    await page.keyboard.type("nce")
    await second.get_by_role("link", name="second").click()
    await expect(status(page)).to_have_text("waiting")
    await page.get_by_role("link", name="Review").click()
    await page.get_by_role("button", name="Approve").click()
    await expect(page.locator(".outcome")).to_have_text("Approved.")
    assert (await gateway.client.task("second").result()).output == "half a sentence"


async def test_a_reviewer_answers_rejects_with_a_reason_and_cancels(gateway, page):
    await settle(gateway, "Which size?", id="asked", flow="asking")
    await settle(gateway, {"amount": 5}, id="gated", flow="gated")
    await settle(gateway, "unwanted", id="unwanted", flow="gated")
    await sign_in(page, gateway, "inbox")
    asked, gated = (page.get_by_role("article").nth(n) for n in (0, 1))

    await asked.get_by_label("Answer").fill("Large")
    await asked.get_by_role("button", name="Send answer").click()
    await gated.get_by_role("button", name="Edit as JSON").click()
    await gated.get_by_label("Value to pass on").fill("{amount")
    await gated.get_by_role("button", name="Approve").click()
    await expect(gated).to_contain_text("This is not JSON")
    await gated.get_by_label("Reason").fill("Too much")
    await gated.get_by_role("button", name="Reject").click()
    await expect(page.locator(".outcome")).to_have_text(["Answered.", "Rejected.", ""])
    await page.get_by_role("link", name="unwanted").click()
    page.on("dialog", lambda dialog: dialog.accept())
    await page.get_by_role("button", name="Cancel task").click()

    await expect(status(page)).to_have_text("cancelled")
    assert "Large" in (await gateway.client.task("asked").result()).output
    assert "Too much" in (await gateway.client.task("gated").result()).error.message


async def test_an_unknown_outcome_is_run_again_and_then_given_its_result(gateway, page):
    await settle(gateway, "Ship it", id="t", flow="shipping")
    await sign_in(page, gateway, "inbox")
    await page.get_by_role("button", name="run it again").click()
    again = page.get_by_role("article").nth(1)
    await again.get_by_role("button", name="It took effect").click()
    await expect(again.locator(".outcome")).to_contain_text("Type the call's result first")
    await again.get_by_label("Result, if it took effect").fill("Parcel 7")
    await again.get_by_role("button", name="It took effect").click()

    await expect(page.locator(".outcome")).to_have_text(["It will run again.", "Recorded."])
    assert "Parcel 7" in (await gateway.client.task("t").result()).output
    await page.get_by_role("button", name="Clear decided").click()
    await expect(page.get_by_text("Nothing is waiting for a person.")).to_be_visible()


async def test_tasks_are_paged_and_filtered_after_a_wrong_token_is_refused(gateway, page):
    await settle(gateway, "oldest", id="oldest", flow="gated")
    await asyncio.gather(*(settle(gateway, "hi", flow="writing") for _ in range(30)))
    await page.goto(gateway.url)
    await page.get_by_label("Token").fill("wrong")
    await page.keyboard.press("Enter")
    await expect(page.locator("form .problem")).to_contain_text("unknown or revoked")
    await page.get_by_label("Token").fill(gateway.tokens["auditor"])
    await page.keyboard.press("Enter")
    links = page.locator("tbody .id a")

    await expect(links).to_have_count(30)
    await page.get_by_role("button", name="Older").click()
    await expect(links).to_have_text(["oldest"])
    await page.get_by_label("Status").select_option("failed")
    await expect(page.get_by_text("No task matches.")).to_be_visible()
    await page.get_by_label("Status").select_option("waiting")
    await page.reload()
    await expect(links).to_have_text(["oldest"])
    await expect(page.get_by_role("button", name="Submit")).to_have_count(0)
    assert "401" in page.errors.pop()


async def test_a_tenants_failed_task_is_found_by_filters_and_retried(gateway, page):
    for tenant in ("acme", "globex"):
        await settle(gateway, "hi", id="t", flow="failing", tenant=tenant, session="chat")
    await sign_in(page, gateway)
    links = page.locator("tbody .id a")

    async def filter_by(name, text):
        await page.get_by_label(f"Filter by {name}").fill(text)
        await page.keyboard.press("Enter")

    await filter_by("tenant", "a/b")
    await expect(page.get_by_role("alert")).to_contain_text("without / or @")
    await filter_by("tenant", "acme")
    await expect(links).to_have_text(["acme/t"])
    await filter_by("session", "other")
    await expect(page.get_by_text("No task matches.")).to_be_visible()
    await filter_by("session", "chat")
    gateway.model.script = echo
    await links.click()
    await press(page, "button", "Retry task")

    await expect(page.locator("h1")).to_contain_text("acme/t~retry1")
    await expect(status(page)).to_have_text("completed")
    page.errors[:] = [error for error in page.errors if "status of 400" not in error]


async def test_a_bound_identity_has_its_tenants_spend_in_place_of_health(gateway, page):
    gateway.bind("ann", "acme", ["read"])
    mine = await settle(gateway, "hi", flow="writing", tenant="acme")
    await settle(gateway, "a much longer input", flow="writing", tenant="globex")
    await sign_in(page, gateway, identity="ann")

    await expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(
        ["Tasks", "Usage"]
    )
    await press(page, "link", "Usage")
    tokens = mine.usage.input_tokens + mine.usage.output_tokens
    await expect(page.locator("main")).to_contain_text(f"tokens{tokens}")


async def test_text_appears_as_it_is_written_and_a_retry_replaces_it(tmp_path, page):
    pieces = asyncio.Queue()
    async with dictated_model(pieces) as url:
        team = {"model": {"base_url": url, "stream": True}, "agents": {"w": {"instructions": "W"}}}
        async with Gateway(tmp_path, team) as gateway:
            await gateway.client.submit("hi", id="t")
            async with page.expect_response("**/events"):
                await sign_in(page, gateway, "task?id=t")
            draft = page.get_by_role("group", name="Text from")

            pieces.put_nowait("A <i>false</i> start")
            await expect(draft).to_have_text("A <i>false</i> start")
            for piece in (False, "The answer"):
                pieces.put_nowait(piece)
            await expect(draft).to_have_text("The answer")
            pieces.put_nowait(None)

            await expect(page.get_by_role("group", name="output")).to_have_text("The answer")
            await expect(draft).to_have_count(0)
            await page.goto("about:blank")


async def drawn(image):
    await image.scroll_into_view_if_needed()
    await expect(image).to_have_js_property("naturalWidth", 160)


async def test_raster_images_are_drawn_and_other_files_are_only_downloaded(gateway, page):
    drawing = b'<svg xmlns="http://www.w3.org/2000/svg" onload="window.hacked=1"/>'
    files = [
        File(png(), name="photo.png"),
        File(drawing, "image/svg+xml", HOSTILE),
        File(drawing, "image/png", "disguised.png"),
    ]
    result = await settle(gateway, {"text": "x" * 60_000, "files": files}, flow="gated", id="a/b")
    await sign_in(page, gateway, "inbox")
    await drawn(page.get_by_role("img", name="photo.png"))
    await gateway.client.approve(result.id)
    await page.get_by_role("link", name="a/b").click()

    await expect(page.locator("task-file")).to_have_count(6)
    photo, svg, disguised = (page.locator("task-file").nth(n) for n in range(3))
    await drawn(photo.get_by_role("img"))
    await disguised.scroll_into_view_if_needed()
    await expect(disguised).to_contain_text("not an image")
    await expect(svg).to_contain_text(f"{HOSTILE[:200]}image/svg+xml · {len(drawing)} bytes")
    await expect(svg.locator("img")).to_have_count(0)
    async with page.expect_download() as download:
        await disguised.get_by_role("button").click()
    saved = await download.value
    assert (saved.suggested_filename, (await saved.path()).read_bytes()) == (
        "disguised.png",
        drawing,
    )
    assert await page.evaluate("window.hacked") is None


STAMP = '''
from callboard import File

def stamp(picture: File) -> File:
    """Stamp a picture."""
    return File(picture.data, name="stamped.png")
'''


async def test_a_tools_files_citations_and_token_details_are_shown(tmp_path, page):
    def script(request):
        if not any(message["role"] == "tool" for message in request["messages"]):
            return calls(("stamp", {"picture": picture.__file_json__(Files())}))
        usage = {"prompt_tokens": 900, "completion_tokens": 80}
        usage["prompt_tokens_details"] = {"cached_tokens": 640}
        usage["completion_tokens_details"] = {"reasoning_tokens": 64}
        sources = {"https://example.com/stamps": "Stamps", "javascript:window.hacked=1": HOSTILE}
        notes = [
            {"type": "url_citation", "url_citation": {"url": url, "title": title}}
            for url, title in sources.items()
        ]
        return completion("Stamped.", usage, annotations=notes)

    picture = File(png(), name="photo.png")
    (tmp_path / "tools.py").write_text(STAMP)
    tools = {"stamp": {"python": "tools.py:stamp", "effect": "once", "approval": "human"}}
    team = {"tools": tools, "agents": {"clerk": {"tools": ["stamp"]}}}
    async with Gateway(tmp_path, team, script) as gateway:
        id = (await settle(gateway, picture)).id
        await sign_in(page, gateway, "inbox")
        await drawn(page.get_by_role("img", name="photo.png"))
        await page.get_by_role("button", name="Approve").click()
        await page.get_by_role("link", name=id).click()

        await expect(status(page)).to_have_text("completed")
        await drawn(page.get_by_label("Actions").get_by_role("img"))
        await page.locator(".span[data-kind=tool]").click()
        await drawn(page.get_by_label("Details").get_by_role("img", name="stamped.png"))
        await drawn(page.get_by_label("Details").get_by_role("img", name="photo.png"))
        citations = page.get_by_label("Citations")
        await expect(citations).to_contain_text(HOSTILE[:100])
        await expect(citations.locator("a")).to_have_attribute("href", "https://example.com/stamps")
        await expect(page.locator(".facts").first).to_contain_text("cached640reasoning64")


async def test_a_call_that_was_cut_off_is_not_shown_as_free(tmp_path, page):
    async with Gateway(tmp_path, {"agents": {"a": {}}}, lambda _: HANG) as gateway:
        task = await gateway.client.submit("hi")
        await gateway.model.arrived(1)
        await task.cancel()
        await sign_in(page, gateway)
        await expect(page.get_by_role("cell", name="unknown")).to_have_count(2)
        await page.get_by_role("link", name=task.id).click()

        await expect(page.locator(".facts").first).to_contain_text("unreported calls1")
        await expect(page.get_by_label("Usage by agent")).to_contain_text("unknown")
        await expect(page.locator("#page")).not_to_contain_text("$0.00")
        await page.get_by_role("link", name="Health").click()
        await expect(page.locator(".totals")).to_contain_text("costunknownunreported calls1")


async def test_health_and_the_task_name_a_refused_key_as_text_and_then_clear(tmp_path, page):
    replies = [raw(401, {"error": {"message": HOSTILE}})]
    team = {"agents": {"a": {}}, "breaker": {"max_wait": "10m"}}
    async with Gateway(tmp_path, team, lambda _: replies[-1]) as gateway:
        await sign_in(page, gateway, "health")
        await expect(page.get_by_role("heading", level=1)).to_contain_text("healthy")
        await gateway.client.submit("hi", id="t")

        problems = page.get_by_role("region", name="Problems")
        await expect(problems).to_contain_text("model:default refuses the key of a")
        await expect(problems).to_contain_text("Cure: Correct the key")
        await expect(problems).to_contain_text("awaited by task 't'")
        await expect(page.get_by_role("heading", level=1)).to_contain_text("needs attention")
        await page.goto(f"{gateway.url}/#/task?id=t")
        await expect(page.locator(".notice")).to_contain_text(HOSTILE[:100])
        assert await page.evaluate("window.hacked") is None

        replies.append("Hello")
        await expect(page.locator(".notice")).to_have_count(0)
        await page.get_by_role("link", name="Health").click()
        await expect(page.get_by_role("heading", level=1)).to_contain_text("healthy")
        await expect(page.locator(".notice")).to_have_count(0)
        await page.goto("about:blank")


async def test_health_shows_the_quota_and_when_it_is_spent(tmp_path, page):
    team = {"agents": {"a": {}}, "quotas": {"team": {"tokens": 100, "per": "month"}}}
    async with Gateway(tmp_path, team) as gateway:
        await sign_in(page, gateway, "health")
        await expect(page.locator("main")).to_contain_text("tokens0 of 100")

        await gateway.client.submit("hi")

        await expect(page.get_by_role("region", name="Problems")).to_contain_text("quota_exhausted")
        await page.goto("about:blank")


DESK_TOOLS = """
import asyncio, pathlib
from callboard import Context

async def look(key: str, context: Context) -> str:
    context.progress("Searching <b>" + key)
    while not pathlib.Path(__file__).with_name("go").exists():
        await asyncio.sleep(0.05)
    return "found"

def refund(key: str) -> str:
    return "paid"
"""


async def test_a_conversations_calls_handoff_and_waits_are_shown(tmp_path, page):
    (tmp_path / "tools.py").write_text(DESK_TOOLS)
    history = {"turns": 1, "summary": True}
    agents = {
        "triage": {"tools": ["look"], "handoffs": ["billing"], "history": history},
        "billing": {"tools": ["refund", "look"]},
    }
    team = {
        "tools": {
            "look": {"python": "tools.py:look", "effect": "read", "poll": "1h"},
            "refund": {"python": "tools.py:refund", "approval": {"by": "human", "timeout": "1d"}},
        },
        "agents": {name: keys | {"instructions": name} for name, keys in agents.items()},
        "flows": {"main": "triage"},
    }
    async with Gateway(tmp_path, team, obedient) as gateway:
        await settle(gateway, "Hi.", session="s")
        asked = "triage: look 7, triage: to billing, billing: refund 7"
        await gateway.client.submit(asked, id="t", session="s")
        await sign_in(page, gateway, "task?id=t")
        activity, flow, timeline = (
            page.get_by_role("region", name=name) for name in ("Activity", "Flow", "Timeline")
        )
        await expect(activity).to_contain_text("triage: lookrunningSearching <b>7")

        (tmp_path / "go").touch()
        await expect(activity).to_contain_text("triage → billing")
        await expect(activity).to_contain_text("billing: refundwaiting")
        await expect(flow).to_contain_text("triage→ billing")
        await expect(flow).to_contain_text("summaryof earlier turns")
        await expect(timeline).to_contain_text("handed on by triage")
        await expect(page.locator(".notice")).to_contain_text("Time left: 23h 59m")

        await gateway.client.submit("look 8, look 8", id="u", session="s", if_busy="overtake")
        await expect(page.locator("main")).to_contain_text("Overtaken.")
        await page.goto(f"{gateway.url}/#/inbox")
        await expect(page.locator("article")).to_contain_text("Time left: 23h 59m")
        await page.goto(f"{gateway.url}/#/task?id=u")
        await expect(timeline).to_contain_text("poll wait · queued · 59m")
        await page.goto("about:blank")


async def test_a_sleep_and_a_wait_are_shown_and_the_signal_is_sent(tmp_path, page):
    branches = [{"wait": "parcel", "timeout": "14d"}, {"sleep": "3d"}]
    team = {"agents": {"a": {"instructions": "A"}}, "flows": {"main": {"parallel": branches}}}
    async with Gateway(tmp_path, team) as gateway:
        await settle(gateway, "x", id="t")
        await sign_in(page, gateway, "task?id=t")
        await expect(page.get_by_text("Waiting for the signal")).to_be_visible()
        await expect(page.get_by_text("time left: 2d 23h")).to_be_visible()
        await expect(page.get_by_text("Waiting for a person")).to_have_count(0)
        await page.get_by_label("Value of parcel").fill("{")
        await press(page, "button", "Send signal")
        await expect(page.get_by_role("alert")).to_contain_text("not JSON")
        await page.get_by_label("Value of parcel").fill(str(ORDER))
        await press(page, "button", "Send signal")
        await expect(status(page)).to_have_text("running")
        await page.get_by_role("button", name="parcel signal wait").click()
        await expect(page.get_by_text(str(ORDER))).to_be_visible()
