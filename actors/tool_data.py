"""Deletes what built-in tools keep outside the store: workspaces, and memory."""

import logging
from contextlib import AsyncExitStack
from functools import partial

from callboard.actors.definition import Definition
from callboard.actors.threads import in_thread
from callboard.actors.tools.base import ToolKind, ToolSetup
from callboard.actors.tools.memory.tools import STORE_FILE, clear_default_store
from callboard.bus.base import Bus, Delivery
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import AgentMessage, Forget

RETRY_SECONDS = 60.0
log = logging.getLogger("callboard.runtime")


def agents_keeping(team: Definition, whose: Forget) -> list[str]:
    return [name for name, agent in team.spec.agents.items() if _keeping(team, whose, agent.tools)]


async def forget(team: Definition, whose: Forget, agent: str | None = None) -> None:
    """Delete what one agent's tools keep, or what any tool does."""
    names = team.spec.agents[agent].tools if agent else list(team.spec.tools)
    for name, kind in _keeping(team, whose, names).items():
        setup = ToolSetup(name, team.tool_spec(name), kind.effect, team, AsyncExitStack())
        try:
            await in_thread(partial(kind.forget, setup, whose))
        except OSError as error:
            cause = team.secrets.hide_in_error(str(error))
            raise setup.error(f"cannot delete what it keeps: {cause} Then purge again.") from None
    try:
        await in_thread(partial(clear_default_store, team, whose))
    except ImportError:
        log.warning(
            "Memory in %s is not erased, since the extra `memory` is not installed. Delete the "
            "file if no tool uses it.",
            team.home / STORE_FILE,
        )
    except OSError as error:
        message = f"Memory cannot be erased. {error} Mend or delete the file, and purge again."
        raise CallboardError("bad_tool", message) from None


async def on_request(
    team: Definition, bus: Bus, delivery: Delivery, message: AgentMessage, whose: Forget
) -> None:
    try:
        await forget(team, whose, message.receiver)
    except CallboardError as error:
        log.error("A purge is not finished, and will be tried again. %s", error.message)
        await bus.postpone(delivery, RETRY_SECONDS)
    else:
        await bus.ack(delivery)


def _keeping(team: Definition, whose: Forget, names: list[str]) -> dict[str, ToolKind]:
    declared = team.spec.tools
    kinds = {n: team.kind_of(n) for n in names if n in declared and declared[n].python is None}
    return {n: kind for n, kind in kinds.items() if kind and kind.keeps(team.tool_spec(n), whose)}
