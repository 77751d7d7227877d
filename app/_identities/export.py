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

SERVER_FILE = "nats-server.conf"
USERS_FILE = "nats-users.conf"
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
        key, home = self.keys.key_file(name), self.folder / name
        variables = variables_of(self.definition, name) | {NKEY: nkey_seed(key)}
        variables["CALLBOARD_NATS_API_PREFIX"] = API_PREFIX
        if name not in self._actors:
            variables["CALLBOARD_IDENTITY"] = name
        # A password in the address is someone else's way in.
        variables["CALLBOARD_BUS"] = (
            re.sub(r"//(?:(?!://).)*@", "//", self.bus) if is_nats(self.bus) else self.bus
        )
        _make_folder(home / "keys")
        _put(home / "keys" / key.name, key.read_text())
        _put(home / ".env", f"# {_NOTICE}{as_dotenv(variables)}")

    def _withdraw_secrets(self, name: str) -> None:
        (self.folder / name / "keys" / self.keys.key_file(name).name).unlink(missing_ok=True)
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
