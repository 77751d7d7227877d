"""Ends a call: stores its result, notes any failure, and stops an agent that is looping."""

from contextlib import suppress

from msgspec.structs import replace

from callboard.actors.agent import loops
from callboard.actors.agent.resolved import READ_REF
from callboard.actors.agent.state import Call
from callboard.actors.agent.turn import AgentTurn
from callboard.actors.tools.remarks import for_a_function, for_a_model
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.events import assignment as e
from callboard.contracts.files import Files, files_in
from callboard.contracts.packing import encode
from callboard.contracts.values import REF, as_text, field_of


def end(
    turn: AgentTurn,
    call: Call,
    output: Json = None,
    failure: Failure | None = None,
    *,
    untrusted: bool = False,
    stale_seconds: float | None = None,
    marks: dict[str, str] | None = None,
    python_type: str = "",
) -> None:
    output = for_a_model(output) if turn.state.brief.model else for_a_function(output)
    files = Files(marks=dict(marks or {}))
    with suppress(CallboardError):  # A person's answer may hold a file. A bad one stays JSON.
        output = files.take_inline(output)
    turn.blobs |= files.blobs
    name, text = call.made.name, as_text(output)
    stale = stale_seconds is not None
    refs = tuple(dict.fromkeys(REF.findall(text)))
    untrusted |= name == READ_REF.tool.name and turn.state.untrusted
    ended = e.CallEnded(call.id, output, failure, untrusted=untrusted, stale=stale, refs=refs)
    if python_type:
        ended = replace(ended, python_type=python_type)
    if files.marks or turn.state.validated:
        held = files_in(output, turn.state.validated | files.marks)
        ended = replace(ended, validated=files.marks, files=tuple(held))
    repeats = 0
    if turn.state.brief.model is not None:
        ended = _for_a_prompt(turn, call, ended, text)
        repeats = loops.repeats(turn.state, call, ended)
    if repeats >= loops.WARN_AT_REPEATS:
        warning = (
            f"[Warning: {name} has given this same result {repeats} times in a row. Do something "
            "different, or answer with what you have. If you go on, you will be stopped.]"
        )
        ended = replace(ended, warning=warning)
    turn.record(ended)
    is_own = call.is_timed or turn.state.order.undo or turn.state.remote
    if failure and not (turn.state.halted or is_own):
        turn.note(failure.code, f"{name}: {failure.message}")
    if stale_seconds is not None:
        age = _age(stale_seconds)
        turn.note("stale", f"{name} is down, so an earlier result was used. It is {age} old.")
    if repeats >= loops.STOP_AT_REPEATS:
        message = f"{turn.agent.name} kept calling {name} for the same result, despite a warning."
        message += " If it is waiting for something to change, give the tool `poll`."
        turn.halt("loop_detected", message)


def _age(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"


def _for_a_prompt(turn: AgentTurn, call: Call, ended: e.CallEnded, text: str) -> e.CallEnded:
    spec, limit = turn.agent.spec, turn.result_limit
    found = {path: field_of(ended.output, path) for path in spec.keep}
    ended = replace(ended, kept={path: value for path, value in found.items() if value is not None})
    if len(text) <= limit or call.made.name == READ_REF.tool.name:
        return ended
    ref = turn.keep(encode(ended.output))
    turn.note("shortened", f"{call.made.name} gave {len(text):,} characters, stored as {ref}.")
    return replace(ended, output=text[:limit], ref=ref, characters=len(text))
