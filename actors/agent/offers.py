"""Opens an agent's tools, and makes the offers of them, of its delegates and of people."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from callboard.actors.agent.remote_state import ASK
from callboard.actors.agent.resolved import QUESTION, READ_REF, TASK, ResolvedAgent
from callboard.actors.definition import Definition
from callboard.actors.schemas.standard import DEFS, standard, walk
from callboard.actors.toolbox import Toolbox
from callboard.actors.tools.a2a.kind import TERMS
from callboard.actors.tools.base import LEFT_OUT, BoundTool, note_on
from callboard.actors.tools.python import bind_agent
from callboard.actors.tools.type_shape import TypeShape
from callboard.contracts.base import Json
from callboard.contracts.conversation import transfer_tool
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.events.assignment import Offer
from callboard.contracts.models import ToolOffer


async def resolve_agent(definition: Definition, name: str, toolbox: Toolbox) -> ResolvedAgent:
    agent = ResolvedAgent(name, definition, toolbox)
    if agent.spec.a2a is not None:
        return await _as_remote(agent)
    if agent.spec.python is not None:
        agent.function = bind_agent(definition.function(agent.spec.python))
    if definition.needed_model_of(name):
        _ = agent.price  # Looking it up is slow, so it is done before the first task.
    opened: dict[str, list[BoundTool]] = {}

    def on_listing(source: str, tools: list[BoundTool]) -> None:
        opened[source] = tools
        _offer_all(agent, opened)

    for source in agent.spec.tools:
        if definition.tool_spec(source).builtin not in ("read_ref", "ask_human"):
            await toolbox.open(source)
            opened[source] = []
    # Nothing waits from here on, so no listing can change unheard.
    for source in opened:
        opened[source] = toolbox.watch(source, partial(on_listing, source))
    _offer_all(agent, opened)
    return agent


async def _as_remote(agent: ResolvedAgent) -> ResolvedAgent:
    [source] = agent.definition.tools_of(agent.name)
    tools = await agent.toolbox.open(source)
    agent.tools, agent.function = {tool.name: tool for tool in tools}, bind_agent(_unchanged)
    agent.offers = [
        Offer(
            ToolOffer(tool.name, tool.description, tool.parameters.schema),
            source,
            effect=terms.effect,
            needs_grant=terms.effect == "once",
            untrusted=tool.untrusted,
            timeout_seconds=terms.timeout_seconds,
            retries=agent.spec.retries,
        )
        for tool, terms in zip(tools, TERMS.values(), strict=True)
    ]
    agent.offers.append(Offer(ToolOffer(f"{agent.name}.{ASK}", "", QUESTION), source, "human"))
    return agent


async def _unchanged(output: Any) -> Any:
    return output


def _offer_all(agent: ResolvedAgent, opened: dict[str, list[BoundTool]]) -> None:
    """Set the agent's offers and tools. An optional server's tool gives way to one of its name."""
    definition = agent.definition
    offers = [o for source in agent.spec.tools for o in _offers_of(definition, source, opened)]
    offers += [_delegate_offer(definition, delegate) for delegate in agent.spec.delegates]
    offers += [_handoff_offer(definition, other) for other in agent.spec.handoffs]
    sources, clashes = {READ_REF.tool.name: READ_REF.source}, list[tuple[Offer, Failure]]()
    for offer in sorted(offers, key=agent.is_optional):
        name = offer.tool.name
        if name not in sources or offer.tool == READ_REF.tool:
            sources[name] = offer.source
            continue
        # Renaming one would bypass a `when` that tests `tool`.
        message = (
            f"'{agent.name}' would be offered two things called '{name}', from "
            f"'{sources[name]}' and from '{offer.source}'. Give a server a `prefix`, leave one "
            "out with `allow`, or give them to different agents."
        )
        if not agent.is_optional(offer):
            raise definition.blame(CallboardError("name_clash", message), "agents", agent.name)
        clashes.append((offer, note_on(offer.source, LEFT_OUT, f"'{name}' is left out. {message}")))
    agent.clashes = [note for _, note in clashes]
    agent.offers = [each for each in offers if not any(each is offer for offer, _ in clashes)]
    agent.tools = {
        tool.name: tool
        for source, tools in opened.items()
        for tool in tools
        if sources[tool.name] == source
    }


def _offers_of(
    definition: Definition, source: str, opened: dict[str, list[BoundTool]]
) -> list[Offer]:
    spec = definition.tool_spec(source)
    if spec.builtin == "read_ref":
        return [replace(READ_REF, source=source, untrusted=spec.untrusted)]
    if spec.builtin == "ask_human":
        asking = ToolOffer(source, spec.description or "Asks a person, and waits.", QUESTION)
        return [Offer(asking, source, "human", untrusted=spec.untrusted)]
    return [_tool_offer(definition, source, tool) for tool in opened[source]]


def _tool_offer(definition: Definition, source: str, tool: BoundTool) -> Offer:
    spec, effect = definition.tool_spec(source), definition.effect_of(source)
    return Offer(
        ToolOffer(tool.name, tool.description, tool.parameters.schema),
        source,
        effect=effect,
        needs_grant=effect != "read" or spec.approval is not None or spec.cache,
        cache=spec.cache,
        stale=spec.stale,
        untrusted=tool.untrusted or spec.untrusted,
        timeout_seconds=spec.timeout,
        retries=spec.retries or 0,
        poll_seconds=spec.poll or 0,
    )


def _handoff_offer(definition: Definition, name: str) -> Offer:
    about = f"Hands the conversation to {name}, who answers in your place."
    description = f"{about} {definition.spec.agents[name].description}".strip()
    note = {"type": "string", "description": "Anything to pass on. They see the conversation."}
    parameters = {"type": "object", "properties": {"note": note}}
    return Offer(ToolOffer(transfer_tool(name), description, parameters), name, "handoff")


def _is_object(schema: dict[str, Json], *, is_type: bool) -> bool:
    """A JSON Schema with no `type` counts as one. A Python type's has none if it is a union."""
    if is_type and "$ref" in schema:  # A recursive type.
        schema = schema["$defs"][schema["$ref"].rpartition("/")[2]]
    return bool(schema.get("type", None if is_type else "object") == "object")


def _delegate_offer(definition: Definition, name: str) -> Offer:
    spec = definition.spec.agents[name]
    shape = None if spec.accepts is None else definition.shape(spec.accepts)
    schema = shape.schema if shape else None
    bare = schema is None or not _is_object(schema, is_type=isinstance(shape, TypeShape))
    if schema is None:
        schema = TASK
    elif bare:
        # A tool's arguments must be an object.
        if any(not part.get("$ref", DEFS).startswith(DEFS) for part in walk(schema)):
            schema = standard(schema)  # Such a reference would lead elsewhere once it is moved.
        inner = {key: value for key, value in schema.items() if key != "$defs"}
        schema = {**TASK, "properties": {"task": inner}, "$defs": schema.get("$defs", {})}
    description = spec.description or f"Hands work to the agent {name}, and waits for its answer."
    return Offer(ToolOffer(name, description, schema), name, "delegate", bare_input=bare)
