"""Follows forms through a team: from each agent's output to the expressions that read it.

A name's form is that of any step that binds it, whenever that step runs. A loop, or a flow that
another calls, reads what is worked out only later. So the flows are gone through several times,
each time with what the last pass learnt, and what is not known yet may be anything.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from callboard._teamfile import tree
from callboard._teamfile.fields import forms
from callboard._teamfile.fields.forms import ANYTHING, NO_PARTS, Form, either
from callboard._teamfile.fields.reading import Names, Reading
from callboard._teamfile.fields.schemas import form_of_input, form_of_result, form_of_shape
from callboard._teamfile.problems import Finding
from callboard.actors.definition import Definition
from callboard.actors.expressions import has_code
from callboard.actors.tools.python import bind_function
from callboard.contracts.plan import HUMAN
from callboard.contracts.steps import (
    BaseStepSpec,
    GateSpec,
    JoinSpec,
    SleepSpec,
    ValueSpec,
    WaitSpec,
    Where,
)
from callboard.contracts.values import plain

PASSES = 5


def unknown_fields(definition: Definition) -> list[Finding]:
    """Return warnings for a team that has no errors."""
    outputs = {name: _output_of(definition, name) for name in definition.spec.agents}
    learnt = _Learnt()
    for _ in range(PASSES):
        latest = _Pass(definition, outputs, learnt)
        for name, body in tree.flows_of(definition.spec).items():
            latest.flow(name, body)
        learnt = latest.learnt
    for name in definition.spec.tools:
        latest.approval(name)
    for name in definition.spec.agents:
        latest.agent(name)
    return latest.findings


def _output_of(definition: Definition, name: str) -> Form:
    agents = definition.spec.agents
    if (schema := agents[name].output) is not None:
        return form_of_shape(definition.shape(schema))  # Its fallbacks are held to this too.
    if agents[name].handoffs or agents[name].guard:
        return ANYTHING
    functions = [
        agents[each].python if each in agents else None for each in (name, *agents[name].fallback)
    ]
    return either(form_of_result(definition.function(f)) if f else ANYTHING for f in functions)


def _accepted_by(definition: Definition, agent: str) -> Form:
    """An input is checked against `accepts`, and keeps any other fields that it came with."""
    schema = definition.spec.agents[agent].accepts
    return ANYTHING if schema is None else form_of_input(definition.shape(schema))


@dataclass
class _Learnt:
    names: defaultdict[str, dict[str, Form]] = field(default_factory=lambda: defaultdict(dict))
    """The names that each flow binds."""
    outputs: dict[Where, Form] = field(default_factory=dict)
    inputs: dict[str, Form] = field(default_factory=dict)
    """What each flow is given by the flows that call it."""


@dataclass(frozen=True)
class _Scope:
    names: Names
    flow: str = ""
    guarded: frozenset[str] = frozenset()
    """The fields that an enclosing step has tested for."""

    def plus(self, **names: Form) -> "_Scope":
        return replace(self, names={**self.names, **names})


@dataclass
class _Pass:
    definition: Definition
    outputs: dict[str, Form]
    """Each agent's."""
    before: _Learnt
    learnt: _Learnt = field(default_factory=_Learnt)
    findings: list[Finding] = field(default_factory=list)

    def flow(self, name: str, body: BaseStepSpec) -> None:
        # Any flow can also be submitted, with any input.
        given = forms.at_least(self.before.inputs.get(name) or self._first_input(body))
        scope = _Scope({**self.before.names[name], "input": given}, name)
        self._step(("flows", name), body, given, scope)

    def approval(self, tool: str) -> None:
        spec = self.definition.tool_spec(tool)
        if spec.python is not None and spec.approval and spec.approval.when:
            shape = bind_function(tool, self.definition.function(spec.python)).parameters
            scope = _Scope({"arguments": form_of_shape(shape)})
            self._read(("tools", tool, "approval", "when"), spec.approval.when, scope)

    def agent(self, name: str) -> None:
        definition, agent = self.definition, self.definition.spec.agents[name]
        if not isinstance(agent.instructions, str) and (template := agent.instructions.template):
            scope = _Scope({"input": forms.at_least(_accepted_by(definition, name))})
            self._template(("agents", name, "instructions", "template"), template, scope)
        for n, path in enumerate(agent.keep):
            functions = [definition.tool_spec(tool).python for tool in agent.tools]
            results = [form_of_result(definition.function(f)) if f else ANYTHING for f in functions]
            results += [self.outputs[each] for each in agent.delegates]
            subject = f"What '{name}' gets from its calls"
            self._path(("agents", name, "keep", n), path, either(results), subject)

    def _first_input(self, step: BaseStepSpec) -> Form:
        if "input" in step.model_fields_set:
            return ANYTHING
        if inner := step.first("sequence"):
            return self._first_input(inner)
        agent = step.first("agent")
        return _accepted_by(self.definition, agent) if agent else ANYTHING

    def _step(self, where: Where, step: BaseStepSpec, previous: Form, scope: _Scope) -> Form:
        """Check the step, and return the form of its output."""
        given, scope = previous, scope.plus(previous=previous)
        if "input" in step.model_fields_set:
            given = self._template((*where, "input"), plain(step.input, "An input"), scope)
        output = self._output(where, step, given, scope)
        if name := tree.name_of(step):
            self._bind(scope, name, output)
        output = self.learnt.outputs[where] = NO_PARTS if step.summarize else output
        return output

    def _bind(self, scope: _Scope, name: str, form: Form) -> None:
        names = self.learnt.names[scope.flow]
        names[name] = either([names.get(name, NO_PARTS), form])

    def _output(self, where: Where, step: BaseStepSpec, given: Form, scope: _Scope) -> Form:
        if agent := step.first("agent"):
            return self.outputs[agent]
        if flow := step.first("flow"):
            self.learnt.inputs[flow] = either([self.learnt.inputs.get(flow, NO_PARTS), given])
            return self.before.outputs.get(("flows", flow), ANYTHING)
        if sequence := step.values("sequence"):
            for keys, child in sequence:
                given = self._step((*where, *keys), child, given, scope)
            return given
        results: list[Form] = []
        for keys, body in step.values("round"):
            again = either([given, self.before.outputs.get((*where, *keys), ANYTHING)])
            results.append(given := self._step((*where, *keys), body, again, scope))
            scope = scope.plus(previous=given)
        readings = [self._read((*where, *k), text, scope) for k, text in step.values("expression")]
        scope = replace(scope, guarded=scope.guarded.union(*(each.guarded for each in readings)))
        templates = [
            self._template((*where, *keys), plain(value, "A value"), scope)
            for keys, value in step.values("template")
        ]
        if isinstance(step, ValueSpec):
            return either(templates)
        if isinstance(step, SleepSpec):
            return given
        if isinstance(step, GateSpec | WaitSpec):
            # A person may edit a gate's value, and a signal's may be anything.
            results.append(forms.at_least(given) if isinstance(step, GateSpec) else ANYTHING)
            given = forms.object_of({"value": given, "reason": NO_PARTS})
        for keys, child in step.values("cases", "else"):
            results.append(self._step((*where, *keys), child, given, scope))
        for keys, body in step.values("each"):
            item = forms.item_of(readings[0].form)
            each = self._step((*where, *keys), body, item, scope.plus(item=item))
            return self._joined(where, step, each, forms.list_of(each), scope)
        if branches := dict(self._branches(where, step, given, scope)):
            each, together = either(branches.values()), forms.object_of(branches)
            return self._joined(where, step, each, together, scope)
        return either(results) if results else ANYTHING

    def _branches(
        self, where: Where, step: BaseStepSpec, given: Form, scope: _Scope
    ) -> Iterator[tuple[str, Form]]:
        branches = step.values("branches")
        names = tree.named_branches([child for _, child in branches])
        for name, (keys, child) in zip(names, branches, strict=True):
            yield name, self._step((*where, *keys), child, given, scope)
        for _, peer in step.values("peers"):
            yield peer, self.outputs[peer]

    def _joined(
        self, where: Where, step: BaseStepSpec, each: Form, together: Form, scope: _Scope
    ) -> Form:
        join: JoinSpec = step.first("join") or JoinSpec()
        for _, agent in tree.agents_of(step):
            self._bind(scope, agent, self.outputs[agent])
        compared: dict[Where, str] = {("agree_on", n): p for n, p in enumerate(join.agree_on)}
        compared |= {("vote",): join.vote} if join.vote else {}
        for keys, path in compared.items():
            self._path((*where, "join", *keys), path, each, "A branch's output")
        if join.merge:
            return self.outputs[join.merge]
        if not compared:
            return together
        if join.arbiter:
            return ANYTHING if join.arbiter == HUMAN else either([each, self.outputs[join.arbiter]])
        return each

    def _template(self, where: Where, value: Any, scope: _Scope) -> Form:
        if isinstance(value, dict):
            parts = {key: self._template((*where, key), part, scope) for key, part in value.items()}
            return forms.object_of(parts)
        if isinstance(value, list):
            items = [self._template((*where, n), part, scope) for n, part in enumerate(value)]
            return forms.list_of(either(items))
        if has_code(value):
            return self._read(where, value, scope, is_expression=False).form
        return NO_PARTS

    def _read(
        self, where: Where, source: str, scope: _Scope, *, is_expression: bool = True
    ) -> Reading:
        reading = Reading.of(source, scope.names, scope.guarded, is_expression=is_expression)
        self.findings += [Finding(where, each, "warning") for each in reading.mistakes]
        return reading

    def _path(self, where: Where, path: str, form: Form, subject: str) -> None:
        (reading := Reading(frozenset())).follow(form, path.split("."), subject)
        self.findings += [Finding(where, each, "warning") for each in reading.mistakes]
