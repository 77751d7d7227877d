"""The inbox's data: a page of open questions, how others were closed, and a task's input."""

from bisect import bisect_left
from typing import Annotated

from fastapi import APIRouter, Query, Response

from callboard._serve.auth import Caller
from callboard._serve.console.responses import data_response
from callboard._tasks.listing import Asked
from callboard.contracts.values import as_text

PAGE = 50
INPUT_CHARACTERS = 10_000
Ids = Annotated[list[str], Query(max_length=PAGE)]

router = APIRouter(prefix="/console/api/inbox", include_in_schema=False)


@router.get("")
async def page(
    caller: Caller,
    task: str | None = None,
    at: float = 0,
    id: str = "",
    limit: Annotated[int, Query(ge=0, le=PAGE)] = PAGE,
) -> Response:
    """A page starts at a question's time and id, so deciding earlier ones makes it skip none."""
    tasks = caller.tasks
    waiting = sorted(await tasks.listing.asked(task), key=_place)
    start = bisect_left(waiting, (at, id), key=_place)
    shown, examined = await tasks.listing.undecided(waiting[start:], limit)
    end, agents = start + examined, tasks.deployment.definition.spec.agents

    def cursor(index: int) -> dict[str, object]:
        return dict(zip(("at", "id"), _place(waiting[index]), strict=True)) if index else {}

    view = {
        "questions": shown,
        "total": len(waiting) - (examined - len(shown)),
        "earlier": start,
        "previous": cursor(max(start - PAGE, 0)) if start else None,
        "next": cursor(end) if end < len(waiting) else None,
        "last": cursor(max(len(waiting) - PAGE, end)) if end < len(waiting) else None,
        "remote_agents": [name for name, agent in agents.items() if agent.a2a],
    }
    return data_response(view)


def _place(asked: Asked) -> tuple[float, str]:
    return asked.question.asked_at, asked.question.id


@router.get("/closings")
async def closings(caller: Caller, id: Ids) -> Response:
    """One for each id, or null if that question is open."""
    return data_response([await caller.tasks.closing_of(each) for each in id])


@router.get("/inputs")
async def inputs(caller: Caller, id: Ids) -> Response:
    """For each question, the input of its task."""
    tasks, found = caller.tasks, dict[str | None, object]({None: {}})
    tasks.access.require("see_all")
    askers = [status.task if (status := await tasks.asker_of(each)) else None for each in id]
    for task in filter(None, set(askers)):
        value = opened.request.input if (opened := await tasks.handle(task).opening()) else None
        is_cut = len(text := as_text(value)) > INPUT_CHARACTERS
        found[task] = {"value": text[:INPUT_CHARACTERS] if is_cut else value, "is_cut": is_cut}
    return data_response([found[task] for task in askers])
