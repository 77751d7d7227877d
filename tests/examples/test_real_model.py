import json

import pytest


@pytest.mark.full
@pytest.mark.timeout(900)  # The first run downloads the model.
def test_the_default_local_model_answers_a_ticket_through_the_command_line(callboard, monkeypatch):
    # Not a smaller model, which guesses the intent, and differently on each processor.
    monkeypatch.setenv("CALLBOARD_LOCAL_LINGER_SECONDS", "0.5")
    callboard("init", "--example", "support")

    ran = callboard("run", "--json", "My PIN is blocked.")

    assert ran.returncode == 0, ran.stderr
    result = json.loads(ran.stdout)
    assert "3 wrong tries" in result["output"], "only the note for the right intent says this"
    # This model classifies well enough, but the checker often has to replace what it writes.
    assert {each["code"] for each in result["degraded"]} <= {"check_failed"}
    assert result["usage"]["model_calls"] == 2
