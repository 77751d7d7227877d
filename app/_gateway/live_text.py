"""The text that can go to a chat client before the task ends. None of it can be taken back."""

from collections.abc import AsyncGenerator, Iterator, Mapping

from callboard._desk import Desk
from callboard._events import follow_events
from callboard.actors.router.node import OTHERWISE, ROLE_NAMES
from callboard.actors.router.run import ROOT
from callboard.contracts import plan as p
from callboard.contracts.events.task import TaskOpened
from callboard.contracts.messages import ROUTER, TASK
from callboard.contracts.routing import journal_subject
from callboard.contracts.team import AgentSpec


def answering_steps(plan: p.Plan, agents: Mapping[str, AgentSpec]) -> set[str]:
    """The steps whose first draft is the task's output, if the task completes at all."""
    return {
        id
        for id, step in _last_steps(plan, plan.root, ROOT)
        if not step.summary_tokens and step.agent in agents and _speaks_once(agents[step.agent])
    }


def _speaks_once(agent: AgentSpec) -> bool:
    """Text may turn out to be the preface to a call, or be corrected, retried or replaced."""
    return not (agent.tools or agent.delegates or agent.output or agent.retries or agent.fallback)


def _last_steps(plan: p.Plan, index: int, id: str) -> Iterator[tuple[str, p.AgentStep]]:
    children: dict[int, int | None] = {}
    match step := plan.steps[index]:
        case p.AgentStep():
            yield id, step
        case p.FlowStep():
            children = {0: step.body}
        case p.DoStep():
            children = {len(step.steps) - 1: step.steps[-1]}
        case p.RouteStep():
            children = {**dict(enumerate(step.cases.values())), OTHERWISE: step.otherwise}
    for slot, child in children.items():
        if child is not None:
            yield from _last_steps(plan, child, f"{id}-{ROLE_NAMES.get(slot, slot)}")


async def live_text(desk: Desk, task: str, agents: Mapping[str, AgentSpec]) -> AsyncGenerator[str]:
    """Stops if a draft is withdrawn after all, as when its agent is killed."""
    steps: set[str] = set()
    async for event in follow_events(desk, task, 0):
        if event.type == "task.opened":
            plan = await _recorded_plan(desk, task)
            if not plan or not (steps := answering_steps(plan, agents)):
                return
        elif event.type == "text" and event.data["id"] in steps:
            yield event.data["text"]
        elif event.type == "text.reset" and event.data["id"] in steps:
            return


async def _recorded_plan(desk: Desk, task: str) -> p.Plan | None:
    """The router's, which during a rolling restart may not be this process's."""
    for record in await desk.bus.read(journal_subject(ROUTER, task, TASK)):
        for event in (await desk.post.open_entry(record.data, ROUTER)).events:
            if isinstance(event, TaskOpened):
                return event.plan
    return None
