"""A loopback model that speaks OpenAI's chat protocol, and costs as little as it can.

POST /v1/chat/completions  calls the request's tool `tool_calls` times, then answers in text
GET  /stats                counts of calls

It takes its settings as JSON, and prints its base URL. workloads.py explains the replies.
"""

import asyncio
import json
import random
import re
import sys
import time
from dataclasses import dataclass, field
from typing import Any, cast

MARK = re.compile(rb"\[([\w-]+):(\d+)\]")
REPLY_BYTES = 200
PIECE_BYTES = 4000
CHAT_REPLY = "x" * REPLY_BYTES
WRITING_SECONDS = 0.15


@dataclass
class Model:
    delay_seconds: float = 0
    tool_calls: int = 1
    hang_at: int = 0
    """The first time that a run makes the call with this number, it gets no answer."""
    stream_bytes: int = 0
    """If set, every answer is a stream of this much text."""
    think_seconds: float = 0
    """If set, every answer is a stream that starts after about this long, with the time."""
    chats: bool = False
    """Prompts have no marks, and each message of the user's is followed by one tool call."""
    prompt_bytes: int = 0
    calls: int = 0
    in_flight: int = 0
    most_in_flight: int = 0
    hung: set[str] = field(default_factory=set)

    def complete(self, body: bytes) -> dict[str, Any] | None:
        marks = MARK.findall(body)
        self.prompt_bytes += len(body)
        if self.chats or self.think_seconds:
            has_result = json.loads(body)["messages"][-1]["role"] == "tool"
            marks = [(b"chat", b"%d" % has_result)]
        [run] = {run.decode() for run, _ in marks}
        number = 1 + sum(int(count) for _, count in marks)
        self.calls += 1
        if number == self.hang_at and run not in self.hung:
            self.hung.add(run)
            return None
        message: dict[str, Any] = {"role": "assistant", "content": None}
        if b'"lookup"' in body and number <= self.tool_calls:
            call = {"name": "lookup", "arguments": json.dumps({"key": f"{run}/{number}"})}
            message["tool_calls"] = [{"id": f"call_{number}", "type": "function", "function": call}]
        else:
            message["content"] = (
                CHAT_REPLY if self.chats else f"[{run}:{number}] ".ljust(REPLY_BYTES, "x")
            )
        finish = "stop" if message["content"] else "tool_calls"
        read, written = len(body) // 4, REPLY_BYTES // 4
        return {
            "id": f"chatcmpl-{self.calls}",
            "object": "chat.completion",
            "created": 1_700_000_000,
            "model": "stub",
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": {
                "prompt_tokens": read,
                "completion_tokens": written,
                "total_tokens": read + written,
            },
        }

    def stats(self) -> dict[str, int]:
        counts = {"calls": self.calls, "most_in_flight": self.most_in_flight}
        return counts | {"hung": len(self.hung), "prompt_bytes": self.prompt_bytes}


class Connection(asyncio.Protocol):
    """Bare HTTP/1.1, because a web framework would take CPU from the system being measured."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.buffer = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        while (head_end := self.buffer.find(b"\r\n\r\n")) >= 0:
            head = bytes(self.buffer[: head_end + 2]).lower()
            length = head.partition(b"\r\ncontent-length:")[2].partition(b"\r\n")[0]
            end = head_end + 4 + int(length or 0)
            if len(self.buffer) < end:
                return
            body = bytes(self.buffer[head_end + 4 : end])
            del self.buffer[:end]
            if head.startswith(b"get /stats "):
                self.send(self.model.stats())
            else:
                self.call(body)

    def call(self, body: bytes) -> None:
        model = self.model
        try:
            completion = model.complete(body)
        except ValueError:
            self.send({"error": {"message": "Send the marks of one run."}}, b"400 Bad Request")
            return
        model.in_flight += 1
        model.most_in_flight = max(model.most_in_flight, model.in_flight)
        if completion and model.delay_seconds:
            asyncio.get_running_loop().call_later(model.delay_seconds, self.answer, completion)
        elif completion:
            self.answer(completion)

    def answer(self, completion: dict[str, Any]) -> None:
        self.model.in_flight -= 1
        if self.transport.is_closing():
            return
        if self.model.think_seconds:
            # The pause varies, so that it is in step with no poll.
            pause = self.model.think_seconds * random.uniform(0.8, 1.2)
            asyncio.get_running_loop().call_later(pause, self.stream_slowly, completion)
        elif self.model.stream_bytes:
            self.stream(completion)
        else:
            self.send(completion)

    def stream(self, completion: dict[str, Any]) -> None:
        choices: list[object] = [{"index": 0, "delta": {"content": "~" * PIECE_BYTES}}]
        choices *= self.model.stream_bytes // PIECE_BYTES
        choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
        chunks = [*(json.dumps(completion | {"choices": [each]}) for each in choices), "[DONE]"]
        self.write("".join(f"data: {each}\n\n" for each in chunks), b"text/event-stream")

    def stream_slowly(self, completion: dict[str, Any]) -> None:
        def chunk(text: str, finish: str | None) -> bytes:
            choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish}
            return f"data: {json.dumps(completion | {'choices': [choice]})}\n\n".encode()

        last = chunk("Goodbye.", "stop") + b"data: [DONE]\n\n"
        first = chunk(f"{time.monotonic()} ", None)
        head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncontent-length: %d\r\n\r\n"
        self.transport.write(head % len(first + last) + first)
        asyncio.get_running_loop().call_later(WRITING_SECONDS, self.transport.write, last)

    def send(self, payload: dict[str, Any], status: bytes = b"200 OK") -> None:
        self.write(json.dumps(payload), b"application/json", status)

    def write(self, body: str, kind: bytes, status: bytes = b"200 OK") -> None:
        self.transport.write(
            b"HTTP/1.1 %b\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n%b"
            % (status, kind, len(body), body.encode())
        )


async def serve(model: Model) -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(model), "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(Model(**json.loads(sys.argv[1]))))
