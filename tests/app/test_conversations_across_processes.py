"""`team.run` with `if_busy`, where each turn of a chat is run by a process of its own."""

import json
import subprocess
import sys
import uuid
from contextlib import ExitStack

import pytest

from support.processes import until

CHAT = """
import asyncio, json, sys
from pathlib import Path
from callboard import Agent, Context, Team, Tool

def refund(order: str, context: Context):
    return f"refunded by {context.deps}"

async def clerk(text, context: Context):
    if text == "linger":
        Path("lingering").touch()
        await asyncio.Event().wait()
    if text == "refund":
        return await context.call("refund", order="17")
    return [context.deps, *(said for said, _ in context.history)]

name, bus, text, if_busy = sys.argv[1:]
tool = Tool("refund", python=refund, approval="human")
team = Team(name, agents=[Agent("clerk", python=clerk, tools=[tool], history={"turns": 9})])

async def main():
    if if_busy == "approve":
        async with team.connect(bus=bus) as client:
            await client.approve(text)
    mode = "queue" if if_busy == "approve" else if_busy
    said = "then" if if_busy == "approve" else text
    result = await team.run(said, id=said, session="chat", if_busy=mode, bus=bus, deps=said)
    print(json.dumps([result.status, result.output]))

asyncio.run(main())
"""


@pytest.fixture
def send(tmp_path, bus):
    (tmp_path / "chat.py").write_text(CHAT)
    name = f"t{uuid.uuid4().hex}"
    with ExitStack() as stack:

        def start(text, if_busy="queue"):
            command = [sys.executable, "chat.py", name, str(bus), text, if_busy]
            process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def result(process):
    return json.loads(process.communicate(timeout=40)[0])


@pytest.mark.full
def test_a_run_interrupts_one_in_another_process(send, tmp_path):
    lingering = send("linger")
    until((tmp_path / "lingering").exists, "the first turn")

    assert result(send("stop", "interrupt")) == ["completed", ["stop", "linger"]]
    assert result(lingering) == ["cancelled", None]


@pytest.mark.full
def test_a_run_overtakes_one_whose_process_has_gone_and_a_later_run_finishes_it(send):
    assert result(send("refund")) == ["waiting", None]
    assert result(send("meanwhile", "overtake")) == ["completed", ["meanwhile"]]
    assert result(send("refund", "approve")) == ["completed", ["then", "meanwhile", "refund"]]
