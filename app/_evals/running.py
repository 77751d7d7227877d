"""Runs every case on every target with real models, and grades each run.

Each run has its own actors and temporary store, so that its breakers, caches and faults cannot
affect another run or the team's real store.
"""

import asyncio
import inspect
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, repeat

from msgspec import UNSET, structs

from callboard._evals import grading
from callboard._evals.cases import Case, CaseSignal, CaseSpec, Decision, Judge, bad_eval
from callboard._evals.clock import CaseClock
from callboard._evals.report import TargetResults, Trial, summarise
from callboard._evals.targets import Target, agent_target
from callboard._hosting.deployment import Deployment, allow_many_connections
from callboard._hosting.deps import team_deps
from callboard._tasks.handle import TaskHandle
from callboard._tasks.service import TaskService
from callboard._tasks.submissions import Submission
from callboard._teamfile.problems import Problem
from callboard.actors.agent.effect_runner import performing
from callboard.actors.agent.offers import resolve_agent
from callboard.actors.context import Context
from callboard.actors.definition import Definition
from callboard.actors.input_guard import GUARD_ERRORS, refused
from callboard.actors.models.base import ModelClient
from callboard.actors.models.endpoint import Endpoint
from callboard.actors.runtime.keys import Keyring, founding_roles
from callboard.actors.toolbox import Toolbox
from callboard.actors.tools.base import BoundTool
from callboard.bus.concurrency import background, in_order
from callboard.contracts.base import Json
from callboard.contracts.durations import seconds_of
from callboard.contracts.errors import CallboardError, Failure, describe
from callboard.contracts.files import Files, blob_of, file_in_blob, with_files
from callboard.contracts.messages import Guarded
from callboard.contracts.models import ModelFault, ModelReply, ModelRequest
from callboard.contracts.plan import UNDO_SUFFIX
from callboard.contracts.remote import SOURCE_SUFFIX, RemoteReport, as_result, tool_name
from callboard.contracts.status import ENDED, Result
from callboard.contracts.usage import Usage
from callboard.contracts.values import as_text, suggestion
from callboard.observability.record import TaskRecord, open_record

STUB_RESULT = "Done."
SESSION = "case"
MAX_DECISIONS = 100
DEFAULT_CONCURRENCY = 4


@dataclass(frozen=True)
class CaseRun:
    result: Result
    record: TaskRecord
    seconds: float
    stubbed: list[str]
    """The tools that were called but not run, because they have side effects."""
    refused: str | None
    """Why the case's `person` could not be applied."""
    stopped_at: int | None
    """The number of the `earlier` turn that did not complete. The result is then that turn's."""


class Sandbox:
    """Runs cases in isolation. They share only what is slow to open: model clients, tools, deps."""

    def __init__(self, definition: Definition, *, allow_actions: bool) -> None:
        self.definition, spec = definition.muted(), definition.spec
        self.allow_actions = allow_actions
        self.toolbox = Toolbox(self.definition)
        self._keys = Keyring.for_tests(spec.team, founding_roles(spec.agents))
        self._models: dict[str, ModelClient] = {}
        self._deps: object = None

    @asynccontextmanager
    async def open(self, targets: Iterable[Target], cases: Sequence[Case]) -> AsyncIterator[None]:
        allow_many_connections()
        definition = self.definition
        agents = sorted({name for target in targets for name in target.plan.agents})
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.toolbox.close)
            resolved = [await resolve_agent(definition, name, self.toolbox) for name in agents]
            # Tool names can be checked only now, since an MCP server names its own tools.
            offered = {name for agent in resolved if not agent.spec.a2a for name in agent.tools}
            offered |= {name for name, agent in definition.spec.agents.items() if agent.a2a}
            declared = {name for agent in definition.spec.agents.values() for name in agent.tools}
            undos = {name + UNDO_SUFFIX for name in declared if definition.tool_spec(name).undo}
            _check_tools(cases, offered | declared | undos)
            needed = set(map(definition.needed_model_of, agents))
            for name in sorted({agent.model for agent in resolved if agent.model}):
                model = Endpoint(
                    name, definition.spec.models[name], definition.env, definition.base
                )
                stack.push_async_callback(model.close)
                try:
                    if name in needed:  # Otherwise it loads if a function calls it.
                        await model.warm()
                except CallboardError as error:
                    raise definition.blame(error, "models", name) from None
                self._models[name] = model
            self._deps = await stack.enter_async_context(team_deps(definition))
            yield

    async def run_case(self, target: Target, case: CaseSpec) -> CaseRun:
        tools, deployment = (
            _CaseTools(self, case),
            Deployment(self.definition, {target.flow: target.plan}),
        )
        models: dict[str, ModelClient] = {
            name: _CaseModel(model, case.faults.models) for name, model in self._models.items()
        }
        clock, stopped_at = CaseClock(), None
        starting = deployment.start_isolated(self._keys, models, tools, self._deps, clock.observe)
        async with (
            TaskService.over(deployment, starting) as tasks,
            background(clock.keep_ringing(tasks.connection.signed)),
        ):
            session, decisions = SESSION if case.earlier else None, _decisions(case)
            for number, input in enumerate([*case.earlier, case.input], 1):
                began = time.monotonic()
                turn = Submission(input, None, target.flow, session, case.metadata)
                task = await _submit(tasks, target, turn)
                signals = case.signals if number > len(case.earlier) else []
                result, refused = await _attend(tasks, task, decisions, signals, clock)
                if number <= len(case.earlier) and result.status != "completed":
                    stopped_at = number
                    break
            seconds = time.monotonic() - began
            record = open_record(await task.record())
        return CaseRun(result, record, seconds, sorted(tools.stubbed), refused, stopped_at)


async def _submit(tasks: TaskService, target: Target, turn: Submission) -> TaskHandle:
    """A case that the guard refuses becomes a failed task, so that it is graded like any other."""
    request = turn.request(files := Files())
    if tasks.deployment.input_guard and not target.is_guarded:
        request = structs.replace(request, guarded=Guarded())
    try:
        return await tasks.submit_request(None, request, files=files)
    except CallboardError as error:
        if error.code not in GUARD_ERRORS:
            raise
        refusal = Guarded(refusal=Failure(error.code, error.message))
        return await tasks.submit_request(None, refused(request, refusal))


def _as_guarded(input: Json, record: TaskRecord) -> object:
    """Return a case's input as its task got it, since a judge is a model too."""
    if not (record.opened and (request := record.opened.request).guarded):
        return input
    loaded = {f["ref"]: file_in_blob(record.blobs[blob_of(f["ref"])]) for f in request.files}
    return with_files(request.input, {ref: file for ref, file in loaded.items() if file})


def _check_tools(cases: Sequence[Case], known: set[str]) -> None:
    for case in cases:
        for name in (*case.spec.tools, *case.spec.faults.tools):
            if name not in known:
                cause = f"No agent has a tool '{name}'. {suggestion(name, known)}"
                raise bad_eval(Problem(case.file, case.line, cause))


def _decisions(case: CaseSpec) -> Iterator[Decision]:
    if isinstance(case.person, list):
        return iter(case.person)
    return islice(repeat(case.person), MAX_DECISIONS) if case.person else iter(())


async def _attend(
    tasks: TaskService,
    task: TaskHandle,
    decisions: Iterator[Decision],
    signals: Sequence[CaseSignal],
    clock: CaseClock,
) -> tuple[Result, str | None]:
    """Decide the task's questions and send its signals, skipping the time in which it is idle."""
    signed = tasks.connection.signed
    start = signed.bus.now()
    unsent = sorted(((start + seconds_of(s.after), s) for s in signals), key=lambda due: due[0])
    while True:
        while unsent and unsent[0][0] <= signed.bus.now():
            signal = unsent.pop(0)[1]
            await task.signal(signal.name, signal.value)
        result = await task.result(or_asleep=True)
        question = next((each for each in result.waiting_for if not each.signal), None)
        if question and (decision := next(decisions, None)):
            try:
                await _decide(tasks, question.id, decision)
            except CallboardError as error:
                return result, error.message
            continue
        times = [result.wakes_at, *(q.expires_at for q in result.waiting_for if q.signal)]
        times += [due for due, _ in unsent[:1]]
        if result.status in ENDED or not any(times):
            return result, None
        clock.skip_to(signed, min(filter(None, [*times, (await task.full_status()).due])))


async def _decide(tasks: TaskService, question: str, decision: Decision) -> None:
    verdict, value = (
        (decision, UNSET) if isinstance(decision, str) else next(iter(decision.items()))
    )
    reason = ""
    if verdict == "reject" and value is not UNSET:
        value, reason = UNSET, as_text(value)
    await tasks.decide(question, verdict, value, reason)


class _CaseModel:
    def __init__(self, real: ModelClient, down_for: Sequence[str]) -> None:
        self._real, self._down_for = real, down_for

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> ModelReply | ModelFault:
        if performing.get()[0] in self._down_for:
            return ModelFault("transient", "The model is down, as this case asks.")
        return await self._real.complete(request, on_text)

    async def close(self) -> None:
        pass


class _CaseTools(Toolbox):
    def __init__(self, sandbox: Sandbox, case: CaseSpec) -> None:
        super().__init__(sandbox.definition)
        self._sandbox, self._case = sandbox, case
        self.stubbed: set[str] = set()
        self._really_run: set[str] = set()

    async def _bind(self, tool_name: str) -> list[BoundTool]:
        tools = await self._sandbox.toolbox.open(tool_name)
        self._statuses[tool_name].notes = self._sandbox.toolbox.notes(tool_name)
        return [replace(tool, run=partial(self._run, tool_name, tool)) for tool in tools]

    async def _run(
        self, source: str, tool: BoundTool, arguments: dict[str, Json], context: Context
    ) -> object:
        if source.endswith(SOURCE_SUFFIX):
            return await self._run_remote(context.agent, tool, arguments, context)
        if {source, tool.name} & {*self._case.faults.tools}:
            raise ConnectionRefusedError(f"{tool.name} is down, as this case asks.")
        for name in (tool.name, source):
            if name in self._case.tools:
                return self._case.tools[name]
        # A call that was only pretended has nothing to undo.
        if source.endswith(UNDO_SUFFIX):
            is_real = source.removesuffix(UNDO_SUFFIX) in self._really_run
        else:
            is_real = self._sandbox.allow_actions or self._definition.effect_of(source) == "read"
        if is_real:
            self._really_run.add(source)
            return await tool.run(arguments, context)
        self.stubbed.add(tool.name)
        return STUB_RESULT

    async def _run_remote(
        self, agent: str, tool: BoundTool, arguments: dict[str, Json], context: Context
    ) -> object:
        """A pretended remote agent answers its send at once, so nothing follows that."""
        if agent in self._case.faults.tools:
            raise ConnectionError(f"{agent} is down, as this case asks.")
        if agent not in self._case.tools and self._sandbox.allow_actions:
            return await tool.run(arguments, context)
        if tool.name == tool_name(agent, "card"):
            return None
        if agent not in self._case.tools:
            self.stubbed.add(agent)
        return as_result(RemoteReport("completed", output=self._case.tools.get(agent, STUB_RESULT)))


async def run_cases(
    sandbox: Sandbox, sheet: "Scoresheet", concurrency: int | None, on_trial: Callable[[], None]
) -> None:
    cases, targets = sheet.cases, sheet.targets
    judging = {case.spec.judge.agent for case in cases if case.spec.judge}
    judges = {name: agent_target(sandbox.definition, name) for name in judging}
    # Interleave the targets, so that a slow period at the provider affects them equally.
    jobs = [(target, case) for _ in range(sheet.repeats) for case in cases for target in targets]

    async def work(index: int) -> None:
        target, case = jobs[index]
        sheet.add(target, case, await _trial(sandbox, target, case, judges))
        on_trial()

    async with sandbox.open([*targets, *judges.values()], cases):
        at_once = concurrency or (1 if _is_local(sandbox, targets) else DEFAULT_CONCURRENCY)
        await in_order(len(jobs), at_once, work, lambda _: None)


def _is_local(sandbox: Sandbox, targets: Sequence[Target]) -> bool:
    """Whether a target has a local model.

    It serves one call at a time, so queueing skews latency.
    """
    definition = sandbox.definition
    models = (definition.needed_model_of(name) for target in targets for name in target.plan.agents)
    return any(model and definition.spec.models[model].local for model in models)


async def _trial(sandbox: Sandbox, target: Target, case: Case, judges: dict[str, Target]) -> Trial:
    run = await sandbox.run_case(target, case.spec)
    result, record, judge = run.result, run.record, case.spec.judge
    names = grading.names_of(case, result, record, target.step_names)
    misses = [f"`person` was refused: {run.refused}"] if run.refused else []
    if run.stopped_at:
        misses.append(f"Turn {run.stopped_at} of `earlier` did not complete.")
    misses += grading.misses(case, result, names)
    if case.spec.python:
        misses += await _python_misses(sandbox, case.spec.python, names)
    verdict, judge_usage = None, Usage()
    if judge and result.status == "completed":
        seen = {**names, "input": _as_guarded(names["input"], record)}
        verdict, judge_usage, answer = await _judged(sandbox, judges[judge.agent], judge, seen)
        if not verdict:
            what = "The judge gave no verdict on" if verdict is None else "Model-judged no to"
            misses.append(f"{what} '{judge.question}': {answer[:300]}")
    at_gate = grading.names_at_gate(case, record, target.step_names)
    return Trial(
        passed=not misses,
        misses=misses,
        status=result.status,
        output=result.output,
        seconds=run.seconds,
        usage=result.usage,
        schema=grading.schema_counts(record),
        claims=grading.claims(case, names, not misses),
        person=grading.needed_person(record),
        fallback=grading.needed_fallback(record),
        stubbed=run.stubbed,
        model_judged=verdict,
        judge_usage=judge_usage,
        guess=grading.guess_is_right(case, at_gate, names) if at_gate else not misses,
        measures=grading.measured(target.measures, at_gate or names),
        escalated=grading.was_escalated(record),
    )


async def _python_misses(sandbox: Sandbox, reference: str, names: grading.Names) -> list[str]:
    try:
        verdict = await asyncio.to_thread(sandbox.definition.function(reference), deepcopy(names))
        verdict = await verdict if inspect.isawaitable(verdict) else verdict
        return [] if verdict else [f"{reference} returned {verdict!r}."]
    except Exception as error:
        return [f"{reference} raised {describe(error)}"]


async def _judged(
    sandbox: Sandbox, target: Target, judge: Judge, names: grading.Names
) -> tuple[bool | None, Usage, str]:
    asked = {"question": judge.question, "input": names["input"], "output": names["output"]}
    result = (await sandbox.run_case(target, CaseSpec(input=asked))).result
    answer = result.error.message if result.error else as_text(result.output)
    return grading.verdict_in(result.output), result.usage, answer


class Scoresheet:
    def __init__(self, cases: Sequence[Case], targets: Sequence[Target], repeats: int) -> None:
        self.cases, self.targets, self.repeats = cases, targets, repeats
        self._labels = [target.label for target in targets]
        self._trials = {case.name: {at: list[Trial]() for at in self._labels} for case in cases}
        self.total = len(cases) * len(targets) * repeats
        self.done = self.passed = 0

    def add(self, target: Target, case: Case, trial: Trial) -> None:
        self._trials[case.name][target.label].append(trial)
        self.done, self.passed = self.done + 1, self.passed + trial.passed

    def runs(self) -> list[TargetResults]:
        """Return results for the cases that all targets have finished, so they are comparable."""
        whole = {
            name: by_target
            for name, by_target in self._trials.items()
            if all(len(trials) == self.repeats for trials in by_target.values())
        }
        columns = {at: {name: each[at] for name, each in whole.items()} for at in self._labels}
        return [
            TargetResults(target.label, summarise(cases, self.repeats, target.measures), cases)
            for target in self.targets
            if (cases := columns[target.label])
        ]
