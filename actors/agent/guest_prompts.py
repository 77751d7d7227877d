"""A function agent's prompts: how they are stored, and what its model and it are given.

What the function *asks* is JSON: `messages` in the neutral form, `tools`, and any of `options`,
`output_schema` and `max_output_tokens`. A framework sends its whole conversation with every call,
so each message and tool is stored once, and a call lists their numbers.
"""

import re

import msgspec

from callboard.actors.agent.effects import Request
from callboard.actors.agent.state import AssignmentState, Call
from callboard.actors.models.base import GuestRequest
from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.events import assignment as e
from callboard.contracts.files import KEY
from callboard.contracts.models import FAULT_CODES, ModelFault, ModelReply, ModelRequest, ToolOffer
from callboard.contracts.packing import encode
from callboard.contracts.values import digest

NAME = "its model"
"""The name of such a request, which no tool can have."""
_LISTS = ("messages", "tools")
_WORD = re.compile(r"\w+")


def stored(state: AssignmentState, asked: dict[str, Json]) -> e.Prompted:
    new: dict[bytes, tuple[int, Json]] = {}

    def number(part: Json) -> int:
        if (known := state.part_numbers.get(key := encode(part))) is not None:
            return known
        return new.setdefault(key, (len(state.parts) + len(new), part))[0]

    messages, tools = (tuple(map(number, asked[name])) for name in _LISTS)
    settings = {name: value for name, value in asked.items() if name not in _LISTS}
    parts = tuple(part for _, part in new.values())
    return e.Prompted(state.next_call, parts, messages, tools, settings)


def expanded(state: AssignmentState, event: e.Prompted) -> dict[str, Json]:
    """Add the event's parts to the state, and return what was asked."""
    for part in event.parts:
        state.part_numbers[encode(part)] = len(state.parts)
        state.parts.append(part)
    messages, tools = ([state.parts[n] for n in each] for each in (event.messages, event.tools))
    return {"messages": messages, "tools": tools, **event.settings}


def request_of(state: AssignmentState, call: Call) -> ModelRequest:
    asked, most = call.arguments, state.model_terms.max_output_tokens
    return GuestRequest(
        [_for_the_model(state, message) for message in asked["messages"]],
        min(asked.get("max_output_tokens", most), most),
        tuple(ToolOffer(**tool) for tool in asked["tools"]),
        asked.get("output_schema"),
        asked.get("options", {}),
    )


def _for_the_model(state: AssignmentState, message: dict[str, Json]) -> dict[str, Json]:
    """Put back a reply's reasoning, which the function never sees and a provider may insist on."""
    if files := message.get("files"):
        return message | {"files": [file[KEY] for file in files]}
    calls = message.get("tool_calls", ())
    if not (reply := state.replies.get(tuple(call["id"] for call in calls))):
        return message
    sealed = {"sealed": msgspec.structs.asdict(reply.sealed)} if reply.sealed else {}
    calls = [own.extra | call for own, call in zip(reply.calls, calls, strict=True)]
    return reply.extra | message | sealed | {"tool_calls": calls}


def measured_start(state: AssignmentState, call: Call) -> tuple[int, int]:
    """The bytes and tokens of the last answered prompt, if this is it with one more round."""
    if not state.measured_call:
        return 0, 0
    last, asked = state.measured_call.arguments, call.arguments
    known = len(last["messages"])
    replies = [n for n, m in enumerate(asked["messages"][known:]) if m["role"] == "assistant"]
    extends = last == asked | {"messages": asked["messages"][:known]}
    # A file before the new reply would be taken for one that has been counted.
    return state.measured if extends and replies == [0] else (0, 0)


def answered(
    state: AssignmentState, requested: e.ModelRequested, reply: ModelReply, time: float
) -> e.CallEnded:
    """Remember the reply, and return it for the function, with ids that a replay repeats."""
    id = digest(requested.input_hash, requested.call)
    # Nine letters and digits suit the strictest servers. Reasoning may refer to the provider's id.
    ids = [str(call.extra.get("id") or digest(id, n)[:9]) for n, call in enumerate(reply.calls)]
    if ids:
        state.replies[tuple(ids)] = reply
    state.measured = requested.input_bytes, reply.input_tokens
    state.measured_call = None if reply.estimated else state.calls[requested.call]
    state.citations |= dict.fromkeys(reply.citations)
    about = {"id": id, "time": int(time), "model": state.model_terms.model_name, "call_ids": ids}
    return e.CallEnded(requested.call, about | {"reply": msgspec.to_builtins(reply)})


def failure_to_pass_on(fault: ModelFault) -> Failure | None:
    """A fault of this one request is the function's to handle. One of the service is ours."""
    if fault.kind in ("transient", "exhausted") or fault.cause == "denied":
        return None
    return Failure(FAULT_CODES[fault.kind], fault.message)


def likeness(one: Request, other: Request) -> tuple[int, float]:
    """How many messages and tools two prompts share, and what share of the others' words."""
    ours, theirs = _parts(one), _parts(other)
    own, their = set(_words(ours - theirs)), set(_words(theirs - ours))
    return len(ours & theirs), len(own & their) / len(own | their) if own or their else 1


def differ_only_in_numbers(one: Request, other: Request) -> bool:
    """As two prompts do that have a clock or a random id in them."""
    ours, theirs = _parts(one), _parts(other)
    own, their = (
        sorted(filter(str.isalpha, _words(parts))) for parts in (ours - theirs, theirs - ours)
    )
    return own == their


def _parts(request: Request) -> set[bytes]:
    return {encode(part) for name in _LISTS for part in request.arguments[name]}


def _words(parts: set[bytes]) -> list[str]:
    return [word for part in parts for word in _WORD.findall(part.decode())]
