"""Works out which agents can use which tools, and who approves, for `check --permissions`."""

import re
import shlex

from callboard.actors.definition import Definition
from callboard.actors.secrets import HIDDEN, Secrets, server_credentials
from callboard.contracts.base import Frozen
from callboard.contracts.plan import HUMAN, ToolEffect
from callboard.contracts.remote import SOURCE_SUFFIX
from callboard.contracts.team import AgentSpec, ToolSpec


class Approval(Frozen, frozen=True, omit_defaults=False):
    by: list[str]
    when: str | None


class ToolRights(Frozen, frozen=True, omit_defaults=False):
    kind: str
    """`python`, `mcp`, `a2a`, or the built-in's name."""
    effect: ToolEffect
    resources: dict[str, list[str]]
    approval: Approval | None


class AgentRights(Frozen, frozen=True, omit_defaults=False):
    tools: list[str]
    delegates: list[str]
    fallback: list[str]
    through_delegates: dict[str, tuple[str, ...]]
    """The tools that it reaches only by delegating or handing off, each with the shortest chain."""
    approves: list[str]
    handoffs: list[str]


class Permissions(Frozen, frozen=True, omit_defaults=False):
    agents: dict[str, AgentRights]
    tools: dict[str, ToolRights]


def permissions(definition: Definition) -> Permissions:
    spec = definition.spec
    names = dict.fromkeys(
        [*spec.tools, *(t for agent in spec.agents for t in definition.tools_of(agent))]
    )
    tools = {name: _tool(definition, name) for name in names}
    return Permissions({name: _agent(definition, name, tools) for name in spec.agents}, tools)


def _agent(definition: Definition, name: str, tools: dict[str, ToolRights]) -> AgentRights:
    agents, reached = definition.spec.agents, dict[str, tuple[str, ...]]()
    agent = agents[name]
    for helper, way in definition.helpers_of(name).items():
        for tool in definition.tools_of(helper):
            if tool not in agent.tools:
                reached.setdefault(tool, way)
    approves = [tool for tool, each in tools.items() if each.approval and name in each.approval.by]
    return AgentRights(
        definition.tools_of(name),
        agent.delegates,
        agent.fallback,
        reached,
        approves,
        agent.handoffs,
    )


def _tool(definition: Definition, name: str) -> ToolRights:
    if name.endswith(SOURCE_SUFFIX):
        return _remote(definition.spec.agents[name.removesuffix(SOURCE_SUFFIX)])
    spec = definition.tool_spec(name)
    kind = spec.builtin or ("python" if spec.mcp is None else "mcp")
    approval = Approval(spec.approval.by, spec.approval.when) if spec.approval else None
    return ToolRights(kind, definition.effect_of(name), _resources(spec), approval)


def _remote(agent: AgentSpec) -> ToolRights:
    found = {"server": [_origin(agent.a2a or "")], "headers": list(agent.headers)}
    found |= {"skill": [agent.skill] if agent.skill else [], "results": ["untrusted"]}
    return ToolRights("a2a", "once", {key: each for key, each in found.items() if each}, None)


def _origin(url: str) -> str:
    """Hosted servers put keys in the path too."""
    return "/".join(_without_secrets(url).split("/")[:3])


def _resources(spec: ToolSpec) -> dict[str, list[str]]:
    address = "server" if spec.builtin == "web_search" else "database"
    found = {
        "function": _name_of(spec.python),
        "undo": _name_of(spec.undo),
        "roots": spec.roots,
        "hosts": spec.hosts,
        "provider": spec.provider,
        "collection": spec.collection,
        "notes": spec.notes,
        address: spec.url and _without_secrets(spec.url),
        "embeddings": spec.embeddings and _without_secrets(spec.embeddings.base_url or ""),
        "results": "untrusted" if spec.untrusted else None,
        "asks": HUMAN if spec.builtin == "ask_human" else None,
    }
    if spec.mcp is not None:
        found |= {"server": _server(spec), "allow": spec.allow or "*", "prefix": spec.prefix}
        found |= {"env": list(spec.env or ()), "headers": list(spec.headers or ())}
    return {key: [each] if isinstance(each, str) else each for key, each in found.items() if each}


def _name_of(function: object) -> str | None:
    name = getattr(function, "__qualname__", function)
    return name if name is None or isinstance(name, str) else "a callable"


def _server(spec: ToolSpec) -> str:
    if isinstance(spec.mcp, str):
        return _origin(spec.mcp)
    words = Secrets(server_credentials(spec)).hide(spec.mcp)
    return shlex.join(_without_secrets(word) if "://" in word else word for word in words)


def _without_secrets(url: str) -> str:
    """Mask a URL's credentials by hand: a bare `/`, `?` or `@` in a password misleads a parser."""
    scheme, mark, rest = url.partition("://")
    if not mark:
        return HIDDEN if "=" in url else url
    login, at, place = rest.rpartition("@")
    if "?" in login and "=" in login:
        return f"{scheme}://{HIDDEN}"
    user = f"{login.partition(':')[0]}:{HIDDEN}" if ":" in login else login
    if scheme.lower().startswith("http") and at:
        user = HIDDEN
    return f"{scheme}://{user}{at}{re.split(r'[?#;]', place)[0]}"
