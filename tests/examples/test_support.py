import json

import pytest

from callboard import Team
from callboard._cli import main
from support.model_server import ModelServer

TICKET = "The bakery charged me twice, 4.50 each time."
GOOD = "Sorry! Report the second 4.50 in the app, and we refund it within 5 working days."


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """Runs the ticket on a hosted model that names this intent and writes this reply."""
    main(["init", str(tmp_path), "--example", "support"])

    async def run(reply, intent="transaction_charged_twice"):
        script = iter([json.dumps({"intent": intent, "confidence": 0.9}), reply])
        with ModelServer(lambda _: next(script)) as server:
            monkeypatch.setenv("MODEL", "hosted")
            monkeypatch.setenv("OPENAI_BASE_URL", server.url)
            monkeypatch.setenv("OPENAI_API_KEY", "test-key")
            return await Team.load(tmp_path / "team.yaml").run(TICKET), server

    return run


async def test_a_ticket_is_answered_from_the_note_for_its_intent(answer, tmp_path):
    result, server = await answer(GOOD)

    assert (result.status, result.output, result.degraded) == ("completed", GOOD, [])
    note = (tmp_path / "notes/transaction_charged_twice.md").read_text().strip()
    assert server.requests[1]["messages"][-1]["content"] == f"Policy: {note}\n\nCustomer: {TICKET}"
    assert [request["model"] for request in server.requests] == ["hosted", "hosted"]
    assert server.headers[0]["Authorization"] == "Bearer test-key"


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        (f"{GOOD} We add 50 pounds.", "invents 50"),
        (f"{GOOD} See https://example.com/help.", "invents https://example.com/help"),
        (f"Dear [Name], {GOOD}", "leaves the blank [Name]"),
        ("We will look into it.", "leaves out the note's figure 5"),
    ],
)
async def test_a_reply_that_fails_the_check_is_replaced_and_the_result_says_why(
    answer, tmp_path, reply, fault
):
    result, _ = await answer(reply)

    note = (tmp_path / "notes/transaction_charged_twice.md").read_text().strip()
    assert (result.status, result.output) == ("completed", f"Thank you for your message. {note}")
    assert any(fault in each.message for each in result.degraded), result.degraded


async def test_every_intent_has_a_note(answer, tmp_path):
    _, server = await answer(GOOD)

    schema = server.requests[0]["response_format"]["json_schema"]["schema"]
    notes = {path.stem for path in (tmp_path / "notes").iterdir()}
    assert set(schema["properties"]["intent"]["enum"]) == notes
