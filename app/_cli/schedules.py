"""`schedules`."""

from datetime import datetime
from zoneinfo import ZoneInfo

from callboard._cli import terminal
from callboard._cli.options import DEFAULTS, Shared
from callboard._operations.schedules import Schedule, schedules_of


def schedules(*, shared: Shared = DEFAULTS) -> None:
    """List the schedules, with their next and last runs. `up`, `serve` and `actor` start those."""
    found = shared.call(schedules_of)
    if shared.json:
        terminal.out_json(found)
        return
    if not found:
        terminal.say("The team has no `schedules`.")
    for schedule in found:
        _describe(schedule, shared.command("up"))


def _describe(schedule: Schedule, up: str) -> None:
    def local(time: float) -> str:
        return (
            f"{datetime.fromtimestamp(time, ZoneInfo(schedule.timezone)):%a %Y-%m-%d %H:%M:%S %Z}"
        )

    last = schedule.last
    fields = {
        "Next": local(schedule.next_at) if schedule.next_at else "never",
        "Last": f"{last.id}  {last.status or ''}".rstrip() if last else "none yet",
    }
    if skipped := schedule.skipped:
        ends = dict.fromkeys(map(local, (skipped.first_at, skipped.last_at)))
        fields["Skipped"] = " to ".join(ends)
    if since := schedule.overdue_since:
        fields["Overdue"] = f"since {local(since)}. If no router is running, start one: {up}"
    about = f"  {schedule.cron} ({schedule.timezone}), flow {schedule.flow}"
    terminal.out((schedule.name, "bold"), about)
    for label, text in fields.items():
        terminal.out(f"  {label:<8} {text}")
