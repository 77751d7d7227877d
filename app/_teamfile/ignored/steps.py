"""The keys of steps and joins that the keys beside them leave unused."""

from collections.abc import Iterator

from callboard._teamfile import tree
from callboard._teamfile.problems import Finding
from callboard._teamfile.tree import Where
from callboard.contracts import team as t


def ignored(spec: t.TeamSpec) -> Iterator[Finding]:
    for name, body in spec.flows.items():
        for where, step in tree.walk(body, ("flows", name)):
            yield from _of_input(where, step)
            yield from _of_join((*where, "join"), step)
            if isinstance(step, t.GateSpec):
                yield from _of_gate(where, step)
            if isinstance(step, t.LoopSpec):
                yield from _of_loop(where, step)


def _of_input(where: Where, step: t.AnyStep) -> Iterator[Finding]:
    """In an expression, neither `input` nor `previous` is the step's own input."""
    if "input" not in step.model_fields_set:
        return
    if isinstance(step, t.ValueSpec):
        cause = "A `value` step cannot see its own `input`. Write what it needs in `value`."
        yield Finding((*where, "input"), cause)
    if isinstance(step, t.MapSpec) and not (step.join and (step.join.arbiter or step.join.merge)):
        yield Finding(
            (*where, "input"),
            "A map's `input` reaches only an arbiter or a merger, and this has neither. Write the "
            "list in `map`, or put `input` on the step under `do`.",
        )


def _of_gate(where: Where, gate: t.GateSpec) -> Iterator[Finding]:
    if gate.gate == "advisory":
        for key, given in (("timeout", gate.timeout), ("else", gate.else_)):
            if given:
                cause = f"An advisory gate never waits, so `{key}` is not used. Make it blocking."
                yield Finding((*where, key), cause)
    elif gate.rate is not None and not gate.when:
        yield Finding(
            (*where, "rate"),
            "This gate never blocks: what `rate` picks is reviewed without waiting. Say in `when` "
            "what must wait, remove `rate` to hold everything, or make the gate advisory.",
        )


def _of_loop(where: Where, loop: t.LoopSpec) -> Iterator[Finding]:
    if loop.else_ and not loop.until:
        cause = "`else` runs when `until` is not met, and this loop has no `until`. Add one."
        yield Finding((*where, "else"), cause)
    if loop.patience and loop.patience >= loop.max_rounds:
        yield Finding(
            (*where, "patience"),
            f"The loop ends after {loop.max_rounds} rounds, before `patience` can stop it. "
            "Lower it, or raise `max_rounds`.",
        )


def _of_join(where: Where, step: t.AnyStep) -> Iterator[Finding]:
    if not (join := tree.join_of(step)):
        return
    if join.arbiter and not join.vote and not join.agree_on:
        yield Finding(
            (*where, "arbiter"),
            "The `arbiter` is never asked, since only `vote` and `agree_on` find conflicts. "
            "Add one of them, or use `merge` for an agent that always has the last word.",
        )
    if not join.first:
        return
    branches = getattr(step, "parallel", None) or getattr(step, "debate", None)
    if join.need == "all" or (branches and join.need == len(branches)):
        cause = "The join needs every branch, so `first` cancels none. Lower `need`."
        yield Finding((*where, "first"), cause)
    elif isinstance(step, t.DebateSpec) and join.need in (None, 1):
        cause = "With `first`, the first answer ends the debate in round one. Set `need` above 1."
        yield Finding((*where, "first"), cause)
