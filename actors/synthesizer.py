"""The synthesizer: it collects a join's branches, and reports their results and any vote."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from callboard.actors.runtime.turn import Behaviour, Broken, Input, Turn
from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.events.join import BranchArrived, TimeRanOut, VerdictGiven
from callboard.contracts.join_messages import Branches, CloseJoin, Conflict, Joined
from callboard.contracts.messages import ROUTER, AgentMessage
from callboard.contracts.plan import Join
from callboard.contracts.values import digest, field_of


@dataclass(slots=True)
class JoinState:
    arrived: dict[int, BranchArrived] = field(default_factory=dict)
    succeeded: int = 0
    expected: int | None = None
    """Set when the join times out, to the number of branches that had ended by then."""
    over: bool = False

    def __deepcopy__(self, memo: object) -> "JoinState":
        return JoinState(dict(self.arrived), self.succeeded, self.expected, self.over)


class Synthesizer(Behaviour[JoinState]):
    def initial(self) -> JoinState:
        return JoinState()

    def evolve(self, state: JoinState, event: Any, time: float) -> None:
        match event:
            case BranchArrived():
                state.arrived[event.index] = event
                state.succeeded += event.failure is None
            case TimeRanOut(sent):
                state.expected = sent
            case VerdictGiven():
                state.over = True

    def is_over(self, state: JoinState) -> bool:
        return state.over

    def decide(self, turn: Turn[JoinState], input: Input) -> None:
        state = turn.state
        if state.over:
            return
        match input:
            case AgentMessage(body=Branches(join, total, ended)):
                for branch in ended:
                    if not state.over:
                        turn.record(BranchArrived(branch.index, branch.output, branch.failure))
                        _conclude_if_ready(turn, join, total)
            case AgentMessage(body=CloseJoin(join, total, sent)):
                turn.record(TimeRanOut(sent))
                _conclude_if_ready(turn, join, total)
            case Broken(failure=failure):
                _conclude(turn, Joined(failure=failure))


def _conclude_if_ready(turn: Turn[JoinState], join: Join, total: int) -> None:
    state = turn.state
    enough = join.first and state.succeeded >= (join.need or total)
    if enough or len(state.arrived) in (total, state.expected):
        _conclude(turn, verdict(join, total, state.arrived, cut_short=enough))


def _conclude(turn: Turn[JoinState], joined: Joined) -> None:
    turn.record(VerdictGiven())
    turn.say(ROUTER, turn.instance, joined)


def verdict(
    join: Join, total: int, arrived: dict[int, BranchArrived], *, cut_short: bool
) -> Joined:
    outputs = {i: arrived[i].output for i in sorted(arrived) if arrived[i].failure is None}
    if cut_short:
        absent = Failure("cancelled", "Not needed: enough other branches finished first.")
    else:
        absent = Failure(
            "timeout", f"Not finished within the join's {join.timeout_seconds or 0:g} s."
        )
    missing = {
        index: (arrived[index].failure if index in arrived else None) or absent
        for index in range(total)
        if index not in outputs
    }
    results = [outputs.get(index) for index in range(total)]
    need = total if join.need is None else join.need
    if len(outputs) < need:
        return Joined(results, missing, failure=_shortfall(need, len(outputs), missing))
    fields = [*([join.vote] if join.vote else []), *join.agree_on]
    ballots = {name: {i: field_of(out, name) for i, out in outputs.items()} for name in fields}
    conflicts = [
        Conflict(name, ballots[name]) for name in join.agree_on if not _all_equal(ballots[name])
    ]
    winner = _vote_winner(ballots[join.vote]) if join.vote else next(iter(outputs), None)
    if join.vote and winner is None and outputs:
        conflicts.insert(0, Conflict(join.vote, ballots[join.vote]))
    unanimous = all(map(_all_equal, ballots.values())) if fields else _all_equal(outputs)
    decided = fields and not conflicts
    return Joined(results, missing, tuple(conflicts), winner if decided else None, unanimous)


def _shortfall(need: int, succeeded: int, missing: dict[int, Failure]) -> Failure:
    summary = f"The join needs {need} of its branches, and {succeeded} succeeded."
    cause = next(iter(missing.values()), None)
    if cause is None:
        return Failure("too_few", summary)
    return Failure(cause.code, f"{summary} {cause.message}", cause.step)


def _vote_key(value: Json) -> str:
    """Return a key by which to compare votes. 1 and 1.0 get the same key."""
    return digest(int(value) if isinstance(value, float) and value.is_integer() else value)


def _all_equal(values: dict[int, Json]) -> bool:
    """Whether all the values are equal. A missing value counts as disagreement."""
    keys = map(_vote_key, values.values())
    first = next(keys, None)
    return all(key == first for key in keys) and None not in values.values()


def _vote_winner(votes: dict[int, Json]) -> int | None:
    keys = {index: _vote_key(vote) for index, vote in votes.items() if vote is not None}
    leaders = Counter(keys.values()).most_common(2)
    if not leaders or (len(leaders) == 2 and leaders[0][1] == leaders[1][1]):
        return None
    return next(index for index, key in keys.items() if key == leaders[0][0])
