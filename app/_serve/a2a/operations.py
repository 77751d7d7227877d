"""A2A's operations, whichever binding they came by."""

import asyncio
from collections.abc import Collection
from contextlib import aclosing, suppress

from a2a import types as a2a
from a2a.utils import errors
from a2a.utils.constants import TERMINAL_TASK_STATES
from a2a.utils.task import validate_history_length
from fastapi import Request, Response

from callboard._serve.a2a.bindings import Binding
from callboard._serve.a2a.card import base_url
from callboard._serve.a2a.listing import list_tasks
from callboard._serve.a2a.messages import Reply, start
from callboard._serve.a2a.request import content_of, parsed
from callboard._serve.a2a.stream import SETTLED, TaskStream, stopping
from callboard._serve.a2a.view import View, state_of
from callboard._serve.auth import Bearer
from callboard._serve.sse import disconnected
from callboard._tasks.handle import TaskHandle, unknown_task
from callboard.bus.concurrency import first_of
from callboard.contracts.base import Json
from callboard.contracts.status import ENDED, Status

CANCEL_SECONDS = 5.0
"""How long a cancel waits for the task to end. It is stored, and so takes effect regardless."""
_NO_PUSH = "This agent sends no push notifications. Subscribe to the task, or get it."
_PUSH_METHODS = (
    "CreateTaskPushNotificationConfig",
    "GetTaskPushNotificationConfig",
    "ListTaskPushNotificationConfigs",
    "DeleteTaskPushNotificationConfig",
)


async def perform(request: Request, caller: Bearer) -> Response:
    binding: Binding = request.state.binding
    method, params = await binding.read()
    call = _Operation(request, caller, params)
    match method:
        case "SendMessage":
            return binding.answer({"task": await call.send()})
        case "SendStreamingMessage":
            return await call.send_and_stream()
        case "SubscribeToTask":
            return await call.subscribe()
        case "GetTask":
            return binding.answer(await call.get())
        case "ListTasks":
            return binding.answer(await call.list())
        case "CancelTask":
            return binding.answer(await call.cancel())
        case "GetExtendedAgentCard":
            raise errors.UnsupportedOperationError("This agent has only its public card.")
    if method in _PUSH_METHODS:
        raise errors.PushNotificationNotSupportedError(_NO_PUSH)
    raise errors.MethodNotFoundError(f"A2A 1.0 has no method {method[:80]!r}.")


class _Operation:
    def __init__(self, request: Request, caller: Bearer, params: dict[str, Json]) -> None:
        self._request, self._caller, self._params = request, caller, params
        self._tasks, self._state = caller.tasks, request.app.state
        self._view = View(caller.tasks, self._state.skills, base_url(request))

    async def send(self) -> Json:
        asked = parsed(self._params, a2a.SendMessageRequest)
        task = await self._deliver(asked)
        if asked.configuration.return_immediately:
            return await self._view.task(await task.standing())
        left, closed = disconnected(self._request.receive), self._state.closed.wait()
        interrupted, status = await first_of(_once_in(SETTLED, task), left, closed)
        if interrupted:
            raise stopping()
        self._caller.confirm()
        return await self._view.task(status)

    async def send_and_stream(self) -> Response:
        task = await self._deliver(parsed(self._params, a2a.SendMessageRequest))
        status = await task.standing()
        return TaskStream(self._request, self._caller, self._view, task, status, SETTLED)

    async def subscribe(self) -> Response:
        asked = parsed(self._params, a2a.SubscribeToTaskRequest)
        task, status = await self._find(asked.id, asked.tenant)
        if (state := status.result.status) in ENDED:
            raise errors.UnsupportedOperationError(f"The task is {state} already. Get it instead.")
        until = TERMINAL_TASK_STATES
        return TaskStream(self._request, self._caller, self._view, task, status, until)

    async def get(self) -> Json:
        validate_history_length(asked := parsed(self._params, a2a.GetTaskRequest))
        _, status = await self._find(asked.id, asked.tenant)
        return await self._view.task(status)

    async def list(self) -> Json:
        return await list_tasks(self._tasks, self._view, parsed(self._params, a2a.ListTasksRequest))

    async def cancel(self) -> Json:
        asked = parsed(self._params, a2a.CancelTaskRequest)
        task, status = await self._find(asked.id, asked.tenant)
        reason = (self._params.get("metadata") or {}).get("reason")
        await task.cancel(reason if isinstance(reason, str) else "")
        if (state := status.result.status) in ENDED:
            raise errors.TaskNotCancelableError(f"The task is {state} already.")
        with suppress(TimeoutError):
            async with asyncio.timeout(CANCEL_SECONDS):
                await _once_in(TERMINAL_TASK_STATES, task)
        return await self._view.task(await task.standing())

    async def _deliver(self, asked: a2a.SendMessageRequest) -> TaskHandle:
        validate_history_length(asked.configuration)
        if asked.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError(_NO_PUSH)
        content = content_of(asked.message, self._params["message"])
        if not asked.message.task_id:
            trace = self._request.headers.get("traceparent", "")
            return await start(self._caller, self._state.skills, asked, content, trace)
        task, status = await self._find(asked.message.task_id, asked.tenant)
        await Reply(self._tasks, task, asked.message, content).deliver(status)
        return task

    async def _find(self, id: str, tenant: str) -> tuple[TaskHandle, Status]:
        self._tasks.access.chosen_tenant(tenant or None)
        status = await (task := self._tasks.task(id)).standing()
        if status.flow not in self._view.skills or tenant not in ("", status.tenant):
            raise unknown_task(id)
        return task, status


async def _once_in(states: Collection[a2a.TaskState], task: TaskHandle) -> Status:
    async with aclosing(task.standings()) as standings:
        while state_of(status := await anext(standings)) not in states:
            pass
    return status
