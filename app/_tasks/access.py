"""Who may do what to which tasks. The router checks requests again on arrival.

An identity that is bound to a tenant has its roles over that tenant's tasks alone. It also has its
own names for them: what the team calls `TENANT/ID`, it gives and is shown as `ID`.
"""

from typing import Literal, NamedTuple, TypeAlias

from msgspec.structs import replace

from callboard.actors.runtime.keys import Keyring
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import Question, Result, Status
from callboard.contracts.tenants import prefix_of

Right: TypeAlias = Literal[
    "submit",
    "cancel",
    "cancel_any",
    "decide",
    "fork",
    "join_any_session",
    "purge",
    "purge_all",
    "see_all",
    "see_prompts",
    "see_usage",
    "monitor",
]
ROLES_WITH: dict[Right, tuple[str, ...]] = {
    "submit": ("submit",),
    "cancel": ("submit", "approve"),
    "cancel_any": ("approve",),
    "decide": ("approve",),
    "fork": ("approve",),  # A fork can skip a gate.
    "join_any_session": ("approve",),
    "purge": ("approve",),
    "purge_all": ("approve",),
    "see_all": ("approve", "read"),
    "see_prompts": ("approve", "read"),
    "see_usage": ("read",),
    "monitor": ("read",),
}
TEAM_RIGHTS: tuple[Right, ...] = ("purge_all", "monitor")
"""These span tenants, so no bound identity has them."""
HELD_BACK = ("input", "alternatives", "confidence")
"""The fields of a gate's question that whoever only waits for the gate does not get."""


class Access(NamedTuple):
    keys: Keyring
    identity: str
    remote: bool = False
    """True for a server's caller. A local identity holds the bus, so it can read everything."""

    @property
    def roles(self) -> tuple[str, ...]:
        return self.keys.roster.role_names(self.identity)

    @property
    def tenant(self) -> str | None:
        """The tenant that this identity is bound to."""
        return self.keys.roster.tenant(self.identity)

    def may(self, right: Right) -> bool:
        if right in TEAM_RIGHTS and self.tenant is not None:
            return False
        return any(role in self.roles for role in ROLES_WITH[right])

    def require(self, right: Right) -> None:
        if right in TEAM_RIGHTS and self.tenant is not None:
            message = (
                f"{self.identity!r} is bound to a tenant, and this concerns the whole team. "
                "Use an identity that has no tenant."
            )
            raise CallboardError("forbidden", message)
        if not self.may(right):
            wanted = " or ".join(map(repr, ROLES_WITH[right]))
            message = f"{self.identity!r} lacks the role {wanted}. Use an identity that has it."
            raise CallboardError("forbidden", message)

    def require_if_remote(self, right: Right) -> None:
        if self.remote or (right in TEAM_RIGHTS and self.tenant is not None):
            self.require(right)

    @property
    def is_confined(self) -> bool:
        """Whether there may be tasks that this identity does not see."""
        return self.remote or self.tenant is not None

    def covers(self, tenant: str | None) -> bool:
        """Whether this identity's roles hold for the tasks of this tenant, or of none."""
        return self.tenant in (None, tenant)

    def sees(self, status: Status) -> bool:
        return self.covers(status.tenant) and (
            not self.remote or status.submitter == self.identity or self.may("see_all")
        )

    def right_to_steer(self, status: Status) -> Right:
        """Return the right that it takes to cancel this task, or to send it a signal."""
        is_own = status.submitter == self.identity and self.may("submit")
        return "cancel" if is_own else "cancel_any"

    def chosen_tenant(self, given: str | None) -> str | None:
        """Return the tenant to filter by. A bound identity gets its own, and may name no other."""
        if given is not None and not self.covers(given):
            message = f"This identity acts only for the tenant {self.tenant!r}. Leave `tenant` out."
            raise CallboardError("forbidden", message)
        return self.tenant if given is None else given

    def full_name(self, name: str) -> str:
        """Return the team's name for a task or session that this identity has named."""
        return prefix_of(self.tenant) + name

    def own_name(self, full_name: str) -> str:
        return full_name.removeprefix(prefix_of(self.tenant))

    def shown(self, status: Status) -> Status:
        """Return the status with this identity's names in it. `task` stays the team's name."""
        if status.signals:
            status = replace(status, result=status.full_result, signals=[])
        if self.tenant is None:
            return status
        return replace(
            status,
            result=self.shown_result(status.result),
            session=status.session and self.own_name(status.session),
            behind=status.behind and self.own_name(status.behind),
            reviews=[self._shown_question(each) for each in status.reviews],
        )

    def shown_result(self, result: Result) -> Result:
        if self.tenant is None:
            return result
        questions = [self._shown_question(each) for each in result.waiting_for]
        return replace(result, id=self.own_name(result.id), waiting_for=questions)

    def _shown_question(self, question: Question) -> Question:
        return replace(question, task=self.own_name(question.task))
