"""Works out from a server's rejection which feature to leave out of the request."""

import re
from collections.abc import Iterable

from callboard.actors.models.adapter import (
    PROVIDER_TOOLS,
    RICH_PARAMETERS,
    SEALED,
    PreparedRequest,
    Unsupported,
)
from callboard.actors.models.bodies import LIMITS, WITH_TOOLS
from callboard.actors.models.failures import ErrorResponse

# This does not match a wrong value ("must be at most 2"), which the user must correct.
_NOT_SUPPORTED = re.compile(
    r"unsupported|(not|n't) (\w+ )?(support|allow|permit|recogni|accept|availab)|unavailable"
    r"|unknown|unrecogni|unexpected|extra.(input|field|forbidden)|additional propert"
    r"|deprecated|cannot (both )?be (used|set|specified|combined)|only (allowed|supported)",
    re.IGNORECASE,
)
_ABOUT_FORMAT = re.compile(
    r"response.?(format|schema|mime)|json.(schema|object|mode)|grammar"
    r"|(text|output_config)\.format|output.format|structured.output"
)
_ABOUT_THIS_SCHEMA = re.compile(r"invalid (json )?schema|schema (is|must|has|contains) (?!not su)")
_ABOUT_TOOLS = re.compile(r"\btools?\b|function.call")
_ABOUT_PARAMETERS = re.compile(
    r"schema for (function|tool)|input_schema|function_?declarations|function\W{1,3}parameters"
    r"|tools\W{1,2}\d+\W{1,3}parameters|invalid_function_parameters"
)
_ABOUT_PARAMETERS_OR_SCHEMA = re.compile(rf"{_ABOUT_PARAMETERS.pattern}|json.schema|grammar")
_ABOUT_SEALED = re.compile(r"encrypted.content|signature|thinking`? block|reasoning'? item")
_LIMIT_TOO_HIGH = re.compile(
    r"max_\w*tokens.{0,120}?(?:at most|less than or equal to|<=|\d >|maximum of) `?(\d{3,7})\b"
)
_REQUIRED = ("model", "messages", "input", "system", "tools", "store")
_UNAMBIGUOUS_NAMES = ("temperature", "seed", "logprobs")


def unsupported_in(
    error: ErrorResponse, sent: PreparedRequest, fields: Iterable[str] = ()
) -> Unsupported | None:
    """`fields` are the optional fields of the request's messages."""
    text = f"'{error.param}' {error.text}"
    words, has_format = text.lower(), sent.format.mode or "response_format" in sent.body
    about_tools = _ABOUT_PARAMETERS if has_format else _ABOUT_PARAMETERS_OR_SCHEMA
    has_functions = len(sent.body.get("tools", ())) > len(sent.provider_tools)
    if has_functions and about_tools.search(words):
        return RICH_PARAMETERS
    if has_format and _ABOUT_FORMAT.search(words):
        return _rejected_format(words, sent)
    if ceiling := _LIMIT_TOO_HIGH.search(words):
        return Unsupported("ceiling", ceiling[1])
    optional = _optional(sent, [Unsupported("field", name) for name in sorted(fields)], text)
    named = [(at, part) for part in optional if (at := _mention_end(part.name, text))]
    if named and _NOT_SUPPORTED.search(f"{error.labels} {error.text}"):
        return min(named, key=lambda found: found[0])[1]
    if _ABOUT_SEALED.search(f"{error.labels} {words}"):
        return SEALED
    return PROVIDER_TOOLS if _blames_provider_tools(words, sent) else None


def describe(feature: Unsupported) -> str:
    """Say how the request was changed to avoid the feature, for the task's record."""
    match feature:
        case Unsupported("limit", name):
            return f"renamed {name} to {other_limit_name(name)}"
        case Unsupported("ceiling", name):
            return f"lowered the output limit to {name}"
        case Unsupported("parameter", name):
            return f"dropped the parameter {name}"
        case Unsupported("field", name):
            return f"dropped {name} from earlier messages"
        case Unsupported("schema"):
            return "simplified the tools' schemas"
        case Unsupported("protocol", name):
            return f"switched to the {name} protocol"
    return f"stepped down from the response format {feature.name}"


def other_limit_name(name: str) -> str:
    return LIMITS[name == LIMITS[0]]


def _rejected_format(text: str, sent: PreparedRequest) -> Unsupported:
    if (mode := sent.format.mode) is None:
        return Unsupported("parameter", "response_format")
    if _ABOUT_THIS_SCHEMA.search(text) and mode != "json_object":
        return Unsupported("format", mode, sent.format.schema_text)
    name = "json_schema" if mode == "strict" and "strict" not in text else mode
    with_tools = "tools" in sent.body and _ABOUT_TOOLS.search(text)
    return Unsupported("format", name, WITH_TOOLS if with_tools else "")


def _blames_provider_tools(text: str, sent: PreparedRequest) -> bool:
    """Servers report an unknown tool type as a wrong value, so any mention of it counts."""
    kinds = [str(tool["type"]).lower() for tool in sent.provider_tools if tool.get("type")]
    mentioned = _ABOUT_TOOLS.search(text) or any(kind in text for kind in kinds)
    return bool(sent.provider_tools and mentioned)


def _optional(sent: PreparedRequest, fields: list[Unsupported], text: str) -> list[Unsupported]:
    """The parameters and message fields that could be dropped or renamed, the likelier first."""
    parameters = [
        Unsupported("limit" if name == sent.limit_name else "parameter", name)
        for name in sent.body
        if name not in _REQUIRED
    ]
    return fields + parameters if "messages" in text else parameters + fields


def _mention_end(name: str, text: str) -> int | None:
    """Where the name's first mention ends. A plain word such as `user` must be marked as a name."""
    as_a_name = r"""(?:['"`.]|: |(?:parameter|argument|field|property) )"""
    before = r"\b" if "_" in name or name in _UNAMBIGUOUS_NAMES else as_a_name
    found = re.search(rf"{before}{re.escape(name)}\b", text)
    return found.end() if found else None
