"""Finds the mistakes in a team's schedules."""

import time
from collections.abc import Iterator
from difflib import get_close_matches

from callboard._teamfile.flow_checks import check_known
from callboard._teamfile.problems import Finding
from callboard._teamfile.tree import flows_of
from callboard.actors.definition import Definition
from callboard.contracts.errors import CallboardError
from callboard.contracts.schedules import Timing
from callboard.contracts.steps import Where
from callboard.contracts.values import plain

_CRON_FORM = (
    "Write five fields: minute, hour, day, month and weekday, as in '0 3 * * *' for 03:00 each "
    "day. A sixth, for seconds, goes first."
)
_ZONE_FORM = "Write an IANA name, such as Europe/Paris, America/New_York or UTC."


def check_schedules(definition: Definition) -> Iterator[Finding]:
    for name, spec in definition.spec.schedules.items():
        where = ("schedules", name)
        yield from _check_cron((*where, "cron"), spec.cron)
        yield from _check_timezone((*where, "timezone"), spec.timezone)
        yield from check_known((*where, "flow"), "flow", spec.flow, flows_of(definition.spec))
        try:
            plain(spec.input, "The input")
        except CallboardError as error:
            yield Finding((*where, "input"), error.message)


def _check_cron(where: Where, cron: str) -> Iterator[Finding]:
    from cronsim import CronSimError

    try:
        if Timing(cron, "UTC").next_after(time.time()) is None:
            yield Finding(where, f"{cron[:70]!r} is never due. Check its day, month and weekday.")
    except (CronSimError, ValueError) as error:
        yield Finding(where, f"{cron[:70]!r} cannot be used: {str(error).lower()}. {_CRON_FORM}")


def _check_timezone(where: Where, name: str) -> Iterator[Finding]:
    from zoneinfo import ZoneInfo, available_timezones

    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        # There are some 600 zones, too many to list. People often write only the city.
        zones = sorted(available_timezones())
        spellings = {each.lower(): zone for zone in zones for each in (zone, zone.split("/")[-1])}
        near = get_close_matches(name.lower(), spellings, n=1, cutoff=0.8)
        hint = f"Did you mean '{spellings[near[0]]}'?" if near else _ZONE_FORM
        yield Finding(where, f"There is no time zone {name[:70]!r}. {hint}")
