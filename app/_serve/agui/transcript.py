"""The messages that the front end holds, and the events that change them. There is no I/O here.

A request brings the thread's messages, and the ids of those that came from a task start with that
task's id. So a task can be read from its start for every run: what the front end has is left out.
AG-UI cannot take text back, except by a snapshot of all messages, which is why they are kept.
"""

import secrets
from collections.abc import Iterator

from ag_ui import core as ui

Events = Iterator[ui.BaseEvent]
PIECE_CHARACTERS = 16_000
"""Long text goes in pieces, since clients limit the size of an event."""


class Transcript:
    def __init__(self, messages: list[ui.Message]) -> None:
        self._messages = {each.id: each for each in messages if each.role != "activity"}
        speakers = [each for each in messages if isinstance(each, ui.AssistantMessage)]
        self._calls = {call.id for each in speakers for call in each.tool_calls or ()}
        self._results = {each.tool_call_id for each in messages if isinstance(each, ui.ToolMessage)}
        self._draft: ui.AssistantMessage | None = None
        """The text that may yet be continued or withdrawn."""
        self._is_open = False
        self._is_behind = False
        """The task is being read from before the point that the front end has reached."""

    def begin(self, task: str) -> None:
        """Take as the draft any text of this task's in which an earlier run was cut off."""
        self._is_behind = any(id.startswith(f"{task}:") for id in self._messages)
        last = next(reversed(self._messages.values()), None)
        self._draft = _as_answer(task, last) if last else None

    def stream(self, task: str, agent: str | None, text: str) -> Events:
        """Show a piece of text, unless the front end may have it from an earlier run."""
        if not self._is_behind:
            yield from self._write(task, agent, text)

    def _write(self, task: str, agent: str | None, text: str) -> Events:
        if self._draft is None:
            id = f"{task}:text:{secrets.token_hex(4)}"
            self._draft = self._messages[id] = ui.AssistantMessage(id=id, name=agent, content="")
        draft = self._draft
        if not self._is_open:
            self._is_open = True
            yield ui.TextMessageStartEvent(message_id=draft.id, role="assistant", name=draft.name)
        draft.content = (draft.content or "") + text
        for start in range(0, len(text), PIECE_CHARACTERS):
            piece = text[start : start + PIECE_CHARACTERS]
            yield ui.TextMessageContentEvent(message_id=draft.id, delta=piece)

    def reset(self, *, is_preamble: bool) -> Events:
        if not self._is_behind:
            yield from self.keep() if is_preamble else self.withdraw()

    def keep(self) -> Events:
        """Let the draft stand. Later text is a new message."""
        yield from self._close()
        self._draft = None

    def withdraw(self) -> Events:
        """Take the draft back, unless it led to calls."""
        draft = self._draft
        yield from self.keep()
        if draft and not draft.tool_calls:
            del self._messages[draft.id]
            yield ui.MessagesSnapshotEvent(messages=list(self._messages.values()))

    def answer(self, task: str, agent: str | None, text: str) -> Events:
        """Make the task's last message this text, whatever was streamed."""
        draft = self._draft
        sent = (draft.content or "") if draft else ""
        if not draft or draft.tool_calls or not text.startswith(sent):
            yield from self.withdraw()
            held = filter(None, (_as_answer(task, each) for each in self._messages.values()))
            sent = text if any(each.content == text for each in held) else ""
        if text != sent:
            yield from self._write(task, agent, text[len(sent) :])
        yield from self.keep()

    def call(self, id: str, agent: str, tool: str, arguments: str) -> Events:
        if id in self._calls:
            return
        self._calls.add(id)
        yield from self._close()
        parent = self._draft or ui.AssistantMessage(id=f"{id}:call", name=agent)
        self._messages[parent.id], self._is_behind = parent, False
        made = ui.ToolCall(id=id, function=ui.FunctionCall(name=tool, arguments=arguments))
        parent.tool_calls = [*(parent.tool_calls or ()), made]
        yield ui.ToolCallStartEvent(
            tool_call_id=id, tool_call_name=tool, parent_message_id=parent.id
        )
        yield ui.ToolCallArgsEvent(tool_call_id=id, delta=arguments)
        yield ui.ToolCallEndEvent(tool_call_id=id)

    def result(self, call: str, content: str, error: str | None) -> Events:
        if call in self._results:
            return
        self._results.add(call)
        self._is_behind = False
        if self._draft and self._draft.tool_calls:
            yield from self.keep()
        id, facts = f"{call}:result", {"callboard": {"error": error}} if error else None
        self._messages[id] = ui.ToolMessage(
            id=id, tool_call_id=call, content=content, metadata=facts
        )
        yield ui.ToolCallResultEvent(
            message_id=id, tool_call_id=call, content=content, role="tool", metadata=facts
        )

    def _close(self) -> Events:
        if self._draft and self._is_open:
            self._is_open = False
            yield ui.TextMessageEndEvent(message_id=self._draft.id)


def _as_answer(task: str, message: ui.Message) -> ui.AssistantMessage | None:
    """Return the message if it is text of this task's that led to no call."""
    if isinstance(message, ui.AssistantMessage) and message.id.startswith(f"{task}:text:"):
        return None if message.tool_calls else message
    return None
