"""The client printed in docs/reference/wire.md talks to real actors on a real NATS."""

import ast
import asyncio
import hashlib
import json
import re
import secrets
import sys
from pathlib import Path

import nats
import pytest
from nats.js.errors import NotFoundError

from callboard import Team
from callboard.contracts.values import key_of

PAGE = (Path(__file__).parents[2] / "docs/reference/wire.md").read_text()
[SOURCE] = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
documented = {}
exec(SOURCE, documented)

TEAM = """
team: %s
agents:
  shouter: {python: agents.py:shout}
flows:
  main: [shouter]
  gated: [{gate: blocking}, shouter]
"""


@pytest.fixture
async def wire(nats_url, tmp_path):
    name = f"wire_{secrets.token_hex(4)}"
    (tmp_path / "team.yaml").write_text(TEAM % name)
    (tmp_path / "agents.py").write_text("def shout(text):\n    return text.upper()\n")
    async with (
        Team.load(tmp_path / "team.yaml").start(nats_url),
        await nats.connect(nats_url) as connection,
    ):
        js = connection.jetstream()
        await eventually(lambda: js.stream_info(f"callboard-{name}-inbox-router"))
        yield documented["Wire"](js, name, tmp_path / ".callboard")


async def eventually(read, holds=bool):
    async with asyncio.timeout(30):
        while True:
            try:
                if (value := await read()) and holds(value):
                    return value
            except NotFoundError:
                pass
            await asyncio.sleep(0.02)


async def reaches(wire, task, state):
    return await eventually(lambda: wire.status(task), lambda s: s["result"]["status"] == state)


def test_the_documented_client_needs_only_nats_and_nacl():
    imported = set()
    for node in ast.walk(ast.parse(SOURCE)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported.add((getattr(node, "module", None) or node.names[0].name).split(".")[0])
    assert imported - sys.stdlib_module_names == {"nats", "nacl"}


def test_the_documented_key_is_the_real_one():
    assert f"`order 17` is `{key_of('order 17')}`" in PAGE


@pytest.mark.parametrize("task", ["ticket-17", 'order 17 > *.é,"payload":'])
async def test_a_task_published_from_outside_gets_a_result_that_verifies(wire, task):
    result = await wire.run(task, "où est ma carte ?")

    assert (result["id"], result["status"]) == (task, "completed")
    assert result["output"] == "OÙ EST MA CARTE ?"


async def test_an_altered_status_does_not_verify(wire):
    await wire.run("t", "pay 10")
    envelope = await wire.last("status", "status.t")

    with pytest.raises(ValueError, match="Not signed by router"):
        wire.verified(envelope.replace(b"PAY 10", b"PAY 90"), "router", "status")


async def test_values_above_the_nats_limit_travel_as_blobs_both_ways(wire):
    text = "large " * 300_000
    data, chunk = json.dumps(text).encode(), documented["CHUNK"]
    name = documented["short_hash"](data)
    await wire.js.add_stream(
        name=f"callboard-{wire.team}-blob",
        subjects=[f"callboard.{wire.team}.blob.>"],
        max_msgs_per_subject=1,
    )
    for n, start in enumerate(range(0, len(data), chunk)):
        await wire.publish(f"blob.t.{name}.{n}", data[start : start + chunk])
    await wire.publish(f"blob.t.{name}.size", b"%d" % len(data))

    blobs = [{"at": ["body", "input"], "blob": name}]
    await wire.send("t", {"type": "submit", "input": None}, blobs=blobs)

    assert (await reaches(wire, "t", "completed"))["result"]["output"] == text.upper()


async def test_a_client_may_send_inline_what_nats_takes(wire):
    text = "large " * 150_000
    assert (await wire.run("t", text))["output"] == text.upper()


async def test_a_waiting_task_can_be_decided_or_cancelled(wire):
    for task in ("kept", "dropped"):
        await wire.send(task, {"type": "submit", "input": "draft", "flow": "gated"})
    [question] = (await reaches(wire, "kept", "waiting"))["result"]["waiting_for"]
    await reaches(wire, "dropped", "waiting")

    decision = {"question": question["id"], "decision": "approve", "value": "edited"}
    sent = await wire.send("kept", {"type": "decide", **decision})
    await wire.send("dropped", {"type": "cancel", "reason": "Not needed."})

    kept = await reaches(wire, "kept", "completed")
    assert (kept["result"]["output"], kept["receipts"]) == ("EDITED", {sent: None})
    dropped = await reaches(wire, "dropped", "cancelled")
    assert "Not needed." in dropped["result"]["error"]["message"]


async def test_the_client_joins_a_known_task_but_never_takes_its_result_for_another_input(wire):
    first = await wire.run("t", "first")

    assert await wire.run("t", "first") == first
    with pytest.raises(ValueError, match="id_conflict"):
        await wire.run("t", "second")


async def test_a_known_id_with_another_input_is_refused_in_the_receipts(wire):
    await wire.run("t", "first")

    sent = await wire.send("t", {"type": "submit", "input": "second"})

    status = await eventually(lambda: wire.status("t"), lambda s: s.get("receipts"))
    assert status["receipts"][sent]["code"] == "id_conflict"
    assert status["result"]["output"] == "FIRST"


@pytest.mark.parametrize(
    ("mistake", "code"), [({"id": "17"}, "misaddressed"), ({"time": "now"}, "malformed")]
)
async def test_a_mistaken_message_is_found_among_the_dead_letters(wire, mistake, code):
    await wire.send("t", {"type": "submit", "input": "hello"}, **mistake)

    letter = json.loads(await eventually(lambda: wire.last("dead", "dead.router")))
    assert letter["code"] == code
    assert "hello" in letter["message"]
    assert await wire.status("t") is None


async def test_the_journal_is_a_signed_chain_that_leads_to_the_status(wire):
    await wire.run("t", "hello")
    head = (await wire.status("t"))["head"]

    previous = ""
    for seq in range(1, head["seq"] + 1):
        stored = await wire.js.get_msg(f"callboard-{wire.team}-journal-router", seq)
        entry = wire.verified(stored.data, "router", "entry")
        assert stored.subject == f"callboard.{wire.team}.journal.router.t.task"
        assert (entry["seq"], entry["previous"]) == (seq, previous)
        previous = hashlib.sha256(stored.data).hexdigest()
    assert previous == head["hash"]
