"""Recognises, by their first bytes, the images and documents that models take."""

import re

FORMATS = "PNG, JPEG, GIF, WebP or PDF"
# Stricter than a general sniffer, which takes text that starts with "BM" or "GIF" for an image.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a.{0,8}[\x00-\x08\x80-\xff]",
    "image/webp": rb"RIFF.{4}WEBP",
    "application/pdf": rb"\s{0,8}%PDF-\d\.\d",
}


def media_type_of(data: bytes) -> str | None:
    """Return the type of data in one of the FORMATS. Names and headers are often wrong."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data, re.S)), None)


def storable(name: str) -> str:
    """Return a file's name as valid Unicode, of a length that file systems allow."""
    return name.encode(errors="replace").decode()[-255:]
