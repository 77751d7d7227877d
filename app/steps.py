"""The steps of a flow, for teams written in Python. Each takes the team file's keys.

A step may also be an Agent, an agent's name, a list of steps, or a mapping as in the team file.
`as` and `else` are Python keywords, so they are spelled `as_` and `else_`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

from callboard._api.declare import Agent, Duration, Join, Keys, Step
from callboard._api.sites import DeclaredStep
from callboard.contracts.errors import CallboardError

__all__ = [
    "Join",
    "Step",
    "agent",
    "debate",
    "do",
    "flow",
    "gate",
    "loop",
    "map",
    "parallel",
    "route",
    "sleep",
    "value",
    "wait",
]


class _Common(TypedDict, total=False):
    input: Any
    as_: str
    summarize: int


def _step(common: _Common, **keys: Any) -> Keys:
    given = {key: each for key, each in keys.items() if each is not None}
    return DeclaredStep.here({k.removesuffix("_"): v for k, v in {**given, **common}.items()})


def agent(agent: Agent | str, /, **common: Unpack[_Common]) -> Keys:
    """Runs one agent."""
    return _step(common, agent=agent)


def do(steps: Sequence[Step], /, **common: Unpack[_Common]) -> Keys:
    """Runs the steps in order. Each gets the output of the one before."""
    return _step(common, do=steps)


def value(template: Any, /, **common: Unpack[_Common]) -> Keys:
    """Outputs the template with its `{{ }}` filled in. Calls no model."""
    return DeclaredStep.here({"value": template, **_step(common)})


def parallel(
    branches: Sequence[Step], /, *, join: Join | Keys | None = None, **common: Unpack[_Common]
) -> Keys:
    """Each branch gets this step's input. The results map each one's name to its output."""
    return _step(common, parallel=branches, join=join)


def map(
    items: str,
    /,
    do: Step,
    *,
    concurrency: int | None = None,
    join: Join | Keys | None = None,
    **common: Unpack[_Common],
) -> Keys:
    """Runs `do` on each `item` of the expression. The results are a list, in order."""
    return _step(common, map=items, do=do, concurrency=concurrency, join=join)


def route(
    on: str, /, cases: Mapping[Any, Step], *, else_: "Step | None" = None, **common: Unpack[_Common]
) -> Keys:
    """Runs the case that the expression names. With no match and no `else_`, it fails."""
    return _step(common, route=on, cases=cases, else_=else_)


def loop(
    step: Step,
    /,
    *,
    until: str | None = None,
    max_rounds: int | None = None,
    score: str | None = None,
    patience: int | None = None,
    else_: "Step | None" = None,
    **common: Unpack[_Common],
) -> Keys:
    """Repeats the step, each round on the output of the last."""
    return _step(
        common,
        loop=step,
        else_=else_,
        until=until,
        max_rounds=max_rounds,
        score=score,
        patience=patience,
    )


def debate(
    peers: Sequence[Agent | str],
    /,
    *,
    max_rounds: int | None = None,
    join: Join | Keys | None = None,
    **common: Unpack[_Common],
) -> Keys:
    """Peers read each other's answers and answer again, until the join finds that they agree."""
    return _step(common, debate=peers, max_rounds=max_rounds, join=join)


def gate(
    kind: Literal["blocking", "advisory"] = "blocking",
    /,
    *,
    question: str | None = None,
    when: str | None = None,
    rate: float | None = None,
    timeout: Duration | None = None,
    else_: "Step | None" = None,
    **common: Unpack[_Common],
) -> Keys:
    """A person reviews the input and may edit it. The output is the input as they left it."""
    return _step(
        common, gate=kind, else_=else_, question=question, when=when, rate=rate, timeout=timeout
    )


def sleep(
    duration: Duration | None = None, /, *, until: str | None = None, **common: Unpack[_Common]
) -> Keys:
    """Passes its input on after the duration, or at the time that the expression gives."""
    if (duration is None) == (until is None):
        raise CallboardError("bad_team", "steps.sleep takes a duration or `until`. Give one.")
    return _step(common, sleep=duration if until is None else {"until": until})


def wait(
    signal: str,
    /,
    *,
    timeout: Duration | None = None,
    else_: "Step | None" = None,
    **common: Unpack[_Common],
) -> Keys:
    """Waits for the signal of this name, and outputs its value."""
    return _step(common, wait=signal, timeout=timeout, else_=else_)


def flow(name: str, /, **common: Unpack[_Common]) -> Keys:
    """Runs another flow of the team, which sees only its input."""
    return _step(common, flow=name)
