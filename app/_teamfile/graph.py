"""Draws a team's flows as a Mermaid flowchart."""

import re
from dataclasses import dataclass, field
from typing import TypeAlias

from callboard._teamfile import tree
from callboard.actors.definition import Definition
from callboard.contracts import team as t
from callboard.contracts.values import as_text

Ends: TypeAlias = list[tuple[str, str]]
"""The arrows that lead into whatever comes next: each one's node and label."""


def mermaid(definition: Definition) -> str:
    chart = _Chart(definition.spec)
    for name, body in tree.flows_of(definition.spec).items():
        chart.lines.append(f'subgraph flow_{name}["{name}"]')
        start = chart.node("input", [], "([{}])")
        chart.node("output", chart.step(body, [(start, "")]), "([{}])")
        chart.lines.append("end")
    return "\n  ".join(["flowchart TD", *chart.lines]) + "\n"


def _quoted(text: str) -> str:
    """Anything that Mermaid or HTML could act on becomes a character code."""
    safe = re.sub(r"[^\w .,:=()'/+*?!-]", lambda c: f"#{ord(c[0])};", " ".join(text.split()))
    return f'"{safe or " "}"'


@dataclass
class _Chart:
    spec: t.TeamSpec
    lines: list[str] = field(default_factory=list)
    count: int = 0

    def node(self, label: str, after: Ends, shape: str = "[{}]", arrow: str = "-->") -> str:
        self.count += 1
        node = f"n{self.count}"
        self.lines.append(node + shape.format(_quoted(label)))
        self._link(after, node, arrow)
        return node

    def _link(self, ends: Ends, node: str, arrow: str = "-->") -> None:
        for start, label in ends:
            self.lines.append(f"{start} {arrow}{f'|{_quoted(label)}|' if label else ''} {node}")

    def step(self, step: t.AnyStep, after: Ends) -> Ends:
        match step:
            case t.AgentStepSpec():
                return self._agent(step.agent, after)
            case t.DoSpec():
                for each in step.do:
                    after = self.step(each, after)
                return after
            case t.ValueSpec():
                return [(self.node(step.as_ or "value", after, "[/{}/]"), "")]
            case t.FlowSpec():
                return [(self.node(f"flow {step.flow}", after, "[[{}]]"), "")]
            case t.ParallelSpec():
                return self._join(step, [e for s in step.parallel for e in self.step(s, after)])
            case t.MapSpec():
                node = self.node(f"map {step.map}", after, "{{{{{}}}}}")
                return self._join(step, self.step(step.do, [(node, "each")]))
            case t.DebateSpec():
                node = self.node(f"debate, up to {step.max_rounds} rounds", after, "{{{{{}}}}}")
                ends = [end for peer in step.debate for end in self._agent(peer, [(node, "")])]
                return self._join(step, ends)
        node, ends = self._choice(step, after)
        return ends + (self.step(step.else_, [(node, "else")]) if step.else_ else [])

    def _choice(self, step: t.RouteSpec | t.LoopSpec | t.GateSpec, after: Ends) -> tuple[str, Ends]:
        if isinstance(step, t.RouteSpec):
            node = self.node(step.route, after, "{{{}}}")
            cases = step.cases.items()
            return node, [e for key, s in cases for e in self.step(s, [(node, as_text(key))])]
        if isinstance(step, t.GateSpec):
            node = self.node(f"{step.gate} gate", after, "{{{}}}")
            return node, [(node, "")]
        start = self.node(f"loop, up to {step.max_rounds} rounds", after, "{{{{{}}}}}")
        node = self.node(step.until or "last round?", self.step(step.loop, [(start, "")]), "{{{}}}")
        self._link([(node, "no")], start)
        return node, [(node, "yes")]

    def _join(self, step: t.ParallelSpec | t.MapSpec | t.DebateSpec, after: Ends) -> Ends:
        join = step.join or t.JoinSpec()
        node = self.node(f"vote on {join.vote}" if join.vote else "join", after, "(({}))")
        ends = [(node, "")]
        if join.arbiter:
            ends += self._agent(join.arbiter, [(node, "conflict")])
        return self._agent(join.merge, ends) if join.merge else ends

    def _agent(self, name: str, after: Ends) -> Ends:
        node = self.node(name, after)
        drawn, queue = {name: node}, [name]
        for each in queue:
            agent = self.spec.agents.get(each) or t.AgentSpec()
            for label, others in (("delegate", agent.delegates), ("fallback", agent.fallback)):
                for other in others:
                    if other not in drawn:
                        drawn[other] = self.node(other, [])
                        queue.append(other)
                    self._link([(drawn[each], label)], drawn[other], "-.->")
        return [(node, "")]
