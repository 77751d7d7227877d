"""Finds the results and faults that a case sets up and no run can meet.

Such a case would pass without testing what it was written for.
"""

from collections.abc import Iterator, Sequence

from callboard._evals.cases import Case, CaseSpec
from callboard._evals.targets import Target
from callboard._teamfile.problems import Problem
from callboard.actors.definition import Definition


def ignored_in_cases(
    cases: Sequence[Case], targets: Sequence[Target], definition: Definition
) -> list[Problem]:
    """What comes from the defaults is in every case, so each cause is given once."""
    problems: dict[str, Problem] = {}
    for case in cases:
        for cause in _causes(case.spec, targets, definition):
            problems.setdefault(cause, Problem(case.file, case.line, cause))
    return list(problems.values())


def _causes(case: CaseSpec, targets: Sequence[Target], definition: Definition) -> Iterator[str]:
    unreached = f"is not used by {' or '.join(target.label for target in targets)}. Remove it."
    for name in case.faults.models:
        if not any(name in target.plan.agents for target in targets):
            yield f"In `faults`: '{name}' {unreached}"
    for key, names in (("tools", case.tools), ("faults", case.faults.tools)):
        for name in names:
            # Any other name is a server's own for one of its tools, or a mistake that is refused.
            if not any(name in agent.tools for agent in definition.spec.agents.values()):
                continue
            if definition.tool_spec(name).builtin in ("ask_human", "read_ref"):
                cure = "Remove it. A question is answered with `person`."
                yield f"In `{key}`: the agent handles '{name}' itself, so this is ignored. {cure}"
            elif not any(name in target.plan.tools for target in targets):
                yield f"In `{key}`: '{name}' {unreached}"
