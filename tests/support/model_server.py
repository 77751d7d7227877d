"""A real OpenAI-compatible server on loopback, whose answers come from a script.

    with ModelServer(lambda request: "Hello") as server:
        ...  # point a model's base_url at server.url

A script takes the decoded request and returns text, `calls(...)`, `raw(...)` or `HANG`. A sync
script runs in a thread of its own, so it may block; an async one runs on the server's loop.
"""

import asyncio
import inspect
import json
import threading
import traceback
from concurrent.futures import Future
from dataclasses import dataclass, field

from aiohttp import web

HANG = object()
"""Never answer: the call stays open until the client hangs up or the server stops."""


@dataclass(frozen=True)
class Calls:
    calls: tuple


@dataclass(frozen=True)
class Raw:
    status: int
    body: object
    headers: dict = field(default_factory=dict)


def calls(*named_arguments):
    """A reply that calls tools, each given as `(name, arguments)`."""
    return Calls(named_arguments)


def raw(status, body, headers=None):
    """An exact reply. Text and bytes go as they are, an async generator's bytes as they come, and
    any other body as JSON."""
    return Raw(status, body, headers or {})


def completion(text, usage, **message):
    """A whole reply, with this usage and more fields in its message."""
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": "stop"}
    return raw(200, {"choices": [choice], "usage": usage})


def echo(request):
    """Answers `system message(last user message)`, so that a result shows the path it took."""

    def said_by(role):
        return [m["content"] for m in request["messages"] if m["role"] == role] or [""]

    return f"{said_by('system')[0]}({said_by('user')[-1]})"


class ModelServer:
    def __init__(self, script=echo):
        self.script = script
        self.requests = []
        """Decoded bodies, in order of arrival."""
        self.headers = []
        """The headers of each of `requests`."""
        self.paths = []
        """What followed /v1/ in each of `requests`."""
        self.disconnects = []
        """The requests whose client hung up before the answer."""
        self._changed = threading.Condition()
        self._errors = []

    def __enter__(self):
        started = Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(started)))
        self._thread.daemon = True
        self._thread.start()
        self.url = f"http://127.0.0.1:{started.result(30)}/v1"
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join(30)
        if self._errors:
            raise AssertionError("The model's script raised an error.") from self._errors[0]

    def wait_for(self, n_requests, timeout=30):
        """Blocks until that many calls have arrived. In an async test, use `arrived`."""
        self._wait(self.requests, n_requests, timeout, "requests")

    def wait_for_disconnects(self, count, timeout=30):
        self._wait(self.disconnects, count, timeout, "disconnects")

    async def arrived(self, n_requests, timeout=30):
        await asyncio.to_thread(self.wait_for, n_requests, timeout)

    async def disconnected(self, count, timeout=30):
        await asyncio.to_thread(self.wait_for_disconnects, count, timeout)

    def _wait(self, seen, count, timeout, what):
        with self._changed:
            if not self._changed.wait_for(lambda: len(seen) >= count, timeout):
                raise TimeoutError(f"Expected {count} {what}, but saw {len(seen)}.")

    def _record(self, seen, request):
        with self._changed:
            seen.append(request)
            self._changed.notify_all()

    async def _serve(self, started):
        self._loop = asyncio.get_running_loop()
        self._stopping = asyncio.Event()
        app = web.Application(client_max_size=1 << 30)
        app.router.add_post("/v1/{path:chat/completions|responses|messages}", self._handle)
        runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None
        )
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        started.set_result(runner.addresses[0][1])
        await self._stopping.wait()
        await runner.cleanup()

    async def _handle(self, http):
        request = json.loads(await http.read())
        self.headers.append(http.headers)
        self.paths.append(http.match_info["path"])
        self._record(self.requests, request)
        try:
            answer = await self._ask_script(request)
            if answer is HANG:
                await asyncio.Future()
            return _response(request, answer)
        except asyncio.CancelledError:
            if not self._stopping.is_set():
                self._record(self.disconnects, request)
            raise
        except Exception as error:
            self._errors.append(error)
            return web.json_response({"error": {"message": traceback.format_exc()}}, status=400)

    async def _ask_script(self, request):
        script = self.script
        if script is echo or inspect.iscoroutinefunction(script):
            answer = script(request)
        else:
            answer = await asyncio.wrap_future(_in_thread(script, request))
        return await answer if inspect.isawaitable(answer) else answer


def _in_thread(script, request):
    """A daemon thread per call: no pool to exhaust, and a blocked script cannot hang the exit."""
    outcome = Future()
    outcome.set_running_or_notify_cancel()

    def run():
        try:
            outcome.set_result(script(request))
        except StopIteration:
            outcome.set_exception(RuntimeError("The script has run out of answers."))
        except BaseException as error:
            outcome.set_exception(RuntimeError(repr(error)).with_traceback(error.__traceback__))

    threading.Thread(target=run, daemon=True).start()
    return outcome


def _response(request, answer):
    if isinstance(answer, Raw):
        is_exact = isinstance(answer.body, str | bytes) or inspect.isasyncgen(answer.body)
        body = answer.body if is_exact else json.dumps(answer.body)
        response = web.Response(status=answer.status, body=body, headers=answer.headers)
        if "content-type" not in map(str.lower, answer.headers):
            is_stream = isinstance(body, str) and body.startswith("data:")
            response.content_type = "text/event-stream" if is_stream else "application/json"
        return response
    message, finish, usage = _completion(request, answer)
    if request.get("stream"):
        events = [*map(json.dumps, _chunks(request, message, finish, usage)), "[DONE]"]
        text = "".join(f"data: {event}\n\n" for event in events)
        return web.Response(text=text, content_type="text/event-stream")
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return web.json_response({"object": "chat.completion", "choices": [choice], "usage": usage})


def _completion(request, answer):
    """A token is four characters. Text is never cut, but the usage stays within the limit."""
    if isinstance(answer, Calls):
        tool_calls = [_tool_call(n, *call) for n, call in enumerate(answer.calls)]
        message = {"role": "assistant", "content": None, "tool_calls": tool_calls}
        finish, written = "tool_calls", json.dumps(answer.calls)
    elif isinstance(answer, str):
        message, finish, written = {"role": "assistant", "content": answer}, "stop", answer
    else:
        raise TypeError(f"A script returns text, calls(), raw() or HANG, not {answer!r}.")
    limit = request.get("max_completion_tokens") or request.get("max_tokens") or len(written)
    read = len(json.dumps(request["messages"], ensure_ascii=False)) // 4
    wrote = max(1, min(len(written) // 4, limit))
    usage = {"prompt_tokens": read, "completion_tokens": wrote, "total_tokens": read + wrote}
    return message, finish, usage


def _tool_call(number, name, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    function = {"name": name, "arguments": text}
    return {"id": f"call_{number}", "type": "function", "function": function}


def _chunks(request, message, finish, usage):
    text = message["content"] or ""
    deltas = [{"role": "assistant"}]
    deltas += [{"content": text[start : start + 8]} for start in range(0, len(text), 8)]
    for index, call in enumerate(message.get("tool_calls", ())):
        deltas.append({"tool_calls": [{"index": index, **call}]})
    for delta in deltas:
        yield {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]}
    if request.get("stream_options", {}).get("include_usage"):
        yield {"choices": [], "usage": usage}
