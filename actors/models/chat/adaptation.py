"""Finds which feature of a request a server's error message rejects."""

import re

from callboard.actors.models.adapter import PROVIDER_TOOLS, PreparedRequest, Unsupported
from callboard.actors.models.chat.requests import (
    CALL_FIELDS,
    MESSAGE_FIELDS,
    WITH_TOOLS,
    is_provider_tool,
    other_limit_name,
)
from callboard.actors.models.failures import ErrorResponse

# This does not match a wrong value ("must be at most 2"), which the user must correct.
_NOT_SUPPORTED = re.compile(
    r"unsupported|(not|n't) (\w+ )?(support|allow|permit|recogni|accept|availab)|unavailable"
    r"|unknown|unrecogni|unexpected|extra.(input|field|forbidden)|additional propert"
    r"|deprecated|cannot (both )?be (used|set|specified|combined)|only (allowed|supported)",
    re.IGNORECASE,
)
_ABOUT_FORMAT = re.compile(r"response.?(format|schema|mime)|json.(schema|object|mode)|grammar")
_ABOUT_THIS_SCHEMA = re.compile(r"invalid (json )?schema|schema (is|must|has|contains) (?!not su)")
_ABOUT_TOOLS = re.compile(r"\btools?\b|function.call")
_REQUIRED = ("model", "messages", "tools")
_UNMISTAKABLE = ("temperature", "seed", "logprobs")


def unsupported_in(error: ErrorResponse, sent: PreparedRequest) -> Unsupported | None:
    words = f"'{error.param}' {error.text}"
    if "response_format" in sent.body and _ABOUT_FORMAT.search(words.lower()):
        return _refused_format(words.lower(), sent)
    named = [
        (at, part) for part in _optional(sent, words) if (at := _mention_end(part.name, words))
    ]
    if named and _NOT_SUPPORTED.search(f"{error.labels} {error.text}"):
        return min(named, key=lambda found: found[0])[1]
    return PROVIDER_TOOLS if _blames_provider_tools(words.lower(), sent) else None


def describe(feature: Unsupported) -> str:
    match feature:
        case Unsupported("limit", name):
            return f"renamed {name} to {other_limit_name(name)}"
        case Unsupported("parameter", name):
            return f"dropped the parameter {name}"
        case Unsupported("field", name):
            return f"dropped {name} from earlier messages"
    return f"stepped down from the response format {feature.name}"


def _refused_format(words: str, sent: PreparedRequest) -> Unsupported:
    if sent.format is None:
        return Unsupported("parameter", "response_format")
    if _ABOUT_THIS_SCHEMA.search(words) and sent.format != "json_object":
        return Unsupported("format", sent.format, sent.schema_text)
    name = "json_schema" if sent.format == "strict" and "strict" not in words else sent.format
    with_tools = "tools" in sent.body and _ABOUT_TOOLS.search(words)
    return Unsupported("format", name, WITH_TOOLS if with_tools else "")


def _blames_provider_tools(words: str, sent: PreparedRequest) -> bool:
    """Servers report an unknown tool type as a wrong value, so any mention of it counts."""
    hosted = [tool for tool in sent.body.get("tools", ()) if is_provider_tool(tool)]
    kinds = [str(tool["type"]).lower() for tool in hosted if tool.get("type")]
    return bool(hosted and (_ABOUT_TOOLS.search(words) or any(kind in words for kind in kinds)))


def _optional(sent: PreparedRequest, words: str) -> list[Unsupported]:
    """The parameters and message fields that could be dropped or renamed, the likelier first."""
    parameters = [
        Unsupported("limit" if name == sent.limit_name else "parameter", name)
        for name in sent.body
        if name not in _REQUIRED
    ]
    names: set[str] = set()
    for message in sent.body["messages"]:
        names |= message.keys() - MESSAGE_FIELDS
        for call in message.get("tool_calls") or ():
            names |= call.keys() - CALL_FIELDS
    fields = [Unsupported("field", name) for name in sorted(names)]
    return fields + parameters if "messages" in words else parameters + fields


def _mention_end(name: str, words: str) -> int | None:
    """Where the name's first mention ends. A plain word such as `user` must be marked as a name."""
    as_a_name = r"""(?:['"`.]|: |(?:parameter|argument|field|property) )"""
    before = r"\b" if "_" in name or name in _UNMISTAKABLE else as_a_name
    found = re.search(rf"{before}{re.escape(name)}\b", words)
    return found.end() if found else None
