"""Keeps a conversation within the model's window, by summaries first and then by shortening."""

from callboard.actors.agent.prompts import shown
from callboard.actors.agent.turn import AgentTurn
from callboard.contracts.events import assignment as e
from callboard.contracts.packing import encode
from callboard.contracts.values import as_text

BYTES_PER_TOKEN = 3.5
SHORTEST_RESULT = 400
SMALLEST_KNOWN_WINDOW = 4096


def rounds_to_summarise(turn: AgentTurn, prompt_bytes: int) -> int:
    """Return how many of the oldest rounds to summarise. May shorten results or halt instead."""
    state, keep = turn.state, turn.agent.spec.keep_rounds
    window = _window(turn, prompt_bytes)
    room = window - min(state.output_limit, window // 4) if window else None
    tokens = _tokens(turn, prompt_bytes)
    if not state.overflows and (room is None or tokens <= room * 0.9):
        return max(0, len(state.rounds) - keep) if keep else 0
    lengths = [len(shown(state, call)) for round in state.rounds for call in round.calls]
    lengths += [len(as_text(v)) for past in state.order.history for v in (past.input, past.output)]
    longest = min(max(lengths, default=0), state.result_characters or 2**62)
    older = len(state.rounds) - 1
    one_result_dominates = longest > SHORTEST_RESULT and longest * 4 > prompt_bytes
    if not state.overflows and older > 0:
        return older
    # The request for a summary can overflow too, so each overflow halves what it takes in.
    if not one_result_dominates and (part := max(older, 0) >> max(state.overflows - 1, 0)):
        return part
    if longest > SHORTEST_RESULT:
        _shorten(turn, max(longest // 2, SHORTEST_RESULT))
    elif state.overflows or (window and prompt_bytes / 4 > window):
        _give_up(turn, prompt_bytes)
    return 0


def _shorten(turn: AgentTurn, characters: int) -> None:
    for _, result in turn.state.unstored_results(characters):
        turn.keep(encode(result.output))
    turn.record(e.ResultsShortened(characters))
    what = "Results or earlier messages" if turn.state.order.history else "Results"
    turn.note("shortened", f"{what} were shortened to fit the model's window.")


def _give_up(turn: AgentTurn, prompt_bytes: int) -> None:
    turn.halt(
        "context_overflow",
        f"What {turn.agent.name} must see, about {int(_tokens(turn, prompt_bytes)):,} tokens, does "
        "not fit its model's window. Give it less, `summarize` the step before, "
        "or use a larger model.",
    )


def _window(turn: AgentTurn, prompt_bytes: int) -> int | None:
    if window := turn.agent.model_spec.context_window:
        return window
    return turn.agent.listed_window if prompt_bytes > SMALLEST_KNOWN_WINDOW * 2 else None


def _tokens(turn: AgentTurn, prompt_bytes: int) -> float:
    measured_bytes, measured_tokens = turn.state.measured
    return measured_tokens + (prompt_bytes - measured_bytes) / BYTES_PER_TOKEN
