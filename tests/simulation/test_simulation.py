import runpy
from pathlib import Path

import pytest

from support.simulation import simulate


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_the_promises_hold_under_faults(first):
    for seed in range(first, first + 20):
        simulate(seed)


@pytest.mark.full
@pytest.mark.parametrize("first", range(60, 500, 20))
def test_the_promises_hold_for_hundreds_of_seeds(first):
    for seed in range(first, first + 20):
        simulate(seed)


def test_a_process_paused_again_while_checking_its_lease_buys_nothing_twice():
    simulate(1791)


def test_a_seed_always_runs_the_same_way():
    stories = [[simulate(seed).story() for seed in (1, 2, 3)] for _ in range(2)]

    assert stories[0] == stories[1]
    assert len(set(stories[0])) == 3


def test_each_mutant_still_removes_the_rule_that_it_names():
    module = runpy.run_path(str(Path(__file__).with_name("mutants.py")))

    for mutant in module["MUTANTS"]:
        assert (module["ROOT"] / mutant.file).read_text().count(mutant.old) == 1, mutant.rule
