"""What a task's record is exported as: an audit trail, a file that can be verified, or a trace."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

from callboard._operations.verification import verify_task
from callboard._tasks.handle import TaskHandle
from callboard._tasks.service import TaskService
from callboard.contracts.entries import SealedRecord
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import KEY, File, blob_of, stored_in
from callboard.contracts.roster import Roster
from callboard.observability.audit import Line, audit, damage
from callboard.observability.record import open_record, write_record
from callboard.observability.verify import Fault, verify

Format = Literal["record", "audit", "otlp"]


@dataclass(frozen=True)
class Export:
    """A task's record, verified. A damaged one leaves only as an audit trail that says so."""

    id: str
    faults: list[Fault]
    _record: SealedRecord
    _roster: Roster
    _env: Mapping[str, str]

    @classmethod
    async def of(cls, tasks: TaskService, id: str) -> Self:
        record, verified = await verify_task(tasks, id)
        return cls(id, verified.faults, record, tasks.roster, tasks.deployment.definition.env)

    @property
    def full_id(self) -> str:
        return self._record.task

    def audit_trail(self) -> list[Line]:
        lines = damage(self._record.task, self.faults)
        try:
            lines += audit(open_record(self._record))
        except (CallboardError, LookupError, TypeError):
            # A damaged record may be unreadable. Then the lines about its damage are all there is.
            if not self.faults:
                raise
        return lines

    def record_file(self) -> str:
        """Leave out the bound identities that took no part, since the file may go to a tenant."""
        record, roster = self._sound_record(), self._roster
        heard = {entry.heard.sender for entry in open_record(record).router if entry.heard}
        kept = {n: who for n, who in roster.identities.items() if who.tenant is None or n in heard}
        return write_record(record, Roster(roster.version, kept))

    def send_trace(self) -> str:
        """Block until the trace is sent, and return its id."""
        from callboard.observability.export import resend_trace

        return resend_trace(open_record(self._sound_record()), self._env)

    def _sound_record(self) -> SealedRecord:
        if self.faults:
            raise CallboardError(
                "bad_record",
                f"The record of task {self.id!r} is damaged, so nothing was exported: "
                f"{self.faults[0]} `verify` names every fault.",
            )
        return self._record


async def record_file_of(tasks: TaskService, id: str) -> str:
    """Export a record from a server, whose event loop must not wait for it to be verified."""
    tasks.access.require_if_remote("see_prompts")  # A record holds the agents' instructions.
    record, roster = await tasks.task(id).record(), tasks.roster
    faults = [] if record.is_empty else await asyncio.to_thread(verify, record, roster)
    return await asyncio.to_thread(Export(id, faults, record, roster, {}).record_file)


async def file_named(task: TaskHandle, wanted: str, lister: str) -> File:
    """Fetch a file by its ref, or by its name in the output. `lister` is what lists the refs."""
    if blob_of(wanted):
        return await task.file(wanted)
    files = [stored[KEY] for stored in stored_in((await task.status()).output)]
    refs = sorted({each["ref"] for each in files if each["name"] == wanted})
    if len(refs) == 1:
        return await task.file(refs[0])
    raise CallboardError(
        "unknown_file",
        f"The output of task {task.id!r} has {len(refs) or 'no'} files named {wanted[:80]!r}. "
        f"Give one of the refs that `{lister}` lists.",
    )
