"""What a recorded remote task reported, and what a replay's checks are told.

How many checks were made depends on timing, so they are not replayed one by one. Each message,
the send or a reply, begins a round. Only the round's last report made the agent do anything, so a
replay's checks hear `working` for about as long as the remote agent worked, and then that report.
An outage, or a question that was withdrawn, changed nothing and is left out.
"""

import asyncio
from dataclasses import dataclass

from callboard.actors.agent.remote_state import ASK, operation_of
from callboard.actors.agent.state import AssignmentState
from callboard.contracts.base import Json
from callboard.contracts.entries import Event
from callboard.contracts.errors import Failure, ToolError
from callboard.contracts.events import assignment as a
from callboard.contracts.remote import RemoteReport, as_result

MESSAGES = ("send", "reply")


@dataclass
class _Round:
    message: str
    """The id of the call that began it."""
    report: Json = None
    failure: Failure | None = None
    seconds: float = 0
    """Until `report` was there."""
    worked_seconds: float = 0
    ask: str = ""
    """The id of the call that put the question of `report` to a person."""


class RecordedRemote:
    def __init__(self) -> None:
        self._rounds: list[_Round] = []
        self._unreached: Failure | None = None
        self._cancelled: Json = None
        self._check_seconds = 0.0
        self._sent, self._sent_at = 0, 0.0
        """How many messages the replay has sent, and when it sent the last."""

    def read(self, state: AssignmentState, event: Event, output: Json) -> None:
        """Take an event that `state` has yet to see. `output` is that of a call's end."""
        last = self._rounds[-1] if self._rounds else _Round("")
        if isinstance(event, a.Halted) and last.ask and event.failure.code != "rejected":
            last.report, last.ask = None, ""  # Its question was cut off, by a deadline or a join.
        if not isinstance(event, a.CallMade | a.ToolStarted | a.ToolStopped | a.CallEnded):
            return
        made = event if isinstance(event, a.CallMade) else state.calls[event.call].made
        match operation_of(made), event:
            case "cancel", a.CallEnded():
                self._cancelled = output
            case _ if state.halted:
                pass
            case "card", a.CallEnded(failure=failure):
                self._unreached = failure
            case operation, a.ToolStarted() if operation in MESSAGES and last.message != made.call:
                self._rounds.append(_Round(made.call))
            case "check", a.ToolStopped(seconds=seconds):
                self._check_seconds = seconds
            case "check", a.CallEnded(failure=Failure() as failure):
                last.failure = failure
            case "check", a.CallEnded() if output is not None:
                self._read_report(last, output, state.calls[made.call].sleep_seconds)
            case operation, a.CallMade() if operation == ASK:
                last.ask = made.call

    def _read_report(self, last: _Round, report: Json, slept_seconds: float) -> None:
        if last.report and last.report["question"]:
            slept_seconds = 0  # The wait for an answer does not count against `timeout`.
        if report != last.report:
            # It came at some time between two checks.
            last.seconds = last.worked_seconds + slept_seconds / 2 + self._check_seconds
            is_same_question = last.report and last.report["question"] == report["question"]
            last.report, last.ask = report, last.ask if is_same_question else ""
        last.worked_seconds += slept_seconds + self._check_seconds

    @property
    def asks(self) -> set[str]:
        """The calls whose questions a replay is to ask and decide again."""
        return {each.ask for each in self._rounds}

    def recorded_call(self, purpose: str) -> str:
        """Return the recorded call that the replay's question with this purpose stands for."""
        current = self._rounds[self._sent - 1] if self._sent else _Round("")
        return current.ask if purpose == "remote" else current.message

    def on_sent(self) -> None:
        self._sent, self._sent_at = self._sent + 1, asyncio.get_running_loop().time()

    async def answer(self, operation: str, arguments: dict[str, Json]) -> Json:
        """Answer any request but a message."""
        if operation == "check":
            return await self._check(arguments)
        if operation == "cancel":
            return self._cancelled or as_result(RemoteReport("cancelled", arguments["task"]))
        if self._sent < len(self._rounds):
            return None
        if failure := self._unreached:
            raise ToolError(failure.message, code=failure.code)
        return await asyncio.Future()  # Its step was stopped before anything was sent.

    async def _check(self, arguments: dict[str, Json]) -> Json:
        current = self._rounds[self._sent - 1]
        left = self._sent_at + current.seconds - asyncio.get_running_loop().time()
        await asyncio.sleep(min(hold := arguments.get("hold", 0), max(left, 0)))
        if left <= hold and current.failure:
            raise ToolError(current.failure.message, code=current.failure.code)
        if left <= hold and current.report:
            return current.report
        return as_result(RemoteReport("working", arguments["task"]))
