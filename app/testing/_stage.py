"""`Stage` and `replay`: run a team with scripted or recorded models, tools and people."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from callboard._api.declare import Agent, Budget, Keys
from callboard._api.team import Team, deployment_of
from callboard._simulation.replay import replay_record
from callboard._simulation.sending import PlannedSignal
from callboard._simulation.simulation import Simulation
from callboard._tasks.events import Event
from callboard._tasks.handle import TaskHandle
from callboard._tasks.outputs import shape_of
from callboard._tasks.submissions import Submission
from callboard.actors.router.own_messages import own_message
from callboard.actors.router.schedule.timetable import caught_up, request_of
from callboard.actors.tools.a2a.kind import TERMS
from callboard.actors.tools.mcp_names import offered_names
from callboard.bus.simulated import EPOCH
from callboard.contracts.conversation import IfBusy
from callboard.contracts.durations import seconds_of
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import KEY, File, is_stored
from callboard.contracts.messages import TASK, Priority
from callboard.contracts.plan import UNDO_SUFFIX
from callboard.contracts.remote import tool_name
from callboard.contracts.schedules import scheduled_id
from callboard.contracts.status import Question, Result
from callboard.contracts.values import suggestion
from callboard.contracts.waits import signal_fault
from callboard.testing._player import Messages, ScriptPlayer
from callboard.testing._script import Decision, Responses, Servers

log = logging.getLogger("callboard.testing")


class Stage:
    """Runs the team's real actors in virtual time, with no API key, server or store."""

    def __init__(
        self, team: Team | Agent | str | os.PathLike[str] = "team.yaml", *, deps: object = None
    ):
        self._definition = (deployment := deployment_of(team)).definition
        self._servers = Servers(self._definition)
        self._script = ScriptPlayer(self._servers, self._definition.spec.agents)
        self._simulation = self._script.simulation = Simulation(deployment, self._script, deps)
        self._output = team._output_type if isinstance(team, Agent) else None  # noqa: SLF001
        self._tasks = 0
        self._ids: dict[str, None] = {}
        self._submitted: list[str] = []
        self._signals: list[PlannedSignal] = []
        self._fired: dict[str, int] = {}
        """The last due time that each schedule has started."""

    def model(self, agent: Agent | str, *replies: object, takes: float | str = 0) -> Self:
        """Script the agent's model replies.

        Each is text, JSON, `call(...)`, a list of calls, `outage()`, or a function of the messages.
        """
        names = list(filter(self._definition.callable_model_of, self._definition.spec.agents))
        self._script.replies[_known(agent, names)] = Responses(replies, seconds_of(takes))
        return self

    def summary(self, *replies: object, takes: float | str = 0) -> Self:
        """Script sessions' summaries, as `model` scripts an agent. They use no agent's lines."""
        self._script.summaries = Responses(replies, seconds_of(takes))
        return self

    def tool(
        self, name: str, *results: object, takes: float | str = 0, server: str | None = None
    ) -> Self:
        """Script a tool's results: values, exceptions to raise, or a function of the arguments.

        Unscripted tools run for real. An MCP `server` that is named is not started, and offers only
        its scripted tools. A tool's undo is named `NAME.undo`, and runs only if the tool does.
        """
        if server is not None:
            spec = self._definition.tool_spec(_known(server, self._servers.names))
            allowed = spec.allow or [name.removeprefix(spec.prefix or "")]
            _known(name, [*offered_names(allowed, spec.prefix).values()])
            self._servers.scripted[server].add(name)
        self._script.results[self._known_tool(name)] = Responses(results, seconds_of(takes))
        self._warn_if_never_run(name)
        return self

    def remote(self, agent: Agent | str, *answers: object, takes: float | str = 0) -> Self:
        """Script a remote agent, which a stage never calls.

        Each is its output, an exception that fails its task, `call("ask_human", question=...)`,
        `outage()`, or a function of what it was sent: the input, or the answer to its question.
        """
        remote = self._script.remotes[_known(agent, self._script.remotes)]
        remote.answers = Responses(answers, seconds_of(takes))
        return self

    def person(self, *decisions: Decision | Callable[[Question], Decision | None]) -> Self:
        """Script people's decisions.

        With none left, the task is returned as `waiting`, or its question times out.
        """
        self._script.decisions = Responses(decisions)
        return self

    def signal(
        self, name: str, value: Any = None, *, after: float | str = 0, key: str | None = None
    ) -> Self:
        """Script a signal to the task of the next `run` or `result`, `after` it starts or goes on.

        With no signal left, the task is returned as `waiting`, or its wait times out.
        """
        if fault := signal_fault(name, key):
            raise CallboardError("usage", fault)
        self._signals.append(PlannedSignal(name, value, key, seconds_of(after)))
        return self

    def kill(self, *, during: str, times: int = 1) -> Self:
        """Kill every actor during this agent's model call, or just after this tool has run.

        For a remote agent, that is just after it has got its task.
        """
        name = self._known_call(during, *self._definition.spec.agents)
        self._script.kills[name] += times
        self._warn_if_never_run(name)
        return self

    def silence(self, agent: Agent | str) -> Self:
        """Stop running the agent, as if it had no replica."""
        self._simulation.silent.add(_known(agent, self._definition.spec.agents))
        return self

    def run(
        self,
        input: Any,
        *,
        id: str | None = None,
        flow: str = "main",
        session: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        history: Sequence[tuple[Any, Any]] = (),
        deadline: float | str | None = None,
        tenant: str | None = None,
        priority: Priority | None = None,
        if_busy: IfBusy | None = None,
        budget: Budget | Keys | None = None,
        output: Any = None,
        after: float | str = 0,
    ) -> Result:
        """Run one task, like `Team.run` or `Agent.run`. A known id continues that task.

        `after` lets that much time pass first, in which other tasks go on.
        """
        submission = self._submission(locals())
        return self._play(lambda: self._simulation.tasks().submit(submission), output, after)

    def submit(
        self,
        input: Any,
        *,
        id: str | None = None,
        flow: str = "main",
        session: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        history: Sequence[tuple[Any, Any]] = (),
        deadline: float | str | None = None,
        tenant: str | None = None,
        priority: Priority | None = None,
        if_busy: IfBusy | None = None,
        budget: Budget | Keys | None = None,
    ) -> str:
        """Store a task and return its id. It runs beside the next `run` or `result`."""
        submission = self._submission(locals())
        task = self._simulation.without_actors(lambda: self._simulation.tasks().submit(submission))
        self._submitted.append(task.id)
        return task.id

    def result(self, id: str, *, output: Any = None, after: float | str = 0) -> Result:
        """Carry on with a task, as `run` does."""

        async def task() -> TaskHandle:
            return self._simulation.tasks().task(id)

        return self._play(task, output, after)

    def fire(self, schedule: str, *, output: Any = None, after: float | str = 0) -> Result:
        """Let time pass until the schedule is next due, and run that task as `run` does.

        `after` lets that much time pass first. On a stage, a schedule fires only through this, so
        the due times since its last `fire` were missed: those that `missed` keeps start first.
        """
        schedules = self._definition.spec.schedules
        spec = schedules[_known(schedule, schedules)]
        now = EPOCH + self.seconds + seconds_of(after)
        if (due := spec.timing.next_after(now)) is None:
            raise CallboardError("usage", f"The schedule {schedule!r} is never due again.")

        async def send(time: int, sent_at: float) -> TaskHandle:
            self._ids[id := scheduled_id(schedule, time)] = None
            self._fired[schedule], sent = time, own_message(id, TASK, request_of(spec), sent_at)
            await self._simulation.signed.send(sent)
            return self._simulation.tasks().handle(id, sent)

        async def start() -> TaskHandle:
            for missed in caught_up(spec, self._fired.get(schedule, now), now):
                self._submitted.append((await send(missed, now)).id)
            await asyncio.sleep(due - self._simulation.signed.bus.now())
            return await send(due, due)

        return self._play(start, output, after)

    def advance(self, time: float | str) -> Self:
        """Let this much time pass, in which unfinished tasks go on. No person answers."""
        with self._servers.running():
            self._simulation.advance(seconds_of(time), self._submitted)
        return self

    def status(self, id: str) -> Result:
        """Return a task as it stands. Nothing runs."""
        return self._simulation.without_actors(lambda: self._simulation.tasks().task(id).status())

    def events(self, id: str) -> list[Event]:
        """Return a task's stored events so far."""

        async def read() -> list[Event]:
            found: list[Event] = []
            # An unfinished task's events have no end. Virtual time passes once all are read.
            with suppress(TimeoutError):
                async with asyncio.timeout(60):
                    async for event in self._simulation.tasks().task(id).events():
                        found.append(event)
            return found

        return self._simulation.without_actors(read)

    def file(self, ref: str | Mapping[str, Any]) -> File:
        """Return a file of a task that has run, given its `{"$file": ...}` or the `ref` in that."""
        wanted = ref[KEY]["ref"] if isinstance(ref, Mapping) and is_stored(ref) else str(ref)
        for id in reversed(self._ids):
            if file := self._simulation.without_actors(partial(self._script.file, id, wanted)):
                return file
        message = f"No task of this stage has a file {wanted[:80]!r}. Give the `ref` of a `$file`."
        raise CallboardError("unknown_file", message)

    def prompts(self, agent: Agent | str) -> list[Messages]:
        """Return the messages of each call that the agent has made to its model.

        A message that shows the model files has them as `files`, a list of `File`.
        """
        return self._script.prompts[_known(agent, self._definition.spec.agents)]

    def summary_prompts(self) -> list[Messages]:
        """Return the messages of each call for a session's summary."""
        return self._script.summary_prompts

    def calls(self, tool: str) -> list[dict[str, Any]]:
        """Return the arguments of each call of the tool, or of each send to a remote agent."""
        return self._script.calls[self._known_call(tool)]

    def progress(self, agent: Agent | str) -> list[str]:
        """Return the notes that listeners got from the agent and its tools."""
        name = _known(agent, self._definition.spec.agents)
        return [note.text for note, by in self._simulation.notes.items() if by == name]

    @property
    def seconds(self) -> float:
        """The virtual time that has passed."""
        return self._simulation.seconds

    def _submission(self, arguments: Mapping[str, Any]) -> Submission:
        """Make one from those arguments of `run` or `submit` that are named as its fields."""
        self._tasks += 1
        given = {name: value for name, value in arguments.items() if name in Submission._fields}
        given["id"] = given["id"] or f"task-{self._tasks}"
        submission = Submission(**given)
        self._ids[submission.full_id(None)] = None
        return submission

    def _play(
        self, task: Callable[[], Awaitable[TaskHandle]], output: Any, after: float | str
    ) -> Result:
        output = self._output if output is None else output
        shape = None if output is None else shape_of(output)
        signals, self._signals = self._signals, []
        with self._servers.running():
            return self._simulation.play(
                task, shape, after=seconds_of(after), beside=self._submitted, signals=signals
            )

    def _warn_if_never_run(self, name: str) -> None:
        """Warn if the name has no model call or tool code in which a script could take effect."""
        definition, agents = self._definition, self._definition.spec.agents
        if any(name in agent.tools for agent in agents.values()):
            if definition.tool_spec(name).builtin in ("ask_human", "read_ref"):
                cure = "Remove it. A question is answered with person()."
                log.warning("The agent handles %s itself, so this is ignored. %s", name, cure)
        elif name in agents and not definition.needed_model_of(name):
            if name in self._script.replies:
                return
            log.warning("%s has no model call to be killed in. Name one of its tools.", name)

    def _known_call(self, name: str, *others: str) -> str:
        """Like `_known_tool`, with remote agents' requests. Such an agent's name means its send."""
        remotes = self._script.remotes
        requests = [tool_name(agent, operation) for agent in remotes for operation in TERMS]
        name = self._known_tool(name, *others, *remotes, *requests)
        return tool_name(name, "send") if name in remotes else name

    def _known_tool(self, name: str, *others: str) -> str:
        if not isinstance(name, str):
            raise CallboardError("usage", f"Give the name of {name!r:.70}, as a str.")
        used = {tool for agent in self._definition.spec.agents.values() for tool in agent.tools}
        valid = (used - self._servers.names).union(others, *self._servers.scripted.values())
        valid |= {tool + UNDO_SUFFIX for tool in used if self._definition.tool_spec(tool).undo}
        return _known(name, valid if name in valid else valid | self._servers.tool_names())


def _known(named: Agent | str, valid: Collection[str]) -> str:
    name = named.name if isinstance(named, Agent) else named
    if name not in valid:
        raise CallboardError("usage", f"{name!r} cannot be used here. {suggestion(name, valid)}")
    return name


def replay(
    record: str | os.PathLike[str],
    team: Team | Agent | str | os.PathLike[str] = "team.yaml",
    *,
    deps: object = None,
) -> Result:
    """Run the current team on a record's answers, and raise Difference where it first differs.

    No model, tool, undo or remote agent is called. Function agents run, but not their steps.
    """
    return replay_record(Path(record), lambda: deployment_of(team), deps)
