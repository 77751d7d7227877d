"""Finds the mistakes in a team's flows: names, scopes, joins and cycles."""

from collections.abc import Callable, Collection, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from callboard._teamfile import tree
from callboard._teamfile.plans import summariser_of
from callboard._teamfile.problems import Finding
from callboard._teamfile.tree import Where
from callboard.actors.definition import Definition
from callboard.actors.expressions import free_names, template_names
from callboard.contracts import team as t
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import SYSTEM_ACTORS
from callboard.contracts.plan import HUMAN
from callboard.contracts.values import as_text, plain, suggestion

FLOW_NAMES = frozenset({"input", "previous", "task_id", "degraded"})
_WORDS = {"true", "false", "null", "none", "and", "or", "not", "in", "is", "if", "else", "self"}
RESERVED = frozenset({*SYSTEM_ACTORS, HUMAN, "operator", "item", *FLOW_NAMES, *_WORDS})
MAX_FLOW_DEPTH = 100


def check_known(where: Where, what: str, name: str, valid: Collection[str]) -> Iterator[Finding]:
    if name not in valid:
        yield Finding(where, f"Unknown {what} '{name}'. {suggestion(name, valid)}")


def check_unreserved(where: Where, name: str) -> Iterator[Finding]:
    if name in RESERVED:
        yield Finding(where, f"The name '{name}' is reserved. Choose another, such as my_{name}.")


def check_expression(
    where: Where,
    source: Any,
    visible: Collection[str],
    names_in: Callable[[Any], frozenset[str]] = free_names,
    elsewhere: Collection[str] = (),
) -> Iterator[Finding]:
    try:
        names = names_in(source) if source is not None else frozenset()
    except CallboardError as error:
        yield Finding(where, error.message)
        return
    for name in sorted(names):
        if name in elsewhere and name not in visible:
            yield Finding(
                where,
                f"'{name}' cannot be seen from here: `item` and the names inside a map stay "
                "inside it, and a flow sees only its input and its own steps, by their `as` if "
                "they have one. Pass the value on with `input` or `as`.",
            )
        else:
            yield from check_known(where, "name", name, visible)


def check_flows(definition: Definition) -> Iterator[Finding]:
    spec = definition.spec
    if not tree.flows_of(spec):
        example = ", ".join(spec.agents)
        yield Finding(
            ("agents",), f"Several agents need a flow. Add `flows: {{main: [{example}]}}`."
        )
    bound = {n for body in spec.flows.values() for n in tree.names_bound(body, inside_maps=True)}
    everywhere = frozenset({"item", *spec.agents, *bound})
    for name, body in spec.flows.items():
        visible = FLOW_NAMES.union(tree.names_bound(body, inside_maps=False))
        yield from _check_scope(("flows", name), body, visible, everywhere)
        for where, step in tree.walk(body, ("flows", name)):
            yield from _check_step(definition, where, step)
            yield from _check_join(where, step)
    yield from _check_nesting(spec)


def _check_scope(
    where: Where, step: t.AnyStep, visible: frozenset[str], everywhere: frozenset[str]
) -> Iterator[Finding]:
    for key in ("map", "route", "until", "score", "when"):
        source = getattr(step, key, None)
        yield from check_expression((*where, key), source, visible, free_names, everywhere)
    for key in ("input", "value", "question"):
        try:
            template = plain(getattr(step, key, None), f"`{key}`")
        except CallboardError as error:
            yield Finding((*where, key), error.message)
            continue
        for place, text in _leaves((*where, key), template):
            yield from check_expression(place, text, visible, template_names, everywhere)
    if isinstance(step, t.MapSpec):
        visible = visible.union(["item"], tree.names_bound(step.do, inside_maps=False))
    for keys, child in tree.children(step):
        yield from _check_scope((*where, *keys), child, visible, everywhere)


def _leaves(where: Where, value: Any) -> Iterator[tuple[Where, Any]]:
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves((*where, key), part)
    else:
        yield where, value


def _check_step(definition: Definition, where: Where, step: t.AnyStep) -> Iterator[Finding]:
    spec = definition.spec
    for keys, agent in tree.agents_of(step):
        if agent not in spec.agents and agent in spec.flows:
            yield Finding((*where, *keys), f"'{agent}' is a flow. Write {{flow: {agent}}}.")
        else:
            yield from check_known((*where, *keys), "agent", agent, spec.agents)
    if name := step.as_ or getattr(step, "flow", None):
        yield from check_unreserved((*where, "as"), name)
    if step.summarize and not summariser_of(definition, step):
        yield Finding((*where, "summarize"), "`summarize` needs an agent with a model. Add one.")
    match step:
        case t.FlowSpec():
            yield from check_known((*where, "flow"), "flow", step.flow, spec.flows)
        case t.LoopSpec() if step.patience and not step.score:
            yield Finding((*where, "patience"), "`patience` needs a `score` to watch. Add one.")
        case t.DebateSpec() if len(set(step.debate)) < len(step.debate):
            yield Finding((*where, "debate"), "A peer is listed twice. Keep only one.")
        case t.RouteSpec() if not all(isinstance(k, str | int | float | None) for k in step.cases):
            yield Finding((*where, "cases"), "A case is text, a number, true, false or null.")
        case t.RouteSpec() if len(set(map(as_text, step.cases))) < len(step.cases):
            yield Finding((*where, "cases"), "Two cases are the same as text. Keep only one.")


def _check_join(where: Where, step: t.AnyStep) -> Iterator[Finding]:
    join = tree.join_of(step)
    branches = getattr(step, "parallel", None) or getattr(step, "debate", None)
    if join and branches and isinstance(join.need, int) and join.need > len(branches):
        yield Finding(
            (*where, "join", "need"),
            f"`need` is {join.need}, but there are only {len(branches)} branches. Lower it.",
        )


def _check_nesting(spec: t.TeamSpec) -> Iterator[Finding]:
    calls = {
        name: {
            step.flow: (*where, "flow")
            for where, step in tree.walk(body, ("flows", name))
            if isinstance(step, t.FlowSpec) and step.flow in spec.flows
        }
        for name, body in spec.flows.items()
    }
    try:
        innermost_first = list(TopologicalSorter(calls).static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        cause = f"Flows cannot contain each other: {' -> '.join(cycle)}. To repeat, use `loop`."
        yield Finding(calls[cycle[0]][cycle[1]], cause)
        return
    depths: dict[str, int] = {}
    for name in innermost_first:
        depths[name] = _depth(spec.flows[name], depths)
        if depths[name] > MAX_FLOW_DEPTH:
            cause = f"With its sub-flows, this is over {MAX_FLOW_DEPTH} steps deep. Flatten it."
            yield Finding(("flows", name), cause)
            return


def _depth(step: t.AnyStep, flows: dict[str, int]) -> int:
    if isinstance(step, t.FlowSpec):
        return 1 + flows.get(step.flow, 0)
    return 1 + max((_depth(child, flows) for _, child in tree.children(step)), default=0)
