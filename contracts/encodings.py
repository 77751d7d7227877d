"""Text in the encoding that a user names. Nothing is detected."""

import codecs
import io

EXAMPLES = "cp1252 (Windows' ANSI), utf-16 (its Unicode), gbk or shift_jis"
_NOT_FOR_FILES = ("idna", "punycode", "raw-unicode-escape", "undefined", "unicode-escape", "utf-7")
"""These interpret the text, and some can yield what is not Unicode."""


def encoding_fault(name: str) -> str | None:
    """Return why files cannot be read with this encoding, and the cure."""
    try:
        if codecs.lookup(name).name not in _NOT_FOR_FILES:
            decoded(b"", name)  # This refuses a codec such as base64.
            return None
    except (LookupError, ValueError):
        pass
    return f"{name[:40]!r} is not an encoding of text files. Name one such as {EXAMPLES}."


def decoded(data: bytes, encoding: str | None) -> str:
    """Return the text with LF line ends and no byte order mark. Raises UnicodeError."""
    text = io.TextIOWrapper(io.BytesIO(data), encoding or "utf-8-sig").read()
    return text.removeprefix("\ufeff")
