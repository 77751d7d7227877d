"""Writes signed records entry by entry, for histories that are awkward to make happen."""

from callboard.actors.runtime.keys import Keyring, founding_roles
from callboard.contracts import messages as m
from callboard.contracts.entries import Entry, Heard, Owner, Said, SealedRecord
from callboard.contracts.errors import Failure
from callboard.contracts.events import assignment as a
from callboard.contracts.events import task as t
from callboard.contracts.models import ModelFault, ModelReply
from callboard.contracts.packing import pack
from callboard.contracts.status import Result, Status
from callboard.contracts.usage import NOTHING, Usage
from callboard.contracts.values import sha256

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
ROUTER, CLERK = ("router", "task"), ("clerk", "0-0-a0")
EPOCH = 1_800_000_000


class Scribe:
    """Each entry is written a second after the one before."""

    def __init__(self, task="t1"):
        self.keys = Keyring.for_tests("shop", founding_roles(["clerk", "scout"]))
        self.sealed = SealedRecord("shop", task)
        self.time = EPOCH

    def seal(self, signer, purpose, value):
        return self.keys.signer(signer).seal(purpose, pack(value, self.sealed.blobs))

    def head(self, key):
        stored = self.sealed.journals.get(key)
        return m.Head(len(stored), sha256(stored[-1])) if stored else m.Head(0, "")

    def write(self, key, *events, hears=None, heard=None, **fields):
        """`hears` is the journal whose last entry said what this one heard."""
        if hears:
            step = key[1] if hears == ROUTER else hears[1]
            heard = Heard(hears[0], "message", step, TRACE_ID, head=self.head(hears))
        head, self.time = self.head(key), self.time + 1
        entry = Entry(
            version=1,
            task=self.sealed.task,
            actor=key[0],
            instance=key[1],
            seq=head.seq + 1,
            previous=head.hash,
            time=self.time,
            owner=Owner("operator/1", "work", 1, 1, "r"),
            heard=heard,
            events=events,
            **fields,
        )
        self.sealed.journals.setdefault(key, []).append(self.seal(key[0], "entry", entry))
        return entry

    def status(self, state, **fields):
        status = Status(
            version=1,
            task=self.sealed.task,
            result=Result(id=self.sealed.task, status=state),
            flow="main",
            submitter="operator",
            request_digest="",
            opened_at=EPOCH,
            updated_at=self.time,
            head=self.head(ROUTER),
            **fields,
        )
        self.sealed.status = self.seal("router", "status", status)

    def proof(self, body, signer="operator", task=None):
        message = m.AgentMessage(
            version=1,
            id="operator/1",
            task=task or self.sealed.task,
            step="task",
            sender="operator",
            receiver="router",
            body=body,
            trace_id=TRACE_ID,
            span_id="1" * 16,
            time=EPOCH,
        )
        return self.seal(signer, "message", message).decode()

    def open(self, input="secret question", proof=None, parent_span_id=None):
        request = m.Submit(input)
        proof = proof or self.proof(request)
        self.write(
            ROUTER,
            t.TaskOpened(request, "operator", TRACE_ID, None, parent_span_id),
            t.StepStarted("0", None, 0, 0, "do", "main", input),
            t.StepStarted("0-0", "0", 1, 0, "agent", "clerk", input),
            t.Dispatched("0-0", CLERK[1], "clerk"),
            heard=Heard("operator", "submit", "task", TRACE_ID, proof=proof),
            said=(Said(*CLERK, m.Assign(input, 60)),),
        )
        self.status("running", open_assignments=1)
        self.sealed.journals[CLERK] = []
        return self

    def begin(self, key=CLERK):
        brief = a.Brief("default", "small-1", "secret instructions")
        self.write(key, a.Assigned(m.Assign("", 60), brief), requested("e1"), hears=ROUTER)
        return self

    def finish(self, key, *events, output):
        said = Said("router", key[1], m.Finished("completed", output))
        self.write(key, *events, a.AssignmentEnded("completed"), said=(said,))

    def end(self, output):
        self.write(
            ROUTER,
            t.AssignmentClosed(CLERK[1], "completed"),
            t.StepEnded("0-0", "completed", output),
            t.StepEnded("0", "completed", output),
            t.TaskDecided("completed", output),
            t.TaskEnded("completed"),
            hears=CLERK,
        )
        self.status("completed")
        return self


def requested(effect):
    return a.ModelRequested(effect, f"hash-{effect}", 10, NOTHING)


def answered(effect):
    return a.ModelAnswered(effect, ModelReply("secret answer"), Usage(1, 100, 10, 0.25), 0.5)


def eventful_task(**opening):
    """A crash, a failed model call, a refused tool call and a retried one, and then an answer."""
    scribe = Scribe().open(**opening).begin()
    scribe.write(CLERK, a.ModelLost("e1", "crash"), requested("e2"), takeover=True)
    fault = ModelFault("transient", "secret fault")
    scribe.write(CLERK, a.ModelFailed("e2", fault, 0.5), requested("e3"))
    scribe.write(
        CLERK,
        answered("e3"),
        a.CallMade("c1", "erase", {}),
        a.CallEnded("c1", failure=Failure("forbidden", "secret refusal")),
        a.CallMade("c2", "look", {"at": "secret argument"}),
        a.ToolStarted("e4", "c2"),
    )
    failure = Failure("tool_error", "secret failure")
    scribe.write(CLERK, a.ToolStopped("e4", "c2", "failed", 1, failure), a.ToolStarted("e5", "c2"))
    result = a.CallEnded("c2", "secret result")
    scribe.write(CLERK, a.ToolStopped("e5", "c2", "done", 1), result, requested("e6"))
    output = {"text": "secret output", "confidence": 0.9}
    scribe.finish(CLERK, answered("e6"), output=output)
    return scribe.end(output)
