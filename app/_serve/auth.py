"""Authenticates a request by its bearer token, and applies the team's limits to the caller."""

import hmac
import time
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from callboard._serve.errors import RefusalError
from callboard._serve.limits import QueueLimit, queue_full
from callboard._tasks import retries
from callboard._tasks.handle import TaskHandle
from callboard._tasks.service import TaskService
from callboard._tasks.submissions import Submission

_bearer = HTTPBearer(auto_error=False, description="From `callboard keys token NAME`.")


@dataclass(frozen=True)
class Bearer:
    tasks: TaskService
    """Acts as the caller, with the caller's rights."""
    _queue: QueueLimit
    _token: str = field(repr=False)

    async def submit(self, submission: Submission) -> TaskHandle:
        """Submit, unless the task is new and the team's queues are full."""
        async with self._queue.reserve() as has_room:
            if not has_room and not await self.tasks.exists(submission):
                raise queue_full(self._queue.limit)
            return await self.tasks.submit(submission)

    async def retry(self, id: str) -> TaskHandle:
        """Retry, unless that would start a task and the team's queues are full."""
        async with self._queue.reserve() as has_room:
            task = await retries.retry(self.tasks, id, again=has_room)
            if not has_room and (await task.status()).status == "failed":
                raise queue_full(self._queue.limit)
            return task

    async def fork(self, of: str, id: str, from_step: str, output: object) -> TaskHandle:
        """Fork, unless the team's queues are full."""
        async with self._queue.reserve() as has_room:
            if not has_room:
                raise queue_full(self._queue.limit)
            return await self.tasks.fork(of, id, from_step, output)

    def unguessable(self, body: bytes) -> bytes:
        """Return what to digest in place of a body that the team's guard has not yet seen.

        A masked value could be found from a plain digest by guessing. The token is not stored.
        """
        if self.tasks.deployment.input_guard is None:
            return body
        return hmac.digest(self._token.encode(), body, "sha256")

    def confirm(self) -> None:
        """Check the token again, since a revocation must also end a long response."""
        _identity(self.tasks, self._token)


def _identity(tasks: TaskService, token: str) -> str:
    if identity := tasks.identity_of(token):
        return identity
    raise _unauthorized("This token is unknown or revoked.", 'Bearer error="invalid_token"')


def _unauthorized(cause: str, challenge: str) -> RefusalError:
    message = f"{cause} `callboard keys token NAME` prints one."
    return RefusalError(401, "unauthorized", message, {"WWW-Authenticate": challenge})


async def _identify(
    request: Request, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> Bearer:
    if given is None:
        raise _unauthorized("Send the header `Authorization: Bearer TOKEN`.", "Bearer")
    state = request.app.state
    identity = _identity(state.tasks, given.credentials)
    return Bearer(state.tasks.for_caller(identity), state.queue, given.credentials)


Unmetered = Annotated[Bearer, Depends(_identify)]
"""A caller whose request has not been counted yet. The route must pass it to `metered`."""


async def metered(request: Request, caller: Unmetered) -> Bearer:
    request.app.state.rate.spend(caller.tasks.access.identity, time.monotonic())
    return caller


Caller = Annotated[Bearer, Depends(metered)]
