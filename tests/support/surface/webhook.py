"""The webhook's events and headers, as a receiver gets them from a team that causes each event."""

import ast
import json
import re
from collections.abc import Iterator

from support.error_codes import source_trees
from support.model_server import echo, raw
from support.receiver import receiving
from support.surface.items import Item, NotCoveredError
from support.surface.running import calls, scratch_team, succeed
from support.surface.shapes import shapes

_TEAM = {
    "agents": {
        "writer": {"instructions": "writer"},
        "broken": {"instructions": "broken", "retries": 0, "breaker": {"failures": 1}},
        "shaky": {"instructions": "broken", "retries": 0, "fallback": ["writer"]},
    },
    "flows": {
        "completes": ["shaky"],
        "fails": ["shaky", "broken"],
        "waits": ["shaky", {"gate": "blocking"}],
    },
    "budget": {"tokens": 100_000, "usd": 1, "warn_at": 0.00001},
    "breaker": {"failures": 100, "window": 100},
}


def _answer(request):
    return raw(500, {}) if request["messages"][0]["content"] == "broken" else echo(request)


def webhook_events() -> Iterator[Item]:
    with receiving() as receiver:
        team = _TEAM | {"webhook": {"url": receiver.url, "secret_env": "HOOK_SECRET"}}
        with scratch_team(team, _answer, HOOK_SECRET="secret") as (cli, _):
            succeed(cli, "run", "go", "--flow", "completes")
            succeed(cli, "run", "go", "--flow", "waits", "--id", "waits", code=3)
            succeed(cli, "cancel", "waits")
            succeed(cli, "resume", "waits", code=1)
            succeed(cli, "run", "go", "--flow", "fails", code=1)
    events = [json.loads(post.body) for post in receiver.posts]
    _require_all({event["type"] for event in events})
    yield from shapes((f"webhook {event['type']}", event) for event in events)
    headers = {name.lower() for post in receiver.posts for name in post.headers}
    yield from (Item(f"webhook header.{name}") for name in headers if name.startswith("webhook-"))


def _require_all(posted: set[str]) -> None:
    """Checks both ways, so that it cannot go blind when the code that names the events moves."""
    named = set(_named_in_source())
    if missed := sorted(n for n in named if not any(re.fullmatch(n, each) for each in posted)):
        events = ", ".join(missed).replace("\\", "")
        raise NotCoveredError(f"Add a run to {__name__} that causes the event {events}.")
    if unseen := sorted(each for each in posted if not any(re.fullmatch(n, each) for n in named)):
        raise NotCoveredError(f"Teach {__name__} where the code names {', '.join(unseen)}.")


def _named_in_source() -> Iterator[str]:
    """A pattern for each text like `task.waiting` in the modules that make a `Notify`."""
    for tree in source_trees().values():
        nodes = list(ast.walk(tree))
        if not any(calls(node, "Notify") for node in nodes):
            continue
        for node in nodes:
            match node:
                case ast.Constant(value=str(text)) if re.fullmatch(r"[a-z_]+\.[a-z_]+", text):
                    yield re.escape(text)
                case ast.JoinedStr(values=[ast.Constant(value=text), ast.FormattedValue()]):
                    yield from [re.escape(text) + r"\w+"] * bool(re.fullmatch(r"[a-z_]+\.", text))
