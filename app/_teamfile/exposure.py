"""The flows in `expose`: the mistakes in their entries, and the schemas of their outputs."""

from collections.abc import Iterator

from callboard._teamfile.flow_checks import check_known
from callboard._teamfile.problems import Finding
from callboard._teamfile.tree import flows_of
from callboard.actors.definition import Definition
from callboard.actors.schemas.standard import standard
from callboard.actors.tools.type_shape import TypeShape
from callboard.contracts.base import Json
from callboard.contracts.steps import BaseStepSpec

GET_TASK, CANCEL_TASK = "get_task", "cancel_task"
"""The tools that MCP clients get beside the flows."""


def check_exposure(definition: Definition) -> Iterator[Finding]:
    taken: dict[str, str] = {}
    for flow, spec in definition.spec.expose.items():
        yield from check_known(("expose", flow), "flow", flow, flows_of(definition.spec))
        if (first := taken.setdefault(name := spec.name or flow, flow)) != flow:
            cause = f"'{first}' and '{flow}' are both exposed as '{name}'. Give one another `name`."
            yield Finding(("expose", flow), cause)
        if name in (GET_TASK, CANCEL_TASK):
            cause = f"MCP clients get a tool '{name}' already. Give this flow another `name`."
            yield Finding(("expose", flow), cause)


def output_schema_of(definition: Definition, flow: str) -> dict[str, Json] | None:
    """Return a schema that every completed task of this flow meets, if its last step gives one."""
    return _of_step(definition, flows_of(definition.spec)[flow])


def _of_step(definition: Definition, step: BaseStepSpec) -> dict[str, Json] | None:
    if step.summarize:
        return None
    if name := step.first("agent"):
        return _of_agent(definition, name)
    if flow := step.first("flow"):
        return output_schema_of(definition, flow)
    if sequence := step.values("sequence"):
        return _of_step(definition, sequence[-1][1])
    if step.values("cases"):
        first, *others = (_of_step(definition, each) for _, each in step.values("cases", "else"))
        return first if all(each == first for each in others) else None
    join = step.first("join")
    return _of_agent(definition, join.merge) if join and join.merge else None


def _of_agent(definition: Definition, name: str) -> dict[str, Json] | None:
    agent = definition.spec.agents[name]
    if agent.output is None:
        is_alone = not (agent.handoffs or agent.fallback or agent.guard)
        return {"type": "string"} if is_alone and definition.model_of(name) else None
    shape = definition.shape(agent.output)
    # Such a type's JSON need not meet its schema, and a client would then refuse the result.
    return None if isinstance(shape, TypeShape) and shape.may_lose_parts else standard(shape.schema)
