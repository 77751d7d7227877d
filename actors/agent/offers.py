"""Opens an agent's tools, and makes the offers of them, of its delegates and of people."""

from msgspec.structs import replace

from callboard.actors.agent.resolved import QUESTION, READ_REF, TASK, ResolvedAgent
from callboard.actors.definition import Definition
from callboard.actors.models.prices import price_of
from callboard.actors.toolbox import Toolbox
from callboard.actors.tools.base import BoundTool
from callboard.actors.tools.python import bind_agent
from callboard.actors.tools.type_shape import TypeShape
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.events.assignment import Offer
from callboard.contracts.models import ToolOffer


async def resolve_agent(definition: Definition, name: str, toolbox: Toolbox) -> ResolvedAgent:
    agent = ResolvedAgent(name, definition)
    if agent.spec.python is not None:
        agent.function = bind_agent(definition.function(agent.spec.python))
    else:
        agent.price = price_of(agent.model_spec, definition.env)
    for source in agent.spec.tools:
        builtin = definition.tool_spec(source).builtin
        if builtin == "read_ref":
            agent.offers.append(replace(READ_REF, source=source))
        elif builtin == "ask_human":
            description = definition.tool_spec(source).description or "Asks a person, and waits."
            agent.offers.append(Offer(ToolOffer(source, description, QUESTION), source, "human"))
        else:
            for tool in await toolbox.open(source):
                agent.tools[tool.name] = tool
                agent.offers.append(_tool_offer(definition, source, tool))
    agent.offers += [_delegate_offer(definition, delegate) for delegate in agent.spec.delegates]
    _check_unique_names(agent)
    return agent


def _check_unique_names(agent: ResolvedAgent) -> None:
    """Raise on duplicate names. Renaming an MCP tool would bypass a `when` that tests `tool`."""
    sources = {READ_REF.tool.name: READ_REF.source}
    for offer in agent.offers:
        name = offer.tool.name
        if name in sources and offer.tool != READ_REF.tool:
            message = (
                f"'{agent.name}' would be offered two things called '{name}', from "
                f"'{sources[name]}' and from '{offer.source}'. Leave one out with `allow`, "
                "rename the other, or give them to different agents."
            )
            raise agent.definition.blame(
                CallboardError("name_clash", message), "agents", agent.name
            )
        sources[name] = offer.source


def _tool_offer(definition: Definition, source: str, tool: BoundTool) -> Offer:
    spec, effect = definition.tool_spec(source), definition.effect_of(source)
    return Offer(
        ToolOffer(tool.name, tool.description, tool.parameters.schema),
        source,
        effect=effect,
        needs_grant=effect != "read" or spec.approval is not None or spec.cache,
        cache=spec.cache,
        stale=spec.stale,
        untrusted=tool.untrusted,
        timeout_seconds=spec.timeout,
        retries=spec.retries or 0,
        poll_seconds=spec.poll or 0,
    )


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
        inner = {key: value for key, value in schema.items() if key != "$defs"}
        schema = {**TASK, "properties": {"task": inner}, "$defs": schema.get("$defs", {})}
    description = spec.description or f"Hands work to the agent {name}, and waits for its answer."
    return Offer(ToolOffer(name, description, schema), name, "delegate", bare_input=bare)
