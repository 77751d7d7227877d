"""A failure that its input may have caused counts only until the service answers another call."""

import pytest

from callboard.actors.watchdog.monitor import Breaker
from callboard.contracts.signals import Outcome
from callboard.contracts.team import BreakerSpec


@pytest.mark.parametrize(("doubtful", "state"), [(True, "closed"), (False, "open")])
def test_an_answer_clears_only_the_failures_that_were_in_doubt(doubtful, state):
    breaker = Breaker(BreakerSpec())
    for task, result in zip("abcd", ["failed", "failed", "ok", "failed"], strict=True):
        breaker.record(Outcome("model:m", task, 1, result, doubtful=doubtful), task)

    assert breaker.state(2) == state
