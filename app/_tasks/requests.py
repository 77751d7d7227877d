"""Sends clients' requests to the router, and keeps a log of them for each task.

The log lets clients settle races among themselves, and see what has been asked but not yet applied,
even while no router is running.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count

from msgspec.structs import replace

from callboard.actors.runtime.signed_bus import BadMessageError, SignedBus, addressed
from callboard.bus.base import ConflictError
from callboard.contracts.entries import span_id
from callboard.contracts.messages import (
    ROUTER,
    TASK,
    AgentMessage,
    Body,
    Cancel,
    Decide,
    SendSignal,
    Submit,
)
from callboard.contracts.routing import LANES, requests_subject
from callboard.contracts.status import Question, Result, Status, request_digest
from callboard.contracts.tenants import TENANTS_VERSION
from callboard.contracts.values import digest
from callboard.contracts.versions import FIRST_VERSION, TooNewError

SHORT_LOG = 8


class RequestLog:
    def __init__(self, signed: SignedBus, identity: str, publisher: str) -> None:
        self._signed, self._bus = signed, signed.bus
        self._identity = identity
        self._publisher = publisher
        """The connection's identity. NATS lets it publish only under this name, whoever signed."""
        self._signals = count()

    def message(
        self, task: str, body: Body, trace_id: str, parent_id: str | None = None
    ) -> AgentMessage:
        now = self._bus.now()
        # A router that knows no tenants would refuse a bound identity, so have it postpone instead.
        is_bound = self._signed.keys.roster.tenant(self._identity) is not None
        # Only signals can rightly be sent several at one instant.
        own = (body, next(self._signals)) if isinstance(body, SendSignal) else ()
        mark = digest(task, trace_id, str(body.__struct_config__.tag), now, *own)
        return AgentMessage(
            version=TENANTS_VERSION if is_bound else FIRST_VERSION,
            id=f"{self._identity}/{mark}",
            task=task,
            step=TASK,
            sender=self._identity,
            receiver=ROUTER,
            body=body,
            trace_id=trace_id,
            span_id=span_id(task, TASK),
            parent_id=parent_id,
            time=now,
        )

    def keyed_id(self, task: str, key: str) -> str:
        """Return the id of a request that counts once, however often this identity sends it."""
        return f"{self._identity}/{digest(task, key)}"

    async def sent_with(self, task: str, key: str) -> Body | None:
        """Return the decision or signal that this identity has sent with that key, if any."""
        stored, _ = await self._read(task)
        for message, sealed in stored:
            body = message.body
            is_signal = isinstance(body, SendSignal) and body.key == key
            if message.sender == self._identity and (
                is_signal or message.id == self.keyed_id(task, key)
            ):
                if is_pending(message, await self._signed.status(task)):
                    await self._resend(message, sealed)
                return body
        return None

    async def send(
        self,
        message: AgentMessage,
        status: Status | None,
        needed: Callable[[list[AgentMessage]], bool] = lambda earlier: True,
    ) -> bool:
        """Log and send the message, unless `needed` is false for the task's earlier requests.

        If an earlier request is still pending, the router is made to apply that one first.
        """
        # A submission is almost always its task's first request, and a conflict shows if it is not.
        read = self._read_last if isinstance(message.body, SendSignal) else self._read
        stored, position = ([], 0) if _is_submit(message) else await read(message.task)
        while needed([earlier for earlier, _ in stored]):
            if ahead := [pair for pair in stored if status and is_pending(pair[0], status)]:
                await self._resend(*ahead[-1])
                message = replace(message, cause=ahead[-1][0].id)
            blobs: dict[str, bytes] = {}
            outgoing = self._signed.outgoing(message, blobs)._replace(sender=self._publisher)
            await self._signed.put_blobs(message.task, blobs)
            with suppress(ConflictError):
                subject = requests_subject(message.task)
                await self._bus.commit(subject, position, outgoing.data, [outgoing])
                return True
            stored, position = await read(message.task)
        return False

    async def send_unlogged(self, message: AgentMessage) -> None:
        """Send a request that is about no one task."""
        blobs: dict[str, bytes] = {}
        outgoing = self._signed.outgoing(message, blobs)._replace(sender=self._publisher)
        await self._signed.put_blobs(message.task, blobs)
        await self._bus.send(outgoing)

    async def pending(
        self, task: str, status: Status | None, *, resend: bool = False
    ) -> list[AgentMessage]:
        """Return the task's requests that `status` does not show as applied."""
        # Only signals make a log long, and the router applies its requests in order.
        if status and len(status.receipts) > SHORT_LOG and not resend:
            last, _ = await self._read_last(task)
            if not any(is_pending(message, status) for message, _ in last):
                return []
        stored, _ = await self._read(task)
        pending = [pair for pair in stored if is_pending(pair[0], status)]
        for pair in pending if resend else ():
            await self._resend(*pair)
        return [message for message, _ in pending]

    async def earliest(self, task: str) -> list[AgentMessage]:
        """Return the first request if that is a submission, and otherwise all of them."""
        if not (records := await self._bus.read(requests_subject(task), 0, 1)):
            return []
        first = await self._open(records[0].data)
        is_submission = first and _is_submit(first) and first.task == task
        return [first] if first and is_submission else await self.pending(task, None)

    async def queued(self, limit: int) -> list[AgentMessage]:
        """Return what waits in the router's inbox, oldest first within each lane."""
        waiting = [each for lane in LANES for each in await self._bus.peek(ROUTER, lane, limit)]
        return [message for sealed in waiting if (message := await self._open(sealed))]

    async def _resend(self, message: AgentMessage, sealed: bytes) -> None:
        """Send a logged request again, since its client may have died before sending it."""
        await self._bus.send(addressed(message, sealed)._replace(sender=self._publisher))

    async def _read(self, task: str) -> tuple[list[tuple[AgentMessage, bytes]], int]:
        records = await self._bus.read(requests_subject(task))
        opened = [(await self._open(sealed), sealed) for _, sealed in records]
        return [(m, sealed) for m, sealed in opened if m], records[-1].position if records else 0

    async def _read_last(self, task: str) -> tuple[list[tuple[AgentMessage, bytes]], int]:
        """Like `_read`, without the requests before the last one that this client can open."""
        if (record := await self._bus.read_last(requests_subject(task))) is None:
            return [], 0
        message = await self._open(record.data)
        return ([(message, record.data)], record.position) if message else await self._read(task)

    async def _open(self, sealed: bytes) -> AgentMessage | None:
        with suppress(BadMessageError, TooNewError):
            return await self._signed.open_message(sealed, ROUTER)
        return None


def _is_submit(message: AgentMessage) -> bool:
    return isinstance(message.body, Submit)


def submissions(messages: Iterable[AgentMessage]) -> list[AgentMessage]:
    return list(filter(_is_submit, messages))


def is_pending(request: AgentMessage, status: Status | None) -> bool:
    return status is None or not (_is_submit(request) or request.id in status.receipts)


def still_open(questions: Iterable[Question], pending: list[AgentMessage]) -> list[Question]:
    """Leave out the questions that a pending request will decide, answer or withdraw."""
    decided = {m.body.question for m in pending if isinstance(m.body, Decide)}
    cancelled = any(isinstance(m.body, Cancel) for m in pending)
    signals = Counter(m.body.name for m in pending if isinstance(m.body, SendSignal))
    left = []
    for question in questions:
        if question.signal and signals[question.signal]:
            signals[question.signal] -= 1
        elif question.id not in decided and (question.advisory or not cancelled):
            left.append(question)
    return left


def implied_status(submission: AgentMessage) -> Status:
    """Return the status of a task that is submitted, but that no router has opened yet."""
    request = submission.body
    assert isinstance(request, Submit)
    return Status(
        version=FIRST_VERSION,
        task=submission.task,
        result=Result(id=submission.task, status="running", trace_id=submission.trace_id),
        flow=request.flow,
        submitter=submission.sender,
        request_digest=request_digest(request),
        opened_at=submission.time,
        updated_at=submission.time,
        session=request.session,
        asked_nothing=True,
        tenant=request.tenant,
    )
