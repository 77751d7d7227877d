"""A model call's output limit, which a reasoning model can use up before it writes anything.

A higher limit reserves more of a budget, and some servers refuse it. So it starts modestly, and
is raised fourfold each time that reasoning has used it up.
"""

from callboard.actors.agent.state import AssignmentState
from callboard.actors.models.bodies import LIMITS
from callboard.contracts.team import ModelSpec
from callboard.contracts.usage import Amount

GROWTH = 4
MOST_OUTPUT_TOKENS = 65_536
SUMMARY_TOKENS = 600
MAX_FAILED_SUMMARIES = 3
_MARGIN_TOKENS = 16
"""A higher limit has more digits, which make the next request longer."""


def summary_limit(state: AssignmentState) -> int:
    return int(min(SUMMARY_TOKENS, state.output_limit) * GROWTH**state.failed_summaries)


def raised_limit(state: AssignmentState, spec: ModelSpec, reserved: Amount) -> tuple[int, str]:
    """Return the next limit, and the setting that bounds it. `reserved` was for the last call."""
    wanted = state.output_limit * GROWTH
    own = spec.max_output_tokens * GROWTH if spec.max_output_tokens else MOST_OUTPUT_TOKENS
    ceilings = [(own, "the model's `max_output_tokens`")]
    ceilings += [
        (spec.options[name], f"the model's option `{name}`")
        for name in LIMITS
        if type(spec.options.get(name)) is int and spec.options[name] > 0
    ]
    if spec.context_window:
        ceilings.append((spec.context_window // 2, "the model's `context_window`"))
    if budget := state.order.budget:
        spare, price = budget - state.charged - reserved, state.brief.price
        affordable = spare.nano_usd / (price.output * 1000) if price and price.output else wanted**2
        room = state.output_limit + int(min(spare.tokens, affordable)) - _MARGIN_TOKENS
        ceilings.append((room, "the `budget`"))
        if room < wanted * (1 + GROWTH):  # It could not pay for a further try, so this gets it all.
            wanted = room
    ceiling, setting = min(ceilings)
    return min(wanted, ceiling), setting
