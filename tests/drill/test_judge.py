"""Each of the drill's checks fails on evidence that has been doctored, and no other does."""

from collections import Counter
from dataclasses import replace

import pytest
from drill.evidence import Call, Evidence, Stop, StoredAnswer
from drill.judge import CHECKS, figures, violations

from callboard.contracts.errors import Failure
from callboard.contracts.status import Action, Result

PLACE = ("clerk", "t0", 2)
BOUGHT = Call("t0", PLACE, "a", arrived=10, fate="answered", billed=40, nonce="first")
AGAIN = Call("t0", PLACE, "b", arrived=20, fate="answered", billed=40, nonce="second")
STORED = StoredAnswer("first", time=11, requests=2)
PAUSE = Stop("b", began=3, ended=19.9)


def result(id="t0", status="completed", output="right", listed=("done",), error=None):
    actions = [Action("clerk", "pay", {"order": id}, outcome) for outcome in listed]
    return Result(id=id, status=status, output=output, actions=actions, error=error)


def line(what, order="r0", **facts):
    return {"what": what, "order": order, **facts}


SLEPT, SIGNALLED = line("slept", seconds=2.1), line("signalled", values=["first", "second"])
TICKED, BOOKED = line("ticked", "tick", at=5.1), ["r0.1", "r0.2"]
DECLINED = Result(id="r0", status="failed", error=Failure("declined", ""))


def trip(paid=(*BOOKED, "r0.2.undo", "r0.1.undo", "tick"), notes=(SLEPT, SIGNALLED, TICKED)):
    return {"ledger": [*notes, *(line("paid", order) for order in paid)]}


def others(**results):
    sound = {"r0": DECLINED, "tick": Result(id="tick", status="completed")}
    return {"other_results": sound | results}


def evidence(**changes):
    sound = Evidence(
        budget=100,
        accepted={"t0": "right", "t1": "right"},
        results={"t0": result(), "t1": result("t1")},
        calls=[BOUGHT],
        answers=[STORED],
        payments=Counter(t0=1, t1=1),
        tool_starts=Counter(t0=1, t1=1),
        trips={"r0": "failed"},
        ticks={"tick": 5},
        **trip(),
        **others(),
    )
    return replace(sound, **changes)


def ending(**keys):
    return {"results": {"t0": result(**keys), "t1": result("t1")}}


def broken(**changes):
    return [name for name, found in violations(evidence(**changes)).items() if found]


DOCTORED = {
    "Tasks lost": [
        {"results": {"t1": result("t1")}},
        ending(status="running"),
        ending(status="waiting"),
        {"unsettled": ["t0"]},
        others(r0=Result(id="r0", status="waiting")),
    ],
    "Repeated effects": [
        {"tool_starts": Counter(t0=2)},
        {"tool_starts": Counter(t0=2), "decisions": {"q": ("t0", "paid")}},
        {"payments": Counter(t0=2, t1=1), "decisions": {"q": ("t0", "retry")}},
    ],
    "Stored answers bought again": [
        {"calls": [BOUGHT, AGAIN]},
        {"calls": [BOUGHT, AGAIN], "stops": [replace(PAUSE, process="a")]},
        {"calls": [BOUGHT, AGAIN], "stops": [replace(PAUSE, began=12)]},
        {"calls": [BOUGHT, AGAIN], "stops": [replace(PAUSE, ended=12)]},
        {"calls": [BOUGHT, AGAIN], "stops": [PAUSE], "answers": [replace(STORED, requests=1)]},
        {
            "calls": [BOUGHT, AGAIN],
            "stops": [PAUSE],
            "answers": [STORED, StoredAnswer("second", time=21, requests=1)],
        },
    ],
    "Budgets passed": [
        {"calls": [replace(BOUGHT, arrived=1, fate="hung", billed=61, nonce=None), BOUGHT]}
    ],
    "Quotas passed": [
        {"quotas": {None: 39}},
        {"quotas": {None: 100, "acme": 39}, "calls": [replace(BOUGHT, task="t4")]},
    ],
    "Payments misreported in `actions`": [
        ending(listed=[]),
        ending(listed=["unknown"]),
        ending(listed=["done", "done"]),
        ending(status="failed", error=Failure("crashed", ""), listed=["skipped"]),
        ending(status="failed", error=Failure("crashed", "")) | {"payments": Counter(t1=1)},
    ],
    "Sleeps cut short": [trip(notes=[SLEPT | {"seconds": 1.5}, SIGNALLED, TICKED])],
    "Signals lost or taken twice": [
        trip(notes=[SIGNALLED | {"values": ["first", "first"]}, TICKED]),
        trip(notes=[TICKED]),
    ],
    "Wrong undos": [
        trip([*BOOKED, "r0.2.undo", "tick"]),
        trip([*BOOKED, "r0.1.undo", "r0.2.undo", "tick"]),
        trip(["r0.1", "r0.2.undo", "r0.1.undo", "tick"]),
        {"trips": {"r0": "completed"}} | others(r0=Result(id="r0", status="completed")),
    ],
    "Due times missed or run early": [
        {"ticks": {"tick": 5, "tock": 10}},
        {"ticks": {"tick": 6}},
        trip([*BOOKED, "r0.2.undo", "r0.1.undo"]),
    ],
    "Faults in journals": [{"journal_faults": ["t0: router/task, entry 2: missing"]}],
    "Wrong or unexplained results": [
        ending(output="wrong"),
        ending(listed=[]) | {"payments": Counter(t1=1)},
        ending(status="failed", error=Failure("internal_error", "")),
        {"accepted": {}, "results": {}},
        {"trips": {"r0": "cancelled"}},
    ],
    "Actors that stopped by themselves": [{"exits": ["agents-2: Traceback"]}],
}


@pytest.mark.parametrize(
    ("check", "changes"), [(check, changes) for check in CHECKS for changes in DOCTORED[check]]
)
def test_doctored_evidence_fails_its_check(check, changes):
    assert broken(**changes) == [check]


def test_sound_evidence_passes():
    assert broken() == []


def test_the_person_may_retry_a_payment_that_was_not_made():
    assert broken(tool_starts=Counter(t0=2), decisions={"q": ("t0", "retry")}) == []


def test_a_call_begun_before_a_pause_is_counted_apart():
    late = {"calls": [BOUGHT, AGAIN], "stops": [PAUSE]}

    assert broken(**late) == []
    assert figures(evidence(**late))["  sent late by a paused process"] == 1
