"""A remote agent on a stage. It answers the agent's requests from a script, with no A2A."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from callboard.contracts.base import Json
from callboard.contracts.errors import ToolError, describe
from callboard.contracts.models import ModelFault, ToolCall
from callboard.contracts.remote import NOT_REACHED, RemoteQuestion, RemoteReport, as_result
from callboard.contracts.values import as_text
from callboard.testing._script import Responses


@dataclass
class _Task:
    next_report: RemoteReport
    due: float


class ScriptedRemote:
    """Each message takes a line. An AssertionError says that the script is at fault."""

    def __init__(self, name: str, now: Callable[[], float]) -> None:
        self._name, self._now = name, now
        self.answers = Responses()
        self._tasks: dict[str, _Task] = {}
        self._messages = 0

    async def answer(self, operation: str, arguments: dict[str, Json]) -> Json:
        if operation == "card":
            return self._connect()
        if operation == "send":
            return await self._work(f"{self._name}-{len(self._tasks) + 1}", arguments["input"])
        if (task := self._tasks.get(id := arguments["task"])) is None:
            if operation == "cancel":
                return as_result(RemoteReport("cancelled", id))
            known = ", ".join(self._tasks)
            message = f"{self._name} does not know the task. On this stage it has: {known}."
            raise ToolError(message, code="remote_failed")
        if operation == "reply":
            return await self._work(id, arguments["answer"])
        if operation == "cancel" and (task.next_report.is_open or self._now() < task.due):
            task.next_report, task.due = RemoteReport("cancelled", id), 0
        await asyncio.sleep(min(arguments.get("hold", 0), max(task.due - self._now(), 0)))
        is_due = self._now() >= task.due - 0.001  # The clock's sums are not exact.
        return as_result(task.next_report if is_due else RemoteReport("working", id))

    def _connect(self) -> Json:
        if (left := self.answers.left) and isinstance(left[0], ModelFault):
            if len(left) > 1:
                left.pop(0)
            raise ConnectionError(f"{self._name} is down, as its script says.")
        return None

    async def _work(self, id: str, said: Json) -> Json:
        if not self.answers.left:
            raise AssertionError(
                f"{self._name} has no scripted answer left for: {as_text(said)[:300]}\n"
                f"A stage never calls a remote agent. Use stage.remote({self._name!r}, ...)."
            )
        try:
            line = await self.answers.next(said)
        except AssertionError:
            raise
        except Exception as error:
            line = error
        if isinstance(line, ModelFault):
            raise ToolError(f"{self._name} is down, as its script says.", code=NOT_REACHED)
        self._messages += 1
        report = replace(self._report_of(line), task=id)
        self._tasks[id] = _Task(report, self._now() + self.answers.seconds)
        return as_result(RemoteReport("working", id))

    def _report_of(self, line: object) -> RemoteReport:
        if isinstance(line, BaseException):
            return RemoteReport("failed", message=describe(line))
        if not isinstance(line, ToolCall):
            return RemoteReport("completed", output=line)
        question = line.arguments.get("question") if line.name == "ask_human" else None
        if not isinstance(question, str):
            cure = 'To have it ask, use call("ask_human", question="...").'
            raise AssertionError(f"{self._name} is remote, and cannot call our tools. {cure}")
        return RemoteReport("asking", question=RemoteQuestion(f"q{self._messages}", question))
