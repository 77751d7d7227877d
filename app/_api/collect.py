"""Turns the objects that declare a team into the data of a team file."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from types import FunctionType
from typing import Any

from callboard._api.declare import Agent, Budget, Join, Keys, Model, Step, Tool, ToolSettings
from callboard._api.sites import bad_team, call_of, caller, site_of
from callboard._teamfile.loading import TeamData
from callboard.actors.tools.wrappers import layers_of, marked_within, name_of
from callboard.contracts.errors import CallboardError
from callboard.contracts.sites import Site
from callboard.contracts.steps import CHILD_ROLES, KEY_ROLES, Role, Where

APPROVAL_MARK = "__callboard_approval__"
_TOOL_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")


def team_data(
    name: str,
    *,
    agents: Sequence[Agent] = (),
    flows: Mapping[str, Step] | None = None,
    models: Mapping[str, Model | Keys] | None = None,
    tools: Mapping[str, Callable[..., Any] | Keys]
    | Sequence[Callable[..., Any] | Tool]
    | None = None,
    budget: Budget | Keys | None = None,
    **settings: Any,
) -> TeamData:
    """Return the team as team-file data, including every agent, tool and model it refers to."""
    here = caller(call_of("Team", name))
    if models and not isinstance(models, Mapping):
        raise bad_team(here, '`models` maps names to models. Write models={"default": Model(...)}.')
    found = Collector(models={key: _keys(each) for key, each in (models or {}).items()})
    found.has_own_models = bool(models)
    if isinstance(tools, Mapping):
        tools = [
            Tool(k, **v) if isinstance(v, Mapping) else Tool(k, python=v) for k, v in tools.items()
        ]
    for declared in _listed(tools):
        found.tool(declared)
    for agent in _listed(agents):
        if not isinstance(agent, Agent):
            cure = " Write Agent(name, python=...)." * callable(agent)
            raise bad_team(here, f"`agents` takes Agent objects, and {agent!r} is not one.{cure}")
        found.agent(agent)
    if "screen" in settings:
        settings["screen"] = found.agent(settings["screen"])
    if not isinstance(flows, Mapping | None):
        raise bad_team(here, '`flows` maps names to steps. Write flows={"main": [...]}.')
    if (
        not flows
        and len(leads := [a for a in _listed(agents) if a.name != settings.get("screen")]) == 1
    ):
        flows = {"main": leads[0]}  # The other agents are those that this one refers to.
    steps = {key: found.step(each) for key, each in (flows or {}).items()}
    if found.unnamed:
        cause = f"{found.unnamed[0]} cannot be a tool's name."
        site = found.sites["tools", found.unnamed[0]]
        raise bad_team(site, f'{cause} Give the function one, with Tool("name", python=...).')
    parts = {"models": found.models, "tools": found.tools, "agents": found.agents, "flows": steps}
    for key, model in (models or {}).items():
        found.keep_site(model, "models", key)
    found.keep_site(budget, "budget")
    sites = dict.fromkeys([(), *((part,) for part in parts)], here) | found.sites
    for key, step in (flows or {}).items():
        in_flow = here._replace(call=f'{here.call}, flow "{key}"')
        sites.update(_step_sites(("flows", key), step, in_flow))
    return TeamData({"team": name, **parts, "budget": _keys(budget), **settings}, sites)


@dataclass
class Collector:
    """Replaces objects with their names, and collects their settings. `define` validates them."""

    models: dict[str, Any] = field(default_factory=dict)
    tools: dict[str, Any] = field(default_factory=dict)
    agents: dict[str, Any] = field(default_factory=dict)
    has_own_models: bool = True
    unnamed: list[str] = field(default_factory=list)
    """The functions whose names cannot name a tool."""
    _seen: dict[str, Agent] = field(default_factory=dict)
    sites: dict[Where, Site] = field(default_factory=dict)

    def keep_site(self, declared: object, *where: object) -> None:
        """Keep the line that first declared what these keys hold."""
        if site := site_of(declared):
            self.sites.setdefault(where, site)

    def _keep_named(self, declared: "Agent | Tool", section: str, site: Site | None) -> Site:
        site = site or site_of(declared) or caller(type(declared).__name__)
        if not isinstance(declared.name, str):
            kind = type(declared).__name__
            cure = f" Write {kind}(name, python=...)." * callable(declared.name)
            given = type(declared.name).__name__
            raise bad_team(site, f"{kind} takes a str as its name, not {given}.{cure}")
        self.sites.setdefault((section, declared.name), site)
        return site

    def _clash(self, site: Site, section: str, name: str, cure: str) -> CallboardError:
        first = self.sites[section, name]
        cause = f"Two different {section} are called '{name}': this, and {first.path}:{first.line}."
        return bad_team(site, f"{cause} {cure}")

    def agent(self, agent: Any) -> Any:
        if not isinstance(agent, Agent):
            return agent
        site = self._keep_named(agent, "agents", None)
        self.keep_site(agent.budget, "agents", agent.name, "budget")
        if self._seen.setdefault(agent.name, agent) is not agent:
            raise self._clash(site, "agents", agent.name, "Rename one.")
        if agent.name not in self.agents:
            keys = self.agents[agent.name] = _keys(agent)
            del keys["name"]
            keys.update(
                model=self._model(agent.model),
                tools=[self.tool(each) for each in _listed(agent.tools)],
                delegates=self._agents(agent.delegates),
                handoffs=self._agents(agent.handoffs),
                must_use=[self._name(each) for each in _listed(agent.must_use)],
                fallback=self._agents(agent.fallback),
                budget=_keys(agent.budget),
            )
            if isinstance(agent.model, str) and not self.has_own_models:
                self.sites["models", keys["model"]] = site
        return agent.name

    def _agents(self, agents: Any) -> list[Any]:
        return [self.agent(each) for each in _listed(agents)]

    def _name(self, given: Any) -> Any:
        """Return the name of a tool or agent, without adding it to the team."""
        if isinstance(given, Agent | Tool):
            return given.name
        names = (name for name, keys in self.tools.items() if keys.get("python") == given)
        return next(names, tool_name_of(given)) if callable(given) else given

    def _model(self, model: Any) -> Any:
        if isinstance(model, str) and not self.has_own_models:
            model = Model(model)
        if not isinstance(model, Model):
            return model
        keys = _keys(model)
        words = re.findall(r"[a-z0-9]+", str(model.name or model.local).rpartition("/")[2].lower())
        stem = name = re.sub(r"^(?![a-z])", "model_", "_".join(words))[:56]
        count = 1
        while self.models.get(name, keys) != keys or name == "default":
            count += 1
            name = f"{stem}_{count}"
        name = next((known for known, each in self.models.items() if each == keys), name)
        self.models[name] = keys
        self.keep_site(model, "models", name)
        return name

    def tool(self, given: Any) -> Any:
        written = _function_site(given) if callable(given) else None
        if callable(given):
            if self.tools.get(name := tool_name_of(given), {}).get("python") == given:
                return name
            if not _TOOL_NAME.fullmatch(name):
                self.unnamed.append(name)
            given = Tool(name, python=given)
        if not isinstance(given, Tool):
            return given
        keys = self.tool_keys(given._settings)  # noqa: SLF001
        site = self._keep_named(given, "tools", written)
        if self.tools.setdefault(given.name, keys) != keys:
            cure = "Give one another name, with Tool(name, python=...) or Tool(name, builtin=...)."
            raise self._clash(site, "tools", given.name, cure)
        for key in ToolSettings.__optional_keys__.difference(keys):
            self.keep_site(keys.get("python"), "tools", given.name, key)  # It comes from `@tool`.
        if "approval" not in keys:
            marks = (
                getattr(each, APPROVAL_MARK, None) for each in marked_within(keys.get("python"))
            )
            self._approval(next(filter(None, marks), None))
        return given.name

    def tool_keys(self, settings: Keys) -> dict[str, Any]:
        keys = {key: value for key, value in settings.items() if value is not None}
        return keys | ({"approval": self._approval(keys["approval"])} if "approval" in keys else {})

    def _approval(self, approval: Any) -> Any:
        if isinstance(approval, Mapping):
            return {k: self._agents(v) if k == "by" else v for k, v in approval.items()}
        return approval if isinstance(approval, bool) else self._agents(approval)

    def step(self, step: Any) -> Any:
        if isinstance(step, list | tuple):
            return [self.step(each) for each in step]
        if isinstance(step, Mapping):
            return {key: self._part(KEY_ROLES.get(key), value) for key, value in step.items()}
        return self.agent(step)

    def _part(self, role: Role | None, value: Any) -> Any:
        if role == "cases" and isinstance(value, Mapping):
            return {case: self.step(each) for case, each in value.items()}
        if role in (*CHILD_ROLES, "agent", "peers"):
            return self.step(value)
        if role == "join" and isinstance(value, Join | Mapping):
            return {name: self.agent(each) for name, each in _keys(value).items()}
        return value


def _step_sites(where: Where, step: Any, outer: Site) -> Iterator[tuple[Where, Site]]:
    """Yield the line of each step and join. A name, an Agent, a list or a dict has its parent's."""
    site = outer if isinstance(step, Agent) else site_of(step) or outer
    yield where, site
    if isinstance(step, list | tuple):
        for n, each in enumerate(step):
            yield from _step_sites((*where, n), each, site)
    for key, value in step.items() if isinstance(step, Mapping) else ():
        is_case = where[-1] == "cases" and len(where) > 2
        if is_case or KEY_ROLES.get(key) in (*CHILD_ROLES, "join"):
            yield from _step_sites((*where, key), value, site)


def _keys(given: Any) -> Any:
    if not isinstance(given, Agent | Budget | Join | Model):
        return given
    return {f.name: value for f in fields(given) if (value := getattr(given, f.name)) is not None}


def _listed(given: Any) -> list[Any]:
    if isinstance(given, Sequence) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]


def tool_name_of(function: Callable[..., Any]) -> str:
    """Return the function's name in snake case. One that cannot name a tool stays as it is."""
    name = name_of(function)
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[-. ]", "_", name)
    snake = words.lower().lstrip("_")
    return snake if _TOOL_NAME.fullmatch(snake) else name


def _function_site(function: Callable[..., Any]) -> Site | None:
    """Return the line of a function's `@tool`, or else of its `def` if that is not a library's."""
    layers = layers_of(function)
    if marked := next(filter(None, map(site_of, layers)), None):
        return marked
    if type(layers[-1]) is not FunctionType:
        return None
    code = layers[-1].__code__
    if code.co_filename.startswith((sys.prefix, sys.base_prefix, "<")):
        return None
    return Site(code.co_filename, code.co_firstlineno, f"{code.co_name}()")
