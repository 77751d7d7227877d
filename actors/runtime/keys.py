"""Private keys and the roster, in a folder or in memory."""

import fcntl
import os
import secrets
import time
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import Self

import msgspec

from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import SYSTEM_ACTORS
from callboard.contracts.roster import CLIENT_ROLES, OPERATOR, Identity, PublicKey, Roster
from callboard.contracts.routing import AGENT
from callboard.contracts.signing import Signer
from callboard.contracts.values import suggestion

ROSTER_VERSION = 1
EXPORT_MARK = "exported"
"""The file that marks a folder as one identity's copy, in which no key is ever made."""


def founding_roles(agents: Iterable[str]) -> dict[str, tuple[str, ...]]:
    roles = {OPERATOR: CLIENT_ROLES} | {name: (name,) for name in SYSTEM_ACTORS}
    return {**roles, **dict.fromkeys(agents, (AGENT,))}


def is_revoked(identity: Identity) -> bool:
    return all(key.state == "revoked" for key in identity.keys)


class Keyring:
    """Keys that last as long as this object."""

    is_export = False

    def __init__(self, team: str, roster: Roster, signers: Mapping[str, Signer]) -> None:
        self.team = team
        self.roster = roster
        self._signers = dict(signers)

    @classmethod
    def for_tests(cls, team: str, roles: Mapping[str, tuple[str, ...]]) -> Self:
        """Derive keys from the names. They are not secret."""
        signers = {name: Signer(team, name, name.encode().ljust(32)[:32]) for name in roles}
        identities = {n: Identity(roles[n], (PublicKey(s.public_key),)) for n, s in signers.items()}
        return cls(team, Roster(ROSTER_VERSION, identities), signers)

    def signer(self, name: str) -> Signer:
        return self._signers[name]

    def has_key(self, name: str) -> bool:
        return name in self._signers

    def refresh(self, *, now: bool = False) -> bool:
        """Reload the roster, at most once a second unless `now`. Return whether it changed."""
        return False


class KeyFolder(Keyring):
    """`roster.json`, and `keys/NAME.key` for each identity that this machine may act as."""

    def __init__(self, team: str, folder: Path) -> None:
        super().__init__(team, Roster(ROSTER_VERSION, {}), {})
        self.folder = folder
        self._file = folder / "roster.json"
        self._stamp: tuple[int, int] | None = None
        self._checked = 0.0
        self._successors: dict[str, bytes] = {}
        self.is_export = os.path.exists(folder / EXPORT_MARK)
        self.refresh(now=True)

    def enrol(self, roles: Mapping[str, tuple[str, ...]]) -> None:
        """Create keys for any of these identities that the roster lacks."""
        if not roles.keys() <= self.roster.identities.keys():
            with self.editing() as identities:
                for name in roles.keys() - identities.keys():
                    identities[name] = Identity(roles[name], (self.new_key(name),))
        for name, wanted in roles.items():
            if name != OPERATOR and self.roster.roles(name) != wanted:
                raise CallboardError(
                    "name_taken",
                    f"The agent {name!r} has the name of a client in {self._file}, and would "
                    "sign as that client. Give the agent another name.",
                )

    @contextmanager
    def editing(self) -> Iterator[dict[str, Identity]]:
        """Yield the identities to change in place, under a file lock, and then save them."""
        if self.is_export:
            raise CallboardError(
                "bad_keys",
                f"{self.folder} is an exported copy, so no identity or agent can be added or "
                "changed in it. Do that where the keys were made, then run `callboard keys "
                "export` again.",
            )
        self._successors.clear()
        try:
            (self.folder / "keys").mkdir(0o700, parents=True, exist_ok=True)
            (self.folder / ".gitignore").write_text("*\n")
            with (self.folder / "keys" / ".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                self.refresh(now=True)
                identities = dict(self.roster.identities)
                yield identities
                roster = Roster(ROSTER_VERSION, dict(sorted(identities.items())))
                write_whole(self._file, roster_bytes(roster), 0o644)
                # Keys go after the roster, so that no process signs with a key that it lacks.
                for name, text in self._successors.items():
                    write_whole(self.key_file(name), text, 0o600)
        except OSError as error:
            raise CallboardError(
                "bad_keys",
                f"Cannot write keys in {self.folder} ({error.strerror}). "
                "Set CALLBOARD_HOME to a folder that can be written.",
            ) from None
        self.refresh(now=True)

    def new_key(self, name: str) -> PublicKey:
        """Create a key for the identity. Call this only inside `editing`."""
        seed = secrets.token_bytes(32)
        if name in self.roster.identities:
            self._successors[name] = b64encode(seed) + b"\n"
        else:
            write_whole(self.key_file(name), b64encode(seed) + b"\n", 0o600)
        return PublicKey(Signer(self.team, name, seed).public_key)

    def key_file(self, name: str) -> Path:
        return self.folder / "keys" / f"{name}.key"

    def has_key(self, name: str) -> bool:
        return self.key_file(name).exists()

    def signer(self, name: str) -> Signer:
        if name in self._signers:
            return self._signers[name]
        signer, key = self._load(name)
        if key is None and self.refresh(now=True):
            signer, key = self._load(name)
        if key is None or key.state == "revoked" or (key.until or inf) < time.time():
            raise CallboardError(
                "bad_keys",
                f"{self.key_file(name)} is not a valid key of {name!r} in {self._file}. "
                "It has been replaced or revoked, or the two files come from different places.",
            )
        if key.state == "active":  # A retired key is not cached: it may soon be replaced.
            self._signers[name] = signer
        return signer

    def _load(self, name: str) -> tuple[Signer, PublicKey | None]:
        identity = self.roster.identities.get(name)
        if identity is None:
            hint = suggestion(name, self.roster.identities)
            raise CallboardError("bad_keys", f"There is no identity {name!r}. {hint}")
        if is_revoked(identity):
            raise CallboardError(
                "revoked_key",
                f"{name!r} has been revoked. `callboard keys rotate {name}` gives it a new key.",
            )
        try:
            signer = Signer(self.team, name, b64decode(self.key_file(name).read_bytes()))
        except (OSError, ValueError) as error:
            raise CallboardError(
                "bad_keys",
                f"Cannot read the key of {name!r} from {self.key_file(name)} ({error}). "
                "Copy it from where the keys were made, or set CALLBOARD_HOME to that folder.",
            ) from None
        return signer, next((k for k in identity.keys if k.key == signer.public_key), None)

    def refresh(self, *, now: bool = False) -> bool:
        if not now and time.monotonic() - self._checked < 1:
            return False
        self._checked = time.monotonic()
        try:
            stat = self._file.stat()
            if self._stamp == (stamp := (stat.st_ino, stat.st_mtime_ns)):
                return False
            self.roster = msgspec.json.decode(self._file.read_bytes(), type=Roster)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except (OSError, msgspec.MsgspecError) as error:
            raise CallboardError(
                "bad_keys", f"Cannot read {self._file} ({error}). Restore it from a backup."
            ) from None
        self._stamp = stamp
        self._signers.clear()
        return True


def roster_bytes(roster: Roster) -> bytes:
    return msgspec.json.format(msgspec.json.encode(roster))


def write_whole(path: Path, data: bytes, mode: int) -> None:
    """Replace the file atomically, with its content synced to disk first."""
    draft = path.with_name(f"{path.name}.new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
