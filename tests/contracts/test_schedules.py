from datetime import datetime
from itertools import islice, takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard.contracts.schedules import Timing, in_utc, reservation

CHANGES = {
    "Europe/Paris": ["2027-03-28T01:00Z", "2027-10-31T01:00Z"],
    "America/New_York": ["2027-03-14T07:00Z", "2027-11-07T06:00Z"],
    "America/Santiago": ["2027-04-04T03:00Z", "2027-09-05T04:00Z"],
    "Australia/Lord_Howe": ["2027-04-03T15:00Z", "2027-10-02T15:30Z"],
}


def at(text):
    return datetime.fromisoformat(text).timestamp()


def due(cron, after, count, zone="Europe/Paris"):
    return [in_utc(time)[5:-1] for time in islice(Timing(cron, zone).due_after(at(after)), count)]


@pytest.mark.parametrize("cron", ["30 2 * * *", "0 30 2 * * *"])
def test_a_fixed_time_is_due_once_on_both_days_that_the_clocks_change(cron):
    spring, autumn = due(cron, "2027-03-27T00:00Z", 3), due(cron, "2027-10-30T00:00Z", 3)

    assert spring == ["03-27T01:30:00", "03-28T01:00:00", "03-29T00:30:00"]
    assert autumn == ["10-30T00:30:00", "10-31T00:30:00", "11-01T01:30:00"]
    assert due(cron, "2027-10-31T01:10Z", 1) == ["11-01T01:30:00"]


@pytest.mark.parametrize("day", ["03-28", "10-31"])
def test_an_hourly_schedule_stays_an_hour_apart_when_the_clocks_change(day):
    assert due("15 * * * *", f"2027-{day}T00:00Z", 3) == [f"{day}T0{n}:15:00" for n in range(3)]


@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("*/20 0 * * *", "2027-04-03T14:00Z", "04-04T13:30:00"),
        ("0 */12 * * *", "2027-04-03T14:00Z", "04-04T01:30:00"),
        ("45 * * * *", "2027-10-02T15:16Z", "10-02T15:45:00"),
    ],
)
def test_no_time_is_missed_when_the_clocks_change_by_half_an_hour(cron, after, expected):
    assert due(cron, after, 1, "Australia/Lord_Howe") == [expected]


def test_seconds_come_first():
    found = due("*/20 5 * * * *", "2027-01-01T00:05:20Z", 2, "UTC")

    assert found == ["01-01T00:05:40", "01-01T01:05:00"]


@pytest.mark.full
@given(
    change=st.sampled_from([(zone, time) for zone, times in CHANGES.items() for time in times]),
    seconds=st.sampled_from(["", "0", "10,50"]),
    minutes=st.sampled_from(["0", "30", "0,45", "*/20"]),
    hours=st.sampled_from(["*", "0", "1", "2", "2,3", "0-4", "23", "*/2"]),
    offset=st.floats(-7200, 7200),
)
def test_due_times_do_not_depend_on_when_a_router_looks(change, seconds, minutes, hours, offset):
    timing, time = Timing(f"{seconds} {minutes} {hours} * * *", change[0]), at(change[1])

    def until_a_day_later(after):
        return list(takewhile(lambda due: due < time + 86400, timing.due_after(after)))

    whole = until_a_day_later(time - 86400)

    assert whole == sorted(set(whole))
    assert until_a_day_later(time + offset) == [due for due in whole if due > time + offset]


def test_only_the_exact_form_of_a_declared_schedules_ids_is_reserved():
    time = "2027-01-05T02:00:00Z"
    free = ["nightly", "nightly@home", f"daily@{time}", f"a/nightly@{time}"]
    free += [f"nightly@{time}~retry1", f"nightly@{time}\n"]

    assert reservation(f"nightly@{time}", ["nightly"])
    assert [id for id in free if reservation(id, ["nightly"])] == []
