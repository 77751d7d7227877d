"""The data of the console's plots and quotas."""

from typing import Literal

from fastapi import APIRouter, Response

from callboard._operations.quotas import quotas_of
from callboard._operations.trends import Split, trends_of
from callboard._serve.auth import Caller
from callboard._serve.console.responses import data_response
from callboard._tasks.submissions import checked_tenant
from callboard.actors.index.rows import DAY, HOUR

Range = Literal["hour", "day", "week", "month"]
_PERIODS = {"hour": (60, 60), "day": (HOUR, 24), "week": (6 * HOUR, 28), "month": (DAY, 30)}
"""Each range's seconds in a period, and number of periods."""

router = APIRouter(include_in_schema=False)


@router.get("/console/api/trends")
async def trends(
    caller: Caller, range: Range = "day", by: Split | None = None, tenant: str | None = None
) -> Response:
    return data_response(await trends_of(caller.tasks, *_PERIODS[range], by, _checked(tenant)))


@router.get("/console/api/quotas")
async def quotas(caller: Caller, tenant: str | None = None) -> Response:
    return data_response(await quotas_of(caller.tasks, _checked(tenant)))


def _checked(tenant: str | None) -> str | None:
    return None if tenant is None else checked_tenant(tenant)
