"""Keeps what the team's input guard masks or refuses out of the names of cases.

A case without a `name` is named by its input, and reports and baselines are shared and committed.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path

from msgspec import structs

from callboard._evals.cases import Case, name_by_input
from callboard._hosting.deps import team_deps
from callboard._tasks.submissions import Submission
from callboard.actors.definition import Definition
from callboard.actors.input_guard import GUARD_ERRORS, InputGuard, input_guard
from callboard.bus.concurrency import in_order
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import Files

AT_ONCE = 4


async def with_guarded_names(definition: Definition, cases: Sequence[Case]) -> list[Case]:
    """Rename the cases that the guard changes or refuses. The others keep their names."""
    if not (guard := input_guard(definition)):
        return list(cases)
    names: list[str | None] = []
    async with team_deps(definition) if guard.needs_deps else nullcontext() as deps:
        await in_order(
            len(cases), AT_ONCE, lambda index: _new_name(guard, deps, cases[index]), names.append
        )
    taken = {case.name for case, name in zip(cases, names, strict=True) if name is None}

    def renamed(case: Case, name: str) -> Case:
        numbered = (f"{name} ({number})" if number > 1 else name for number in count(1))
        taken.add(free := next(each for each in numbered if each not in taken))
        return replace(case, name=free)

    return [
        case if name is None else renamed(case, name)
        for case, name in zip(cases, names, strict=True)
    ]


async def _new_name(guard: InputGuard, deps: object, case: Case) -> str | None:
    if (spec := case.spec).name is not None:
        return None
    given: list[Json] = []
    passed: list[Json] = []
    files = Files()

    async def read_blob(name: str) -> bytes:
        return files.blobs[name]

    for input in (*spec.earlier, spec.input):
        given.append((request := Submission(input, metadata=spec.metadata).request(files)).input)
        try:
            passed.append((await guard.apply("", request, read_blob, deps))[0].input)
        except CallboardError as error:
            if error.code not in GUARD_ERRORS:
                raise
            return f"{Path(case.file).name}:{case.line}"
    if passed == given:
        return None
    return name_by_input(structs.replace(spec, earlier=passed[:-1], input=passed[-1]))
