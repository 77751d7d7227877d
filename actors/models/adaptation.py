"""Works out which part of a request a server refused, so that it can be sent another way.

What is learnt is a set of refusals, which only grows. So calls in flight can learn in any order,
and a call runs out of things to give up.
"""

import re

from callboard.actors.models.complaints import Complaint
from callboard.actors.models.faults import kind_of
from callboard.actors.models.requests import (
    CALL_FIELDS,
    MESSAGE_FIELDS,
    PROVIDER_TOOLS,
    WITH_TOOLS,
    Draft,
    Refusal,
    is_provider_tool,
    other_limit_name,
)

# A wrong value ("must be at most 2") is the user's to correct, and is not among these.
_NOT_TAKEN = re.compile(
    r"unsupported|(not|n't) (\w+ )?(support|allow|permit|recogni|accept|availab)|unavailable"
    r"|unknown|unrecogni|unexpected|extra.(input|field|forbidden)|additional propert"
    r"|deprecated|cannot (both )?be (used|set|specified|combined)|only (allowed|supported)",
    re.IGNORECASE,
)
_ABOUT_FORMAT = re.compile(r"response.?(format|schema|mime)|json.(schema|object|mode)|grammar")
_ABOUT_THIS_SCHEMA = re.compile(r"invalid (json )?schema|schema (is|must|has|contains) (?!not su)")
_ABOUT_TOOLS = re.compile(r"\btools?\b|function.call")
_NEEDED = ("model", "messages", "tools")
_UNMISTAKABLE = ("temperature", "seed", "logprobs")


def refusal_in(complaint: Complaint, sent: Draft) -> Refusal | None:
    """What to give up after this error, or None if changing the request would not help."""
    if complaint.maybe_billed or complaint.status not in (400, 422, 501):
        return None
    if kind_of(complaint) != "rejected":
        return None
    words = f"'{complaint.param}' {complaint.text}"
    if "response_format" in sent.body and _ABOUT_FORMAT.search(words.lower()):
        return _refused_format(words.lower(), sent)
    named = [(at, part) for part in _optional(sent, words) if (at := _mention(part.name, words))]
    if named and _NOT_TAKEN.search(f"{complaint.labels} {complaint.text}"):
        return min(named, key=lambda found: found[0])[1]
    return PROVIDER_TOOLS if _blames_provider_tools(words.lower(), sent) else None


def describe(refusal: Refusal) -> str:
    match refusal:
        case Refusal("limit", name):
            return f"renamed {name} to {other_limit_name(name)}"
        case Refusal("parameter", name):
            return f"dropped the parameter {name}"
        case Refusal("field", name):
            return f"dropped {name} from earlier messages"
    return f"stepped down from the response format {refusal.name}"


def _refused_format(words: str, sent: Draft) -> Refusal:
    if sent.format is None:
        return Refusal("parameter", "response_format")
    if _ABOUT_THIS_SCHEMA.search(words) and sent.format != "json_object":
        return Refusal("format", sent.format, sent.schema_text)
    name = "json_schema" if sent.format == "strict" and "strict" not in words else sent.format
    with_tools = "tools" in sent.body and _ABOUT_TOOLS.search(words)
    return Refusal("format", name, WITH_TOOLS if with_tools else "")


def _blames_provider_tools(words: str, sent: Draft) -> bool:
    """Servers call a kind of tool that they lack a wrong value, so any mention counts."""
    theirs = [tool for tool in sent.body.get("tools", ()) if is_provider_tool(tool)]
    kinds = [str(tool["type"]).lower() for tool in theirs if tool.get("type")]
    return bool(theirs and (_ABOUT_TOOLS.search(words) or any(kind in words for kind in kinds)))


def _optional(sent: Draft, words: str) -> list[Refusal]:
    """All that could be sent otherwise. Of a field and a parameter with one name, the likelier."""
    parameters = [
        Refusal("limit" if name == sent.limit_name else "parameter", name)
        for name in sent.body
        if name not in _NEEDED
    ]
    names: set[str] = set()
    for message in sent.body["messages"]:
        names |= message.keys() - MESSAGE_FIELDS
        for call in message.get("tool_calls") or ():
            names |= call.keys() - CALL_FIELDS
    fields = [Refusal("field", name) for name in sorted(names)]
    return fields + parameters if "messages" in words else parameters + fields


def _mention(name: str, words: str) -> int | None:
    """Where the first mention ends. An everyday word, such as `user`, counts only as a name."""
    as_a_name = r"""(?:['"`.]|: |(?:parameter|argument|field|property) )"""
    before = r"\b" if "_" in name or name in _UNMISTAKABLE else as_a_name
    found = re.search(rf"{before}{re.escape(name)}\b", words)
    return found.end() if found else None
