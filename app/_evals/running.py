"""Runs every case on every target, and grades each run."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy

from callboard._batch.running import in_order
from callboard._evals import grading
from callboard._evals.cases import Case, CaseSpec, Judge
from callboard._evals.report import TargetResults, Trial, summarise
from callboard._evals.sandbox import Sandbox
from callboard._evals.targets import Target, agent_target
from callboard.contracts.errors import describe
from callboard.contracts.usage import Usage
from callboard.contracts.values import as_text

DEFAULT_CONCURRENCY = 4


async def run_cases(
    sandbox: Sandbox, sheet: "Scoresheet", concurrency: int | None, on_trial: Callable[[], None]
) -> None:
    cases, targets = sheet.cases, sheet.targets
    judging = {case.spec.judge.agent for case in cases if case.spec.judge}
    judges = {name: agent_target(sandbox.definition, name) for name in judging}
    # Targets take turns, so that a slow hour at the provider falls on all of them alike.
    jobs = [(target, case) for _ in range(sheet.repeats) for case in cases for target in targets]

    async def work(index: int) -> None:
        target, case = jobs[index]
        sheet.add(target, case, await _trial(sandbox, target, case, judges))
        on_trial()

    async with sandbox.open([*targets, *judges.values()], cases):
        at_once = concurrency or (1 if _is_local(sandbox, targets) else DEFAULT_CONCURRENCY)
        await in_order(len(jobs), at_once, work, lambda _: None)


def _is_local(sandbox: Sandbox, targets: Sequence[Target]) -> bool:
    """A local model writes one reply at a time, so a queue for it would count as latency."""
    definition = sandbox.definition
    models = (definition.model_of(name) for target in targets for name in target.plan.agents)
    return any(model and definition.spec.models[model].local for model in models)


async def _trial(sandbox: Sandbox, target: Target, case: Case, judges: dict[str, Target]) -> Trial:
    run = await sandbox.run_case(target, case.spec)
    result, record, judge = run.result, run.record, case.spec.judge
    names = grading.names_of(case, result, record, target.step_names)
    misses = [f"`person` was refused: {run.refused}"] if run.refused else []
    misses += grading.misses(case, result, names)
    if case.spec.python:
        misses += await _python_misses(sandbox, case.spec.python, names)
    verdict, judge_usage = None, Usage()
    if judge and result.status == "completed":
        verdict, judge_usage, answer = await _judged(sandbox, judges[judge.agent], judge, names)
        if not verdict:
            what = "The judge gave no verdict on" if verdict is None else "Model-judged no to"
            misses.append(f"{what} '{judge.question}': {answer[:300]}")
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
        """Of the cases that every target has finished, so that their figures can be compared."""
        whole = {
            name: by_target
            for name, by_target in self._trials.items()
            if all(len(trials) == self.repeats for trials in by_target.values())
        }
        columns = {at: {name: each[at] for name, each in whole.items()} for at in self._labels}
        return [TargetResults(at, summarise(c, self.repeats), c) for at, c in columns.items() if c]
