"""How the console shows messages that were worded for a terminal."""

import pytest

from support.gateway import Gateway

pytestmark = pytest.mark.full

SHOW = """async (text) => {
  const { plain, prose } = await import("./console/static/messages.js");
  return [plain(text), prose(text).map((node) => node.outerHTML ?? node).join("")];
}"""
REFUSALS = {
    "There is no task 'a'. `callboard tasks` lists them.": "There is no task 'a'.",
    "Wait until it is `waiting`: `callboard approvals` lists them.": "Wait until it is waiting.",
    "There is no task 'a. `callboard b` c.'.": "There is no task 'a. `callboard b` c.'.",
}
FAILURES = {
    "Raise the team's `quotas.team`.": "Raise the team's <code>quotas.team</code>.",
    "git: a forced push (--force) is refused.": "git: a forced push (--force) is refused.",
    "Task 'a`b`' has one ` left.": "Task 'a`b`' has one ` left.",
}


async def test_backticks_and_commands_go_and_the_words_of_users_and_tools_stay(tmp_path, page):
    async with Gateway(tmp_path, {"agents": {"a": {}}}, actors=False) as gateway:
        await page.goto(gateway.url)

        assert {text: (await page.evaluate(SHOW, text))[0] for text in REFUSALS} == REFUSALS
        assert {text: (await page.evaluate(SHOW, text))[1] for text in FAILURES} == FAILURES
