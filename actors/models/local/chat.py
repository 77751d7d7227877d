"""Converts Chat Completions requests to a local model's prompt and grammar, and its text back."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from pydantic_core import from_json

from callboard.actors.models.local import grammar
from callboard.actors.models.local.grammar import Schema
from callboard.contracts.errors import CallboardError

# A small model that starts repeating itself would otherwise fill its context, for many minutes.
DEFAULT_MAX_TOKENS = 1024
MAX_IMAGES = 16
MAX_CHARACTERS = 4 * 2**20
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
Positive = Annotated[int, Meta(ge=1, le=2**31)]
Fraction = Annotated[float, Meta(ge=0, le=1)]


class TextPart(Struct, tag="text"):
    text: str


class ImageUrl(Struct):
    url: str


class ImagePart(Struct, tag="image_url"):
    image_url: ImageUrl


class FilePart(Struct, tag="file"):
    """Read only to be refused by name."""


class Function(Struct):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    arguments: str = "{}"


class Tool(Struct):
    """A tool that is offered, chosen or called: the protocol gives all three this shape."""

    function: Function
    id: str = ""


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | ImagePart | FilePart] | None = None
    tool_calls: list[Tool] | None = None
    tool_call_id: str = ""


class NamedSchema(Struct):
    schema: Schema = field(default_factory=dict)


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Request(Struct):
    messages: Annotated[list[Message], Meta(min_length=1)]
    model: str = "local"
    stream: bool | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = None
    n: Literal[1] | None = None
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    stop: str | list[str] | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    top_k: Positive | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None


_SAMPLING = (
    "temperature",
    "top_p",
    "min_p",
    "top_k",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


@dataclass(frozen=True)
class Prompt:
    messages: list[dict[str, str]]
    images: dict[int, list[str]]
    """In base64, by the index of their message."""
    grammar: str | None
    sampling: dict[str, Any]
    may_call: bool
    """The model writes a JSON wrapper that holds either a tool call or its answer."""
    answers_in_text: bool
    thinks: bool
    """A model that can reason before it replies is told to."""


def to_prompt(request: Request) -> Prompt:
    tools = _offered(request)
    schema = _output_schema(request.response_format)
    rules = guidance = None
    if tools:
        may_answer = request.tool_choice in (None, "auto")
        answer = ({"type": "string"} if schema is None else schema) if may_answer else None
        rules = grammar.for_call_or_answer({t.name: _parameters(t) for t in tools}, answer)
        guidance = _tool_guidance(tools, answer)
    elif schema is not None:
        rules = grammar.for_value(schema)
        guidance = f"Reply with JSON that fits this schema: {grammar.describe(schema)}"
    sampling = {name: getattr(request, name) for name in _SAMPLING} | {
        "max_tokens": request.max_completion_tokens or request.max_tokens or DEFAULT_MAX_TOKENS,
        "stop_seqs": [request.stop] if isinstance(request.stop, str) else request.stop,
    }
    turns, images = _render(request.messages, guidance)
    if sum(map(len, images.values())) > MAX_IMAGES:
        raise CallboardError(
            "context_length_exceeded", f"A local model takes at most {MAX_IMAGES} images at once."
        )
    if sum(len(turn["content"]) for turn in turns) > MAX_CHARACTERS:  # Too slow even to tokenize.
        raise CallboardError(
            "context_length_exceeded",
            f"A local model takes at most {MAX_CHARACTERS:,} characters. Shorten the messages.",
        )
    # Reasoning takes a CPU minutes, so it must be asked for. A grammar leaves no room for it.
    thinks = rules is None and request.reasoning_effort not in (None, "none")
    return Prompt(turns, images, rules, sampling, bool(tools), schema is None, thinks)


def _offered(request: Request) -> list[Function]:
    tools = [tool.function for tool in request.tools or ()]
    choice = request.tool_choice
    if isinstance(choice, Tool):
        tools = [tool for tool in tools if tool.name == choice.function.name]
    if not tools and choice not in (None, "auto", "none"):
        raise CallboardError("invalid_request", "tool_choice asks for a tool that is not in tools.")
    return [] if choice == "none" else tools


def _output_schema(wanted: ResponseFormat | None) -> Schema | None:
    if wanted is None or wanted.type == "text":
        return None
    return wanted.json_schema.schema if wanted.json_schema else {"type": "object"}


def _parameters(tool: Function) -> Schema:
    return tool.parameters or {"type": "object", "properties": {}}


def _tool_guidance(tools: list[Function], answer: Schema | None) -> str:
    lines = ["You have these tools:"]
    lines += [
        f"- {tool.name}: {tool.description or ''} Arguments: {grammar.describe(_parameters(tool))}"
        for tool in tools
    ]
    lines.append('To use a tool, reply {"name": "<tool>", "arguments": {...}}.')
    if answer is not None:
        lines.append(
            'When you know the answer, reply {"answer": ...}, '
            f"where the answer fits this schema: {grammar.describe(answer)}"
        )
    return "\n".join(lines)


def _text(message: Message) -> str:
    content = message.content or ""
    if isinstance(content, str):
        return content
    return "\n".join(part.text for part in content if isinstance(part, TextPart))


def _images(message: Message) -> list[str]:
    images = []
    for part in message.content if isinstance(message.content, list) else ():
        if isinstance(part, FilePart):
            raise CallboardError("invalid_request", "This model does not support file input.")
        if isinstance(part, ImagePart):
            if message.role not in ("user", "tool"):
                raise CallboardError("invalid_request", "Put images in a user's message.")
            # mistral.rs would fetch any other URL, and read a path.
            if not (opening := _DATA_URL.match(part.image_url.url)):
                raise CallboardError("invalid_request", "An image must be a data URL in base64.")
            images.append(part.image_url.url[opening.end() :])
    return images


def _render(
    messages: list[Message], guidance: str | None
) -> tuple[list[dict[str, str]], dict[int, list[str]]]:
    """One system message, then alternating turns, as some chat templates require; and images."""
    system = [_text(message) for message in messages if message.role in ("system", "developer")]
    parts: list[tuple[str, str, list[str]]] = [
        ("system", text, []) for text in (*system, guidance) if text
    ]
    tool_names: dict[str, str] = {}
    for message in messages:
        shown = _images(message)
        if message.role == "tool":
            name = tool_names.get(message.tool_call_id, "the tool")
            parts.append(("user", f"Result of {name}:\n{_text(message)}", shown))
        elif message.role in ("user", "assistant"):
            if _text(message) or not message.tool_calls:
                parts.append((message.role, _text(message), shown))
            for call in message.tool_calls or ():
                tool_names[call.id] = call.function.name
                opening = grammar.call_opening(call.function.name)
                parts.append(("assistant", opening + call.function.arguments + "}", []))
    turns: list[dict[str, str]] = []
    images: dict[int, list[str]] = {}
    for role, text, shown in parts:
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += "\n\n" + text
        else:
            turns.append({"role": role, "content": text})
        if shown:
            images.setdefault(len(turns) - 1, []).extend(shown)
    return turns, images


def escape_special_tokens(text: str, special_tokens: Iterable[str]) -> str:
    """Break up a model's control tokens, so that text cannot end its turn and forge another."""
    for token in special_tokens:
        text = text.replace(token, token[0] + "\N{ZERO WIDTH SPACE}" + token[1:])
    return text


def to_reply(prompt: Prompt, text: str, finish: str, call_id: str) -> tuple[dict[str, Any], str]:
    """The assistant's message and the finish reason. A truncated tool call is dropped."""
    if not prompt.may_call:
        return {"role": "assistant", "content": text}, finish
    if text.startswith(grammar.ANSWER_OPENING):
        answer = text.removeprefix(grammar.ANSWER_OPENING)
        answer = answer.removesuffix("}") if finish == "stop" else answer
        if prompt.answers_in_text and answer:
            answer = from_json(answer, allow_partial="trailing-strings")
        return {"role": "assistant", "content": answer}, finish
    try:
        call = json.loads(text)
    except ValueError:
        return {"role": "assistant", "content": ""}, "length"
    arguments = json.dumps(call["arguments"], ensure_ascii=False)
    function = {"name": call["name"], "arguments": arguments}
    calls = [{"id": call_id, "type": "function", "function": function}]
    return {"role": "assistant", "content": None, "tool_calls": calls}, "tool_calls"
