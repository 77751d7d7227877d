from msgspec.structs import replace

from callboard.contracts.events import assignment as agent
from callboard.contracts.models import ModelFault
from callboard.contracts.usage import Usage
from callboard.observability.metrics import Tally
from callboard.observability.record import open_record
from support.scribe import eventful_task


def test_refusals_and_calls_that_were_cut_off_are_counted():
    fault = ModelFault("refused", "No.", maybe_billed=True)
    events = (
        agent.ModelFailed("e1", fault, 1, Usage(1, 100, 50, 0.5, 80, 30)),
        agent.ModelFailed("e2", fault, 1),
        agent.ModelFailed("e3", ModelFault("rejected", "Bad key."), 1),
        agent.ModelLost("e4", "aborted"),
    )
    entry, tally = open_record(eventful_task().sealed).router[0], Tally()

    tally.add(replace(entry, actor="clerk", events=events))

    assert {(count.metric, *count.labels): count.value for count in tally.counts("clerk")} == {
        ("callboard_model_calls_total", "failed"): 3,
        ("callboard_model_calls_total", "lost"): 1,
        ("callboard_tokens_total", "input"): 100,
        ("callboard_tokens_total", "output"): 50,
        ("callboard_cached_tokens_total",): 80,
        ("callboard_reasoning_tokens_total",): 30,
        ("callboard_unreported_calls_total",): 2,
        ("callboard_cost_usd_total",): 0.5,
    }
