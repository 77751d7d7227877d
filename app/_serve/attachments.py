"""Reads the files that come inside a chat's messages. Nothing that they name is fetched."""

from base64 import b64encode
from urllib.parse import unquote_to_bytes

from callboard.contracts.errors import CallboardError
from callboard.contracts.files import File, file_from

AS_DATA_URL = "Send the content itself, as data:MEDIA_TYPE;base64,DATA."


def with_files(text: str, files: list[File]) -> object:
    """Return a message as a task's input."""
    return {"text": text, "files": files} if files else text


def file_from_url(url: str, name: str) -> File:
    # The URL is not quoted in an error, since it may hold a signature.
    if url[:5].lower() != "data:":
        cause = "A content part's URL is not a data URL, and this gateway fetches nothing."
        raise CallboardError("bad_file", f"{cause} {AS_DATA_URL}")
    head, _, data = url[5:].partition(",")
    if not data:
        raise CallboardError("bad_file", f"A content part's data URL has no data. {AS_DATA_URL}")
    media_type, *options = (each.strip() for each in head.lower().split(";"))
    content = unquote_to_bytes(data)
    text = content if "base64" in options else b64encode(content)
    return file_from_base64(text.decode("latin-1"), name, media_type)


def file_from_base64(data: str, name: str, media_type: str = "") -> File:
    try:
        return file_from({"name": name, "media_type": media_type, "data": data})
    except CallboardError as error:
        if not isinstance(error.__context__, ValueError):
            raise
        which = repr(name[:80]) if name else "a content part"
        message = f"The data of {which} is not base64. Use the standard alphabet, with padding."
        raise CallboardError("bad_file", message) from None
