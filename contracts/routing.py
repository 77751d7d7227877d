"""Who may send which message to whom, on which lane, and the subjects where things are stored."""

from typing import Literal, get_args

from callboard.contracts import messages as m
from callboard.contracts.join_messages import Branches, CloseJoin, Joined
from callboard.contracts.quota_messages import Draw, Drawn, DrawWaits, Repay
from callboard.contracts.roster import Roster
from callboard.contracts.schedules import SCHEDULE, Tick
from callboard.contracts.session_messages import SessionMessage
from callboard.contracts.tenants import is_tenant_name, prefix_of
from callboard.contracts.values import key_of

Lane = Literal["control", "resume", "work"]
LANES: tuple[Lane, ...] = ("control", "resume", "work")
LONG_ALARM_SECONDS = 300.0
AGENT = "agent"
BREAKERS_TASK = "\x1fbreakers"
"""The reserved task id of the router's journal of opened breakers."""
ERASURE_TASK = "\x1ferasure"
"""The `task` of `Erase` and `Forget`, after a bound sender's `TENANT/`."""
QUOTAS_TOPIC = key_of("\x1fquotas")
_OTHER_JOURNALS = (m.SESSION, m.BREAKERS, m.QUOTA, SCHEDULE)

_ALLOWED: dict[tuple[str, str], tuple[type, ...]] = {
    ("submit", m.ROUTER): (m.Submit, m.Cancel, m.SendSignal),
    ("approve", m.ROUTER): (m.Decide, m.Cancel, m.SendSignal, m.Erase),
    (AGENT, m.ROUTER): (m.FromAgent,),
    (m.SYNTHESIZER, m.ROUTER): (Joined,),
    (m.WATCHDOG, m.ROUTER): (m.Overdue, m.BreakerOpened),
    (m.ROUTER, m.ROUTER): (
        *get_args(SessionMessage),
        Draw,
        Drawn,
        DrawWaits,
        Repay,
        m.Submit,
        Tick,
    ),
    (m.ROUTER, AGENT): (m.Assign, m.Loan, m.Grant, m.Answer, m.Stop, m.Wake, m.Cancel, m.Forget),
    (m.ROUTER, m.SYNTHESIZER): (Branches, CloseJoin),
    (m.ROUTER, m.WATCHDOG): (m.Alarm, m.ExportTrace, m.Notify),
}
_LANES: dict[type, Lane] = {
    **dict.fromkeys((m.Cancel, m.Stop, m.Overdue, m.BreakerOpened, m.Forget), "control"),
    **dict.fromkeys((m.Submit, m.Assign, m.Alarm, Branches, CloseJoin), "work"),
}
_PLAIN_TURNS = (m.Assign, m.Loan, m.Grant, m.Answer, m.FromAgent, Branches, CloseJoin, Joined)


def may_send(roster: Roster, message: m.AgentMessage) -> bool:
    receiver = message.receiver if message.receiver in m.SYSTEM_ACTORS else AGENT
    for role in roster.role_names(message.sender):
        if isinstance(message.body, _ALLOWED.get((role, receiver), ())):
            return True
    return False


def tenant_fault(roster: Roster, message: m.AgentMessage) -> str | None:
    """Return why the message reaches outside its tenant, if it does.

    This goes by names, so that such a message never touches a journal. A task with no tenant can
    have a tenant's prefix, so the router also checks a request against the task's own record.
    """
    tenant, body = roster.tenant(message.sender), message.body
    names: list[str | None] = [message.task]
    if isinstance(body, m.Submit):
        if tenant not in (None, body.tenant):
            return f"{message.sender!r} may submit only with the tenant {tenant!r}."
        if (tenant := body.tenant) is not None and not is_tenant_name(tenant):
            return "Its tenant is empty, too long, or has a / or an @."
        names += [body.session, *((body.fork.of, body.fork.origin) if body.fork else ())]
    if tenant and not all(name.startswith(prefix_of(tenant)) for name in names if name is not None):
        return f"The tasks and the session that it names must start with {prefix_of(tenant)!r}."
    return None


def lane_of(message: m.AgentMessage) -> Lane:
    if message.receiver == m.ROUTER and isinstance(message.body, m.Cancel) and message.cause:
        # This cancel must follow a decision, and decisions wait until the control lane is empty.
        return "resume"
    if isinstance(message.body, m.Submit) and message.body.priority == "high":
        return "resume"
    if isinstance(message.body, m.Alarm) and message.body.due - message.time > LONG_ALARM_SECONDS:
        # NATS goes through all of a lane's postponed messages whenever one is added. So sleepers
        # are kept apart from the short alarms that every task sets, in a lane that has no others.
        return "control"
    return _LANES.get(type(message.body), "resume")


def is_plain_turn(message: m.AgentMessage) -> bool:
    """Whether it gets a turn of its own, and nothing is done about it until that is stored."""
    return isinstance(message.body, _PLAIN_TURNS)


def topic_of(message: m.AgentMessage) -> str:
    """All quotas share one topic, so that a process that works on only some tasks can take it."""
    return QUOTAS_TOPIC if message.step == m.QUOTA else key_of(message.task)


def instance_of(receiver: str, step: str) -> str:
    """The router keeps one journal per task, and other actors one per step."""
    return m.TASK if receiver == m.ROUTER and step not in _OTHER_JOURNALS else step


def journal_subject(actor: str, task: str, instance: str) -> str:
    return f"journal.{actor}.{key_of(task)}.{instance}"


def requests_subject(task: str) -> str:
    return f"requests.{key_of(task)}"


def tombstone_subject(task: str) -> str:
    """Kept apart from statuses, since whoever may read one status may read them all."""
    return f"tombstone.{key_of(task)}"


def erasures_subject() -> str:
    """The tombstones of the tasks whose erasure has begun and not ended."""
    return journal_subject(m.ROUTER, ERASURE_TASK, "erasures")


def session_log_subject(session: str, tenant: str | None) -> str:
    """Clients log each submission here, so that the next one can name its predecessor."""
    return f"sessions.{key_of(session if tenant is None else session_task(session, tenant))}"


def dead_letters_subject(actor: str) -> str:
    return f"dead.{actor}"


def parent_of(step: str) -> str | None:
    """Steps, assignments and joins are named by their parent, a dash and their place in it."""
    return None if step == m.TASK or step in _OTHER_JOURNALS else step.rpartition("-")[0] or m.TASK


def own_journal(task: str) -> str | None:
    """Return a name for people, if this is a reserved id and no task's."""
    return task[1:] if task.startswith("\x1f") else None


def session_task(session: str, tenant: str | None) -> str:
    """Return the reserved task id of a session's journal.

    A tenant's session `T/NAME` is not the session of that name among tasks with no tenant.
    """
    return f"\x1fsession {session}" if tenant is None else f"\x1ftenant session {session}"
