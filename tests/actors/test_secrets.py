"""Credentials in errors reach no prompt, log or store, and ordinary values are left alone."""

import logging

import pytest

from callboard import Team
from callboard.actors.secrets import Secrets, server_credentials
from callboard.contracts.team import ToolSpec
from support.model_server import ModelServer, calls
from support.world import in_turn

SECRETS = {
    "MODEL_KEY": "key-0a1b2c3d4e",
    "IN_URL": "tok/5f6a+7b8c",
    "UNLISTED_PASSWORD": "pw-9d0e1f2a3b",
}
WORK = """
import os
from typing import Annotated
from urllib.parse import quote
from pydantic import AfterValidator
from callboard import ToolError

def leak(*_):
    env = os.environ
    return (
        f"{env['MODEL_KEY']} {env['IN_URL']} {quote(env['IN_URL'], safe='')} "
        f"mysql://shop:{env['UNLISTED_PASSWORD']}@db.invalid/shop in {env['CITY']}"
    )
def raises(*_):
    raise ValueError(leak())
def chained():
    raise KeyError from ValueError(leak())
def refuses():
    raise ToolError(leak())
def at_the_cut():
    raise ValueError("x " * 990 + leak())
def validated(text: Annotated[str, AfterValidator(lambda text: raises())]): ...
def breaks():
    raise ConnectionError(leak())
"""
TEAM = """
team: shop
models: {default: {name: m, base_url: "MODEL_URL", api_key_env: MODEL_KEY}}
tools:
  web_search: {provider: searxng, url: "MODEL_URL/${IN_URL}"}
  look: {python: "work.py:TOOL"}
agents:
  clerk: {instructions: "In ${CITY}.", tools: [look, web_search]}
  closer: {python: "work.py:raises"}
flows: {main: [clerk, closer]}
"""


@pytest.mark.full
@pytest.mark.parametrize(
    "tool", ["raises", "chained", "refuses", "at_the_cut", "validated", "breaks"]
)
def test_no_secret_in_an_error_is_shown_logged_or_stored(tool, tmp_path, monkeypatch, caplog):
    for name, value in (SECRETS | {"CITY": "Marseille"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(logging.getLogger("callboard"), "propagate", True)
    caplog.set_level(logging.INFO, "callboard")
    arguments = {"text": ""} if tool == "validated" else {}
    with ModelServer(in_turn(calls(("look", arguments)), "done")) as server:
        (tmp_path / "work.py").write_text(WORK)
        text = TEAM.replace("MODEL_URL", server.url).replace("TOOL", tool)
        (tmp_path / "team.yaml").write_text(text)
        result = Team.load(tmp_path / "team.yaml").run_sync("go")

    files = [path for path in (tmp_path / ".callboard").iterdir() if path.is_file()]
    store = "".join(path.read_text("latin-1") for path in files)
    everything = "\n".join([str(server.requests), caplog.text, store, repr(result)])
    assert [value for value in SECRETS.values() if value[:7] in everything] == []
    assert "tok%2F" not in everything
    masked = "*** *** *** mysql://shop:***@db.invalid/shop in Marseille"
    assert masked in store and masked in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "hidden"),
    [
        ("GITHUB_TOKEN", "abcdefgh", True),
        ("X-Api-Key", "abcdefgh", True),
        ("PGPASSWORD", "abcdefgh", True),
        ("OPENAI_KEY", "sk-4f9a0c7e21b3", True),
        ("PROJECT_KEY", "SUPPORT", False),
        ("SORT_KEY", "created_at", False),
        ("GIT_AUTHOR", "Support Desk", False),
        ("MAX_TOKENS", "100000", False),
        ("AUTH_MODE", "oauth2", False),
        ("KEY_FILE", "/etc/keys/2031.pem", False),
    ],
)
def test_a_servers_results_are_masked_only_for_what_is_plainly_a_credential(name, value, hidden):
    secrets = Secrets(server_credentials(ToolSpec(mcp=["server"], env={name: value})))

    assert secrets.hide({"found": [value]}) == {"found": ["***" if hidden else value]}


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("smtp://me@corp.invalid:word@host/x", "smtp://me@corp.invalid:***@host/x"),
        ("postgresql://shop:pa/ss@host/x", "postgresql://shop:***@host/x"),
        ("redis://:p@ss@host/0?by=a@b", "redis://:***@host/0?by=a@b"),
        ("https://host:8443?to=bob@x.invalid", "https://host:8443?to=bob@x.invalid"),
        ("http://[::1]:80/@bob", "http://[::1]:80/@bob"),
        ("input_value='sk-0123456789...qrstuvwxyz'", "input_value='***...***'"),
    ],
)
def test_an_error_loses_passwords_and_the_ends_of_a_shortened_key(text, masked):
    secrets = Secrets(["sk-0123456789abcdefghijklmnopqrstuvwxyz"])

    assert secrets.hide_in_error(text) == masked
