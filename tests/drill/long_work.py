"""The checks on sleeps, signals, undo and schedules, by the ledger. Repeats are `judge.py`'s."""

from collections import defaultdict

from drill.outside import SLEEP_SECONDS

from callboard.contracts.status import ENDED

ERRORS = {"completed": None, "failed": "declined", "cancelled": "cancelled"}


def _lines(evidence, what):
    return [line for line in evidence.ledger if line["what"] == what]


def _ended_trips(evidence):
    results = ((id, evidence.other_results.get(id)) for id in evidence.trips)
    return {id: result for id, result in results if result and result.status in ENDED}


def _code(result):
    return result.error and result.error.code


def short_sleeps(evidence):
    return [
        f"{line['order']} slept {line['seconds']:.2f} s of {SLEEP_SECONDS}"
        for line in _lines(evidence, "slept")
        if line["seconds"] < SLEEP_SECONDS
    ]


def wrong_signals(evidence):
    got = {line["order"]: line["values"] for line in _lines(evidence, "signalled")}
    return [
        f"{id}'s waits got {got.get(id)}"
        for id, result in _ended_trips(evidence).items()
        if id in got or _code(result) in (None, "declined")
        if sorted(got.get(id, ())) != ["first", "second"]
    ]


def wrong_undos(evidence):
    paid, wrong = defaultdict(list), []
    for line in _lines(evidence, "paid"):
        paid[line["order"].partition(".")[0]].append(line["order"])
    for id, result in _ended_trips(evidence).items():
        booked = [order for order in paid[id] if not order.endswith(".undo")]
        undos = [] if result.status == "completed" else [f"{each}.undo" for each in booked[::-1]]
        if paid[id] != booked + undos:
            wrong.append(f"{id} is {result.status}, and the ledger has {paid[id]}")
    return wrong


def wrong_endings(evidence):
    return [
        f"{id} is {result.status} with {_code(result)}, and should be {evidence.trips[id]}"
        for id, result in _ended_trips(evidence).items()
        if _code(result) not in (ERRORS[evidence.trips[id]], "crashed")
    ]


def wrong_ticks(evidence):
    paid, wrong = {line["order"] for line in _lines(evidence, "paid")}, []
    for id in evidence.ticks:
        result = evidence.other_results.get(id)
        is_done = result and result.status == "completed" and id in paid
        if not (is_done or (result and _code(result) == "crashed")):
            wrong.append(f"{id} is {result.status if result else 'missing'}, paid: {id in paid}")
    for line in _lines(evidence, "ticked"):
        if (early := evidence.ticks.get(line["order"], 0) - line["at"]) > 0:
            wrong.append(f"{line['order']} ran {early:.2f} s early")
    return wrong


def figures(evidence):
    return {
        "Trips accepted": len(evidence.trips),
        "Trips that slept": len({line["order"] for line in _lines(evidence, "slept")}),
        "Calls undone": sum(line["order"].endswith(".undo") for line in _lines(evidence, "paid")),
        "Due times": len(evidence.ticks),
    }
