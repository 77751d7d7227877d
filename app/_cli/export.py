"""`export`."""

from collections.abc import Mapping
from typing import Literal

from callboard import _words as words
from callboard._cli import terminal
from callboard._cli.exits import FAILED, OK
from callboard._cli.options import DEFAULTS, Shared
from callboard._operations.verification import Verified, verify_task
from callboard._tasks.service import TaskService
from callboard.contracts.entries import SealedRecord
from callboard.contracts.errors import CallboardError
from callboard.observability.audit import audit, damage
from callboard.observability.record import open_record
from callboard.observability.record_file import write_record
from callboard.observability.settings import tracing_enabled
from callboard.observability.timeline import timeline
from callboard.observability.verify import Fault


def export(
    id: str, *, format: Literal["record", "audit", "otlp"] = "audit", shared: Shared = DEFAULTS
) -> int:
    """Print a task's record or audit trail, or send its trace again. It is verified first.

    Parameters
    ----------
    id
        The task.
    format
        `record` prints one file that `verify` and `replay` read. `audit` prints JSON Lines.
        `otlp` sends the spans where the OTEL_* variables say.
    """

    async def read(tasks: TaskService) -> tuple[TaskService, SealedRecord, Verified]:
        return tasks, *await verify_task(tasks, id)

    tasks, record, verified = shared.call(read)
    faults = verified.faults
    for fault in faults:
        terminal.say(terminal.mark("failed"), words.name(str(fault)))
    if format == "audit":
        _print_audit(record, faults)
    elif format == "record" and not faults:
        terminal.out_exact(write_record(record, tasks.access.keys.roster))
    elif not faults:
        _send(record, tasks.deployment.definition.env, as_json=shared.json)
    elif shared.json:
        terminal.out_json({"id": id, "sent": False, "faults": faults})
    if faults:
        effect = "Do not rely on this trail" if format == "audit" else "Nothing was sent"
        terminal.say((f"The record of task {words.name(id)} is damaged. {effect}.", "bold red"))
    return FAILED if faults else OK


def _print_audit(record: SealedRecord, faults: list[Fault]) -> None:
    lines = damage(record.task, faults)
    try:
        lines += audit(open_record(record))
    except (CallboardError, LookupError, TypeError):
        # A damaged record may be past reading. The lines about its damage are then all there is.
        if not faults:
            raise
    for line in lines:
        terminal.out_exact(terminal.json_text(line))


def _send(sealed: SealedRecord, env: Mapping[str, str], *, as_json: bool) -> None:
    from callboard.observability.export import send_trace

    record = open_record(sealed)
    timeline(record)  # Raises if there is nothing to send.
    if not tracing_enabled(env):
        raise CallboardError(
            "no_exporter",
            "There is nowhere to send the trace. Set OTEL_EXPORTER_OTLP_ENDPOINT, such as "
            "http://127.0.0.1:4318, or OTEL_TRACES_EXPORTER, and leave OTEL_SDK_DISABLED unset.",
        )
    # A trace that was asked for by name is wanted, whatever the rate of sampling.
    send_trace(record, {**env, "OTEL_TRACES_SAMPLER": "always_on"})
    trace_id = record.opened.trace_id if record.opened else ""
    if as_json:
        terminal.out_json({"id": record.task, "sent": True, "trace_id": trace_id})
    else:
        terminal.out(terminal.mark("completed"), f"Sent trace {trace_id}.")
