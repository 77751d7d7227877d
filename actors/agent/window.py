"""Keeps a conversation within the model's window, by summaries first and then by shortening."""

from callboard.actors.agent.limits import MAX_FAILED_SUMMARIES
from callboard.actors.agent.prompts import next_request, shown
from callboard.actors.agent.turn import AgentTurn
from callboard.contracts.conversation import answer_of
from callboard.contracts.events import assignment as e
from callboard.contracts.files import files_in
from callboard.contracts.models import ModelReply
from callboard.contracts.packing import encode
from callboard.contracts.values import as_text

BYTES_PER_TOKEN = 3.5
SHORTEST_RESULT = 400
SMALLEST_KNOWN_WINDOW = 4096
SMALLEST_CUT_PROMPT = 1000


def rounds_to_summarise(turn: AgentTurn, prompt_bytes: int) -> int:
    """Return how many of the oldest rounds to summarise. May shorten results or halt instead."""
    state = turn.state
    may_summarise = state.failed_summaries < MAX_FAILED_SUMMARIES
    keep = turn.agent.spec.keep_rounds if may_summarise else None
    window = _window(turn, prompt_bytes)
    room = window - min(state.output_limit, window // 4) if window else None
    tokens = _tokens(turn, prompt_bytes)
    if not state.overflows and (room is None or tokens <= room * 0.9):
        return max(0, len(state.rounds) - keep) if keep else 0
    lengths = [len(shown(state, call)) for round in state.rounds for call in round.calls]
    earlier = [v for past in state.order.history for v in (past.input, answer_of(past))]
    earlier += [v for call in state.past_calls for v in (call.arguments, call.result)]
    lengths += [len(as_text(value)) for value in earlier]
    longest = min(max(lengths, default=0), state.result_characters or 2**62)
    older = len(state.rounds) - 1 if may_summarise else 0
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


def note_if_cut(turn: AgentTurn, prompt_bytes: int, reply: ModelReply) -> None:
    """Some servers drop the start of a long prompt, and show it only by a low count of tokens."""
    read, (bytes_before, read_before) = reply.input_tokens, turn.state.measured
    if reply.estimated or read < SMALLEST_CUT_PROMPT or prompt_bytes < read * 3:
        return
    has_not_grown = prompt_bytes > bytes_before + 1000 and read == read_before
    is_a_whole_window = read & (read - 1) == 0 and prompt_bytes > read * 5
    if (
        has_not_grown
        or is_a_whole_window
        or (prompt_bytes > read * 6 and _fewest_tokens(turn) > read)
    ):
        turn.note(
            "prompt_truncated",
            f"The server read only {read:,} tokens of a prompt of {prompt_bytes:,} bytes, so it "
            "has probably dropped the start. Raise its context size, or set `context_window`.",
        )


def _fewest_tokens(turn: AgentTurn) -> int:
    """Each word is at least a token, and so are three characters of a script without spaces."""
    text = " ".join(message["content"] or "" for message in next_request(turn.state).messages)
    return max(len(text.split()), (len(text.encode()) - len(text)) // 6)


def _shorten(turn: AgentTurn, characters: int) -> None:
    for _, result in turn.state.unstored_results(characters):
        turn.keep(encode(result.output))
    turn.record(e.ResultsShortened(characters))
    what = "Results or earlier messages" if turn.state.order.history else "Results"
    turn.note("shortened", f"{what} were shortened to fit the model's window.")


def _give_up(turn: AgentTurn, prompt_bytes: int) -> None:
    files = files_in(turn.state.order.input, turn.state.order.validated)
    names = "".join(f" and the file {file['name'][:80]!r}" for file in files[:5])
    turn.halt(
        "context_overflow",
        f"What {turn.agent.name} must see, about {int(_tokens(turn, prompt_bytes)):,} tokens"
        f"{names}, does not fit its model's window. Give it less, `summarize` the step before, "
        "or use a larger model.",
    )


def _window(turn: AgentTurn, prompt_bytes: int) -> int | None:
    if window := turn.agent.model_spec.context_window:
        return window
    return turn.agent.listed_window if prompt_bytes > SMALLEST_KNOWN_WINDOW * 2 else None


def _tokens(turn: AgentTurn, prompt_bytes: int) -> float:
    measured_bytes, measured_tokens = turn.state.measured
    return measured_tokens + (prompt_bytes - measured_bytes) / BYTES_PER_TOKEN
