import json
import stat
import time

import pytest

from callboard import CallboardError, Team
from callboard._identities.credentials import identity_of_token
from callboard._identities.export import as_dotenv
from callboard._teamfile.document import read_env
from support.cli import Cli

TEAM = """
    team: shop
    agents:
      clerk: {python: "agents.py:clerk"}
    flows:
      main: [clerk, {gate: blocking}]
"""
SECRETIVE = """
    team: shop
    bus: ${BUS}
    models:
      cheap: {name: "${CHEAP}", base_url: "${CHEAP_URL}", api_key_env: CHEAP_KEY}
      dear: {name: dear}
    tools:
      orders: {builtin: sql_query, url: "${ORDERS_URL}"}
      web_search: {provider: brave}
      clock: {mcp: "${CLOCK_URL}", headers: {Authorization: "Bearer ${CLOCK_KEY}"}}
      read_file: {roots: [notes]}
    agents:
      clerk: {model: cheap, instructions: Serve., tools: [orders]}
      scout: {model: dear, instructions: Look., tools: [web_search, read_file, clock]}
    flows:
      main: [clerk, scout]
"""
SECRETS = """
    BUS=nats://root:secret-bus@127.0.0.1:1
    CHEAP=small
    CHEAP_URL=http://me:secret-login@127.0.0.1:1/v1?key=secret-query
    CHEAP_KEY=secret-cheap
    OPENAI_API_KEY=secret-dear
    ORDERS_URL=postgresql://me:secret-orders@127.0.0.1:1/orders
    BRAVE_API_KEY=secret-search
    CLOCK_URL=http://127.0.0.1:1/secret-clock
    CLOCK_KEY=secret-clock
    OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:1
    OTEL_EXPORTER_OTLP_HEADERS=key=secret-traces
    UNRELATED=secret-unrelated
"""


@pytest.fixture
def cli(tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "CALLBOARD_HOME", "CALLBOARD_BUS"):
        monkeypatch.delenv(name, raising=False)
    cli = Cli(tmp_path)
    cli.write("team.yaml", TEAM)
    cli.write("agents.py", "def clerk(text):\n    return text.upper()\n")
    return cli


@pytest.fixture
def secretive(cli):
    cli.write("team.yaml", SECRETIVE)
    cli.write(".env", SECRETS)
    (cli.folder / "notes").mkdir()
    return cli


def team_of(cli):
    return Team.load(cli.folder / "team.yaml")


def listed(cli):
    return {each["name"]: each for each in cli("keys", "--json").json}


def error_of(cli, *arguments):
    ran = cli(*arguments, "--json")
    assert ran.code == 2
    return ran.json["error"]["code"]


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def test_a_client_has_only_the_roles_it_was_given(cli, monkeypatch):
    assert cli("keys", "add", "shop", "--role", "read", "--role", "submit").code == 0
    assert listed(cli)["shop"]["roles"] == ["submit", "read"]
    assert "submit, read" in cli("keys").out

    monkeypatch.setenv("CALLBOARD_IDENTITY", "shop")
    assert cli("run", "hi", "--id", "t").code == 3
    assert error_of(cli, "approve", "t") == "forbidden"


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (("add", "clerk", "--role", "approve"), "name_taken"),
        (("add", "router", "--role", "approve"), "name_taken"),
        (("add", "operator", "--role", "read"), "name_taken"),
        (("add", "human", "--role", "read"), "bad_name"),
        (("add", "../up", "--role", "read"), "bad_name"),
        (("add", "ann", "--role", "router"), "bad_role"),
        (("add", "ann"), "usage"),
        (("rotate", "nobody"), "unknown_identity"),
        (("rotate", "clerk", "--grace", "soon"), "usage"),
        (("revoke", "nobody"), "unknown_identity"),
        (("token", "clerk"), "not_a_client"),
        (("export", "."), "bad_folder"),
        (("provision",), "bad_bus"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(cli, arguments, code):
    before = listed(cli)
    assert error_of(cli, "keys", *arguments) == code
    assert listed(cli) == before


def test_an_agent_cannot_inherit_a_clients_roles(cli):
    cli("keys", "add", "ann", "--role", "approve")
    cli.write("team.yaml", TEAM.replace("clerk:", "ann:").replace("[clerk", "[ann"))
    assert error_of(cli, "run", "hi") == "name_taken"


@pytest.mark.full
def test_rotation_keeps_messages_in_flight_and_old_records(cli):
    assert cli("run", "hi", "--id", "t").code == 3
    cli("submit", "ho", "--id", "in-flight")
    for name in listed(cli):
        assert cli("keys", "rotate", name, "--grace", "0").code == 0

    assert [key["state"] for key in listed(cli)["router"]["keys"]] == ["active", "retired"]
    assert cli("resume", "in-flight").code == 3
    cli("approve", "t")
    assert cli("resume", "t", "--json").json["output"] == "HI"
    assert cli("verify").code == 0


def test_a_running_process_takes_up_its_new_key(cli):
    running = team_of(cli)._deployment.keys()
    old = running.signer("clerk").public_key
    cli("keys", "rotate", "clerk")

    running.refresh(now=True)
    assert running.signer("clerk").public_key == listed(cli)["clerk"]["keys"][0]["key"] != old


def test_a_retired_key_signs_only_during_its_grace(cli, monkeypatch):
    file = team_of(cli)._deployment.keys().key_file("clerk")
    old = file.read_bytes()
    cli("keys", "rotate", "clerk", "--grace", "1h")
    file.write_bytes(old)
    keys = team_of(cli)._deployment.keys()
    assert keys.signer("clerk").public_key == listed(cli)["clerk"]["keys"][1]["key"]

    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(CallboardError, match="replaced"):
        keys.signer("clerk")


@pytest.mark.full
def test_a_revoked_keys_decision_is_not_applied_and_its_old_ones_verify(cli, monkeypatch):
    cli("keys", "add", "ann", "--role", "approve")
    for id in ("before", "after"):
        cli("run", "hi", "--id", id)
    with monkeypatch.context() as as_ann:
        as_ann.setenv("CALLBOARD_IDENTITY", "ann")
        cli("approve", "before")
        assert cli("resume", "before").code == 0
        cli("approve", "after")
        cli("keys", "revoke", "ann")
        assert error_of(cli, "cancel", "after") == "revoked_key"

    cli("run", "another", "--session", "s")  # With a session, the router takes every message.
    assert cli("resume", "after", "--json").json["status"] == "waiting"
    assert [each["code"] for each in cli("health", "--json").json["dead_letters"]] == [
        "revoked_key"
    ]
    assert cli("verify").code == 0
    cli("approve", "after")
    assert cli("resume", "after").code == 0


def test_a_token_stands_for_its_identity_until_that_is_revoked(cli):
    cli("keys", "add", "shop", "--role", "submit")
    first, second, other = (
        cli("keys", "token", n).out.strip() for n in ("shop", "shop", "operator")
    )

    def holders(*tokens):
        return [
            identity_of_token(team_of(cli)._deployment.keys().roster, token) for token in tokens
        ]

    stored = json.loads((cli.folder / ".callboard/roster.json").read_text())
    hashed = stored["identities"]["shop"]["token_hashes"][0]
    assert holders(first, second, other) == ["shop", "shop", "operator"]
    assert holders("", first[:-1], hashed, "\ud800é") == [None] * 4
    assert not any(first in text for text in files_in(cli.folder / ".callboard").values())

    cli("keys", "revoke", "shop")
    assert error_of(cli, "keys", "token", "shop") == "revoked_key"
    cli("keys", "rotate", "shop")
    assert holders(first, second, other) == [None, None, "operator"]


def test_each_exported_folder_holds_only_its_own_secrets(secretive, monkeypatch):
    assert secretive("keys", "export", "out").code == 0
    out, origin = secretive.folder / "out", secretive.folder / ".callboard/keys"
    words = [
        "bus",
        "login",
        "query",
        "cheap",
        "dear",
        "orders",
        "search",
        "clock",
        "traces",
        "unrelated",
    ]
    allowed = {
        "clerk": ["login", "query", "cheap", "orders"],
        "scout": ["dear", "search", "clock"],
        "watchdog": ["traces"],
    }
    private = {file.stem: file.read_text().strip() for file in origin.glob("*.key")}
    for name in listed(secretive):
        text = "".join(files_in(out / name).values())
        assert [word for word in words if f"secret-{word}" in text] == allowed.get(name, [])
        assert [owner for owner, key in private.items() if key in text] == [name]

        with monkeypatch.context() as there:
            there.setenv("CALLBOARD_HOME", str(out / name))
            definition = team_of(secretive)._deployment.definition
        assert definition.spec.models["cheap"].name == "small"
        assert ("CHEAP_KEY" in definition.env) == (name == "clerk")

    server = (out / "nats-users.conf").read_text() + (out / "nats-server.conf").read_text()
    assert "sync_interval: always" in server
    assert '"SU' not in server and "secret-" not in server
    modes = {(p.is_dir(), stat.S_IMODE(p.stat().st_mode)) for p in (out, *out.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


@pytest.mark.full
def test_exporting_again_changes_only_what_the_roster_has(secretive):
    secretive("keys", "add", "ann", "--role", "approve")
    secretive("keys", "export", "out")
    first = files_in(secretive.folder / "out")
    secretive("keys", "export", "out")
    assert files_in(secretive.folder / "out") == first

    secretive("keys", "revoke", "ann")
    secretive("keys", "export", "out")
    now = files_in(secretive.folder / "out")
    assert first.keys() - now.keys() == {"ann/keys/ann.key"}
    assert "NKEY" not in now["ann/.env"] and "shop-ann" not in now["nats-users.conf"]
    assert "shop-ann" in first["nats-users.conf"]
    assert now["clerk/.env"] == first["clerk/.env"] and "revoked" in now["router/roster.json"]


def test_keys_are_not_exported_to_where_a_model_reads(secretive):
    assert error_of(secretive, "keys", "export", "notes/keys") == "bad_folder"


def test_an_exported_folder_makes_no_keys_and_runs_no_other_actor(cli, monkeypatch):
    cli("keys", "export", "out")
    monkeypatch.setenv("CALLBOARD_HOME", "out/clerk")
    before = files_in(cli.folder / "out")

    assert error_of(cli, "keys", "add", "ann", "--role", "approve") == "bad_keys"
    assert error_of(cli, "submit", "hi") == "bad_keys"
    cli.write("team.yaml", TEAM.replace("clerk:", "newer:").replace("[clerk", "[newer"))
    assert error_of(cli, "keys") == "bad_keys"
    assert files_in(cli.folder / "out") == before


@pytest.mark.parametrize("value", ["", "a b #c", "${HOME}$x", "'\"", "end\\", "\\n\r\n", "é"])
def test_an_exported_value_reads_back_as_it_was(cli, value):
    (cli.folder / ".env").write_text(as_dotenv({"SOME_VALUE": value}))
    assert read_env(cli.folder)["SOME_VALUE"] == value


@pytest.mark.full
def test_the_gateways_folder_has_the_keys_of_the_clients_with_tokens_and_no_others(cli):
    def held():
        cli("keys", "export", "out")
        return {file.stem: file.read_text() for file in (cli.folder / "out/gateway/keys").iterdir()}

    for name in ("shop", "ann"):
        cli("keys", "add", name, "--role", "submit")
    cli("keys", "token", "shop")
    first = held()
    assert first.keys() == {"gateway", "shop"}

    cli("keys", "rotate", "shop")
    assert (
        held()["shop"]
        == team_of(cli)._deployment.keys().key_file("shop").read_text()
        != first["shop"]
    )
    cli("keys", "revoke", "shop")
    assert held().keys() == {"gateway"}
    cli("keys", "token", "ann")
    cli("keys", "revoke", "gateway")
    assert held() == {}


def test_an_agent_that_is_called_gateway_gets_no_clients_key(cli):
    cli.write("team.yaml", TEAM.replace("clerk:", "gateway:").replace("[clerk", "[gateway"))
    cli("keys", "token", "operator")

    assert cli("keys", "export", "out").code == 0
    assert [file.stem for file in (cli.folder / "out/gateway/keys").iterdir()] == ["gateway"]


@pytest.mark.parametrize(
    "words",
    [
        "-f add --json keys add ann --role read",
        "keys -f add --bus keys --json add ann --role read",
        "--team=add keys --json add ann --role read",
        "keys add ann --role read -f add --json",
    ],
)
def test_shared_options_go_before_between_or_after_a_commands_names(cli, words):
    (cli.folder / "team.yaml").rename(cli.folder / "add")

    assert cli(*words.split()).json["roles"] == ["read"]


def test_a_models_agents_alone_get_its_providers_variables_and_its_headers(cli):
    team = """
        team: shop
        models:
          default: {name: claude, api: messages, headers: {X-Key: "${PROXY_KEY}"}}
        agents:
          clerk: {instructions: Serve.}
    """
    secrets = {
        "ANTHROPIC_API_KEY": "secret-key",
        "ANTHROPIC_BASE_URL": "http://me:secret-login@127.0.0.1:1",
        "PROXY_KEY": "secret-header",
    }
    cli.write("team.yaml", team)
    cli.write(".env", as_dotenv(secrets | {"OPENAI_API_KEY": "unused", "OPENAI_ORG_ID": "unused"}))

    assert cli("keys", "export", "out").code == 0

    clerk, router = ((cli.folder / f"out/{n}/.env").read_text() for n in ("clerk", "router"))
    assert set(as_dotenv(secrets).splitlines()) <= set(clerk.splitlines())
    assert "unused" not in clerk and "secret-" not in router
