"""The tools that a client is offered, and the reading of their arguments."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import mcp_types as types
import msgspec
from jsonschema import Draft202012Validator

from callboard._serve.attachments import file_from_base64
from callboard._serve.exposed import ExposedFlow
from callboard._serve.mcp.results import result_schema
from callboard._teamfile.exposure import CANCEL_TASK, GET_TASK
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError

T = TypeVar("T")
KEY = "idempotency_key"
FILES = "files"
_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_KEY_SCHEMA = {
    "type": "string",
    "description": "A name for this piece of work, such as a UUID. A call with the same key gets "
    "the same task, so that nothing is done twice. Give new work a new key.",
}


class _Attachment(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    data: Annotated[str, msgspec.Meta(description="The content, in base64.")]
    media_type: str = ""


class Fetch(msgspec.Struct, forbid_unknown_fields=True):
    id: Annotated[str, msgspec.Meta(description="The task's id.")]
    wait: Annotated[bool, msgspec.Meta(description="False returns at once.")] = True


class Cancellation(msgspec.Struct, forbid_unknown_fields=True):
    id: Annotated[str, msgspec.Meta(description="The task's id.")]
    reason: str = ""


def tools_of(flows: Mapping[str, ExposedFlow]) -> list[types.Tool]:
    fetch = types.Tool(
        name=GET_TASK,
        description="Fetches a task that an earlier call left running or waiting. "
        "It waits a while for the task to end.",
        input_schema=_schema_of(Fetch),
        output_schema=result_schema(None),
        annotations=types.ToolAnnotations(read_only_hint=True, open_world_hint=False),
    )
    cancel = types.Tool(
        name=CANCEL_TASK,
        description="Stops a task. The result lists the actions that it had already taken.",
        input_schema=_schema_of(Cancellation),
        output_schema=result_schema(None),
        annotations=types.ToolAnnotations(idempotent_hint=True),
    )
    return [*map(_tool_of, flows.values()), fetch, cancel]


def _tool_of(flow: ExposedFlow) -> types.Tool:
    written = flow.accepts.schema if flow.accepts and not flow.is_wrapped else {}
    # A schema in MCP's own dialect needs no rewriting, and so is offered as its author wrote it.
    claims = written.get("$schema") == _DIALECT and written.get("type") == "object"
    is_native = claims and Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(written)
    schema = written if is_native else flow.input_schema
    properties = dict(schema.get("properties", {}))
    if flow.takes_text:
        properties[FILES] = {"type": "array", "items": _schema_of(_Attachment)}
    properties.setdefault(KEY, _KEY_SCHEMA)
    return types.Tool(
        name=flow.name,
        description=flow.description,
        input_schema=schema | {"properties": properties},
        output_schema=result_schema(flow.output_schema),
    )


def _schema_of(kind: type) -> dict[str, Any]:
    [schema] = msgspec.json.schema_components([kind])[1].values()
    return {key: part for key, part in schema.items() if key != "title"}


def parsed(value: object, kind: type[T], what: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise CallboardError("bad_request", f"Wrong {what}: {error!s:.300}.") from None


async def input_and_key(flow: ExposedFlow, arguments: dict[str, Json]) -> tuple[object, Json]:
    """Return the task's input, and the idempotency key or None.

    Models fill optional arguments with null or with nothing, and both count as left out.
    """
    arguments, key = dict(arguments), arguments.get(KEY)
    if KEY not in flow.input_schema.get("properties", {}):
        arguments.pop(KEY, None)
    given = arguments.pop(FILES, None) if flow.takes_text else None
    attached = parsed([] if given is None else given, list[_Attachment], f"`{FILES}`")
    files = [file_from_base64(each.data, each.name, each.media_type) for each in attached]
    return await flow.input_of(arguments, files), None if key == "" else key
