"""The adapter for Anthropic's Messages protocol.

A reply's content blocks, with their signed thinking, are stored whole and sent back as they came.
"""

from collections.abc import Set

import msgspec

from callboard.actors.models import bodies, parsing, rejections
from callboard.actors.models.adapter import (
    Adapter,
    OptionRules,
    OutputFormat,
    PreparedRequest,
    Provider,
    Unsupported,
)
from callboard.actors.models.base import SummaryRequest
from callboard.actors.models.bodies import Body
from callboard.actors.models.failures import CallFailure, ErrorResponse, TransportFailure
from callboard.actors.models.fitting import rewrite_schema
from callboard.actors.models.formats import closed
from callboard.actors.models.output import ReasoningFilter
from callboard.actors.models.parsing import as_count, as_object, failed_reply, objects_in
from callboard.contracts.base import Json
from callboard.contracts.models import ModelReply, ModelRequest, Sealed
from callboard.contracts.team import ModelSpec
from callboard.contracts.values import as_text

VERSION = "2023-06-01"
"""Every host serves it. Later versions refuse `temperature`; `headers` can name one."""
LEAST_THINKING_TOKENS = 1024
_CACHING = Unsupported("field", "cache_control")
_THINKING = ("thinking", "redacted_thinking")
_RUN_BY_THE_CALLER = ("custom", "function", "bash", "text_editor", "computer", "memory")
_CUT_OFF = ("max_tokens", "model_context_window_exceeded")
_SCHEMA_KEYWORDS = {
    *("type", "title", "description", "enum", "const", "anyOf", "$ref", "$defs"),
    *("properties", "required", "additionalProperties", "items"),
}


def _is_provider_tool(tool: Json) -> bool:
    kind = as_object(tool).get("type") or "custom"
    return not str(kind).startswith(_RUN_BY_THE_CALLER)


OPTIONS = OptionRules(
    bodies.RESERVED_OPTIONS
    | {"system": "Give the agent `instructions`.", "response_format": "Give the agent `output`."},
    bodies.LIMITS,
    ("tool_choice",),
    "response_format",
    _is_provider_tool,
)


def prepare(
    request: ModelRequest, spec: ModelSpec, unsupported: Set[Unsupported], is_open_server: bool
) -> PreparedRequest:
    body = _from_guest(request, spec) | bodies.options_of(spec, OPTIONS)
    body["max_tokens"] = bodies.output_limit(request, spec, unsupported)
    _fit_thinking(body)
    hosted = bodies.provider_tools(request, spec, OPTIONS, unsupported)
    functions = bodies.fitted_tools(request, unsupported, "input_schema", simple_names=True)
    bodies.add_tools(body, OPTIONS, functions, hosted)
    format = _add_format(body, request, unsupported, is_open_server)
    body |= {"stream": True} if spec.stream else {}
    bodies.drop_unsupported(body, unsupported)
    messages = bodies.with_instruction(request.messages, format.instruction)
    system = [_text(each["content"]) for each in messages if each["role"] == "system"]
    body |= {"messages": _turns(messages, spec, unsupported)} | (
        {"system": system} if system else {}
    )
    if _CACHING not in unsupported and "cache_control" not in body:
        # Writing to the cache costs more, so a conversation is cached only if it can go on.
        goes_on = "tools" in body or len(body["messages"]) > 1
        for blocks in (system, body["messages"][-1]["content"] if goes_on else []):
            if blocks and blocks[-1].get("type") not in _THINKING:
                blocks[-1] = blocks[-1] | {"cache_control": {"type": "ephemeral"}}
    return PreparedRequest(body, "max_tokens", format, hosted)


def _from_guest(request: ModelRequest, spec: ModelSpec) -> Body:
    given = bodies.guest_options(request)
    body = {"stop_sequences": given["stop"]} if "stop" in given else {}
    choice: Body = {"type": "auto"}
    # A model that thinks refuses to be made to call a tool, and any setting of its sampling.
    if as_object(spec.options.get("thinking")).get("type") in (None, "disabled"):
        body |= bodies.guest_options(request, "temperature" if "temperature" in given else "top_p")
        match given.get("tool_choice"):
            case "required":
                choice = {"type": "any"}
            case {"function": {"name": name}}:
                choice = {"type": "tool", "name": name}
    if given.get("parallel_tool_calls") is False:
        choice["disable_parallel_tool_use"] = True
    if given.get("tool_choice") == "none":
        choice = {"type": "none"}
    return body if choice == {"type": "auto"} else body | {"tool_choice": choice}


def _fit_thinking(body: Body) -> None:
    """A fixed budget for thinking must be below the output limit, which is low for a summary."""
    thinking, room = as_object(body.get("thinking")), body["max_tokens"] * 3 // 4
    if as_count(thinking.get("budget_tokens")) >= body["max_tokens"]:
        body["thinking"] = thinking | {"budget_tokens": room}
        if room < LEAST_THINKING_TOKENS:
            del body["thinking"]


def _add_format(
    body: Body, request: ModelRequest, unsupported: Set[Unsupported], is_open_server: bool
) -> OutputFormat:
    config = dict(as_object(body.pop("output_config", None)))
    if request.output_schema is not None or isinstance(request, SummaryRequest):
        config.pop("format", None)
    lacking = {*unsupported, Unsupported("format", "strict"), Unsupported("format", "json_object")}
    format = bodies.output_format(request, "tools" in body, lacking, is_open_server)
    if format.mode:
        # The server takes few keywords, so the whole schema goes in the prompt too.
        schema = rewrite_schema(closed(format.schema), _with_known_keywords)
        config["format"] = {"type": "json_schema", "schema": schema}
        told = f"Give your final answer as JSON that fits this schema: {as_text(format.schema)}"
        format = format._replace(instruction=told)
    body |= {"output_config": config} if config else {}
    return format


def _with_known_keywords(part: Body) -> Body:
    return {key: value for key, value in part.items() if key in _SCHEMA_KEYWORDS}


def _turns(messages: list[Body], spec: ModelSpec, unsupported: Set[Unsupported]) -> list[Body]:
    """Return alternating turns. Tools' results are part of the user's."""
    turns: list[Body] = []
    ids: dict[str, str] = {}
    for message in messages:
        role, content, calls = message["role"], message["content"], message.get("tool_calls", ())
        if role == "system":
            continue
        if role == "tool":
            id = ids.get(message["tool_call_id"], message["tool_call_id"])
            role, blocks = "user", [{"type": "tool_result", "tool_use_id": id, "content": content}]
        elif blocks := _sealed_blocks(message, spec, unsupported):
            theirs = [block.get("id") for block in blocks if block.get("type") == "tool_use"]
            ids = {call["id"]: id for call, id in zip(calls, theirs, strict=False) if id}
        else:
            blocks = [*map(_file, message.get("files", ()))]
            blocks += [_text(content)] if (content or "").strip() or not calls else []
            blocks += map(_tool_use, calls)
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += blocks
    return turns


def _sealed_blocks(message: Body, spec: ModelSpec, unsupported: Set[Unsupported]) -> list[Body]:
    """A thinking block's signature covers what came before it, so it goes if that has changed."""
    blocks = bodies.sealed_items(message, "messages", spec, unsupported)
    left_out = _THINKING if blocks and message["sealed"].get("detached") else ()
    return [
        block
        for block in blocks
        if block.get("type") not in left_out
        and (block.get("type") != "text" or str(block.get("text") or "").strip())
    ]


def _text(text: str | None) -> Body:
    return {"type": "text", "text": text if text and text.strip() else "(nothing)"}


def _tool_use(call: Body) -> Body:
    name, arguments = call["function"]["name"], msgspec.json.decode(call["function"]["arguments"])
    return {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}


def _file(file: Body) -> Body:
    if text := bodies.file_text(file):
        return _text(text)
    source = {"type": "base64", "media_type": file["media_type"], "data": file["data"]}
    return {"type": "image" if bodies.is_image(file) else "document", "source": source}


def unsupported_in(error: ErrorResponse, sent: PreparedRequest) -> Unsupported | None:
    if sent.format.mode and "output_config.format.schema" in error.text:
        return Unsupported("format", sent.format.mode, sent.format.schema_text)
    return rejections.unsupported_in(error, sent, [_CACHING.name])


def read_reply(message: Json, request_bytes: int, output_limit: int) -> ModelReply | CallFailure:
    message = as_object(message)
    stop, counts = message.get("stop_reason"), _counts(as_object(message.get("usage")))
    if stop == "refusal":
        why = as_object(message.get("stop_details")).get("explanation") or "no reason given"
        return failed_reply(200, f"the model declined: {why}", "content_filter", counts)
    if not isinstance(message.get("content"), list):
        return TransportFailure("garbled", "it holds no content")
    blocks, cut_off, calls = objects_in(message["content"]), stop in _CUT_OFF, []
    for block in blocks:
        if block.get("type") == "tool_use":
            # The server closes the JSON of a truncated call, which must not be run.
            arguments = "" if cut_off and block is blocks[-1] else block.get("input")
            calls.append(parsing.tool_call(str(block.get("name") or ""), arguments, cut_off, {}))
            block["input"] = as_object(calls[-1].arguments)
    texts = [block for block in blocks if block.get("type") == "text"]
    # Text before a provider's tool call only announces that call.
    used = [n for n, block in enumerate(blocks) if str(block.get("type")).endswith("tool_result")]
    answer = [b for b in blocks[max(used, default=0) :] if b.get("type") == "text"] or texts
    return parsing.reply_of(
        "".join(str(block.get("text") or "") for block in answer),
        counts,
        (request_bytes, output_limit),
        blocks,
        calls=tuple(calls),
        cut_off=cut_off,
        paused=stop == "pause_turn" and not calls,
        citations=parsing.citations_in(c for b in texts for c in objects_in(b.get("citations"))),
        sealed=Sealed("messages", "", blocks),
    )


def _counts(usage: Body) -> parsing.Counts:
    """The server reports cache reads and writes apart from the other input tokens."""

    def count(group: str, name: str) -> int:
        return as_count(as_object(usage.get(group)).get(name))

    cached = as_count(usage.get("cache_read_input_tokens"))
    stored = as_count(usage.get("cache_creation_input_tokens"))
    other = {
        "cache_write_tokens": stored,
        "cache_write_1h_tokens": min(count("cache_creation", "ephemeral_1h_input_tokens"), stored),
        "web_searches": count("server_tool_use", "web_search_requests"),
    }
    read, written = as_count(usage.get("input_tokens")), as_count(usage.get("output_tokens"))
    thinking = min(count("output_tokens_details", "thinking_tokens"), written)
    return parsing.Counts(read + cached + stored, written, cached, thinking, other)


class StreamedMessage:
    def __init__(self) -> None:
        self._message: Body = {}
        self._usage: Body = {}
        self._blocks: dict[int, Body] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}
        self._filter = ReasoningFilter()

    def add(self, chunk: Json) -> str:
        match chunk:
            case {"type": "message_start", "message": {"usage": dict(usage)}}:
                self._usage |= usage
            case {"type": "message_delta", "delta": dict(delta)}:
                self._message |= delta
                self._usage |= {k: v for k, v in as_object(chunk.get("usage")).items() if v}
            case {"type": "content_block_start", "index": int(at), "content_block": dict(block)}:
                self._blocks[at] = block
                return self._filter.feed(str(block.get("text") or ""))
            case {"index": int(at), "delta": {"citation": citation}} if at in self._blocks:
                block = self._blocks[at]
                block["citations"] = [*objects_in(block.get("citations")), citation]
            case {"index": int(at), "delta": dict(delta)} if at in self._blocks:
                for name in ("text", "thinking", "signature", "partial_json"):
                    if isinstance(piece := delta.get(name), str):
                        self._pieces.setdefault((at, name), []).append(piece)
                return self._filter.feed(str(delta.get("text") or ""))
        return ""

    def is_finished(self, saw_end_marker: bool) -> bool:
        return bool(self._message.get("stop_reason"))

    def whole(self) -> Body:
        for (at, name), pieces in self._pieces.items():
            block, text = self._blocks[at], "".join(pieces)
            if name == "partial_json":
                block["input"] = parsing.tool_call("", text, False, {}).arguments
            else:
                block[name] = str(block.get(name) or "") + text
        return {**self._message, "content": list(self._blocks.values()), "usage": self._usage}


MESSAGES = Adapter(
    provider=Provider(
        "https://api.anthropic.com/v1", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", {}, "/v1"
    ),
    path="/messages",
    headers=lambda key: {"anthropic-version": VERSION} | ({"X-Api-Key": key} if key else {}),
    options=OPTIONS,
    prepare=prepare,
    error_in=lambda body: as_object(body).get("error"),
    new_stream=StreamedMessage,
    stream_end_marker="[DONE]",
    read_reply=read_reply,
    unsupported_in=unsupported_in,
)
