"""Before an undo, `--retry` says that a call did nothing. Of the undo itself, it runs it again."""

import re

import pytest

CODE = """
from pathlib import Path

from callboard import Context

def note(what):
    with Path(__file__).with_name("log").open("a") as log:
        log.write(what + " ")
    if what == Path(__file__).with_name("unsure").read_text():
        raise TimeoutError

def book():
    note("book")

def unbook(arguments, result):
    note("unbook")

async def lead(input, context: Context):
    await context.call("book")
    await context.wait("go")
"""
TEAM = """
team: trips
tools: {book: {python: trips.py:book, undo: trips.py:unbook}}
agents: {lead: {python: trips.py:lead, tools: book}}
"""


def cancel_with_unknown_outcome(cli, of):
    cli.write("trips.py", CODE)
    cli.write("team.yaml", TEAM)
    cli.write("unsure", of)
    cli("run", "go", "--id", "t")
    cli("cancel", "t")
    asked = cli("resume", "t")
    assert asked.code == 3, asked.err
    cli.write("unsure", "")
    return asked.err


def calls_made(cli):
    return (cli.folder / "log").read_text().split()


@pytest.mark.full
def test_no_hint_says_that_retry_runs_a_call_that_is_about_to_be_undone(cli):
    asked = cancel_with_unknown_outcome(cli, of="book")
    listed, bare = cli("approvals").out, cli("approve", "t").err
    cli("approve", "t", "--retry")
    ended = cli("resume", "t").err
    shown = cli("show", "t").out

    for hints in (asked, listed):
        assert re.search(r"It did not +callboard approve \S+ --retry", hints)
        assert "run again" not in hints.lower()
    assert "reject to leave it as it is" in " ".join(bare.split())
    assert "found to have done nothing by operator" in shown
    assert "run again" not in ended + shown
    assert calls_made(cli) == ["book"]


def test_retry_runs_an_undo_whose_outcome_is_unknown_again_and_says_so(cli):
    asked = cancel_with_unknown_outcome(cli, of="unbook")
    cli("approve", "t", "--retry")
    cli("resume", "t")
    shown = cli("show", "t").out

    assert re.search(r"Run again +callboard approve \S+ --retry", asked)
    assert "run again by operator" in shown
    assert "done, then undone" in shown
    assert calls_made(cli) == ["book", "unbook", "unbook"]


@pytest.mark.full
def test_the_menu_before_an_undo_offers_not_done_in_place_of_try_again(cli):
    cancel_with_unknown_outcome(cli, of="book")

    with cli.terminal("resume", "t") as terminal:
        terminal.answer("[d]one, [n]ot done, [r]eject, [l]ater?", "n")
        terminal.expect("Timeline")
        terminal.process.wait(30)

    assert cli("show", "t", "--json").json["status"] == "cancelled"
    assert calls_made(cli) == ["book"]
