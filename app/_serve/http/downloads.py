"""Serves a task's file. Its name, type and bytes are a stranger's, so no browser may run it."""

import re
import unicodedata
from urllib.parse import quote

from fastapi import Response

from callboard.contracts.files import File

RASTER_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "image/avif", "image/bmp")
OPAQUE_TYPE = "application/octet-stream"
MAX_NAME_CHARACTERS = 150
_HEADERS = {
    "Content-Security-Policy": "sandbox; default-src 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def download(file: File) -> Response:
    name = _safe_name(file.name)
    plain = re.sub(r"[^\w .()+,=@-]", "_", name, flags=re.ASCII)
    disposition = f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}"
    media_type = file.media_type if file.media_type in RASTER_TYPES else OPAQUE_TYPE
    return Response(file.data, 200, _HEADERS | {"Content-Disposition": disposition}, media_type)


def _safe_name(name: str) -> str:
    """Return a name with no folder, no leading dot, and nothing that hides or reorders text."""
    last = re.split(r"[/\\]", name)[-1]
    if len(last) > MAX_NAME_CHARACTERS:
        last = last[: MAX_NAME_CHARACTERS - 20] + last[-20:]  # The end has the extension.
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    shown = "".join("_" if unicodedata.category(each) in hidden else each for each in last)
    return shown.strip(". ") or "file"
