"""What was said in each turn of a session. A listing of its tasks has the rest."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from callboard._serve.auth import Caller
from callboard._serve.console.responses import data_response
from callboard.contracts.base import Json
from callboard.contracts.values import as_text

MOST_TURNS = 20
MAX_CHARACTERS = 50_000

router = APIRouter(include_in_schema=False)


@router.get("/console/api/inputs")
async def inputs(
    caller: Caller, id: Annotated[list[str], Query(max_length=MOST_TURNS)]
) -> Response:
    # One at a time, so that only one large input is in memory.
    found = [_shortened((await caller.tasks.task(each).request()).input) for each in id]
    return data_response(found)


def _shortened(value: Json) -> dict[str, Json]:
    text = as_text(value)
    is_cut = len(text) > MAX_CHARACTERS
    return {"value": text[:MAX_CHARACTERS] if is_cut else value, "is_cut": is_cut}
