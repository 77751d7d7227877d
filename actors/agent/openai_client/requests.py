"""Maps a guest's request, in either of OpenAI's APIs, to what `guest_prompts` stores."""

from contextlib import suppress

import msgspec

from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import KEY, file_from
from callboard.contracts.values import as_text

Body = dict[str, Json]
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_OPTIONS = (
    *("temperature", "top_p", "seed", "presence_penalty", "frequency_penalty"),
    *("parallel_tool_calls", "reasoning_effort", "verbosity"),
)
_LIMITS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
_MAPPED = {*_OPTIONS, *_LIMITS, "messages", "tools", "tool_choice", "response_format", "stop"}
_IGNORED = {
    *("model", "stream", "stream_options", "store", "include", "metadata", "user", "truncation"),
    *("safety_identifier", "service_tier", "prediction"),
}
_SERVER_STATE = ("previous_response_id", "conversation", "background", "prompt")
_NO_STATE = "Nothing is kept at the provider. Send the whole conversation with each call."


def unmappable(what: str, cure: str) -> CallboardError:
    return CallboardError("bad_request", f"`context.openai()` cannot take {what}. {cure}")


def body_of(content: bytes) -> Body:
    try:
        return msgspec.json.decode(content, type=dict)
    except msgspec.DecodeError as error:
        raise unmappable("this body", f"{error}.") from None


def from_chat(body: Body) -> Body:
    body = {name: value for name, value in body.items() if value is not None}
    for name in body.keys() - _MAPPED - _IGNORED:
        is_default = not body[name] or (name, body[name]) in (("n", 1), ("modalities", ["text"]))
        if not (is_default or name.startswith("prompt_cache")):
            raise unmappable(f"`{name}`", _NO_STATE if name in _SERVER_STATE else "Leave it out.")
    messages = list(map(_message, _listed(body, "messages")))
    if not messages:
        raise unmappable("a call with no messages", "Send at least one.")
    asked: Body = {"messages": messages, "tools": list(map(_tool, _listed(body, "tools")))}
    if options := _options(body):
        asked["options"] = options
    if (schema := _schema(body.get("response_format"))) is not None:
        asked["output_schema"] = schema
    for name in (name for name in _LIMITS if name in body):
        if type(body[name]) is not int or body[name] < 1:
            raise unmappable(f"this `{name}`", "Give a positive whole number.")
        asked["max_output_tokens"] = body[name]
    return asked


def from_responses(body: Body) -> Body:
    """Reword the request as one for chat completions."""
    chat = {
        k: v for k, v in body.items() if k not in ("input", "instructions", "text", "reasoning")
    }
    match body:
        case {"input": str(said)}:
            messages = [{"role": "user", "content": said}]
        case _:
            messages = _messages_in(_listed(body, "input"))
    if instructions := body.get("instructions"):
        messages.insert(0, {"role": "system", "content": instructions})
    text, reasoning = (_object(body, name) for name in ("text", "reasoning"))
    return from_chat(
        chat
        | {"messages": messages, "tools": [_nested(tool) for tool in _listed(body, "tools")]}
        | {"tool_choice": _nested(body.get("tool_choice"))}
        | {"response_format": _nested(text.get("format")), "verbosity": text.get("verbosity")}
        | {"reasoning_effort": reasoning.get("effort")}
    )


def _nested(value: Json) -> Json:
    """Chat completions holds the fields of a tool or format under the name of its type."""
    match value:
        case {"type": str(kind), **fields}:
            return {"type": kind, kind: fields}
    return value


def _messages_in(items: list[Json]) -> list[Body]:
    messages: list[Body] = []
    for item in items:
        match item:
            case {"type": "function_call", "call_id": id}:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                messages[-1].setdefault("tool_calls", []).append({"id": id, "function": item})
            case {"type": "function_call_output", "call_id": id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": id, "content": output})
            case {"type": "reasoning"}:
                pass  # Another provider's. Our own model's is put back from the record.
            case {"role": "assistant", "content": content} if (
                messages and "tool_calls" in messages[-1]
            ):
                messages[-1]["content"] = content  # Nothing may come between a call and its result.
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": content})
            case {"type": "item_reference"}:
                raise unmappable("an `item_reference`", _NO_STATE)
            case _:
                raise unmappable(f"the item {_shown(item)}", "Send messages and function calls.")
    return messages


def _message(message: Json) -> Body:
    match message:
        case {"role": "tool", "tool_call_id": str(id)}:
            neutral: Body = {"role": "tool", "tool_call_id": id}
        case {"role": str(role)} if role in _ROLES:
            neutral = {"role": _ROLES[role]}
        case _:
            raise unmappable(f"the message {_shown(message)}", "Check its `role`.")
    content = message.get("content") or ""
    parts = [_part(each) for each in (content if isinstance(content, list) else [content])]
    neutral["content"] = "\n".join(part for part in parts if isinstance(part, str))
    if files := [part for part in parts if not isinstance(part, str)]:
        if neutral["role"] != "user":
            raise unmappable(f"a file in a {neutral['role']} message", "Send it as the user's.")
        neutral["files"] = files
    if calls := _listed(message, "tool_calls"):
        neutral |= {"content": neutral["content"] or None, "tool_calls": list(map(_call, calls))}
    return neutral


def _part(part: Json) -> str | Body:
    """Return a part's text, or its file."""
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"image_url": str(url) | {"url": str(url)}}:
            return _file(url, "image")
        case {"file": {"file_data": str(url)} as fields} | ({"file_data": str(url)} as fields):
            return _file(url, str(fields.get("filename") or "file"))
    raise unmappable(f"the content {_shown(part)}", "Send text, or a file's data.")


def _file(url: str, name: str) -> Body:
    media_type, is_base64, data = url.removeprefix("data:").partition(";base64,")
    if not (url.startswith("data:") and is_base64):
        raise unmappable(f"the file at {url[:80]!r}", "Send its content, as a base64 `data:` URL.")
    file_from(fields := {"name": name, "media_type": media_type, "data": data})
    return {KEY: fields}


def _call(call: Json) -> Body:
    match call:
        case {"id": str(id), "function": {"name": str(name), "arguments": str(written)}}:
            arguments = "{}"  # Some servers refuse a history whose arguments are not an object.
            with suppress(msgspec.DecodeError):
                msgspec.json.decode(written, type=dict)
                arguments = written
            function = {"name": name, "arguments": arguments}
            return {"id": id, "type": "function", "function": function}
    raise unmappable(f"the call {_shown(call)}", "Only functions can be called.")


def _tool(tool: Json) -> Body:
    match tool:
        case {"type": "function", "function": {"name": str(name)} as function}:
            parameters = _object(function, "parameters") or {"type": "object", "properties": {}}
            description = str(function.get("description") or "")
            return {"name": name, "description": description, "parameters": parameters}
    cure = "Hosted tools cannot be budgeted or approved. Offer a function."
    raise unmappable(f"the tool {_shown(tool)}", cure)


def _options(body: Body) -> Body:
    options = {name: body[name] for name in _OPTIONS if name in body}
    if stop := body.get("stop"):
        stops = stop if isinstance(stop, list) else [stop]
        options["stop"] = [str(each) for each in stops if each]
    match body.get("tool_choice", "auto"):
        case "auto":
            pass
        case "none" | "required" | {"type": "function", "function": {"name": str()}} as choice:
            options["tool_choice"] = choice
        case other:
            cure = "Give auto, none, required or one function."
            raise unmappable(f"the `tool_choice` {_shown(other)}", cure)
    return options


def _schema(format: Json) -> Body | None:
    match format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise unmappable(f"the format {_shown(format)}", "Ask for text, JSON or a JSON Schema.")


def _listed(holder: Body, name: str) -> list[Json]:
    if not isinstance(value := holder.get(name) or [], list):
        raise unmappable(f"this `{name}`", "Give a list.")
    return value


def _object(holder: Body, name: str) -> Body:
    if not isinstance(value := holder.get(name) or {}, dict):
        raise unmappable(f"this `{name}`", "Give an object.")
    return value


def _shown(value: Json) -> str:
    return as_text(value)[:80]
