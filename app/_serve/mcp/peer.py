"""Who is calling, whichever transport they use, and what they are allowed to see and decide."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import mcp_types as types
from mcp.server.request_state import AESGCMRequestStateCodec, InvalidRequestState

from callboard._serve.exposed import ExposedFlow
from callboard._serve.mcp.forms import decision_of
from callboard._serve.mcp.results import MESSAGE_BYTES
from callboard._tasks.handle import TaskHandle, unknown_task
from callboard._tasks.service import TaskService
from callboard._tasks.submissions import Submission
from callboard.contracts.errors import CallboardError, Failure

_MISFITS = ("bad_decision", "bad_file", "not_json", "too_deep")


class Answered(NamedTuple):
    """What came of a form. It is sent again only if the reply had a fault."""

    fault: str = ""


@dataclass(frozen=True)
class Peer:
    tasks: TaskService
    """Acts as the caller, with the caller's rights."""
    flows: Mapping[str, ExposedFlow]
    submit: Callable[[Submission], Awaitable[TaskHandle]]
    unguessable: Callable[[bytes], bytes]
    confirm: Callable[[], None]
    """Raises if the caller may no longer be told anything."""
    explain: Callable[[Exception], Failure | None]
    """Returns what the caller is told of a refusal, and None for any other exception."""
    closing: asyncio.Event
    is_http: bool
    result_bytes: int = MESSAGE_BYTES
    traceparent: str = ""

    async def task(self, id: str) -> TaskHandle:
        """Return a task that the caller may see, if its flow is exposed."""
        status = await (task := self.tasks.task(id)).full_status()
        if not any(each.flow == status.flow for each in self.flows.values()):
            raise unknown_task(id)
        return task

    async def answer(self, task: TaskHandle, id: str, reply: types.ElicitResult) -> Answered:
        """Decide a question by a person's reply to its form. Nothing else in MCP decides one."""
        question = next((q for q in (await task.status()).waiting_for if q.id == id), None)
        try:
            if question and (decision := decision_of(question, reply)):
                await self.tasks.decide(id, *decision)
        except CallboardError as error:
            if error.code in _MISFITS:
                return Answered(fault=error.message)
            if error.code != "already_decided":
                raise
        return Answered()

    def seal(self, payload: bytes) -> str:
        """Encrypt state for the client to hand back, to any replica, as this identity alone."""
        return self._codec.seal(payload)

    def unseal(self, token: str) -> bytes:
        if not self.tasks.access.may("decide"):
            raise InvalidRequestState("this identity is sent no forms")
        return self._codec.unseal(token)

    @cached_property
    def _codec(self) -> AESGCMRequestStateCodec:
        return AESGCMRequestStateCodec([self.tasks.secret_for("mcp state")])
