"""The list of tasks and its form, in Chromium."""

import time
from datetime import datetime

import pytest
from playwright.async_api import expect

from callboard._identities import changes
from support.browser import accessible, sign_in
from support.gateway import Gateway
from support.model_server import echo, raw
from support.statuses import History, status_of

pytestmark = pytest.mark.full

TEAM = {
    "agents": {"a": {"instructions": "A"}, "broken": {"instructions": "BROKEN", "retries": 0}},
    "flows": {"main": "a", "gated": [{"gate": "blocking"}], "failing": "broken"},
}


def script(request):
    is_broken = request["messages"][0]["content"] == "BROKEN"
    return raw(400, {"error": {"message": "No `such` field."}}) if is_broken else echo(request)


def links(page):
    return page.locator("tbody .id a")


def row(page, id):
    return page.get_by_role("row").filter(has=page.get_by_role("link", name=id, exact=True))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def excuse(page, *texts):
    page.errors[:] = [error for error in page.errors if not any(text in error for text in texts)]


async def switch_to(page, gateway, identity):
    await button(page, "Sign out").click()
    await page.get_by_label("Token").fill(gateway.tokens[identity])
    await page.keyboard.press("Enter")
    await expect(page.locator(".who")).to_have_text(identity)


async def test_the_form_starts_one_task_and_odd_ids_open(tmp_path, page):
    async def lose_the_answer(route):
        await route.fetch()
        await route.abort()

    async with Gateway(tmp_path, TEAM, script) as gateway:
        await sign_in(page, gateway)
        form, heading = page.get_by_role("form", name="New task"), page.locator("h1 bdi")
        await expect(page.get_by_text("No tasks yet.")).to_be_visible()
        await accessible(page)

        await page.route("**/v1/tasks", lose_the_answer, times=1)
        await form.get_by_label("Input").fill("pay once")
        await button(page, "Submit").click()
        await expect(form.get_by_role("alert")).to_contain_text("Press Submit again")
        await button(page, "Submit").click()
        await expect(heading).to_be_visible()
        assert [task.id for task in await gateway.client.tasks()] == [await heading.inner_text()]

        await page.go_back()
        await form.get_by_label("Input").fill("pay once")
        await button(page, "Submit").click()
        await expect(heading).to_be_visible()
        assert len(await gateway.client.tasks()) == 2

        for id in ("..", "a", "a "):
            await gateway.run(f"for [{id}]", id=id, flow="gated")
        await page.go_back()
        await form.get_by_label("Input").fill("for [a]")
        await form.get_by_label("Run flow").select_option("gated")
        await form.get_by_label("Id").fill("a")
        await button(page, "Submit").click()
        await expect(form.get_by_role("status")).to_contain_text("Nothing new ran: task a exists")

        for typed, id in [("a ", "a "), (" .. ", "..")]:
            await page.get_by_label("Open a task by id").fill(typed)
            await page.keyboard.press("Enter")
            await expect(page.get_by_role("group", name="input")).to_have_text(f"for [{id}]")
            await page.go_back()
        await page.get_by_role("link", name='"a "').click()
        await expect(page.get_by_role("group", name="input")).to_have_text("for [a ]")
        await expect(heading).to_have_text('"a "')
        await page.goto(f"{gateway.url}/#/task")
        await expect(page.locator("main")).to_have_text("This address names no task.")
        await page.goto(f"{gateway.url}/#/task?id=..")
        page.on("dialog", lambda dialog: dialog.accept())
        await button(page, "Cancel task").click()
        await expect(page.locator("h1 .badge")).to_have_text("cancelled")

        await page.goto(f"{gateway.url}/#/task?id=no`such`task")
        await expect(page.locator("main .problem")).to_have_text("There is no task 'no`such`task'.")
        await page.goto("about:blank")
    excuse(page, "ERR_FAILED", "status of 404")


async def test_old_tasks_are_found_where_the_index_is_behind(tmp_path, page, monkeypatch):
    monkeypatch.setattr("callboard._tasks.listing.MOST_EXAMINED", 20)
    async with Gateway(tmp_path, TEAM, actors=False) as gateway:
        history, old = History(gateway.client._service.connection.signed, None), time.time() - 9000
        await history.put(status_of("hers", time=old - 600, submitter="alice"))
        await history.put(status_of("rare", "failed", old, code="odd", flow="failing"))
        for number in range(70):
            await history.put(status_of(f"t{number}", "failed", old + 600 + number))

        await sign_in(page, gateway, identity="alice")
        await expect(links(page)).to_have_text(["hers"])
        await switch_to(page, gateway, "auditor")
        await expect(links(page)).to_have_count(30)
        await page.get_by_label("Flow").select_option("failing")
        await expect(links(page)).to_have_text(["rare"])
        await page.get_by_label("Flow").select_option("")
        await page.get_by_label("Filter by error code").fill(" odd ")
        await page.keyboard.press("Enter")
        await expect(links(page)).to_have_text(["rare"])

        await page.goto(f"{gateway.url}/#/tasks")
        await expect(links(page)).to_have_count(30)
        await page.get_by_label("Changed").select_option("1h")
        await expect(page.get_by_text("No task matches.")).to_be_visible()
        await page.get_by_label("Changed").select_option("range")
        minute = datetime.fromtimestamp(old).astimezone().strftime("%Y-%m-%dT%H:%M")
        await page.get_by_label("To", exact=True).fill(minute)
        await expect(links(page)).to_have_text(["rare", "hers"])
        await page.get_by_label("From", exact=True).fill(minute)
        await page.reload()
        await expect(links(page)).to_have_text(["rare"])
        await expect(page.get_by_label("To", exact=True)).to_have_value(minute)
        await accessible(page)
        await page.get_by_label("To", exact=True).fill("2001-01-01T00:00")
        await expect(page.locator("main").get_by_role("alert")).to_contain_text("ends before")
        await page.goto("about:blank")
    excuse(page, "status of 400")


async def test_each_identity_acts_on_the_selection_that_its_rights_allow(tmp_path, page):
    async with Gateway(tmp_path, TEAM, script) as gateway:
        gateway.bind("sam", None, ["submit", "read"])
        for id in ("f1", "f2", "f3"):
            await gateway.run(id=id, flow="failing")
        await gateway.run(id="sams", flow="gated", by="sam")
        await gateway.run(id="first", flow="gated", session="chat")
        await gateway.run(id="second", session="chat")
        boxes, outcomes = page.locator("tbody input"), page.locator(".outcomes li")
        page.on("dialog", lambda dialog: dialog.accept())

        await sign_in(page, gateway, "inbox", "auditor")
        await expect(page.locator("main")).to_contain_text("do not open this page")
        await page.get_by_role("link", name="Tasks").click()
        await expect(row(page, "second").locator(".badge")).to_have_text("queued")
        await expect(row(page, "second")).to_contain_text("Queued behind first")
        await expect(row(page, "f1")).to_contain_text("No such field")
        await expect(page.locator("main :is(button, [type=checkbox])")).to_have_count(0)
        await page.get_by_label("Filter by session").fill("chat")
        await page.keyboard.press("Enter")
        await expect(links(page)).to_have_count(2)
        await page.get_by_label("Status").select_option(label="running or queued")
        await expect(links(page)).to_have_text(["second"])
        await links(page).click()
        await page.locator(".facts").get_by_role("link", name="first").click()
        await expect(page.locator("h1 .badge")).to_have_text("waiting")
        await expect(page.locator(".heading button")).to_have_text(["Download record"])
        await expect(page.get_by_role("link", name="Review")).to_have_count(0)
        await page.get_by_role("link", name="Tasks").click()

        await switch_to(page, gateway, "sam")
        await expect(button(page, "Submit")).to_be_visible()
        await expect(boxes).to_have_count(1)
        await page.get_by_label("Select sams").press("Space")
        await button(page, "Cancel 1 task").press("Enter")
        await expect(row(page, "sams").locator(".badge")).to_have_text("cancelled")

        await switch_to(page, gateway, "boss")
        await expect(boxes).to_have_count(2)
        await expect(button(page, "Submit")).to_have_count(0)
        await page.get_by_label("Select all").check()
        await gateway.client.approve("first")
        await gateway.client.task("second").result()
        await button(page, "Cancel 2 tasks").click()
        await expect(outcomes).to_contain_text(["it had already completed"] * 2)

        await switch_to(page, gateway, "operator")
        await expect(boxes).to_have_count(3)
        await page.get_by_label("Select all").check()
        gateway.model.script = echo
        await gateway.http().post("/v1/tasks/f2/retry")
        await gateway.client.purge("f1")
        await button(page, "Retry 3 tasks").click()
        said = ["Retried as f3~retry1", "Nothing new ran: its retry f2~retry1", "purged"]
        await expect(outcomes).to_contain_text(said)
        await expect(page.locator("tbody :checked")).to_have_count(1)
        await accessible(page)
        await button(page, "Select none").click()
        await expect(row(page, "f3~retry1")).to_contain_text("completed")
        await page.goto("about:blank")
    excuse(page, "status of 410")


async def test_a_rotated_key_goes_on_working_and_a_revoked_one_asks_for_a_token(tmp_path, page):
    async with Gateway(tmp_path, TEAM) as gateway:
        await sign_in(page, gateway, "tasks?flow=main", "alice")
        changes.rotate(gateway.keys, "alice", 0)
        await page.get_by_label("Input").fill("with the new key")
        await button(page, "Submit").click()
        await expect(page.locator("h1 .badge")).to_have_text("completed")

        await page.go_back()
        await page.get_by_label("Input").fill("half written")
        changes.revoke(gateway.keys, "alice")
        await expect(page.locator(".signin .problem")).to_have_text(
            "This token is unknown or revoked."
        )
        await expect(page.get_by_role("navigation")).to_have_count(0)
        assert await page.evaluate("sessionStorage.length") == 0
        await accessible(page)

        changes.rotate(gateway.keys, "alice", 0)
        await page.get_by_label("Token").fill(changes.issue_token(gateway.keys, "alice"))
        await page.keyboard.press("Enter")
        await expect(page.get_by_label("Input")).to_have_value("half written")
        await expect(page.get_by_role("search").get_by_label("Flow")).to_have_value("main")
        await expect(page.locator("#trouble")).to_be_empty()
        await page.goto("about:blank")
    excuse(page, "status of 401")
