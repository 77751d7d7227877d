"""The parts of building a request that are the same in every protocol."""

import re
from base64 import b64decode
from collections.abc import Set

from callboard.actors.models import fitting
from callboard.actors.models.adapter import (
    PROVIDER_TOOLS,
    RICH_PARAMETERS,
    SEALED,
    OptionRules,
    OutputFormat,
    Unsupported,
)
from callboard.actors.models.base import AnswerRequest, GuestRequest, SummaryRequest
from callboard.actors.models.formats import can_be_strict, needs_wrapping, wrapped
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import is_text
from callboard.contracts.models import ModelRequest
from callboard.contracts.team import ModelSpec
from callboard.contracts.values import as_text

Body = dict[str, Json]
WITH_TOOLS = "with tools"
LIMITS = ("max_tokens", "max_completion_tokens")
RESERVED_OPTIONS = {
    "model": "Set the model's `name`.",
    "messages": "Give the agent `instructions`.",
    **dict.fromkeys(("stream", "stream_options"), "Set the model's own `stream`."),
    **dict.fromkeys(("n", "best_of"), "For several answers, use a `parallel` step."),
    **dict.fromkeys(
        ("max_new_tokens", "max_output_tokens", "n_predict", "num_predict"),
        "Set the model's own `max_output_tokens`.",
    ),
}
"""Never sent: we set each ourselves, or it would allow more output than was budgeted."""


def options_of(spec: ModelSpec, rules: OptionRules) -> Body:
    """Start a body with the model's name and the options that are passed on as they are."""
    ours = {*rules.reserved, *rules.output_limits, "tools"}
    body = {name: value for name, value in spec.options.items() if name not in ours}
    return body | {"model": spec.name or spec.local}


def guest_options(request: ModelRequest, *names: str) -> Body:
    """Return the options that a guest gave: those of these names, if there are any names."""
    given = request.options if isinstance(request, GuestRequest) else {}
    return {name: value for name, value in given.items() if name in names or not names}


def output_limit(request: ModelRequest, spec: ModelSpec, unsupported: Set[Unsupported]) -> int:
    limits = [n for name in LIMITS if type(n := spec.options.get(name)) is int and n > 0]
    limits += [int(feature.name) for feature in unsupported if feature.kind == "ceiling"]
    return min([request.max_output_tokens, *limits])


def provider_tools(
    request: ModelRequest, spec: ModelSpec, rules: OptionRules, unsupported: Set[Unsupported]
) -> list[Json]:
    left_out = isinstance(request, SummaryRequest | GuestRequest) or PROVIDER_TOOLS in unsupported
    return [] if left_out else rules.provider_tools(spec)


def fitted_tools(
    request: ModelRequest, unsupported: Set[Unsupported], key: str, *, simple_names: bool = False
) -> list[Body]:
    """The request's tools, each with its fitted schema under `key`."""
    plain = RICH_PARAMETERS in unsupported
    return [
        {
            "name": tool.name,
            "description": tool.description,
            key: fitting.parameters(tool.parameters, plain=plain, simple_names=simple_names),
        }
        for tool in request.tools
    ]


def add_tools(body: Body, rules: OptionRules, functions: list[Json], hosted: list[Json]) -> None:
    if not functions and not hosted:
        for name in rules.only_with_tools:
            body.pop(name, None)
        return
    body["tools"] = [*functions, *hosted]
    # Agents share a model, so tool_choice may name a function of another agent.
    match body.get("tool_choice"):
        case {"type": "function" | "allowed_tools"} if not functions:
            del body["tool_choice"]


def drop_unsupported(body: Body, unsupported: Set[Unsupported]) -> None:
    for feature in unsupported:
        if feature.kind == "parameter":
            body.pop(feature.name, None)


def output_format(
    request: ModelRequest, has_tools: bool, unsupported: Set[Unsupported], is_open_server: bool
) -> OutputFormat:
    """Choose the strictest way of asking for the schema that the server is not known to reject.

    An open server may enforce a schema without showing it to the model. It may also apply it to
    the whole reply, so that no tool can be called. There, an agent with tools is first only told
    the schema, which is enforced once it has tried to answer and failed.
    """
    if (schema := request.output_schema) is None:
        return OutputFormat()
    text = as_text(schema)
    scopes = ("", text, WITH_TOOLS if has_tools else "")
    rejected = {name for kind, name, scope in unsupported if kind == "format" and scope in scopes}
    verb = "Give your final answer as" if has_tools else "Reply with"
    instruction = f"{verb} JSON that fits this schema: "
    may_call = is_open_server and has_tools and not isinstance(request, AnswerRequest)
    if may_call or {"json_schema", "json_object"} <= rejected:
        return OutputFormat(None, schema, text, instruction=instruction + text)
    schema = fitting.output(text)
    if is_wrapped := needs_wrapping(schema):
        schema = wrapped(schema)
    if "json_schema" in rejected:
        mode = "json_object"
    else:
        mode = "strict" if "strict" not in rejected and can_be_strict(schema) else "json_schema"
    tells = is_open_server or mode == "json_object"
    return OutputFormat(
        mode, schema, text, is_wrapped, instruction + as_text(schema) if tells else ""
    )


def with_instruction(messages: list[Body], instruction: str) -> list[Body]:
    """Append to the system message, since many chat templates allow only one."""
    match messages:
        case _ if not instruction:
            return messages
        case [{"role": "system", "content": str(content)} as first, *rest]:
            return [{**first, "content": f"{content}\n\n{instruction}"}, *rest]
    return [{"role": "system", "content": instruction}, *messages]


def sealed_items(
    message: Body, api: str, spec: ModelSpec, unsupported: Set[Unsupported]
) -> list[Json]:
    """Return an earlier reply as the server gave it, if this protocol and model made it."""
    sealed = message.get("sealed", {})
    is_ours = sealed and (sealed["api"], sealed["model"]) == (api, spec.name)
    return sealed["items"] if is_ours and SEALED not in unsupported else []


def file_text(file: Body) -> str | None:
    """Return a text file as part of a prompt, which every model can take. None for other files."""
    if not is_text(file["media_type"]):
        return None
    try:
        text = b64decode(file["data"]).decode("utf-8-sig")
    except UnicodeDecodeError:
        message = f"The file {file['name'][:80]!r} is not UTF-8 text. Save it as UTF-8."
        raise CallboardError("bad_file", message) from None
    inside = re.sub(r"(?i)<(?=\s*/?\s*file\b)", "&lt;", text)
    return f"<file name={as_text([file['name']])[1:-1]}>\n{inside}\n</file>"


def is_image(file: Body) -> bool:
    return bool(file["media_type"].startswith("image/"))


def data_url(file: Body) -> str:
    return f"data:{file['media_type']};base64,{file['data']}"
