"""The flows in `expose`, as any protocol offers them: a name, schemas, and arguments to input."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from callboard._hosting.deployment import Deployment
from callboard._serve.attachments import with_files
from callboard._teamfile.exposure import output_schema_of
from callboard.actors.schemas.standard import DEFS, map_parts, standard
from callboard.actors.threads import in_thread
from callboard.actors.tools.base import Shape
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import KEY, File

INPUT = "input"
"""The one argument of a flow that takes text, or anything else that is not an object."""
_TEXT = {"type": "string", "description": "The request, complete in itself."}


@dataclass(frozen=True)
class ExposedFlow:
    flow: str
    name: str
    description: str
    input_schema: dict[str, Json]
    """Always of an object."""
    output_schema: dict[str, Json] | None
    """Of a completed task's output. Its references all lead to its own `$defs`."""
    accepts: Shape | None
    is_wrapped: bool
    """Whether the task's input is the argument `input`, and not all the arguments."""

    @property
    def takes_text(self) -> bool:
        return self.accepts is None

    async def input_of(self, arguments: dict[str, Json], files: Sequence[File] = ()) -> object:
        """Check a call's arguments, and return the task's input.

        They pass on as they were given. A validator's changes, or a default such as the time,
        would make a call that is sent again look like another.
        """
        if self.is_wrapped and arguments.keys() != {INPUT}:
            raise self._refusal(f"it takes one argument, `{INPUT}`")
        given = arguments[INPUT] if self.is_wrapped else arguments
        if self.accepts is None:
            if not isinstance(given, str):
                raise self._refusal(f"`{INPUT}` must be text")
            return with_files(given, list(files))
        if files:
            if "files" not in self.input_schema.get("properties", {}) or "files" in given:
                raise self._refusal("it takes a file only where its schema has one")
            given = given | {"files": [file.__file_json__(None) for file in files]}
        try:
            await in_thread(partial(self.accepts.check, given))
        except ValueError as error:
            raise self._refusal(str(error)) from None
        return given

    def _refusal(self, cause: str) -> CallboardError:
        return CallboardError("bad_request", f"Wrong arguments for {self.name}: {cause}.")


def exposed_flows(deployment: Deployment) -> dict[str, ExposedFlow]:
    """Return them by the names that callers use, in the team's order."""
    definition, found = deployment.definition, {}
    for flow, spec in definition.spec.expose.items():
        name = spec.name or flow
        shape = None if spec.accepts is None else definition.shape(spec.accepts)
        schema = _with_inline_files(standard(shape.schema)) if shape else _TEXT
        whole = _as_object(schema)
        found[name] = ExposedFlow(
            flow,
            name,
            spec.description or f"Gives a task to the team {deployment.name}.",
            whole or _wrapped(schema),
            output_schema_of(definition, flow),
            shape,
            is_wrapped=whole is None,
        )
    return found


def _as_object(schema: dict[str, Json]) -> dict[str, Json] | None:
    if "$ref" in schema:  # A recursive type.
        schema = schema["$defs"][schema["$ref"].removeprefix(DEFS)] | {"$defs": schema["$defs"]}
    kind = schema.get("type", "object" if "properties" in schema else None)
    return schema | {"type": "object"} if kind == "object" else None


def _wrapped(schema: dict[str, Json]) -> dict[str, Json]:
    inner = {key: part for key, part in schema.items() if key != "$defs"}
    outer = {"type": "object", "properties": {INPUT: inner}, "required": [INPUT]}
    return outer | ({"$defs": schema["$defs"]} if "$defs" in schema else {})


def _with_inline_files(schema: Json) -> Json:
    """A `File` has the schema of a stored file, and a caller sends the data itself."""
    if not isinstance(schema, dict):
        return schema
    if list(schema.get("properties", ())) != [KEY]:
        return map_parts(schema, _with_inline_files)
    fields = {name: {"type": "string"} for name in ("name", "media_type", "data")}
    inline = {"type": "object", "properties": fields, "required": list(fields)}
    return schema | {"properties": {KEY: inline}, "description": "A file, with base64 `data`."}
