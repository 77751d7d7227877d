"""One reply, written in each of the three protocols, for a ModelServer's script."""

import json
from dataclasses import dataclass

from support.model_server import raw

APIS = ("chat", "responses", "messages")
SOURCE = {"url": "https://example.org/a", "title": "A"}


@dataclass
class Reply:
    text: str = ""
    calls: tuple = ()
    """Each is `(name, arguments)`. Their ids are theirs-0, theirs-1 and so on."""
    sealed: str = ""
    stop: str = "done"
    """Or `limit`, `refusal` or `pause`."""
    cited: bool = False
    read: int = 100
    cached: int = 0
    stored: int = 0
    written: int = 20
    reasoning: int = 0


def speaking(api, script):
    """`script` is a function of the request, or a list of replies of which the last repeats."""
    left = list(script) if isinstance(script, list) else None

    def answer(request):
        reply = script(request) if left is None else left.pop(0) if left[1:] else left[0]
        if not isinstance(reply, Reply):
            return reply
        whole, events = {"chat": _chat, "responses": _responses, "messages": _messages}[api](reply)
        stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        return raw(200, stream if request.get("stream") else whole)

    return answer


def error(status, message):
    return raw(status, {"error": {"type": "invalid_request_error", "message": message}})


def limit_of(request):
    return request.get("max_tokens") or request["max_output_tokens"]


def _halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def _openai_usage(reply, read, written):
    return {
        read: reply.read,
        written: reply.written,
        f"{read}_details": {"cached_tokens": reply.cached, "cache_write_tokens": reply.stored},
        f"{written}_details": {"reasoning_tokens": reply.reasoning},
    }


def _chat(reply):
    calls = [
        {
            "index": n,
            "id": f"theirs-{n}",
            "function": {"name": name, "arguments": json.dumps(given)},
        }
        for n, (name, given) in enumerate(reply.calls)
    ]
    rest = {
        "tool_calls": calls,
        "reasoning_details": [{"id": "theirs-0", "data": reply.sealed}] if reply.sealed else None,
        "refusal": "No." if reply.stop == "refusal" else None,
        "annotations": [{"type": "url_citation", "url_citation": SOURCE}] * reply.cited,
    }
    finish = {"finish_reason": "length" if reply.stop == "limit" else "stop"}
    usage = _openai_usage(reply, "prompt_tokens", "completion_tokens")
    events = [{"choices": [{"delta": {"content": half}}]} for half in _halves(reply.text)]
    events.append({"choices": [{"delta": rest, **finish}], "usage": usage})
    message = {"role": "assistant", "content": reply.text, **rest}
    return {"choices": [{"message": message, **finish}], "usage": usage}, events


def _responses(reply):
    items = [{"type": "reasoning", "id": "r", "encrypted_content": reply.sealed}] * bool(
        reply.sealed
    )
    notes = [{"type": "url_citation", **SOURCE}] * reply.cited
    part = {"type": "output_text", "text": reply.text, "annotations": notes}
    part = {"type": "refusal", "refusal": "No."} if reply.stop == "refusal" else part
    if reply.text or reply.stop == "refusal":
        items.append({"type": "message", "role": "assistant", "content": [part]})
    items += [
        {
            "type": "function_call",
            "call_id": f"theirs-{n}",
            "name": name,
            "arguments": json.dumps(a),
        }
        for n, (name, a) in enumerate(reply.calls)
    ]
    status = "incomplete" if reply.stop == "limit" else "completed"
    whole = {"status": status, "usage": _openai_usage(reply, "input_tokens", "output_tokens")}
    events = [{"type": "response.output_text.delta", "delta": half} for half in _halves(reply.text)]
    events += [{"type": "response.output_item.done", "item": item} for item in items]
    # The last event repeats the items, but not their encrypted reasoning.
    bare = [item | {"encrypted_content": None} for item in items]
    events.append({"type": f"response.{status}", "response": whole | {"output": bare}})
    return whole | {"output": items}, events


def _messages(reply):
    blocks, events = [], []

    def add(block, empty, *deltas):
        at = {"index": len(blocks)}
        blocks.append(block)
        events.append({"type": "content_block_start", **at, "content_block": block | empty})
        events.extend({"type": "content_block_delta", **at, "delta": each} for each in deltas)

    if reply.sealed:
        thought = {"thinking": "Hm.", "signature": reply.sealed}
        add({"type": "thinking", **thought}, dict.fromkeys(thought, ""), thought)
    if reply.text:
        cited = [SOURCE] * reply.cited
        deltas = [{"text": half} for half in _halves(reply.text)] + [{"citation": c} for c in cited]
        add(
            {"type": "text", "text": reply.text, "citations": cited},
            {"text": "", "citations": []},
            *deltas,
        )
    for n, (name, given) in enumerate(reply.calls):
        block = {"type": "tool_use", "id": f"theirs-{n}", "name": name, "input": given}
        add(block, {"input": {}}, *({"partial_json": half} for half in _halves(json.dumps(given))))
    reasons = {"limit": "max_tokens", "refusal": "refusal", "pause": "pause_turn"}
    stop = {"stop_reason": reasons.get(reply.stop, "tool_use" if reply.calls else "end_turn")}
    read = {
        "input_tokens": reply.read - reply.cached - reply.stored,
        "cache_read_input_tokens": reply.cached,
        "cache_creation_input_tokens": reply.stored,
    }
    details = {"thinking_tokens": reply.reasoning}
    written = {"output_tokens": reply.written, "output_tokens_details": details}
    events.insert(0, {"type": "message_start", "message": {"usage": read | {"output_tokens": 1}}})
    events.append({"type": "message_delta", "delta": stop, "usage": written})
    return {"content": blocks, **stop, "usage": read | written}, events
