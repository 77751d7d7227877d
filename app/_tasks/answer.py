"""The text of a task's answer while it is being written, for a client that cannot take any back."""

from collections.abc import AsyncGenerator

from callboard._tasks.service import TaskService
from callboard.actors.router.children import last_steps
from callboard.contracts.events.task import TaskOpened
from callboard.contracts.messages import TASK
from callboard.contracts.plan import Plan
from callboard.contracts.team import AgentSpec, TeamSpec


def answering_steps(plan: Plan, team: TeamSpec) -> set[str]:
    """Return the steps whose first draft is the task's output, if the task completes at all."""
    return {
        id
        for id, step in last_steps(plan)
        if not step.summary_tokens and _speaks_once(team.agents.get(step.agent))
    }


def _speaks_once(agent: AgentSpec | None) -> bool:
    """Another agent's text may precede a call, or be corrected, retried or replaced."""
    return agent is not None and not (
        agent.tools or agent.delegates or agent.output or agent.retries or agent.fallback
    )


async def answer_text(tasks: TaskService, id: str) -> AsyncGenerator[str]:
    """Yield pieces of the answer. Stops if a draft is withdrawn, as when its agent is killed."""
    steps: set[str] = set()
    async for event in tasks.task(id).events():
        if event.type == "task.opened":
            # The router's plan, which during a rolling restart may not be this process's.
            opened = await tasks.connection.signed.first_event(id, TASK, TaskOpened)
            plan, team = opened and opened.plan, tasks.deployment.definition.spec
            if not plan or not (steps := answering_steps(plan, team)):
                return
        elif event.type == "text" and event.data["id"] in steps:
            yield event.data["text"]
        elif event.type == "text.reset" and event.data["id"] in steps:
            return
