"""Verifies the stored records of one task, or of all."""

import msgspec

from callboard._tasks.service import TaskService
from callboard.bus.base import BusError
from callboard.contracts.entries import SealedRecord
from callboard.contracts.errors import CallboardError
from callboard.contracts.roster import Roster
from callboard.contracts.status import labels_of
from callboard.observability.verify import Fault, verify


class Verified(msgspec.Struct):
    id: str | None
    """None if the status is too damaged to name its task."""
    entries: int
    faults: list[Fault]


class Verification(msgspec.Struct):
    """What was found in one task or in many. It is true only if nothing is wrong."""

    ok: bool
    tasks: list[Verified]

    @classmethod
    def of(cls, tasks: list[Verified]) -> "Verification":
        return cls(not any(task.faults for task in tasks), tasks)

    def __bool__(self) -> bool:
        return self.ok


def verify_record(record: SealedRecord, roster: Roster) -> Verified:
    return Verified(record.task, sum(map(len, record.journals.values())), verify(record, roster))


async def verify_task(tasks: TaskService, id: str) -> tuple[SealedRecord, Verified]:
    record = await tasks.task(id).record()
    faults = [] if record.is_empty else verify(record, tasks.roster)
    return record, Verified(id, sum(map(len, record.journals.values())), faults)


async def verify_all(tasks: TaskService) -> list[Verified]:
    tasks.access.require_if_remote("monitor")
    statuses = tasks.connection.signed.sealed_statuses(labels_of())
    return [await _verify_listed(tasks, sealed) async for _, sealed in statuses]


async def _verify_listed(tasks: TaskService, sealed: bytes) -> Verified:
    try:
        status = await tasks.connection.signed.open_status(sealed)
        return (await verify_task(tasks, status.task))[1]
    except BusError:
        raise
    except CallboardError as error:
        nameless = Verified(None, 0, [Fault("status", None, error.code, error.message)])
    try:
        _, verified = await verify_task(tasks, msgspec.json.decode(sealed)["payload"]["task"])
    except (msgspec.DecodeError, ValueError, LookupError, TypeError, CallboardError):
        return nameless
    # If the id itself is damaged it may name another, sound task, which must not hide the fault.
    return verified if verified.faults else nameless
