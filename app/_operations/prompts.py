"""Rebuilds a task's model requests from its record, which stores only the hash of each.

An agent's journal is applied event by event, as the agent applies it, and each request is made by
the agent's own code from the state at that moment.
"""

from collections.abc import Iterator
from typing import Literal

from callboard._tasks.service import TaskService
from callboard.actors.agent import guest_prompts
from callboard.actors.agent.evolve import evolve
from callboard.actors.agent.prompts import next_request, summary_request
from callboard.actors.agent.state import AssignmentState
from callboard.actors.models.base import SummaryRequest
from callboard.contracts.base import Frozen, Json
from callboard.contracts.entries import Entry
from callboard.contracts.events.assignment import ModelRequested
from callboard.contracts.messages import SYSTEM_ACTORS
from callboard.contracts.models import ModelRequest, ToolOffer
from callboard.contracts.packing import encode
from callboard.contracts.routing import parent_of
from callboard.contracts.values import sha256
from callboard.observability.record import TaskRecord, open_record

Purpose = Literal["answer", "correction", "summary"]


class Prompt(Frozen, frozen=True, omit_defaults=False):
    """One request to a model, in the form that every protocol is sent a translation of."""

    agent: str
    step_id: str | None
    time: float
    model: str
    purpose: Purpose
    messages: list[dict[str, Json]]
    """In the shape of chat completions. A file is given by its name, type, size and ref."""
    tools: tuple[ToolOffer, ...]
    output_schema: dict[str, Json] | None
    max_output_tokens: int
    input_hash: str
    """The hash that was stored when the request was sent."""
    matches: bool
    """Whether the rebuilt request has that hash. If not, the model was sent something else."""


async def prompts_of_task(tasks: TaskService, id: str) -> list[Prompt]:
    tasks.access.require_if_remote("see_prompts")
    return prompts_of(open_record(await tasks.task(id).record()))


def prompts_of(record: TaskRecord) -> list[Prompt]:
    """Return every request, oldest first. One that was sent again is there again."""
    found = [
        prompt
        for (actor, assignment), entries in record.journals.items()
        if actor not in SYSTEM_ACTORS
        for prompt in _of_assignment(actor, assignment, entries, None)
    ]
    return sorted(found, key=lambda prompt: prompt.time)


def prompt_of_call(record: TaskRecord, agent: str, assignment: str, effect: str) -> Prompt | None:
    return next(_of_assignment(agent, assignment, record.journals[agent, assignment], effect), None)


def request_of(state: AssignmentState, event: ModelRequested) -> ModelRequest:
    """Return the request that the event records, given the state just before it."""
    if event.call:
        return guest_prompts.request_of(state, state.calls[event.call])
    return summary_request(state, event.covers) if event.covers else next_request(state)


def _of_assignment(
    agent: str, assignment: str, entries: list[Entry], effect: str | None
) -> Iterator[Prompt]:
    """Yield the request of one effect, or of all."""
    state = AssignmentState()
    for entry in entries:
        for event in entry.events:
            if isinstance(event, ModelRequested) and effect in (None, event.effect):
                request = request_of(state, event)
                yield Prompt(
                    agent,
                    parent_of(assignment),
                    entry.time,
                    state.model_terms.model_name,
                    _purpose(state, request),
                    request.messages,
                    request.tools,
                    request.output_schema,
                    request.max_output_tokens,
                    event.input_hash,
                    matches=sha256(encode(request))[:32] == event.input_hash,
                )
            evolve(state, event, entry.time)


def _purpose(state: AssignmentState, request: ModelRequest) -> Purpose:
    if isinstance(request, SummaryRequest):
        return "summary"
    return "correction" if state.rounds and state.rounds[-1].correction else "answer"
