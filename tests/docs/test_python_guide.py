"""The Python guide, run from its own text: the examples in order, and the service under uvicorn."""

import json
import os
import re
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx2
import pytest

from support.manual import PYTHON_GUIDE, blocks, run
from support.model_server import ModelServer, calls
from support.processes import WAIT_SECONDS, Process, until

BLOCKS = blocks(*PYTHON_GUIDE)
REPLY = {"message": "Your money is on its way back.", "refunded": True}
COMPLAINT = {"complaint": "Order 17 arrived broken."}
ARGUMENTS = {
    "stock": {"item": "kettle"},
    "price": {"order": "17"},
    "refund": {"order": "17"},
    "helper": {"task": "Any kettles?"},
}


def answer(request):
    """Calls the agent's one tool, and then answers with its result or with the JSON asked for."""
    whole, last = json.dumps(request), request["messages"][-1]
    if request.get("tools") and last["role"] == "user":
        name = request["tools"][0]["function"]["name"]
        return calls((name, ARGUMENTS[name]))
    if "urgent" in whole:
        return json.dumps({"topic": "refund" if "broken" in whole else "other", "urgent": False})
    return json.dumps(REPLY) if "refunded" in whole else last["content"]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in BLOCKS:
        if block.file:
            (tmp_path / block.file).write_text(block.text)
    with ModelServer(answer) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        yield server


@pytest.mark.full
def test_the_examples_run_one_after_another(model, capsys):
    names, after = {}, {}
    for block in BLOCKS:
        if not block.file:
            after[block.heading] = run(block.text, **names)
            names = vars(after[block.heading])

    assert capsys.readouterr() == ("3\nrefund {'order': '17'}\n", "")
    assert after["types"].triage == after["types"].Triage(topic="refund", urgent=False)
    assert after["deps"].answer == "1999"
    assert [
        [message["content"] for message in request["messages"][1:]]
        for request in model.requests
        if request["messages"][0]["content"] == "You work at Pots & Pans. Be brief."
    ] == [["My order is 17."], ["My order is 17.", "My order is 17.", "Which is my order?"]]
    assert after["approvals"].result.output == "Paid 1999 cents."
    assert json.loads(after["teams-and-flows"].result.output)["output"] == "3"


@contextmanager
def serving(folder):
    env = os.environ | {"DATABASE_URL": "sqlite:///shop.db"}
    command = [sys.executable, "-m", "uvicorn", "service:app", "--host", "127.0.0.1", "--port", "0"]
    uvicorn = Process(command, folder, env)

    def address():
        assert uvicorn.popen.poll() is None, uvicorn.stderr
        return re.search(r"running on (\S+) ", uvicorn.stderr)

    try:
        url = until(address, "uvicorn to listen")[1]
        with httpx2.Client(base_url=url, timeout=WAIT_SECONDS, trust_env=False) as http:
            yield uvicorn, http
    finally:
        uvicorn.kill()
        print(uvicorn.stderr)


def in_database(sql):
    with closing(sqlite3.connect("shop.db")) as database, database:
        return database.execute(sql).fetchall()


def fields(lines, name):
    return [line.removeprefix(f"{name}: ") for line in lines if line.startswith(f"{name}: ")]


@pytest.mark.full
def test_the_service_takes_a_ticket_once_and_refunds_it_after_a_restart(model, tmp_path):
    in_database("CREATE TABLE orders AS SELECT 17 AS id, FALSE AS refunded")

    with serving(tmp_path) as (_, http), ThreadPoolExecutor(4) as callers:
        sent = callers.map(lambda _: http.put("/tickets/t17", json=COMPLAINT).json(), range(4))
        waiting, *repeats = sent

        assert (waiting["status"], repeats) == ("waiting", [waiting] * 3)
        assert http.put("/tickets/t17", json={"complaint": "Another."}).status_code == 409
        assert http.get("/tickets/t18").status_code == 404
        assert http.get("/tickets/t18/events").status_code == 404
    assert in_database("SELECT refunded FROM orders") == [(0,)]

    with serving(tmp_path) as (uvicorn, http):
        [question] = waiting["questions"]
        with http.stream("GET", "/tickets/t17/events") as stream:
            lines = stream.iter_lines()
            assert "event: question.asked" in lines
            done = http.post(f"/approvals/{question}").json()
            rest = list(lines)
        resumed = {"Last-Event-ID": str(int(fields(rest, "id")[-1]) - 1)}
        tail = http.get("/tickets/t17/events", headers=resumed).text.splitlines()

        assert done == {"status": "completed", "reply": REPLY, "error": None, "questions": {}}
        assert http.put("/tickets/t17", json=COMPLAINT).json() == done
        assert {"action.ended", "text", "task.ended"} <= set(fields(rest, "event"))
        assert fields(tail, "event") == ["task.ended"]
        uvicorn.press_ctrl_c()
        assert (uvicorn.wait(), "Traceback" in uvicorn.stderr) == (0, False)
    assert (in_database("SELECT refunded FROM orders"), len(model.requests)) == ([(1,)], 2)


def test_the_services_test_passes(model, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    try:
        run((tmp_path / "test_service.py").read_text()).test_an_approved_refund_is_made()
    finally:
        sys.modules.pop("service", None)

    assert model.requests == []
