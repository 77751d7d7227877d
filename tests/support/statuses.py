"""Signed statuses, stored as a router stores them, with no task behind them."""

from msgspec.structs import replace

from callboard.actors.index.rows import DAY
from callboard.contracts.errors import Failure
from callboard.contracts.status import Question, Result, Spent, Status
from callboard.contracts.usage import Usage

START = 1_800_000_000.0
STATES = ("running", "waiting", "completed", "completed", "failed", "cancelled")
COSTS = (0.001, 0.25, None)


def status_of(id, state="completed", time=START, spent=(), code="timeout", **fields):
    question = Question(id="q", kind="gate", task=id, step="s", question="?", asked_at=time)
    result = Result(
        id=id,
        status=state,
        error=Failure(code, "Too slow.") if state == "failed" else None,
        waiting_for=[question] if state == "waiting" else [],
        usage=sum((part.usage for part in spent), Usage()),
    )
    fields = {"flow": "main", "submitter": "operator", "opened_at": time} | fields
    return Status(
        version=1, task=id, result=result, request_digest="", updated_at=time, spent=spent, **fields
    )


class History:
    """Changes tasks at random, and remembers what the answers must be."""

    def __init__(self, signed, chance):
        self.signed, self.chance, self.now = signed, chance, START
        self.stored, self.used = {}, {}
        """By id, in order of change: what a listing must give; what `usage` must count."""
        self._version = 0

    async def put(self, status):
        self._version += 1
        blobs = {}
        latest = self.signed.latest(status, self._version, blobs)
        await self.signed.put_blobs(status.task, blobs)
        await self.signed.bus.put_status(latest)
        self.stored.pop(status.task, None)
        if not status.purged:
            self.stored[status.task] = self.used[status.task] = status

    async def change(self):
        pick = self.chance.choice
        self.now += pick([0.25, 1, 90, DAY / 10])
        unfinished = [s for s in self.stored.values() if s.result.status in STATES[:2]]
        if unfinished and self.chance.random() < 0.4:
            before = pick(unfinished)
            names = ("flow", "submitter", "opened_at", "tenant", "session")
            id, fields = before.task, {name: getattr(before, name) for name in names}
        else:
            id, fields = (
                f"ticket-{self._version}",
                {
                    "flow": pick(["main", "main", "other"]),
                    "submitter": pick(["operator", "alice"]),
                    "tenant": pick([None, "acme-ltd", "globex-ltd"]),
                    "session": pick([None, None, "session-one", "session-two"]),
                },
            )
        spent = tuple(
            Spent(agent, pick(["big", "small"]), Usage(1, pick([7, 90]), 3, pick(COSTS), 2))
            for agent in self.chance.sample(["clerk", "judge"], pick([0, 1, 2]))
        )
        due = pick([None, self.now + 60, self.now + DAY])
        state, code = pick(STATES), ("timeout", "bad_output")[self._version % 2]
        fields["is_asleep"] = state == "running" and due == self.now + DAY
        await self.put(status_of(id, state, self.now, spent, code, due=due, **fields))

    async def purge(self, status):
        """Write a tombstone that, like the first release's, lacks every later field."""
        usage = replace(status.result.usage, cached_tokens=0, partial_usd=0.0)
        result = replace(status.result, usage=usage, error=None)
        await self.put(replace(status, result=result, purged=True, tenant=None, spent=()))
