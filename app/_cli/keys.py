"""`keys` and its subcommands."""

import shlex
import time
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from callboard import _words as words
from callboard._cli import terminal
from callboard._cli.options import DEFAULTS, Shared
from callboard._hosting.deployment import run_loop
from callboard._identities import changes
from callboard._identities.credentials import ADMIN, with_credentials
from callboard.actors.runtime.keys import KeyFolder
from callboard.bus.address import is_nats
from callboard.contracts.errors import CallboardError
from callboard.contracts.roster import Identity, PublicKey
from callboard.contracts.routing import LANES
from callboard.contracts.spec import seconds_of

DEFAULT_LISTEN = "127.0.0.1:4222"

keys = App(name="keys", help="Manage identities, and write NATS permissions. Alone, it lists them.")


@keys.default
def identities(*, shared: Shared = DEFAULTS) -> None:
    """List the identities, with their roles and the states of their keys."""
    known = shared.load().keys().roster.identities
    if shared.json:
        terminal.out_json([_described(name, identity) for name, identity in known.items()])
        return
    width = max(map(len, ["NAME", *known]))
    terminal.out((f"{'NAME':<{width}}  {'ROLES':<21}  TOKENS  KEYS", "bold"))
    for name, identity in known.items():
        roles, states = ", ".join(identity.roles), ", ".join(map(_state, identity.keys))
        terminal.out(f"{name:<{width}}  {roles:<21}  {len(identity.token_hashes):>6}  {states}")


@keys.command
def add(
    name: str,
    /,
    *,
    role: Annotated[list[str], Parameter(consume_multiple=True)],
    shared: Shared = DEFAULTS,
) -> None:
    """Add a client: a person or a program. Actors get their keys on first use.

    Parameters
    ----------
    role
        One or more of submit, approve and read.
    """
    folder = shared.load().keys()
    changes.add_client(folder, name, [each for given in role for each in given.split(",")])
    _report(folder, name, shared, f"Added {name}. To act as it, set CALLBOARD_IDENTITY={name}.")


@keys.command
def rotate(name: str, /, *, grace: str = "5m", shared: Shared = DEFAULTS) -> None:
    """Give an identity a new key. What the old one signed stays valid.

    Parameters
    ----------
    grace
        How long the old key may still sign, while the new one reaches every process.
    """
    try:
        seconds = seconds_of(grace)
    except ValueError as error:
        raise CallboardError("usage", f"--grace: {error}.") from None
    folder = shared.load().keys()
    changes.rotate(folder, name, seconds)
    _report(folder, name, shared, f"{name} has a new key.")


@keys.command
def revoke(name: str, /, *, shared: Shared = DEFAULTS) -> None:
    """Refuse an identity's messages and tokens from now on. Old records still verify."""
    folder = shared.load().keys()
    changes.revoke(folder, name)
    _report(folder, name, shared, f"Revoked the keys and tokens of {name}.")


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
    from callboard._cli.local_nats import loopback_place
    from callboard._identities.export import SERVER_FILE, Export

    team = shared.load()
    bus = team.address
    listen = listen or str(loopback_place(bus) or DEFAULT_LISTEN)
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
    from callboard._identities.rights import every_subject
    from callboard.bus.nats import permissions

    team = shared.load()
    bus, folder = team.address, team.keys()
    if not is_nats(bus):
        raise CallboardError("bad_bus", "Only NATS is provisioned. Give a nats:// or tls:// --bus.")
    if folder.is_export:
        raise CallboardError(
            "forbidden", f"{folder.folder} is an exported copy. Run this where the keys were made."
        )
    env = with_credentials(team.definition.env, bus, folder)
    lanes = [(actor, lane) for actor in team.actors for lane in LANES]
    subjects = every_subject(team.actors)
    streams = run_loop(permissions.provision(bus, team.name, env, subjects, lanes))
    if shared.json:
        terminal.out_json({"streams": streams})
    else:
        terminal.out(f"{len(streams)} streams and {len(lanes)} consumers are ready.")


def _report(folder: KeyFolder, name: str, shared: Shared, line: str) -> None:
    if shared.json:
        terminal.out_json(_described(name, folder.roster.identities[name]))
    else:
        terminal.out(line)
    if folder.key_file(ADMIN).exists():
        terminal.say(
            "Exported folders and NATS do not know of this yet. Export again, copy every folder "
            "to its process, and reload nats-server: ",
            (shared.command("keys", "export", "DIR"), "cyan"),
        )


def _described(name: str, identity: Identity) -> dict[str, object]:
    listed = [{"key": key.key, "state": key.state, "until": key.until} for key in identity.keys]
    tokens = len(identity.token_hashes)
    return {"name": name, "roles": identity.roles, "keys": listed, "tokens": tokens}


def _state(key: PublicKey) -> str:
    left = (key.until or 0) - time.time()
    signs = key.state == "retired" and left > 0
    return f"retired (may sign for {words.duration(left)})" if signs else key.state
