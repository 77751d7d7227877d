"""Request and response bodies. The same structs drive parsing and the OpenAPI document."""

from typing import Literal

import msgspec
from msgspec import UNSET, UnsetType

from callboard._tasks.submissions import Limits, Submission
from callboard.contracts.base import Frozen, Json
from callboard.contracts.conversation import IfBusy
from callboard.contracts.messages import Priority
from callboard.contracts.status import Result, Status


class Share(Frozen, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Whose task this is, how soon it runs and what it may spend."""

    tenant: str | None = None
    priority: Priority | None = None
    budget: Limits | None = None

    def applied_to(self, submission: Submission) -> Submission:
        return submission._replace(tenant=self.tenant, priority=self.priority, budget=self.budget)


class NewTask(Share, frozen=True):
    """A known `id` carries on with that task, and never starts it twice.

    `history` is earlier exchanges, each `[input, output]`. There and in `input`, a file is
    `{"$file": {"name", "media_type", "data"}}`, with base64 data.
    """

    input: Json
    flow: str | None = None
    id: str | None = None
    session: str | None = None
    metadata: dict[str, Json] | None = None
    deadline: float | str | None = None
    history: list[tuple[Json, Json]] | None = None
    if_busy: IfBusy | None = None


class Decision(Frozen, frozen=True, forbid_unknown_fields=True):
    """`value` is the edit or the answer. Null is a value: leave it out to give none."""

    decision: Literal["approve", "reject", "retry"]
    value: Json | UnsetType = UNSET
    reason: str | None = None


class Cancellation(Frozen, frozen=True, forbid_unknown_fields=True):
    reason: str | None = None


class NewSignal(Frozen, frozen=True, forbid_unknown_fields=True):
    """Of a task's signals with one name and `key`, only the first counts."""

    value: Json = None
    key: str | None = None


class ListedTask(Result, frozen=True, kw_only=True, omit_defaults=False):
    flow: str
    submitter: str
    session: str | None
    tenant: str | None
    opened_at: float
    updated_at: float
    queued: bool
    """It is `running`, but waits for a router to open it or for its turn in its session."""
    behind: str | None
    """An earlier task of its session that it is queued behind."""

    @classmethod
    def of(cls, status: Status) -> "ListedTask":
        return cls(
            **msgspec.structs.asdict(status.result),
            flow=status.flow,
            submitter=status.submitter,
            session=status.session,
            tenant=status.tenant,
            opened_at=status.opened_at,
            updated_at=status.updated_at,
            queued=status.is_queued,
            behind=status.behind,
        )
