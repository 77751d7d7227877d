"""Which of the team's variables each identity is given.

Every process loads the whole team file. So where that file needs a variable which is another
agent's secret, the process gets a stand-in.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from callboard._teamfile.source import read_text, variables_in
from callboard.actors.definition import Definition
from callboard.actors.models.address import Address, address_of
from callboard.contracts.messages import ROUTER, WATCHDOG
from callboard.observability.settings import exporter_names

WITHHELD = "withheld"
_BASE_URL = "OPENAI_BASE_URL"
_PRIVATE_KEYS = {
    "models": ("base_url", "options"),
    "tools": ("url", "mcp", "env", "headers", "embeddings"),
}
_WEBHOOK = ("webhook", "url")
_FOR_EVERYONE = ("CALLBOARD_NATS_CA",)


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
    if name == ROUTER and (exporters := exporter_names(env)):
        given["OTEL_TRACES_EXPORTER"] = ",".join(exporters)  # It only asks for exports.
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
    model = definition.model_of(name)
    tools = {("tools", tool) for tool in definition.spec.agents[name].tools}
    return tools | ({("models", model)} if model else set())


def _key_variables(definition: Definition, entry: tuple[str, str]) -> list[str]:
    kind, name = entry
    if entry == _WEBHOOK and definition.spec.webhook:
        return [definition.spec.webhook.secret_env]
    if kind == "tools":
        tool = definition.tool_spec(name)
        search = "BRAVE_API_KEY" if tool.provider == "brave" else None
        named = [
            tool.api_key_env or search,
            tool.embeddings.api_key_env if tool.embeddings else None,
        ]
        if tool.embeddings and tool.embeddings.name and not tool.embeddings.base_url:
            named += [_BASE_URL, tool.embeddings.api_key_env or "OPENAI_API_KEY"]
    elif (model := definition.spec.models[name]).local:
        named = []
    else:
        implied = [] if model.base_url else ["OPENAI_ORG_ID", "OPENAI_PROJECT_ID"]
        named = [address_of(model, definition.env).key_env, *implied]
    return [variable for variable in named if variable]


def _uses(definition: Definition) -> Iterator[_Use]:
    env = definition.env
    for name, model in definition.spec.models.items():
        if not (model.local or model.base_url):
            yield _Use(_BASE_URL, ("models", name), _endpoint(env.get(_BASE_URL, "")))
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
    """A URL stays one, because the team file's checks run in every process."""
    scheme = re.match(r"[A-Za-z][\w+]*://", value)
    return f"{scheme[0]}{WITHHELD}.invalid" if scheme else value and WITHHELD


def _endpoint(value: str) -> str:
    """A model's price depends on its endpoint, and the router needs every price."""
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
