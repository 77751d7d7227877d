"""Checks a team's flows for unknown names, scope errors, cycles and keys that have no effect."""

from collections.abc import Callable, Collection, Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from typing import Any

from callboard._teamfile import tree
from callboard._teamfile.plans import summariser_of
from callboard._teamfile.problems import Finding
from callboard.actors.definition import Definition
from callboard.actors.expressions import free_names, template_names
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import SYSTEM_ACTORS
from callboard.contracts.plan import HUMAN
from callboard.contracts.steps import CHILD_ROLES, BaseStepSpec, Faults, JoinSpec, Where
from callboard.contracts.team import TeamSpec
from callboard.contracts.values import plain, suggestion

FLOW_NAMES = frozenset({"input", "previous", "task_id", "degraded"})
_KEYWORDS = {"true", "false", "null", "none", "and", "or", "not", "in", "is", "if", "else", "self"}
RESERVED = frozenset({*SYSTEM_ACTORS, HUMAN, "operator", "item", *FLOW_NAMES, *_KEYWORDS})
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
    """Check syntax and names. `elsewhere` has the names that exist, but in another scope."""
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
    yield from _check_nesting(spec)


def unused_keys(spec: TeamSpec) -> Iterator[Finding]:
    """Yield the keys of steps and joins that have no effect."""
    for name, body in spec.flows.items():
        for where, step in tree.walk(body, ("flows", name)):
            yield from _placed(where, chain(step.unused(), _unused_in_join(step)))


def _placed(where: Where, faults: Faults) -> Iterator[Finding]:
    return (Finding((*where, *keys), cause) for keys, cause in faults)


def _check_scope(
    where: Where, step: BaseStepSpec, visible: frozenset[str], everywhere: frozenset[str]
) -> Iterator[Finding]:
    """Check that the expressions and templates in the step use only names that they can see."""
    for keys, source in step.values("expression"):
        yield from check_expression((*where, *keys), source, visible, free_names, everywhere)
    for keys, value in [(("input",), step.input), *step.values("template")]:
        try:
            template = plain(value, f"`{keys[0]}`")
        except CallboardError as error:
            yield Finding((*where, *keys), error.message)
            continue
        for place, text in _leaves((*where, *keys), template):
            yield from check_expression(place, text, visible, template_names, everywhere)
    if body := step.first("each"):
        visible = visible.union(["item"], tree.names_bound(body, inside_maps=False))
    for keys, child in step.values(*CHILD_ROLES):
        yield from _check_scope((*where, *keys), child, visible, everywhere)


def _leaves(where: Where, value: Any) -> Iterator[tuple[Where, Any]]:
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves((*where, key), part)
    else:
        yield where, value


def _check_step(definition: Definition, where: Where, step: BaseStepSpec) -> Iterator[Finding]:
    spec = definition.spec
    for keys, agent in tree.agents_of(step):
        if agent not in spec.agents and agent in spec.flows:
            yield Finding((*where, *keys), f"'{agent}' is a flow. Write `{{flow: {agent}}}`.")
        else:
            yield from check_known((*where, *keys), "agent", agent, spec.agents)
    if name := step.as_ or step.first("flow"):
        yield from check_unreserved((*where, "as"), name)
    if step.summarize and not summariser_of(definition, step):
        yield Finding((*where, "summarize"), "`summarize` needs an agent with a model. Add one.")
    for keys, flow in step.values("flow"):
        yield from check_known((*where, *keys), "flow", flow, spec.flows)
    yield from _placed(where, step.errors())
    join, branches = step.first("join"), len(step.values("branches", "peers"))
    if join and branches and isinstance(join.need, int) and join.need > branches:
        yield Finding(
            (*where, "join", "need"),
            f"`need` is {join.need}, but there are only {branches} branches. Lower it.",
        )


def _unused_in_join(step: BaseStepSpec) -> Faults:
    join = step.first("join") or JoinSpec()
    if join.arbiter and not join.vote and not join.agree_on:
        yield (
            ("join", "arbiter"),
            "The `arbiter` is never asked, since only `vote` and `agree_on` find conflicts. "
            "Add one of them, or use `merge` for an agent that always has the last word.",
        )
    if join.first and join.need in ("all", len(step.values("branches", "peers"))):
        cause = "The join needs every branch, so `first` cancels none. Lower `need`."
        yield ("join", "first"), cause


def _check_nesting(spec: TeamSpec) -> Iterator[Finding]:
    calls = {
        name: {
            flow: (*where, *keys)
            for where, step in tree.walk(body, ("flows", name))
            for keys, flow in step.values("flow")
            if flow in spec.flows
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


def _depth(step: BaseStepSpec, flows: dict[str, int]) -> int:
    children = [_depth(child, flows) for _, child in step.values(*CHILD_ROLES)]
    return 1 + max(children, default=flows.get(step.first("flow"), 0))
