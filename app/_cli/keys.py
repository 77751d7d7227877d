"""`keys` and its subcommands, which manage identities."""

import shlex
import time
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from callboard import _words as words
from callboard._cli import terminal
from callboard._cli.options import DEFAULTS, Shared, seconds_in
from callboard._hosting.deployment import run_loop
from callboard._identities import changes
from callboard._identities.credentials import ADMIN
from callboard._tasks.submissions import checked_tenant
from callboard.actors.definition import Definition
from callboard.actors.runtime.keys import KeyFolder
from callboard.actors.tools.files import for_task
from callboard.bus.address import is_nats
from callboard.contracts.errors import CallboardError
from callboard.contracts.roster import Identity, PublicKey

DEFAULT_LISTEN = "127.0.0.1:4222"

keys = App(name="keys", help="Manage identities, and write NATS permissions. Alone, it lists them.")


@keys.default
def identities(*, shared: Shared = DEFAULTS) -> None:
    """List the identities, with their roles and the states of their keys."""
    known = shared.load().keys().roster.identities
    if shared.json:
        terminal.out_json([_described(name, identity) for name, identity in known.items()])
        return
    roles = {name: _roles(identity) for name, identity in known.items()}
    left, middle = max(map(len, ["NAME", *known])), max(map(len, ["ROLES", *roles.values()]))
    terminal.out((f"{'NAME':<{left}}  {'ROLES':<{middle}}  TOKENS  KEYS", "bold"))
    for name, identity in known.items():
        tokens, states = len(identity.token_hashes), ", ".join(map(_state, identity.keys))
        terminal.out(f"{name:<{left}}  {roles[name]:<{middle}}  {tokens:>6}  {states}")


@keys.command
def add(
    name: str,
    /,
    *,
    role: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    tenant: str | None = None,
    shared: Shared = DEFAULTS,
) -> None:
    """Add a client: a person or a program. Actors get their keys on first use.

    Parameters
    ----------
    role
        One or more of submit, approve and read. With --tenant, the default is submit.
    tenant
        Bind it to this tenant, for good: it submits as that tenant, and sees no other.
    """
    if role is None and tenant is None:
        raise CallboardError("usage", "Give --role: one or more of submit, approve and read.")
    roles = [each for given in role or ["submit"] for each in given.split(",")]
    folder = (team := shared.load()).keys()
    changes.add_client(folder, name, roles, None if tenant is None else checked_tenant(tenant))
    if tenant is None:
        line = f"Added {name}. To act as it, set CALLBOARD_IDENTITY={name}."
    else:
        issue = shared.command("keys", "token", name)
        line = f"Added {name}, bound to {words.name(tenant)}. For its gateway token: {issue}"
        _warn_of_shared_folders(team.definition)
    _print_change(folder, name, shared, line)


def _warn_of_shared_folders(definition: Definition) -> None:
    for tool in definition.spec.tools:
        spec = definition.tool_spec(tool)
        for root in (spec.roots or ()) if spec.builtin == "write_file" else ():
            if for_task(root, "any") == root:
                cause = f"Every tenant's tasks share {root!r}, where the tool {tool!r} writes."
                cure = "To keep their files apart, put {{ task_id }} in that root."
                terminal.say((f"{cause} {cure}", "yellow"))


@keys.command
def rotate(name: str, /, *, grace: str = "5m", shared: Shared = DEFAULTS) -> None:
    """Give an identity a new key. What the old one signed stays valid.

    Parameters
    ----------
    grace
        How long the old key may still sign, while the new one reaches every process.
    """
    seconds, folder = seconds_in("--grace", grace), shared.load().keys()
    changes.rotate(folder, name, seconds)
    _print_change(folder, name, shared, f"{name} has a new key.")


@keys.command
def revoke(name: str, /, *, shared: Shared = DEFAULTS) -> None:
    """Refuse an identity's messages and tokens from now on. Old records still verify."""
    folder = shared.load().keys()
    changes.revoke(folder, name)
    _print_change(folder, name, shared, f"Revoked the keys and tokens of {name}.")


@keys.command
def token(name: str, /, *, shared: Shared = DEFAULTS) -> None:
    """Print a new bearer token for a client. Only its hash is kept."""
    issued = changes.issue_token(shared.load().keys(), name)
    if shared.json:
        terminal.out_json({"name": name, "token": issued})
    else:
        terminal.out_exact(issued)


@keys.command
def export(
    dir: Path,
    /,
    *,
    listen: str | None = None,
    store: Path | None = None,
    shared: Shared = DEFAULTS,
) -> None:
    """Write a folder of its own secrets for each identity, and nats-server's configuration.

    The folder `gateway` is for `serve`. It also holds the key of each client that has a token.

    Parameters
    ----------
    listen
        The server's HOST:PORT. By default the bus's, if that is on loopback, else 127.0.0.1:4222.
    store
        Where the server keeps its data. By default jetstream/, beside the roster.
    """
    from callboard._cli.up import loopback_endpoint
    from callboard._identities.export import SERVER_FILE, Export

    team = shared.load()
    bus = team.address
    listen = listen or str(loopback_endpoint(bus) or DEFAULT_LISTEN)
    store = store or team.definition.home / "jetstream"
    names = Export(team.definition, team.keys(), dir, bus, listen, store).write()
    if shared.json:
        folders = {name: str(dir / name) for name in names}
        terminal.out_json({"folders": folders, "nats_config": str(dir / SERVER_FILE)})
        return
    terminal.out(f"Wrote {words.count(len(names), 'folder')} in {dir}: {', '.join(names)}.")
    if is_nats(bus):
        terminal.out("Next (a server that already runs needs only SIGHUP):")
        terminal.out((f"  nats-server --config {shlex.quote(str(dir / SERVER_FILE))}", "cyan"))
        terminal.out((f"  {shared.command('keys', 'provision')}", "cyan"))
    else:
        terminal.out("The bus is SQLite, which has no permissions. For those, give a NATS --bus.")
    home = shlex.quote(str(dir / "router"))
    terminal.out((f"  CALLBOARD_HOME={home} {shared.command('actor', 'router')}", "cyan"))


@keys.command
def provision(*, shared: Shared = DEFAULTS) -> None:
    """Create the team's streams and consumers on NATS, which its actors may not do."""
    streams, consumers = run_loop(shared.load().provision())
    shared.emit(
        {"streams": streams}, f"{len(streams)} streams and {consumers} consumers are ready."
    )


def _print_change(folder: KeyFolder, name: str, shared: Shared, line: str) -> None:
    shared.emit(_described(name, folder.roster.identities[name]), line)
    if folder.key_file(ADMIN).exists():
        terminal.say(
            "Exported folders and NATS do not know of this yet. Export again, copy every folder "
            "to its process, and reload nats-server: ",
            (shared.command("keys", "export", "DIR"), "cyan"),
        )


def _described(name: str, identity: Identity) -> dict[str, object]:
    listed = [{"key": key.key, "state": key.state, "until": key.until} for key in identity.keys]
    about = {"name": name, "roles": identity.role_names, "tenant": identity.tenant}
    return {**about, "keys": listed, "tokens": len(identity.token_hashes)}


def _roles(identity: Identity) -> str:
    bound = "" if identity.tenant is None else f" for {words.name(identity.tenant)}"
    return ", ".join(identity.role_names) + bound


def _state(key: PublicKey) -> str:
    left = (key.until or 0) - time.time()
    signs = key.state == "retired" and left > 0
    return f"retired (may sign for {words.duration(left)})" if signs else key.state
