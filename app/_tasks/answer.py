"""A task's answer as it is written, for a client that cannot take text back.

What a model says before a call cannot be told from its answer until the call comes. So it is sent,
and stays as a paragraph before the answer. A draft that fails, and is written again by a retry or
a fallback, goes on if it has the same words so far. Otherwise what was sent is void.
"""

from callboard._tasks.event import Event
from callboard.actors.definition import Definition
from callboard.actors.models.output import without_reasoning
from callboard.actors.router.children import last_steps
from callboard.contracts.plan import Plan

PARAGRAPH = "\n\n"
_CALL_STARTS = ("{", "[", "<", "`")
"""A reply that starts with one may be a call written as text, which is mended or sent back."""


class LiveAnswer:
    """Turns events into text to send. Agents never broadcast what a guard could refuse."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._steps: set[str] = set()
        self._writer: str | None = None
        """The agent that has the answering step, if its text may be sent."""
        self._sent = ""
        """Of the current paragraph."""
        self._written = 0
        """How much of the current draft has come. It agrees with `_sent`, unless it is held."""
        self._spaces = ""
        self._is_held = self._is_preamble = self._has_paragraphs = False

    @property
    def has_begun(self) -> bool:
        return bool(self._sent) or self._has_paragraphs

    def expects_text(self, plan: Plan) -> bool:
        """Learn which steps give the output, and return whether any might stream it."""
        agents = self._definition.spec.agents
        self._steps = {
            id
            for id, step in last_steps(plan)
            if not step.summary_tokens and step.agent in agents and self._is_free(step.agent)
        }
        return bool(self._steps) and any(map(self._streams, plan.agents))

    def add(self, event: Event) -> str:
        """Return the text to send for this event."""
        if event.data.get("id") not in self._steps:
            return ""
        match event.type:
            case "step.dispatched":
                agent = event.data["agent"]
                self._writer = agent if self._streams(agent) else None
            case "text" if self._writer:
                return self._wrote(event.data["text"])
            case "tool.started" | "handoff":
                self._note_call()
            case "text.reset":
                if event.data.get("preamble"):
                    self._note_call()
                if self._is_preamble:
                    self._has_paragraphs, self._sent = self.has_begun, ""
                self._written, self._spaces = 0, ""
                self._is_held = self._is_preamble = False
        return ""

    def rest(self, output: str) -> str | None:
        """Return what is left to send of the output, or None if what was sent is void."""
        if self._is_preamble or not self._sent:
            return PARAGRAPH * self.has_begun + output
        # Reasoning that lacks its opening tag is known only by its end.
        for sent in (self._sent, without_reasoning(self._sent)):
            if output.startswith(sent):
                return output[len(sent) :]
        return None

    def _note_call(self) -> None:
        self._is_preamble |= not self._is_held and self._written >= len(self._sent) > 0

    def _wrote(self, text: str) -> str:
        if not self._written and not self._is_held:
            text, self._spaces = self._spaces + text, ""
            if not text.strip():
                self._spaces = text
                return ""
            self._is_held = self._may_call() and text.lstrip().startswith(_CALL_STARTS)
        repeated = self._sent[self._written : self._written + len(text)]
        self._is_held |= not text.startswith(repeated)
        if self._is_held:
            return ""
        new, is_first = text[len(repeated) :], not self._sent
        self._written += len(text)
        self._sent += new
        return PARAGRAPH * (is_first and self._has_paragraphs) + new

    def _may_call(self) -> bool:
        agent = self._definition.spec.agents[self._writer or ""]
        return bool(agent.tools or agent.helpers)

    def _is_free(self, name: str) -> bool:
        """Whether the agent's output is whatever its model writes."""
        agent = self._definition.spec.agents[name]
        return not (agent.output or agent.guard)

    def _streams(self, name: str) -> bool:
        spec = self._definition.spec
        model = self._definition.model_of(name) if name in spec.agents else None
        return model is not None and spec.models[model].stream and self._is_free(name)
