"""Answers a stage's actors from its script, and keeps what they asked."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from callboard._simulation.simulation import Simulation
from callboard.actors.context import Context
from callboard.actors.router.step_ids import is_in_summary
from callboard.actors.tools.base import BoundTool
from callboard.actors.tools.mcp_names import offered_names
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.events.task import QuestionAsked
from callboard.contracts.files import KEY, File, file_from, stored_in, with_files
from callboard.contracts.models import ModelFault, ModelReply, ModelRequest
from callboard.contracts.plan import UNDO_SUFFIX
from callboard.contracts.team import AgentSpec
from callboard.contracts.values import as_text
from callboard.testing._remote import ScriptedRemote
from callboard.testing._script import Decision, Responses, Servers, reply_from

Messages = list[dict[str, Any]]
UNSCRIPTED_SUMMARY = "A summary of the earlier turns."


class ScriptPlayer:
    simulation: Simulation

    def __init__(self, servers: Servers, agents: Mapping[str, AgentSpec]) -> None:
        self.servers = servers
        self.remotes = {
            name: ScriptedRemote(name, lambda: self.simulation.signed.bus.now())
            for name, agent in agents.items()
            if agent.a2a is not None
        }
        self.replies: dict[str, Responses] = defaultdict(Responses)
        self.results: dict[str, Responses] = {}
        self.decisions = Responses()
        self.summaries = Responses((lambda messages: UNSCRIPTED_SUMMARY,))
        self.summary_prompts: list[Messages] = []
        self.kills: Counter[str] = Counter()
        self.prompts: dict[str, list[Messages]] = defaultdict(list)
        self.calls: dict[str, list[dict[str, Json]]] = defaultdict(list)

    async def model(self, agent: str, step: str, request: ModelRequest) -> ModelReply | ModelFault:
        messages = [
            each | {"files": list(map(file_from, each["files"]))} if "files" in each else each
            for each in request.messages
        ]
        if is_in_summary(step):
            self.summary_prompts.append(messages)
            who, responses = "The summary", self.summaries
        else:
            self.prompts[agent].append(messages)
            await self._kill_if_scripted(agent)
            who, responses = agent, self.replies[agent]
        if not responses.left:
            last = as_text(request.messages[-1]["content"])[:300]
            raise AssertionError(f"{who} has no scripted reply left for: {last}")
        await asyncio.sleep(responses.seconds)
        return reply_from(await responses.next(messages), request)

    async def tool(
        self, step: str, tool: BoundTool, arguments: dict[str, Json], context: Context
    ) -> object:
        refs = {stored[KEY]["ref"] for stored in stored_in(arguments)}
        files = {ref: file for ref in refs if (file := await self.file(context.task_id, ref))}
        self.calls[tool.name].append(given := with_files(arguments, files))
        responses = self.results.get(tool.name)
        if remote := self.remotes.get(context.agent):
            try:
                result = await remote.answer(tool.name.rpartition(".")[2], given)
            except AssertionError as error:
                self.simulation.abandon(result := error)
        elif responses is None:
            result = (
                None if self._undoes_a_script(tool.name) else await tool.run(arguments, context)
            )
        elif responses.left:
            await asyncio.sleep(responses.seconds)
            result = await responses.next(**given)
        else:
            result = AssertionError(f"{tool.name} has no scripted result left for: {arguments}")
            self.simulation.abandon(result)
        await self._kill_if_scripted(tool.name)
        if isinstance(result, BaseException):
            raise result
        return result

    def _undoes_a_script(self, name: str) -> bool:
        """Whether this is the undo of a scripted tool, which did nothing that could be undone."""
        if (source := name.removesuffix(UNDO_SUFFIX)) == name:
            return False
        spec = self.simulation.definition.tool_spec(source)
        names = offered_names(spec.allow or [], spec.prefix).values() if spec.mcp else [source]
        return any(each in self.results for each in names)

    async def file(self, task: str, ref: str) -> File | None:
        with suppress(CallboardError):
            return await self.simulation.tasks().task(task).file(ref)
        return None

    async def person(self, asked: QuestionAsked) -> bool:
        decision = await self.decisions.next(asked.question) if self.decisions.left else None
        if not isinstance(decision, Decision):
            return False
        tasks = self.simulation.tasks()
        await tasks.decide(asked.question.id, decision.verdict, decision.value, decision.reason)
        return True

    def times_out(self, asked: QuestionAsked) -> bool:
        return True

    def wakes(self) -> bool:
        return True

    def stand_ins(self, source: str) -> list[BoundTool] | None:
        return self.servers.tools_of(source) if source in self.servers.names else None

    def notes(self, source: str, step: str) -> list[Failure]:
        return self.servers.notes.get(source, [])

    async def _kill_if_scripted(self, name: str) -> None:
        if self.kills[name]:
            self.kills[name] -= 1
            self.simulation.kill()
            await asyncio.Event().wait()
