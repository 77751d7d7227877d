import runpy
from pathlib import Path

import pytest

from support.marks import only_in_full
from support.simulation import SCENARIOS, scenarios_of, simulate

SITUATIONS = {
    "actions": {
        "approvals before any question",
        "calls with a stricter agent",
        "calls with a stricter router",
        "forks of a fork",
        "guarded calls with outside text from a kept step",
        "guarded calls with outside text from a session's history",
        "idempotent calls repeated in a fork",
        "idempotent calls repeated in a task",
        "once calls repeated in a fork",
        "once calls repeated in a task",
        "outages with a cancel and then an answer",
        "outages with an answer and then a cancel",
        "steps failed by a model's adapter",
    },
    "callers": {
        "functions given a later run's deps",
        "runs killed",
        "runs that overlapped in different processes",
        "runs that overlapped in one process",
    },
    "conversations": {
        "approvals left to time out",
        "checkpoints",
        "payments repeated in a later turn",
        "ping-pong ended by `max_hops`",
        "prompts with a summary",
        "prompts with an unanswered turn",
        "results remembered",
        "summaries that failed",
        "turns answered by a fallback",
        "turns begun by a specialist",
        "turns budget_exhausted",
        "turns interrupted",
        "turns output_refused",
        "turns purged",
        "turns refused by their client",
        "turns resumed after others",
        "turns that overtook",
    },
    "erasures": {
        "prompts with part of a history erased",
        "purges by id",
        "purges killed",
        "purges of a session",
        "purges of a tenant",
        "purges refused as unfinished",
        "purges through a router",
        "runs that `retention` emptied",
        "runs that outlasted their tombstones",
        "runs with an index",
        "tasks erased ahead of a queue",
        "tasks erased under a quota",
        "unfinished tasks that a purge kept",
    },
    "guests": {"guests' calls lost", "runs with a changed prompt", "late outcomes"},
    "guest-shares": {"tasks refused by the team's quota", "tasks that waited out an outage"},
    "remotes": {
        "cancels tried again",
        "payments after a remote answer",
        "questions answered here",
        "questions withdrawn",
        "remote tasks cancelled",
        "remote tasks followed on a person's word",
        "remote tasks for a delegate",
        "remote tasks for a fallback",
        "remote tasks for a step",
        "sends repeated on a person's word",
    },
    "schedules": {
        "checkpoints of a schedule",
        "due times skipped",
        "due times started late",
        "runs with two team files",
        "scheduled tasks purged",
        "ticks sent again after a crash",
    },
    "shares": {
        "calls in a second period",
        "checkpoints of a quota",
        "poisoned tasks that failed alone",
        "tasks refused by a tenant's quota",
        "tasks refused by the team's quota",
        "tasks that waited out an outage",
    },
    "trips": {
        "calls undone on a person's word",
        "calls visibly not undone",
        "pairs of undos in order",
        "replays past a wake",
        "signals returned",
        "signals sent twice",
        "signals unused",
        "undone calls made again by a retry",
        "wakes by a signal",
        "wakes by time",
    },
}


def play(seeds):
    for seed in seeds:
        for scenario in scenarios_of(seed):
            simulate(seed, scenario)


def test_the_promises_hold_under_faults():
    """These seeds play every scenario."""
    play(range(8))


@pytest.mark.full
@pytest.mark.parametrize("first", range(8, 500, 20))
def test_the_promises_hold_for_hundreds_of_seeds(first):
    play(range(first, min(first + 20, 500)))


@pytest.mark.parametrize("seed", only_in_full([1, 2, 3, 4, 6, 10, 13, 63]))
def test_sleeps_signals_and_undos_keep_their_rules(seed):
    """Between them, these seeds notice the mutants of those rules."""
    simulate(seed, "trips")


@pytest.mark.parametrize("seed", only_in_full([0, 3, 6, 8, 13, 23, 283]))
def test_remote_agents_keep_their_rules(seed):
    """Between them, these seeds notice the mutants of those rules."""
    simulate(seed, "remotes")


@pytest.mark.full
@pytest.mark.parametrize(
    ("seed", "scenario"),
    [
        (557, "guests"),
        (607, "actions"),
        (890, "erasures"),
        (1210, "erasures"),
        (1325, "schedules"),
        (1785, "conversations"),
        (1858, "erasures"),
        (2914, "erasures"),
        (3871, "trips"),
        (4490, "erasures"),
        (6110, "erasures"),
        (7443, "trips"),
        (8105, "conversations"),
        (9094, "remotes"),
        (10044, "callers"),
        (10121, "conversations"),
        (11478, "erasures"),
        (11684, "remotes"),
        (12178, "erasures"),
        (13790, "erasures"),
        (14875, "trips"),
        (16666, "erasures"),
        (19142, "erasures"),
    ],
)
def test_the_promises_hold_in_rare_situations(seed, scenario):
    simulate(seed, scenario)


def test_nothing_follows_from_an_early_message_that_is_withdrawn():
    counts = [simulate(seed, "flows").counts() for seed in (166, 173, 194, 222)]

    assert any(each["early deliveries stored"] for each in counts)
    assert any(each["early deliveries withdrawn"] for each in counts)
    assert any(each["commits of several turns"] for each in counts)


@pytest.mark.full
@pytest.mark.parametrize("scenario", SITUATIONS)
def test_each_situation_comes_about(scenario):
    """A rule that no run puts to the test cannot fail."""
    seen = {what for seed in range(60) for what in simulate(seed, scenario).counts()}

    assert SITUATIONS[scenario] - seen == set()


@pytest.mark.full
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_seed_always_runs_the_same_way(scenario):
    stories = [[simulate(seed, scenario).story() for seed in (1, 2, 3)] for _ in range(2)]

    assert stories[0] == stories[1]
    assert len(set(stories[0])) == 3


def test_each_mutant_still_removes_the_rule_that_it_names():
    module = runpy.run_path(str(Path(__file__).with_name("mutants.py")))

    for mutant in module["MUTANTS"]:
        assert (module["ROOT"] / mutant.file).read_text().count(mutant.old) == 1, mutant.rule
        file, _, test = mutant.tests.partition("::")
        assert f"def {test}" in (module["ROOT"] / file).read_text(), mutant.rule
