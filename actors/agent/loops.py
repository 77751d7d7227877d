"""Tells an agent that is going round in circles from one that is working.

A call is a *repeat* if an earlier one asked the same and got the same. Any other call is progress,
and the count starts again after it. So different lookups with one answer are no loop, and nor is
a test that fails the same way after each new edit. A tool with `poll` is expected to repeat.
"""

import re

from callboard.actors.agent.state import AssignmentState, Call
from callboard.contracts.base import Json
from callboard.contracts.events.assignment import CallEnded

WARN_AT_REPEATS = 3
STOP_AT_REPEATS = 5
_LONGEST_QUERY = 500


def repeats(state: AssignmentState, call: Call, ended: CallEnded) -> int:
    """Count the rounds, since the last progress, in which this call has had this result."""
    offer = state.offer_for(call)
    if offer and offer.poll_seconds and not ended.failure:
        return 0
    # An action on another order or file is new work, however little its arguments differ.
    is_lookup = offer is None or (offer.effect == "read" and offer.kind == "tool")
    asked = _gist(call.made.arguments) if is_lookup else call.made.arguments
    rounds = {call.round}
    for earlier in reversed(state.calls.values()):
        if earlier.round == call.round or earlier.result is None:
            continue
        if earlier.made.name == call.made.name and _same(earlier.result, ended):
            arguments = earlier.made.arguments
            if asked == (_gist(arguments) if is_lookup else arguments):
                rounds.add(earlier.round)
                continue
        if not _is_repeat(state, earlier):
            break
    return len(rounds)


def _is_repeat(state: AssignmentState, call: Call) -> bool:
    assert call.result
    return any(
        other.round < call.round and other.result and _same(other.result, call.result)
        for other in state.calls_like(call.made.name, call.made.arguments)
    )


def _same(one: CallEnded, other: CallEnded) -> bool:
    return (one.output, one.ref, one.failure) == (other.output, other.ref, other.failure)


def _gist(arguments: Json) -> Json:
    """A query is the same one in another case, or with other spaces or closing punctuation."""
    if isinstance(arguments, dict):
        return {name: _gist(value) for name, value in arguments.items()}
    if isinstance(arguments, str) and len(arguments) <= _LONGEST_QUERY:
        return re.sub(r"[\s!?.]+$", "", " ".join(arguments.casefold().split()))
    return arguments
