"""Writes a folder for each identity with only its own secrets, and nats-server's configuration.

Every process loads the whole team file. Where the file needs a variable that is another agent's
secret, the process gets a placeholder.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from callboard._identities.changes import is_client
from callboard._identities.credentials import ADMIN, NKEY, make_admin, nkey_seed, public_nkey
from callboard._identities.rights import rights_of
from callboard._teamfile.document import read_text, variables_in
from callboard.actors.definition import Definition
from callboard.actors.models.address import Address, address_of
from callboard.actors.models.protocols import ADAPTERS, adapter_of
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
from callboard.contracts.messages import ROUTER, SYSTEM_ACTORS, WATCHDOG
from callboard.contracts.roster import CLIENT_ROLES, Identity
from callboard.observability.settings import exporter_names

SERVER_FILE = "nats-server.conf"
USERS_FILE = "nats-users.conf"
GATEWAY = "gateway"
"""The client that `serve` connects as. It signs for each client whose token it has checked."""
_NOTICE = "Written by `callboard keys export`, which replaces any change made here.\n"
WITHHELD = "withheld"
_EMBEDDINGS = ADAPTERS["chat"].provider
_SAMPLING = ("OTEL_TRACES_SAMPLER", "OTEL_TRACES_SAMPLER_ARG")
_PRIVATE_KEYS = {
    "models": ("base_url", "options", "headers"),
    "tools": ("url", "mcp", "env", "headers", "embeddings"),
    "agents": ("a2a", "headers"),
}
_WEBHOOK = ("webhook", "url")
_FOR_EVERYONE = ("CALLBOARD_NATS_CA",)


@dataclass(frozen=True)
class Export:
    definition: Definition
    keys: KeyFolder
    folder: Path
    bus: str
    listen: str
    store: Path

    def write(self) -> list[str]:
        """Write the export, and return the identities that have a folder.

        Unchanged files are kept.
        """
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
        # Write every roster before any key, so that nobody signs with a key that others lack.
        for name in identities:
            if name in names or (self.folder / name / EXPORT_MARK).exists():
                self._write_roster(name)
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

    def _write_roster(self, name: str) -> None:
        home, roster = self.folder / name, self.keys.roster
        if (tenant := roster.tenant(name)) is not None:
            roster = roster.known_to(tenant)
        _make_folder(home)
        _put(home / EXPORT_MARK, _NOTICE)
        _put(home / "roster.json", roster_bytes(roster).decode())

    def _write_secrets(self, name: str) -> None:
        env, home = self.definition.env, self.folder / name
        variables = variables_of(self.definition, name)
        variables[NKEY] = nkey_seed(self.keys.key_file(name))
        if self._is_gateway(name) and (jaeger := env.get("CALLBOARD_JAEGER_URL")):
            variables["CALLBOARD_JAEGER_URL"] = jaeger
        variables["CALLBOARD_NATS_API_PREFIX"] = API_PREFIX
        if name not in self._actors:
            variables["CALLBOARD_IDENTITY"] = name
        # Strip any password from the address: it belongs to another user.
        variables["CALLBOARD_BUS"] = (
            re.sub(r"//(?:(?!://).)*@", "//", self.bus) if is_nats(self.bus) else self.bus
        )
        self._write_keys(name, [name, *(self._token_holders if self._is_gateway(name) else ())])
        _put(home / ".env", f"# {_NOTICE}{as_dotenv(variables)}")

    def _is_gateway(self, name: str) -> bool:
        """Only a client with this name and every role is the gateway, and gets others' keys."""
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
        # Empty the file. If it were removed, a process started here would read the team's `.env`.
        _put(self.folder / name / ".env", f'# {_NOTICE}CALLBOARD_IDENTITY="{name}"\n')

    def _users(self, names: list[str]) -> str:
        team, known = self.keys.team, self.keys.roster.identities
        users = {self._nkey(n): rights_of(team, n, known[n], self._actors) for n in names}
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


@dataclass(frozen=True)
class _Use:
    variable: str
    owner: tuple[str, str] | None
    """The entry whose users may see it, such as ("models", "default"). None for everyone."""
    placeholder: str = WITHHELD


def variables_of(definition: Definition, name: str) -> dict[str, str]:
    env, owned = definition.env, _entries_of(definition, name)
    uses = [use for use in _uses(definition) if use.variable in env]
    given = {use.variable: use.placeholder for use in uses}
    own = {use.variable for use in uses if use.owner is None or use.owner in owned}
    own |= {*_FOR_EVERYONE, *(v for entry in owned for v in _key_variables(definition, entry))}
    if name == WATCHDOG:
        own |= {variable for variable in env if variable.startswith("OTEL_")}
    if name in definition.spec.agents:
        own.update(_SAMPLING)  # The spans that tools start are sampled with their task's.
    if name == ROUTER and (exporters := exporter_names(env)):
        # The router only requests exports, so it needs no other OTEL_* variable.
        given["OTEL_TRACES_EXPORTER"] = ",".join(exporters)
    return given | {variable: env[variable] for variable in own if variable in env}


def as_dotenv(variables: Mapping[str, str]) -> str:
    return "".join(f'{name}="{_escaped(variables[name])}"\n' for name in sorted(variables))


def _escaped(value: str) -> str:
    value = re.sub(r'[\\"]', r"\\\g<0>", value).replace("\n", r"\n").replace("\r", r"\r")
    # The format cannot escape `${`, so the `$` is written as the default of a nameless variable.
    return value.replace("${", "${:-$}{")


def _entries_of(definition: Definition, name: str) -> set[tuple[str, str]]:
    if name == WATCHDOG and definition.spec.webhook:
        return {_WEBHOOK}
    if name not in definition.spec.agents:
        return set()
    model = definition.needed_model_of(name)
    tools = {("tools", tool) for tool in definition.spec.agents[name].tools}
    return {("agents", name), *tools} | ({("models", model)} if model else set())


def _key_variables(definition: Definition, entry: tuple[str, str]) -> list[str]:
    kind, name = entry
    if entry == _WEBHOOK and definition.spec.webhook:
        return [definition.spec.webhook.secret_env]
    if kind == "agents":
        return []
    if kind == "tools":
        tool = definition.tool_spec(name)
        search = "BRAVE_API_KEY" if tool.provider == "brave" else None
        named = [
            tool.api_key_env or search,
            tool.embeddings.api_key_env if tool.embeddings else None,
        ]
        if tool.embeddings and tool.embeddings.name and not tool.embeddings.base_url:
            named += [_EMBEDDINGS.base_url_env, tool.embeddings.api_key_env or _EMBEDDINGS.key_env]
    elif (model := definition.spec.models[name]).local:
        named = []
    else:
        implied = [] if model.base_url else [*adapter_of(model).provider.header_envs.values()]
        named = [address_of(model, definition.env).key_env, *implied]
    return [variable for variable in named if variable]


def _uses(definition: Definition) -> Iterator[_Use]:
    env = definition.env
    for name, model in definition.spec.models.items():
        if not (model.local or model.base_url):
            variable = adapter_of(model).provider.base_url_env
            yield _Use(variable, ("models", name), _endpoint(env.get(variable, "")))
    for where, text in _texts(_as_written(definition), ()):
        for variable in variables_in(text):
            if where == ("bus",):
                yield _Use(variable, ("bus", ""))
            elif where == _WEBHOOK:
                yield _Use(variable, _WEBHOOK, _blanked(env.get(variable, "")))
            elif len(where) < 3 or where[2] not in _PRIVATE_KEYS.get(where[0], ()):
                yield _Use(variable, None)
            elif where[2] == "base_url":
                yield _Use(variable, (where[0], where[1]), _endpoint(env.get(variable, "")))
            else:
                yield _Use(variable, (where[0], where[1]), _blanked(env.get(variable, "")))


def _blanked(value: str) -> str:
    """Return a placeholder. That of a URL is a URL, since every process validates the team file."""
    scheme = re.match(r"[A-Za-z][\w+]*://", value)
    return f"{scheme[0]}{WITHHELD}.invalid" if scheme else value and WITHHELD


def _endpoint(value: str) -> str:
    """Return the endpoint without credentials. The router needs it to look up the model's price."""
    return Address(value).shown if "://" in value or not value else WITHHELD


def _as_written(definition: Definition) -> object:
    from ruamel.yaml import YAML

    # A team written in Python expands no variables.
    return definition.file and YAML(typ="safe", pure=True).load(read_text(definition.file))


def _texts(value: object, where: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(value, str):
        yield where, value
    elif isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(each, (*where, str(key)))
