"""Writes a folder for each identity with only its own secrets, and nats-server's configuration."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from callboard._identities.changes import is_client
from callboard._identities.credentials import ADMIN, NKEY, make_admin, nkey_seed, public_nkey
from callboard._identities.rights import rights_of
from callboard._identities.variables import as_dotenv, variables_of
from callboard.actors.definition import Definition
from callboard.actors.runtime.keys import (
    EXPORT_MARK,
    KeyFolder,
    is_revoked,
    roster_bytes,
    write_whole,
)
from callboard.bus.address import is_nats
from callboard.bus.nats.permissions import API_PREFIX, accounts
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import SYSTEM_ACTORS
from callboard.contracts.roster import CLIENT_ROLES, Identity

SERVER_FILE = "nats-server.conf"
USERS_FILE = "nats-users.conf"
GATEWAY = "gateway"
"""The client that `serve` connects as. It signs for each client whose token it has checked."""
_NOTICE = "Written by `callboard keys export`, which replaces any change made here.\n"


@dataclass(frozen=True)
class Export:
    definition: Definition
    keys: KeyFolder
    folder: Path
    bus: str
    listen: str
    store: Path

    def write(self) -> list[str]:
        """Returns the identities that have a folder. Writing again changes only what differs."""
        self._check_folder()
        with self.keys.editing() as identities:
            make_admin(self.keys)
            if GATEWAY not in identities:
                identities[GATEWAY] = Identity(CLIENT_ROLES, (self.keys.new_key(GATEWAY),))
            names = [
                name
                for name, identity in sorted(identities.items())
                if not is_revoked(identity) and (is_client(identity) or name in self._actors)
            ]
        for name in names:
            self.keys.signer(name)
        _make_folder(self.folder)
        _put(self.folder / USERS_FILE, self._users(names))
        _put(self.folder / SERVER_FILE, self._server())
        _put(self.folder / ".gitignore", "*\n")
        # Every roster before any key, so that nobody signs with a key that another lacks.
        for name in identities:
            if name in names or (self.folder / name / EXPORT_MARK).exists():
                self._write_roster(self.folder / name)
        for name in identities:
            if name in names:
                self._write_secrets(name)
            elif (self.folder / name / EXPORT_MARK).exists():
                self._withdraw_secrets(name)
        return names

    @property
    def _actors(self) -> list[str]:
        return [*SYSTEM_ACTORS, *self.definition.spec.agents]

    def _check_folder(self) -> None:
        folder, definition = self.folder.resolve(), self.definition
        if folder.exists() and not (folder / USERS_FILE).exists() and any(folder.iterdir()):
            raise CallboardError(
                "bad_folder",
                f"{self.folder} holds other files. Name a new folder, or an earlier export.",
            )
        for tool in definition.spec.tools:
            for root in definition.tool_spec(tool).roots or ():
                if folder.is_relative_to((definition.base / root).resolve()):
                    raise CallboardError(
                        "bad_folder",
                        f"{self.folder} is inside a root of the tool {tool!r}, so a model could "
                        "reach the keys. Name a folder outside it.",
                    )

    def _write_roster(self, home: Path) -> None:
        _make_folder(home)
        _put(home / EXPORT_MARK, _NOTICE)
        _put(home / "roster.json", roster_bytes(self.keys.roster).decode())

    def _write_secrets(self, name: str) -> None:
        env, home = self.definition.env, self.folder / name
        variables = variables_of(self.definition, name)
        variables[NKEY] = nkey_seed(self.keys.key_file(name))
        if self._is_gateway(name) and (jaeger := env.get("CALLBOARD_JAEGER_URL")):
            variables["CALLBOARD_JAEGER_URL"] = jaeger
        variables["CALLBOARD_NATS_API_PREFIX"] = API_PREFIX
        if name not in self._actors:
            variables["CALLBOARD_IDENTITY"] = name
        # A password in the address is someone else's way in.
        variables["CALLBOARD_BUS"] = (
            re.sub(r"//(?:(?!://).)*@", "//", self.bus) if is_nats(self.bus) else self.bus
        )
        self._write_keys(name, [name, *(self._token_holders if self._is_gateway(name) else ())])
        _put(home / ".env", f"# {_NOTICE}{as_dotenv(variables)}")

    def _is_gateway(self, name: str) -> bool:
        """An agent or a lesser client of that name is given no key but its own."""
        return name == GATEWAY and self.keys.roster.roles(name) == CLIENT_ROLES

    @property
    def _token_holders(self) -> list[str]:
        return [name for name, each in self.keys.roster.identities.items() if each.token_hashes]

    def _write_keys(self, name: str, owners: list[str]) -> None:
        folder, files = self.folder / name / "keys", [self.keys.key_file(each) for each in owners]
        _make_folder(folder)
        for file in files:
            _put(folder / file.name, file.read_text())
        for stale in set(folder.glob("*.key")) - {folder / file.name for file in files}:
            stale.unlink()

    def _withdraw_secrets(self, name: str) -> None:
        self._write_keys(name, [])
        # Emptied and not removed, or a process started here would read the team's own.
        _put(self.folder / name / ".env", f'# {_NOTICE}CALLBOARD_IDENTITY="{name}"\n')

    def _users(self, names: list[str]) -> str:
        team, roles = self.keys.team, self.keys.roster.roles
        users = {self._nkey(n): rights_of(team, n, roles(n), self._actors) for n in names}
        settings = accounts(team, self._nkey(ADMIN), users)
        return f"# {_NOTICE}accounts: {json.dumps(settings, indent=2)}\n"

    def _nkey(self, name: str) -> str:
        return public_nkey(nkey_seed(self.keys.key_file(name)))

    def _server(self) -> str:
        store = json.dumps(str(self.store.absolute()), ensure_ascii=False)
        return (
            f"# {_NOTICE}"
            f"listen: {json.dumps(self.listen)}\n"
            "# By default it syncs every two minutes, and a power cut loses acknowledged writes.\n"
            f"jetstream {{ store_dir: {store}, sync_interval: always }}\n"
            f"include ./{USERS_FILE}\n"
        )


def _make_folder(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)


def _put(path: Path, text: str) -> None:
    data = text.encode(errors="surrogateescape")
    if not path.exists() or path.read_bytes() != data:
        write_whole(path, data, 0o600)
