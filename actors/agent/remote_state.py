"""What an assignment knows of its remote task. It follows from the results of its calls."""

from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.events.assignment import CallEnded, CallMade
from callboard.contracts.remote import NOT_REACHED, RemoteReport

ASK = "ask"
"""The operation of the call that waits for our person."""
ANSWER_SECONDS = 60.0
"""A question that is still open this long after its answer was sent is asked again."""


def operation_of(made: CallMade) -> str:
    return made.name.rpartition(".")[2]


@dataclass(slots=True)
class RemoteState:
    is_reached: bool = False
    report: RemoteReport | None = None
    failure: Failure | None = None
    """Why the remote task cannot be started or followed."""
    refusals: int = 0
    """How many sends in a row have not got through."""
    sent_at: float = 0
    is_fresh: bool = False
    """Something has been sent, or tried, since the last check."""
    decision: dict[str, Json] | None = None
    """A person's, until it has been sent. `question` is the key of what it answers."""
    answered: str = ""
    objection: str = ""
    """Why the last answer was not taken."""
    withdrawn: tuple[str, ...] = ()
    """The calls whose questions the remote agent has stopped asking."""
    cancels: int = 0
    cancel_failure: Failure | None = None

    @property
    def open_task(self) -> str:
        return self.report.task if self.report and self.report.is_open else ""

    def apply(self, made: CallMade, ended: CallEnded, time: float) -> None:
        operation, failure = operation_of(made), ended.failure
        if operation == "cancel":
            self.cancels, self.cancel_failure = self.cancels + 1, failure
            self.report = _report(ended.output) or self.report
        elif operation == ASK and ended.output:
            self.decision = ended.output | {"question": made.arguments["key"]}
        elif operation == ASK:
            self.withdrawn += (made.call,)
        elif failure and operation in ("send", "reply"):
            self._apply_refused(operation, failure)
        elif failure:
            self.failure = failure
        elif operation == "card":
            self.is_reached = True
        elif operation == "check":
            # One that was still asleep gives way to a reply, and has no output.
            if ended.output is not None:
                self._apply_checked(msgspec.convert(ended.output, RemoteReport), time)
        else:
            self._apply_sent(ended.output, time)

    def _apply_refused(self, operation: str, failure: Failure) -> None:
        if failure.code == NOT_REACHED:
            self.refusals, self.is_fresh = self.refusals + 1, True
            self.is_reached = operation == "reply"
        elif self.decision and self.decision["decision"] != "reject":
            self.decision, self.objection = None, failure.message
            self.refusals, self.is_fresh = 0, True
        else:
            self.failure = failure

    def _apply_sent(self, output: Json, time: float) -> None:
        """After an unknown outcome, `output` is whatever a person gave."""
        if self.report is not None:
            self.report = _report(output) or self.report
        elif type(output) in (str, int):  # An id of digits is easily typed without its quotes.
            self.report = RemoteReport("working", task=str(output).strip())
        else:
            self.report = _report(output) or RemoteReport("completed", output=output)
        self.answered = self.decision["question"] if self.decision else ""
        self.sent_at, self.is_fresh, self.refusals = time, True, 0
        self.decision, self.objection = None, ""

    def _apply_checked(self, report: RemoteReport, time: float) -> None:
        self.is_fresh, key = False, report.question.key if report.question else ""
        if key and key == self.answered and time < self.sent_at + ANSWER_SECONDS:
            report = replace(report, status="working", question=None)
        elif key and key == self.answered:
            self.answered, self.objection = "", "An answer was sent, and has had no effect."
        if self.decision and self.decision["question"] != key:
            self.decision, self.refusals = None, 0
        if self.report and self.report.question and self.report.question.key != key:
            self.objection = ""
        self.report = report


def _report(output: Json) -> RemoteReport | None:
    with suppress(msgspec.ValidationError):
        return msgspec.convert(output, RemoteReport)
    return None
