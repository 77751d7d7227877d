"""Finds the `${}` that put a value from the environment into what a model is sent."""

from collections.abc import Iterator

from callboard._teamfile.problems import Finding
from callboard.actors.definition import Definition
from callboard.contracts.steps import Where

_BECOME_INPUTS = ("input", "value", "map")


def variables_in_prompts(definition: Definition) -> Iterator[Finding]:
    for where, names in definition.variables.items():
        for name in names if _reaches_a_model(definition, where) else ():
            cure = f"If you meant the text itself, write $${{{name}}}"
            if where[0] == "agents" and where[2:] == ("instructions",):
                cure += ", or move it to `instructions: {file: prompt.md}`, which is not expanded"
            cause = (
                f"${{{name}}} puts a value from the environment where a model can read it, and "
                f"into each task's record. {cure}."
            )
            yield Finding(where, cause, "warning")


def _reaches_a_model(definition: Definition, where: Where) -> bool:
    match where:
        case ("agents", _, "instructions") | ("agents", _, "instructions", "template"):
            return True
        case ("agents" | "tools", _, "description"):
            return True
        case ("agents", _, "output" | "accepts", _, *_):
            return True
        case ("flows", _, *keys):
            has_model = any(map(definition.model_of, definition.spec.agents))
            # A case's label is the author's own word, and no key of a step.
            named = (
                key for key, outer in zip(keys, [None, *keys], strict=False) if outer != "cases"
            )
            return has_model and any(key in _BECOME_INPUTS for key in named)
    return False
