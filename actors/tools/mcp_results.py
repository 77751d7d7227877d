"""Turns an MCP result into a tool's output. Binary content becomes a File or a note, never text."""

from pathlib import PurePosixPath
from urllib.parse import unquote

import msgspec
from mcp import types

from callboard.actors.secrets import Secrets
from callboard.actors.tools.media import media_type_of, storable
from callboard.actors.tools.remarks import for_a_model, with_remarks
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import KEY, File, file_from, is_text
from callboard.contracts.values import as_text, digest

_UNKNOWN = "application/octet-stream"
_AUDIO = "[Left out: audio content, which is not text.]"
_SHORTEST_COPY = 16
"""Shorter base64 could equal an ordinary value by chance."""


def output_of(result: types.CallToolResult, secrets: Secrets) -> object:
    """Return the output, with secrets masked, and as its remarks whatever else the result says."""
    reader = _Reader(secrets, keep_files=not result.is_error)
    parts = [reader.block(block) for block in result.content]
    output, data = _output(result, reader, parts, secrets), result.structured_content
    texts = [part for part in parts if isinstance(part, str)]
    if data is None or (result.is_error and result.content):
        # Only an error's text takes the place of structured content.
        is_new = data and len(_not_repeating(data, texts)) == len(texts)
        remarks = [as_text(data)] if is_new else []
    else:
        remarks = _not_repeating(data, [text for text in texts if id(text) not in reader.placed])
    remarks += filter(None, map(_about_resource, result.content))
    return with_remarks(output, secrets.hide("\n".join(remarks)))


def error_of(result: types.CallToolResult, secrets: Secrets) -> str:
    """Return the text of a result that is an error. It holds no File."""
    return as_text(for_a_model(output_of(result, secrets))).strip()


def _output(
    result: types.CallToolResult, reader: "_Reader", parts: list[File | str], secrets: Secrets
) -> object:
    files = [part for part in parts if isinstance(part, File)]
    data = result.structured_content
    if data is None or (result.is_error and result.content):
        text = secrets.hide("\n".join(part for part in parts if isinstance(part, str)))
        if len(files) == 1 and not text:
            return files[0]
        return {"text": text, "files": files} if files else text
    # Servers built on the SDK wrap any value that is not an object as {"result": value}.
    bare = data["result"] if isinstance(data, dict) and data.keys() == {"result"} else data
    output = secrets.hide(reader.structured(bare))
    others = [file for file in files if id(file) not in reader.placed]
    return {"result": output, "files": others} if others else output


def _not_repeating(data: Json, texts: list[str]) -> list[str]:
    """Servers repeat structured content as text: whole, or a block for each field or item."""
    fields = list(data.values()) if isinstance(data, dict) else [data]
    items = [item for field in fields if isinstance(field, list) for item in field]
    blocks = [item.get("text") for item in items if isinstance(item, dict)]
    said = {each for each in (*fields, *items, *blocks) if isinstance(each, str)}
    known = set(map(digest, items)) if texts else set()

    def repeats(text: str) -> bool:
        try:
            value = msgspec.json.decode(text)
        except (ValueError, RecursionError):
            return False
        return value == data or value in fields or digest(value) in known

    return [text for text in texts if text.strip() and text not in said and not repeats(text)]


def _about_resource(block: types.ContentBlock) -> str:
    match block:
        case types.ResourceLink():
            facts = block.model_dump(
                mode="json", include={"name", "title", "description", "mime_type", "size"}
            )
            return f"[About {block.uri}: {as_text({k: v for k, v in facts.items() if v})}]"
        case types.EmbeddedResource(resource=types.TextResourceContents(uri=uri)):
            return f"[The result holds the text of {uri}]"
    return ""


class _Reader:
    def __init__(self, secrets: Secrets, *, keep_files: bool) -> None:
        self._secrets, self._keep_files = secrets, keep_files
        self._decoded: dict[str, File | str] = {}
        """By their base64, which structured content often repeats."""
        self.placed: set[int] = set()
        """The ids of the files that stand in the structured content."""

    def block(self, block: types.ContentBlock) -> File | str:
        match block:
            case types.TextContent(text=text):
                return text
            case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
                return text
            case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
                return self._binary(blob.blob, blob.mime_type, str(blob.uri))
            case types.ImageContent():
                return self._binary(block.data, block.mime_type)
            case types.AudioContent():
                return self._decoded.setdefault(block.data, _AUDIO)
            case types.ResourceLink():
                return f"[A link to {block.uri}]"
        return f"[Left out: {block.type} content, which is not text.]"

    def structured(self, value: Json) -> object:
        match value:
            case str() if len(value) >= _SHORTEST_COPY and value in self._decoded:
                found = self._decoded[value]
            case {"type": "audio", "data": str(), "mimeType": str()}:
                found = _AUDIO
            case {"type": "image", "data": str(data), "mimeType": str(kind)}:
                return value | {"data": self._placed(self._binary(data, kind))}
            case {"uri": str(uri), "blob": str(data), "mimeType": str(kind)}:
                return value | {"blob": self._placed(self._binary(data, kind, uri))}
            case {"$file": {"name": str(name), "media_type": str(kind), "data": str(data)}} if (
                len(value) == 1 and len(value[KEY]) == 3
            ):
                found = self._binary(data, kind, name)
            case dict():
                return {key: self.structured(part) for key, part in value.items()}
            case list():
                return [self.structured(part) for part in value]
            case _:
                return value
        return self._placed(found)

    def _placed(self, found: File | str) -> File | str:
        self.placed.add(id(found))
        return found

    def _binary(self, encoded: str, kind: str | None, uri: str = "") -> File | str:
        if encoded not in self._decoded:
            self._decoded[encoded] = self._decode(encoded, kind, uri)
        return self._decoded[encoded]

    def _decode(self, encoded: str, kind: str | None, uri: str) -> File | str:
        if not self._keep_files:
            return "[Left out: a file.]"
        path = self._secrets.hide(uri).partition("?")[0].partition("#")[0]
        name = storable(PurePosixPath(unquote(path)).name)
        try:
            data = file_from({"name": name, "media_type": _UNKNOWN, "data": encoded}).data
            file = File(data, media_type_of(data) or kind, name)
        except CallboardError as error:
            # Not raised: the tool has acted, and the rest of its result is of use.
            return f"[Left out: a file. {error.message}]"
        if file.media_type.startswith("audio/"):
            return _AUDIO
        if is_text(file.media_type):  # A model reads this as text, so it is masked as text is.
            text = self._secrets.hide(data.decode(errors="surrogateescape"))
            return File(text.encode(errors="surrogateescape"), file.media_type, name)
        return file
