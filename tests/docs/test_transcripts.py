"""The README and the first pages are typed into bash, and print what they show."""

import json
import os
import re
from pathlib import Path

import pytest

from support.manual import ROOT, Shell, blocks, shows
from support.model_server import ModelServer, calls
from support.servers import free_port, nats_binary

WAITING = 3
"""The exit code of a command that is shown asking a question. Every other must give 0."""


def shop(request):
    """The stand-in whose words the pages quote."""
    last = request["messages"][-1]
    if not request.get("tools"):
        sorry = "We are sorry about order 17. Your 19.99 is on its way back."
        return sorry if "refunded" in last["content"] else last["content"]
    if last["role"] == "tool":
        paid = "paid" in last["content"]
        return "Order 17 is refunded." if paid else "Order 17 has shipped, and arrives on Friday."
    number, *price = map(int, re.findall(r"\d+", last["content"].replace(".", "")))
    if price:
        return calls(("refund", {"number": number, "cents": price[0]}))
    return calls(("find_order", {"number": number}))


def follow(folder, *pages):
    """Saves the pages' files and types their `console` blocks. Returns what the model was asked.

    `sh` blocks are not typed: they install callboard, or run these tests.
    """
    nats, gateway = f"127.0.0.1:{free_port()}", free_port()

    def on_free_ports(text):
        text = text.replace("127.0.0.1:4222", nats).replace(":8000", f":{gateway}")
        return text.replace("callboard serve", f"callboard serve --port {gateway}")

    folder.mkdir()
    with ModelServer(shop) as model:
        env = {
            "MODEL": "gpt-6-luna",
            "OPENAI_API_KEY": "unused",
            "OPENAI_BASE_URL": model.url,
            "PATH": f"{Path(nats_binary()).parent}:{os.environ['PATH']}",
        }
        with Shell(folder, env) as shell:
            for block in blocks(*(ROOT / page for page in pages)):
                if block.file:
                    shell.save(block.file, block.text)
                elif block.language == "console":
                    for command, shown in block.commands:
                        code = shell.type(on_free_ports(command), [*map(on_free_ports, shown)])
                        asks = any(line.startswith("? ") for line in shown)
                        assert code == (WAITING if asks else 0), command
    return [json.dumps(request["messages"]) for request in model.requests]


@pytest.mark.full
def test_the_readmes_task_survives_kill_9_with_one_payment_and_no_repeated_call(tmp_path):
    asked = follow(tmp_path / "shop", "README.md")

    assert (tmp_path / "shop/ledger.txt").read_text() == "paid 1999 for order 17\n"
    assert len(asked) == len(set(asked)) == 3


@pytest.mark.full
@pytest.mark.timeout(300)
def test_the_first_team_reaches_production_as_typed(tmp_path):
    follow(tmp_path / "empty", "docs/start/first-team.md", "docs/start/production.md")

    assert (tmp_path / "empty/shop/ledger.txt").read_text() == "paid 1999 for order 17\n"


def test_output_that_is_missing_or_out_of_order_does_not_pass_for_what_is_shown():
    assert shows("one  1\ntwo\nthree 3\n", ["one …", "three 3"])
    assert not shows("one\ntwo\n", ["two", "one"])
    assert not shows("one more\n", ["one"])
