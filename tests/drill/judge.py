"""Turns evidence into violations and figures, without I/O."""

import time
from collections import Counter, defaultdict

from drill import long_work
from drill.outside import tenant_of

from callboard.contracts.status import ENDED

WAKING_SECONDS = 5
"""How soon after it continues a paused process must send the call that it had begun."""
EXCUSES = {"budget_exhausted", "quota_exhausted", "crashed", "model_unavailable"}


def lost_tasks(evidence):
    results = evidence.results | evidence.other_results
    ids = [*evidence.accepted, *evidence.trips]
    states = {id: getattr(results.get(id), "status", "gone") for id in ids}
    lost = [f"{id} is {state}" for id, state in states.items() if state not in ENDED]
    return lost + [f"{id} left an assignment open" for id in evidence.unsettled]


def repeated_effects(evidence):
    retries = Counter(order for order, word in evidence.decisions.values() if word == "retry")
    return [
        f"{order}: started {starts} times, paid {evidence.payments[order]}, "
        f"retried by the person {retries[order]}"
        for order, starts in evidence.tool_starts.items()
        if evidence.payments[order] > 1 or starts > 1 + retries[order]
    ]


def calls_after_storing(evidence):
    """Each call that arrived when its answer was stored, and whether it had been begun before."""
    places = {call.nonce: call.place for call in evidence.calls}
    stored, arrivals = defaultdict(list), Counter()
    for answer in evidence.answers:
        stored[places[answer.nonce]].append(answer)
    for call in sorted(evidence.calls, key=lambda call: call.arrived):
        arrivals[call.place] += 1
        first = min(stored[call.place], key=lambda answer: answer.time, default=None)
        if first and call.arrived > first.time:
            was_paused = any(
                stop.process == call.process
                and stop.began < first.time
                and stop.began < call.arrived < stop.ended + WAKING_SECONDS
                for stop in evidence.stops
            )
            was_announced = arrivals[call.place] <= first.requests
            was_used = any(answer.nonce == call.nonce for answer in stored[call.place])
            yield call, was_paused and was_announced and not was_used


def bought_again(evidence):
    return [
        f"{call.place} by {call.process}"
        for call, begun_before in calls_after_storing(evidence)
        if not begun_before
    ]


def bills(evidence):
    billed = Counter()
    for call in evidence.calls:
        billed[call.task] += call.billed
    return billed


def passed_budgets(evidence):
    return [
        f"{task} was billed {tokens} of {evidence.budget} tokens"
        for task, tokens in bills(evidence).items()
        if tokens > evidence.budget
    ]


def quota_bills(evidence):
    return {
        whose: sum(n for task, n in bills(evidence).items() if whose in (None, tenant_of(task)))
        for whose in evidence.quotas
    }


def passed_quotas(evidence):
    months = len({time.gmtime(call.arrived).tm_mon for call in evidence.calls})
    return [
        f"{whose or 'The team'} was billed {tokens} of {evidence.quotas[whose]} tokens"
        for whose, tokens in quota_bills(evidence).items()
        if tokens > evidence.quotas[whose] * months
    ]


def misreported_payments(evidence):
    """Each task pays one order, named as the task is."""
    wrong = []
    for id, result in evidence.results.items():
        listed = [action.outcome for action in result.actions if action.arguments == {"order": id}]
        # A task that fails while a payment is in doubt asks nobody, and says `unknown`.
        true = [["done"]] if result.status == "completed" else [["done"], ["unknown"]]
        if listed not in true if evidence.payments[id] else "done" in listed:
            wrong.append(f"{id}: paid {evidence.payments[id]} times, listed as {listed}")
    return wrong


def wrong_results(evidence):
    wrong = []
    for id, result in evidence.results.items():
        if result.status == "completed":
            unpaid = not evidence.payments[id] and not result.degraded
            if unpaid or result.output != evidence.accepted[id]:
                wrong.append(f"{id} gave {result.output!r}, with {evidence.payments[id]} payments")
        elif result.error and result.error.code not in EXCUSES:
            wrong.append(f"{id} failed with {result.error.code}: {result.error.message}")
    wrong += long_work.wrong_endings(evidence)
    if not any(result.status == "completed" for result in evidence.results.values()):
        wrong.append("No task completed, so the drill shows nothing")
    return wrong


CHECKS = {
    "Tasks lost": lost_tasks,
    "Repeated effects": repeated_effects,
    "Stored answers bought again": bought_again,
    "Budgets passed": passed_budgets,
    "Quotas passed": passed_quotas,
    "Payments misreported in `actions`": misreported_payments,
    "Sleeps cut short": long_work.short_sleeps,
    "Signals lost or taken twice": long_work.wrong_signals,
    "Wrong undos": long_work.wrong_undos,
    "Due times missed or run early": long_work.wrong_ticks,
    "Faults in journals": lambda evidence: evidence.journal_faults,
    "Wrong or unexplained results": wrong_results,
    "Actors that stopped by themselves": lambda evidence: evidence.exits,
}


def violations(evidence):
    return {name: check(evidence) for name, check in CHECKS.items()}


def figures(evidence):
    results = evidence.results.values()
    completed = [result for result in results if result.status == "completed"]
    failures = Counter(result.error.code for result in results if result.error)
    fates = Counter(call.fate for call in evidence.calls)
    words = Counter(word for _, word in evidence.decisions.values())
    return {
        "Tasks accepted": len(evidence.accepted),
        "  completed": len(completed),
        "  completed, but degraded": sum(bool(result.degraded) for result in completed),
        **{f"  failed: {code}": count for code, count in failures.most_common()},
        **long_work.figures(evidence),
        **dict(sorted(evidence.faults.items())),
        "Takeovers of open effects": evidence.journals["takeovers"],
        "Unknown outcomes": evidence.journals["unknown"],
        "  the person found it paid": words["paid"],
        "  the person retried": words["retry"],
        "Payments": sum(evidence.payments[id] for id in evidence.accepted),
        "Model calls": len(evidence.calls),
        "  answered with a 500": fates["refused"],
        "  hung": fates["hung"],
        "  stored": len(evidence.answers),
        "  sent late by a paused process": sum(ok for _, ok in calls_after_storing(evidence)),
        f"Largest bill, of {evidence.budget:,} tokens": max(bills(evidence).values(), default=0),
        **{
            f"{whose or 'Team'}'s bill, of {evidence.quotas[whose]:,}": tokens
            for whose, tokens in quota_bills(evidence).items()
        },
        "Journal entries checked": evidence.journals["entries"],
    }
