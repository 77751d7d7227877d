"""A task as A2A has it. It is written as JSON, since protobuf would round large integers."""

from base64 import b64encode
from collections.abc import Mapping
from urllib.parse import quote

import msgspec
from a2a.types import TaskState
from google.protobuf.timestamp_pb2 import Timestamp

from callboard import _words as words
from callboard._serve.exposed import ExposedFlow
from callboard._serve.paths import task_path
from callboard._tasks.access import HELD_BACK
from callboard._tasks.handle import TaskHandle
from callboard._tasks.service import TaskService
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import KEY, File, is_stored, stored_in
from callboard.contracts.status import Action, Question, Status
from callboard.contracts.values import digest

OUTPUT = "output"
"""The id of a task's one artifact."""
INLINE_BYTES = 8 * 2**20
"""Once a response holds this much of files, the others are links."""


def context_of(status: Status) -> str:
    """A task that came in another way may have no session."""
    return status.session or status.result.id


def questions_of(status: Status) -> list[Question]:
    return [question for question in status.result.waiting_for if not question.signal]


def state_of(status: Status) -> TaskState:
    result = status.result
    match result.status:
        case "completed":
            return TaskState.TASK_STATE_COMPLETED
        case "cancelled":
            return TaskState.TASK_STATE_CANCELED
        case "failed" if result.error and result.error.code in ("refused", "session_busy"):
            return TaskState.TASK_STATE_REJECTED
        case "failed":
            return TaskState.TASK_STATE_FAILED
        case "waiting" if questions_of(status):
            return TaskState.TASK_STATE_INPUT_REQUIRED
    has_begun = status.head and not status.behind
    return TaskState.TASK_STATE_WORKING if has_begun else TaskState.TASK_STATE_SUBMITTED


class View:
    """Writes the tasks of one response. Statuses are in the caller's own names."""

    def __init__(self, tasks: TaskService, flows: Mapping[str, ExposedFlow], base_url: str) -> None:
        self._tasks, self._may, self._base_url = tasks, tasks.access.may, base_url
        self.skills = {flow.flow: name for name, flow in flows.items()}

    async def task(self, status: Status, room: int = INLINE_BYTES) -> dict[str, Json]:
        parts = await self.output(status, room)
        return self.outline(status) | ({"artifacts": [artifact(parts)]} if parts else {})

    def outline(self, status: Status) -> dict[str, Json]:
        """Return the task without its artifacts."""
        names = {"id": status.result.id, "contextId": context_of(status)}
        return names | {"status": self.status(status), "metadata": self.metadata(status)}

    def status(self, status: Status) -> dict[str, Json]:
        return status_with(status, state_of(status), self._remarks(status), status.updated_at)

    def metadata(self, status: Status) -> Json:
        result = status.result
        facts: dict[str, Json] = {"skill": self.skills[status.flow], "trace": result.trace_id}
        for name in ("degraded", "actions", "citations", "error"):
            facts[name] = getattr(result, name)
        if questions_of(status):
            facts["may_decide"] = self._may("decide")
        return msgspec.to_builtins(facts)

    async def output(self, status: Status, room: int) -> list[Json]:
        """Return the output's parts: text or data, and then each file that is in it."""
        output = status.result.output
        if status.result.status != "completed" or output is None:
            return []
        files, task = [], self._tasks.handle(status.task)
        for ref, stored in {each[KEY]["ref"]: each[KEY] for each in stored_in(output)}.items():
            if stored["size"] > room:
                path = f"{task_path(task.id)}/files/{quote(ref)}"
                content = {"url": self._base_url + path}
            elif file := await _file(task, ref):
                room -= len(file.data)
                content = {"raw": b64encode(file.data).decode()}
            else:
                continue
            named = {"filename": stored["name"], "mediaType": stored["media_type"]}
            files.append(content | named | {"metadata": {"ref": ref}})
        if files and is_stored(output):
            return files
        return [{"text": output} if isinstance(output, str) else _data(output), *files]

    def _remarks(self, status: Status) -> list[Json]:
        """Return the parts of the status's message: words for people, and then data."""
        result = status.result
        if result.error:
            taken = [f"{each.tool} ({_outcome(each)})" for each in result.actions]
            acted = f"\nIts actions: {', '.join(taken)}." if taken else ""
            return [{"text": result.error.message + acted}]
        if state_of(status) == TaskState.TASK_STATE_INPUT_REQUIRED:
            asked = questions_of(status)
            text = "\n\n".join(self._asking(question, result.id) for question in asked)
            return [{"text": text}, *(_data({"question": self._shown(each)}) for each in asked)]
        if status.behind:
            return [{"text": f"It is queued behind task {status.behind}, in the same context."}]
        if signals := [each.signal for each in result.waiting_for if each.signal]:
            return [{"text": f"It waits for a signal: {', '.join(signals)}."}]
        if status.is_asleep and result.wakes_at:
            return [{"text": f"It sleeps until {_timestamp(result.wakes_at)}."}]
        if result.outages:
            return [{"text": "It waits for a service that is down, and will then carry on."}]
        return []

    def _asking(self, question: Question, task: str) -> str:
        lines = [question.question]
        if question.arguments is not None:
            lines.append(f"{question.tool}: {words.brief(question.arguments, 1000)}")
        if question.task != task:
            lines.append(f"This is asked by task {question.task}, which is ahead in the context.")
        if not self._may("decide"):
            lines.append("This waits for someone who may decide.")
        elif question.kind != "question" or question.task != task:
            decision = f'{{"decision": "approve", "question": "{question.id}"}}'
            lines.append(f'Decide with the data part {decision}, or with "reject".')
        return "\n".join(lines)

    def _shown(self, question: Question) -> Json:
        fields = msgspec.to_builtins(question)
        hidden = () if self._may("see_all") else HELD_BACK
        return {name: value for name, value in fields.items() if name not in hidden}


def status_with(
    status: Status, state: TaskState, parts: list[Json], time: float
) -> dict[str, Json]:
    written: dict[str, Json] = {"state": TaskState.Name(state), "timestamp": _timestamp(time)}
    if parts:
        # Every gateway gives the same remark the same id.
        id = digest(status.task, parts)
        written["message"] = {"messageId": id, **ids_of(status), "role": "ROLE_AGENT"}
        written["message"]["parts"] = parts
    return written


def ids_of(status: Status) -> dict[str, Json]:
    return {"taskId": status.result.id, "contextId": context_of(status)}


def artifact(parts: list[Json]) -> Json:
    return {"artifactId": OUTPUT, "name": OUTPUT, "parts": parts}


async def _file(task: TaskHandle, ref: str) -> File | None:
    """Return None for JSON that only looks like a file."""
    try:
        return await task.file(ref)
    except CallboardError as error:
        if error.code != "unknown_file":
            raise
        return None


def _data(value: Json) -> Json:
    return {"data": value, "mediaType": "application/json"}


def _outcome(action: Action) -> str:
    return f"{action.outcome}, undo: {action.undo}" if action.undo else action.outcome


def _timestamp(time: float) -> str:
    stamp = Timestamp()
    stamp.FromMilliseconds(int(time * 1000))
    return str(stamp.ToJsonString())
