"""Writes a stored reply in either of OpenAI's APIs. Even a stream is written all at once."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from callboard.actors.models.output import find_json, is_json
from callboard.contracts.base import Json
from callboard.contracts.models import ModelReply
from callboard.contracts.values import as_text

Body = dict[str, Json]


class Answer(msgspec.Struct):
    id: str
    time: int
    model: str
    call_ids: list[str]
    reply: ModelReply

    @property
    def calls(self) -> list[tuple[str, Body]]:
        return [
            (id, {"name": call.name, "arguments": as_text(call.arguments)})
            for id, call in zip(self.call_ids, self.reply.calls, strict=True)
        ]


def answer_to(asked: Body, output: Json) -> Answer:
    """Hold the text to `stop` and to bare JSON, which not every protocol or server does."""
    answer = msgspec.convert(output, Answer)
    text = answer.reply.text
    for stop in asked.get("options", {}).get("stop", ()):
        text = text.partition(stop)[0]
    if "output_schema" in asked and not (answer.reply.calls or is_json(text)):
        with suppress(ValueError):
            text = msgspec.json.encode(find_json(text)).decode()
    return replace(answer, reply=replace(answer.reply, text=text))


def completion(answer: Answer, body: Body) -> Body:
    reply = answer.reply
    message: Body = {"role": "assistant", "content": reply.text}
    if calls := [{"id": id, "type": "function", "function": each} for id, each in answer.calls]:
        message |= {"content": reply.text or None, "tool_calls": calls}
    reason = "length" if reply.cut_off else "tool_calls" if calls else "stop"
    return {
        "id": f"chatcmpl-{answer.id}",
        "object": "chat.completion",
        "created": answer.time,
        "model": answer.model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": _usage(reply, "prompt_tokens", "completion_tokens"),
    }


def completion_stream(answer: Answer, body: Body) -> Iterator[Body]:
    whole: Body = completion(answer, body) | {"object": "chat.completion.chunk"}
    (choice,), usage = whole.pop("choices"), whole.pop("usage")
    calls = choice["message"].pop("tool_calls", ())
    pieces = [{"tool_calls": [{"index": n, **call}]} for n, call in enumerate(calls)]
    for delta in (choice["message"], *pieces, {}):
        reason = None if delta else choice["finish_reason"]
        yield whole | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}
    match body:
        case {"stream_options": {"include_usage": True}}:
            yield whole | {"choices": [], "usage": usage}


def response(answer: Answer, body: Body) -> Body:
    reply = answer.reply
    status = "incomplete" if reply.cut_off else "completed"
    items: list[Body] = [
        {"type": "function_call", "id": f"fc_{id}", "call_id": id, "status": status, **function}
        for id, function in answer.calls
    ]
    if reply.text or not items:
        part = {"type": "output_text", "text": reply.text, "annotations": [], "logprobs": []}
        message = {"type": "message", "id": f"msg_{answer.id}", "role": "assistant"}
        items.insert(0, message | {"status": status, "content": [part]})
    return {
        "id": f"resp_{answer.id}",
        "object": "response",
        "created_at": answer.time,
        "model": answer.model,
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if reply.cut_off else None,
        "output": items,
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": body.get("tools") or [],
        "text": body.get("text") or {"format": {"type": "text"}},
        "usage": _usage(reply, "input_tokens", "output_tokens"),
    }


def response_stream(answer: Answer, body: Body) -> Iterator[Body]:
    for number, (kind, fields) in enumerate(_events(response(answer, body))):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _events(whole: Body) -> Iterator[tuple[str, Body]]:
    begun: Body = whole | {
        "status": "in_progress",
        "output": [],
        "usage": None,
        "incomplete_details": None,
    }
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(whole["output"]):
        at = {"output_index": index, "item_id": item["id"]}
        empty: Body = {"content": []} if item["type"] == "message" else {"arguments": ""}
        opened = item | empty | {"status": "in_progress"}
        yield "output_item.added", {"output_index": index, "item": opened}
        if item["type"] == "message":
            (part,), at = item["content"], at | {"content_index": 0}
            yield "content_part.added", at | {"part": part | {"text": ""}}
            yield "output_text.delta", at | {"delta": part["text"], "logprobs": []}
            yield "output_text.done", at | {"text": part["text"], "logprobs": []}
            yield "content_part.done", at | {"part": part}
        else:
            function = {"name": item["name"], "arguments": item["arguments"]}
            yield "function_call_arguments.delta", at | {"delta": item["arguments"]}
            yield "function_call_arguments.done", at | function
        yield "output_item.done", {"output_index": index, "item": item}
    yield whole["status"], {"response": whole}


def _usage(reply: ModelReply, read: str, written: str) -> Body:
    cache_writes = reply.other_usage.get("cache_write_tokens", 0)
    return {
        read: reply.input_tokens,
        written: reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
        f"{read}_details": {
            "cached_tokens": reply.cached_tokens,
            "cache_write_tokens": cache_writes,
        },
        f"{written}_details": {"reasoning_tokens": reply.reasoning_tokens},
    }
