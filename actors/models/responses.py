"""The adapter for OpenAI's Responses protocol.

Nothing is kept at the provider. So a reply's output items, with their encrypted reasoning, are
stored whole and sent back in order.
"""

from collections.abc import Iterator, Set
from dataclasses import replace

from callboard.actors.models import bodies, parsing, rejections
from callboard.actors.models.adapter import Adapter, OptionRules, PreparedRequest, Unsupported
from callboard.actors.models.base import SummaryRequest
from callboard.actors.models.bodies import Body
from callboard.actors.models.chat.adapter import CHAT
from callboard.actors.models.failures import CallFailure, TransportFailure
from callboard.actors.models.output import ReasoningFilter
from callboard.actors.models.parsing import as_object, failed_reply, objects_in
from callboard.contracts.base import Json
from callboard.contracts.models import ModelReply, ModelRequest, Sealed
from callboard.contracts.team import ModelSpec

_ENCRYPTED = "reasoning.encrypted_content"
_RUN_BY_THE_CALLER = ("function", "custom", "computer", "local_shell", "apply_patch")
_FROM_GUESTS = (
    *("temperature", "top_p", "tool_choice", "parallel_tool_calls"),
    *("reasoning_effort", "verbosity"),
)
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.done")


def _is_provider_tool(tool: Json) -> bool:
    return isinstance(tool, dict) and not str(tool.get("type")).startswith(_RUN_BY_THE_CALLER)


OPTIONS = OptionRules(
    bodies.RESERVED_OPTIONS
    | dict.fromkeys(("input", "instructions"), "Give the agent `instructions`.")
    | dict.fromkeys(
        ("store", "previous_response_id", "conversation", "background"),
        "Conversations are kept in the task's record, and nothing at the provider.",
    ),
    bodies.LIMITS,
    ("tool_choice", "parallel_tool_calls"),
    "response_format",
    _is_provider_tool,
)


def prepare(
    request: ModelRequest, spec: ModelSpec, unsupported: Set[Unsupported], is_open_server: bool
) -> PreparedRequest:
    body = bodies.guest_options(request, *_FROM_GUESTS) | bodies.options_of(spec, OPTIONS)
    _translate_chat_options(body)
    included = body.get("include")
    body["include"] = sorted({*(included if isinstance(included, list) else ()), _ENCRYPTED})
    body |= {"store": False, "max_output_tokens": bodies.output_limit(request, spec, unsupported)}
    hosted = bodies.provider_tools(request, spec, OPTIONS, unsupported)
    tools = bodies.fitted_tools(request, unsupported, "parameters")
    # Without `strict: false`, the server may make every optional argument required.
    functions = [{"type": "function", **tool, "strict": False} for tool in tools]
    bodies.add_tools(body, OPTIONS, functions, hosted)
    format = bodies.output_format(request, "tools" in body, unsupported, is_open_server)
    text = dict(as_object(body.pop("text", None)))
    if request.output_schema is not None or isinstance(request, SummaryRequest):
        text.pop("format", None)
    if format.mode == "json_object":
        text["format"] = {"type": "json_object"}
    elif format.mode:
        described = {"name": "output", "schema": format.schema, "strict": format.mode == "strict"}
        text["format"] = {"type": "json_schema", **described}
    body |= ({"text": text} if text else {}) | ({"stream": True} if spec.stream else {})
    bodies.drop_unsupported(body, unsupported)
    messages = bodies.with_instruction(request.messages, format.instruction)
    body["input"] = list(_items(messages, spec, unsupported))
    return PreparedRequest(body, "max_output_tokens", format, hosted)


def _translate_chat_options(body: Body) -> None:
    """A model that was switched from Chat Completions has options in that protocol's words."""
    if wanted := as_object(body.pop("response_format", None)):
        format = {"type": wanted.get("type"), **as_object(wanted.get("json_schema"))}
        body["text"] = {"format": format, **as_object(body.get("text"))}
    for option, (group, name) in {
        "reasoning_effort": ("reasoning", "effort"),
        "verbosity": ("text", "verbosity"),
    }.items():
        if option in body:
            body[group] = {name: body.pop(option), **as_object(body.get(group))}
    match body.get("tool_choice"):
        case {"type": "function", "function": {"name": name}}:
            body["tool_choice"] = {"type": "function", "name": name}


def _items(messages: list[Body], spec: ModelSpec, unsupported: Set[Unsupported]) -> Iterator[Body]:
    ids: dict[str, str] = {}
    for message in messages:
        role, content, calls = message["role"], message["content"], message.get("tool_calls", ())
        if role == "tool":
            call_id = ids.get(message["tool_call_id"], message["tool_call_id"])
            yield {"type": "function_call_output", "call_id": call_id, "output": content}
        elif items := bodies.sealed_items(message, "responses", spec, unsupported):
            theirs = [item.get("call_id") for item in items if item.get("type") == "function_call"]
            ids = {call["id"]: id for call, id in zip(calls, theirs, strict=False) if id}
            yield from items
        else:
            if files := message.get("files"):
                content = [*map(_part, files), {"type": "input_text", "text": content}]
            if content or not calls:
                yield {"type": "message", "role": role, "content": content}
            for call in calls:
                yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _part(file: Body) -> Body:
    if text := bodies.file_text(file):
        return {"type": "input_text", "text": text}
    if bodies.is_image(file):
        return {"type": "input_image", "image_url": bodies.data_url(file), "detail": "auto"}
    return {"type": "input_file", "filename": file["name"], "file_data": bodies.data_url(file)}


def read_reply(response: Json, request_bytes: int, output_limit: int) -> ModelReply | CallFailure:
    response = as_object(response)
    if not isinstance(response.get("output"), list):
        return TransportFailure("garbled", "it holds no output")
    items, status = objects_in(response["output"]), response.get("status")
    counts = parsing.openai_counts(as_object(response.get("usage")))
    actions = [as_object(i.get("action")) for i in items if i.get("type") == "web_search_call"]
    counts.other["web_searches"] = sum(each.get("type", "search") == "search" for each in actions)
    messages = [item for item in items if item.get("type") == "message"]
    answers = [item for item in messages if item.get("phase") != "commentary"] or messages
    parts = [part for item in answers for part in objects_in(item.get("content"))]
    reason = as_object(response.get("incomplete_details")).get("reason")
    if refusal := next((part["refusal"] for part in parts if part.get("refusal")), None):
        return failed_reply(200, f"the model declined: {refusal}", "content_filter", counts)
    if reason == "content_filter":
        return failed_reply(200, "the reply ended with 'content_filter'", reason, counts)
    if status not in (None, "completed", "incomplete"):
        return failed_reply(502, f"the reply ended with {status!r}", "", counts)
    # llama.cpp calls a reply completed even when the limit ended it.
    cut_off = status == "incomplete" or counts.output == output_limit
    calls = tuple(
        parsing.tool_call(str(item.get("name") or ""), item.get("arguments"), cut_off, {})
        for item in items
        if item.get("type") == "function_call"
    )
    return parsing.reply_of(
        "".join(str(part.get("text") or "") for part in parts),
        counts,
        (request_bytes, output_limit),
        items,
        calls=calls,
        cut_off=cut_off,
        citations=parsing.citations_in(a for p in parts for a in objects_in(p.get("annotations"))),
        service_tier=str(response.get("service_tier") or ""),
        sealed=Sealed("responses", "", items),
    )


def error_in(body: Json) -> Json:
    top = as_object(body)
    if top.get("type") == "error":
        return top
    return top.get("error") or as_object(top.get("response")).get("error")


class StreamedResponse:
    def __init__(self) -> None:
        self._done: list[Json] = []
        self._response: Body = {}
        self._filter = ReasoningFilter()

    def add(self, chunk: Json) -> str:
        match chunk:
            case {"type": "response.output_text.delta", "delta": str(text)}:
                return self._filter.feed(text)
            case {"type": "response.output_item.done", "item": item}:
                self._done.append(item)
            case {"type": kind, "response": dict(response)} if kind in _LAST_EVENTS:
                self._response = response
        return ""

    def is_finished(self, saw_end_marker: bool) -> bool:
        return bool(self._response)

    def whole(self) -> Body:
        """The last event may lack encrypted reasoning, and only it has an unfinished item."""
        unfinished = objects_in(self._response.get("output"))[len(self._done) :]
        return {**self._response, "output": self._done + unfinished}


RESPONSES: Adapter = replace(
    CHAT,
    path="/responses",
    options=OPTIONS,
    prepare=prepare,
    error_in=error_in,
    new_stream=StreamedResponse,
    read_reply=read_reply,
    unsupported_in=rejections.unsupported_in,
)
