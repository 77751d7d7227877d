"""A client's side of the bus: who it is, what it has asked for, and waiting for news."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from msgspec.structs import replace

from callboard.actors.runtime.post import BadMessageError, Post
from callboard.bus.base import ConflictError
from callboard.contracts.entries import span_id
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER, TASK, AgentMessage, Body, Cancel, Decide, Submit
from callboard.contracts.routing import LANES, requests_subject
from callboard.contracts.status import Question, Status
from callboard.contracts.values import digest
from callboard.contracts.versions import TooNewError

if TYPE_CHECKING:
    from callboard.actors.host import Host


class Desk:
    """Each request is also appended to a log of its task's requests.

    That log lets clients settle races among themselves, and see what has been asked but not yet
    applied, while no router is running.
    """

    def __init__(self, post: Post, identity: str, host: "Host | None" = None) -> None:
        self.post, self.bus = post, post.bus
        self.identity = identity
        self.host = host
        self._waiters: set[asyncio.Event] = set()
        self._troubles: dict[str, CallboardError] = {}
        if host:
            host.failure.add_done_callback(lambda _: self._wake_all())
            host.presence.trouble = self._hear_trouble

    def may(self, role: str) -> bool:
        return role in self.post.keys.roster.roles(self.identity)

    def require(self, role: str) -> None:
        if not self.may(role):
            raise CallboardError(
                "forbidden",
                f"{self.identity!r} lacks the role '{role}'. Use an identity that has it.",
            )

    def message(
        self, task: str, body: Body, trace_id: str, parent_id: str | None = None
    ) -> AgentMessage:
        now = self.bus.now()
        return AgentMessage(
            id=f"{self.identity}/{digest(task, trace_id, str(body.__struct_config__.tag), now)}",
            task=task,
            step=TASK,
            sender=self.identity,
            receiver=ROUTER,
            body=body,
            trace_id=trace_id,
            span_id=span_id(task, TASK),
            parent_id=parent_id,
            time=now,
        )

    async def request(
        self,
        message: AgentMessage,
        needed: Callable[[list[AgentMessage]], bool],
        *,
        first: bool = False,
        status: Status | None = None,
    ) -> None:
        """Sends the message, unless `needed` says otherwise of the task's earlier requests.

        If `status` does not show the last of those as applied, this one is made to wait for it.
        """
        while True:
            earlier, position = ([], 0) if first else await self._read(message.task)
            if not needed([each for each, _ in earlier]):
                return
            ahead = [pair for pair in earlier if status and is_pending(pair[0], status)]
            if ahead:
                await self.post.forward(*ahead[-1], self.identity)  # Its client may have died.
                message = replace(message, cause=ahead[-1][0].id)
            blobs: dict[str, bytes] = {}
            outgoing, subject = self.post.outgoing(message, blobs), requests_subject(message.task)
            await self.post.put_blobs(message.task, blobs)
            try:
                await self.bus.commit(subject, position, outgoing.data, [outgoing])
                return
            except ConflictError:
                first = False

    async def pending(
        self, task: str, status: Status | None, *, resend: bool = False
    ) -> list[AgentMessage]:
        """Requests that the router has not applied. A client may have died before sending one."""
        requests, _ = await self._read(task)
        pending = [(m, sealed) for m, sealed in requests if is_pending(m, status)]
        for message, sealed in pending if resend else ():
            await self.post.forward(message, sealed, self.identity)
        return [message for message, _ in pending]

    async def queued(self, limit: int) -> list[AgentMessage]:
        """What waits in the router's inbox, oldest first within each lane."""
        waiting = [sealed for lane in LANES for sealed in await self.bus.peek(ROUTER, lane, limit)]
        return [message for sealed in waiting if (message := await self._open(sealed))]

    async def _read(self, task: str) -> tuple[list[tuple[AgentMessage, bytes]], int]:
        records = await self.bus.read(requests_subject(task))
        opened = [(await self._open(sealed), sealed) for _, sealed in records]
        return [(m, sealed) for m, sealed in opened if m], records[-1].position if records else 0

    async def _open(self, sealed: bytes) -> AgentMessage | None:
        try:
            return await self.post.open_message(sealed, ROUTER)
        except (BadMessageError, TooNewError):
            return None

    @asynccontextmanager
    async def following(self, subject: str) -> AsyncIterator[asyncio.Event]:
        async with self.bus.follow(subject) as changed:
            self._waiters.add(changed)
            try:
                yield changed
            finally:
                self._waiters.discard(changed)

    def check(self, task: str) -> None:
        """Raises if the actors here cannot finish the task, so that no wait is endless."""
        if self.host and self.host.failure.done():
            raise self.host.failure.result()
        if trouble := self._troubles.get(task):
            raise trouble

    def _hear_trouble(self, task: str, error: CallboardError) -> None:
        self._troubles[task] = error
        # Forgotten before the actors try again, by when a backup may have been restored.
        asyncio.get_running_loop().call_later(20, self._troubles.pop, task, None)
        self._wake_all()

    def _wake_all(self) -> None:
        for changed in self._waiters:
            changed.set()


def is_pending(request: AgentMessage, status: Status | None) -> bool:
    if status is None:
        return True
    return not isinstance(request.body, Submit) and request.id not in status.receipts


def still_open(questions: Iterable[Question], pending: list[AgentMessage]) -> list[Question]:
    """Leave out the questions that a request on its way will decide or withdraw."""
    decided = {m.body.question for m in pending if isinstance(m.body, Decide)}
    cancelled = any(isinstance(m.body, Cancel) for m in pending)
    return [q for q in questions if q.id not in decided and (q.advisory or not cancelled)]
