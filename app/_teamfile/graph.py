"""Draws a team's flows as a Mermaid flowchart."""

import re
from dataclasses import dataclass, field
from typing import TypeAlias

from callboard._teamfile import tree
from callboard.actors.definition import Definition
from callboard.contracts import team as t
from callboard.contracts.steps import BaseStepSpec, JoinSpec, keys_of
from callboard.contracts.values import as_text

Ends: TypeAlias = list[tuple[str, str]]
"""The arrows that lead into whatever comes next: each one's node and label."""
_SHAPES = {
    "box": "[{}]",
    "data": "[/{}/]",
    "subflow": "[[{}]]",
    "repeat": "{{{{{}}}}}",
    "decision": "{{{}}}",
    "join": "(({}))",
    "terminal": "([{}])",
}


def mermaid(definition: Definition) -> str:
    chart = _Chart(definition.spec)
    for name, body in tree.flows_of(definition.spec).items():
        chart.lines.append(f'subgraph flow_{name}["{name}"]')
        start = chart.node("input", [], "terminal")
        chart.node("output", chart.step(body, [(start, "")]), "terminal")
        chart.lines.append("end")
    return "\n  ".join(["flowchart TD", *chart.lines]) + "\n"


def _quoted(text: str) -> str:
    """Quote a label, escaping every character that Mermaid or HTML could interpret."""
    safe = re.sub(r"[^\w .,:=()'/+*?!-]", lambda c: f"#{ord(c[0])};", " ".join(text.split()))
    return f'"{safe or " "}"'


@dataclass
class _Chart:
    spec: t.TeamSpec
    lines: list[str] = field(default_factory=list)
    count: int = 0

    def node(self, label: str, after: Ends, shape: str = "box") -> str:
        self.count += 1
        node = f"n{self.count}"
        self.lines.append(node + _SHAPES[shape].format(_quoted(label)))
        self._link(after, node)
        return node

    def _link(self, ends: Ends, node: str, arrow: str = "-->") -> None:
        for start, label in ends:
            self.lines.append(f"{start} {arrow}{f'|{_quoted(label)}|' if label else ''} {node}")

    def step(self, step: BaseStepSpec, after: Ends) -> Ends:
        """Draw the step's own node, if it has one, and then what each of its keys holds."""
        figure, node = step.figure(), ""
        if figure:
            node = self.node(figure.label, after, figure.shape)
            after = [(node, "")]
        for name, key in keys_of(type(step)).items():
            value = getattr(step, name)
            match key.role:
                case "agent":
                    after = self._agent(value, after)
                case "peers":
                    after = [end for peer in value for end in self._agent(peer, after)]
                case "sequence":
                    for each in value:
                        after = self.step(each, after)
                case "branches":
                    after = [end for each in value for end in self.step(each, after)]
                case "cases":
                    cases = [(each, [(node, as_text(case))]) for case, each in value.items()]
                    after = [end for each, arrow in cases for end in self.step(each, arrow)]
                case "each":
                    after = self.step(value, [(node, "each")])
                case "round" if figure:
                    test = self.node(figure.exit_test, self.step(value, after), "decision")
                    self._link([(test, "no")], node)
                    node, after = test, [(test, "yes")]
                case "else" if value:
                    after = after + self.step(value, [(node, "else")])
                case "join":
                    after = self._join(value or JoinSpec(), after)
        return after

    def _join(self, join: JoinSpec, after: Ends) -> Ends:
        node = self.node(f"vote on {join.vote}" if join.vote else "join", after, "join")
        ends = [(node, "")]
        if join.arbiter:
            ends += self._agent(join.arbiter, [(node, "conflict")])
        return self._agent(join.merge, ends) if join.merge else ends

    def _agent(self, name: str, after: Ends) -> Ends:
        """Draw the agent, with dotted arrows to its delegates, handoffs and fallbacks."""
        node = self.node(name, after)
        drawn, queue = {name: node}, [name]
        for each in queue:
            agent = self.spec.agents.get(each) or t.AgentSpec()
            for label, others in (
                ("delegate", agent.delegates),
                ("handoff", agent.handoffs),
                ("fallback", agent.fallback),
            ):
                for other in others:
                    if other not in drawn:
                        drawn[other] = self.node(other, [])
                        queue.append(other)
                    self._link([(drawn[each], label)], drawn[other], "-.->")
        return [(node, "")]
