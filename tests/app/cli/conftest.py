import logging
import secrets

import pytest

from support.cli import Cli
from support.model_server import ModelServer, calls, echo

CODE = '''
import os
from pathlib import Path

from callboard import Context

def same(input):
    return input

def loud(input):
    print("from print")
    os.system("echo from a child")
    return input

def picky(input):
    if input == 33:
        raise ValueError("Not that one.")
    return input

def labelled(input, context: Context):
    return context.metadata

def refund(order: str, cents: int) -> str:
    """Pay money back."""
    with Path(__file__).with_name("paid").open("a") as ledger:
        ledger.write(f"{cents}\\n")
    return "paid"
'''
TEAM = """
team: {name}
backoff: {{first: 0.01}}
models:
  default: {{name: scripted, base_url: "{url}", price: {{input: 1000, output: 1000}}}}
tools:
  refund: {{python: desk.py:refund, approval: human}}
agents:
  first: {{instructions: first}}
  second: {{instructions: second}}
  covered: {{instructions: covered, fallback: [same], retries: 0}}
  clerk: {{instructions: clerk, tools: [refund]}}
  same: {{python: desk.py:same}}
  loud: {{python: desk.py:loud}}
  picky: {{python: desk.py:picky}}
  labelled: {{python: desk.py:labelled}}
flows:
  main: [first, second]
  same: same
  loud: loud
  labelled: labelled
  covered: covered
  refund: clerk
  gated: [{{gate: blocking}}, same]
  many: [{{map: "range(60) | list", do: picky, join: {{need: 50}}}}]
"""


def clerk_or_echo(request):
    messages = request["messages"]
    if messages[0]["content"] != "clerk":
        return echo(request)
    if messages[-1]["role"] == "user":
        return calls(("refund", {"order": "17", "cents": 500}))
    return f"The tool said: {messages[-1]['content']}"


@pytest.fixture
def model():
    with ModelServer(clerk_or_echo) as server:
        yield server


@pytest.fixture
def cli(tmp_path, model, monkeypatch):
    for name in ("CALLBOARD_BUS", "CALLBOARD_HOME", "FORCE_COLOR", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    # The command configures logging for its process, which here is shared with other tests.
    logger = logging.getLogger("callboard")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    level, cli = logger.level, Cli(tmp_path)
    cli.write("desk.py", CODE)
    cli.write("team.yaml", TEAM.format(name=f"t{secrets.token_hex(4)}", url=model.url))
    yield cli
    logger.setLevel(level)


@pytest.fixture
def on_each_bus(cli, bus):
    cli.bus = bus
