"""Turns plain data into a TeamSpec, and pydantic's errors into messages about the team file."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from callboard._teamfile.problems import Finding
from callboard.contracts import team as t
from callboard.contracts.spec import Spec
from callboard.contracts.steps import SPECS, STEP_KINDS, DoSpec, JoinSpec, UntilSpec, Where
from callboard.contracts.values import suggestion
from callboard.contracts.waits import signal_fault

_SECTIONS: dict[object, type[Spec]] = {
    "models": t.ModelSpec,
    "tools": t.ToolSpec,
    "agents": t.AgentSpec,
    "schedules": t.ScheduleSpec,
    "expose": t.ExposeSpec,
}
_STEPS: dict[object, type[Spec]] = {f"<{kind}>": spec for kind, spec in SPECS.items()}
_PARTS: dict[object, type[Spec]] = {
    "price": t.PriceSpec,
    "budget": t.BudgetSpec,
    "breaker": t.BreakerSpec,
    "quotas": t.QuotasSpec,
    "backoff": t.BackoffSpec,
    "approval": t.ApprovalSpec,
    "instructions": t.InstructionsSpec,
    "history": t.HistorySpec,
    "guard": t.AgentGuardSpec,
    "embeddings": t.EmbeddingsSpec,
    "join": JoinSpec,
    "<until>": UntilSpec,
    **_STEPS,
}
_TAGS = (*_STEPS, "<until>", "<duration>")
"""Pydantic puts these among the keys that lead to a mistake."""
_UNIONS = {
    "python": "file.py:name or module:name",
    "output": "file.py:Name, a JSON Schema or `report`",
    "accepts": "file.py:Name or a JSON Schema",
    "mcp": "a URL, or a command as a list of texts, with numbers in quotes",
    "need": "a number from 1 up, or `all`",
}
_EXPECTED = {
    "dict": "a mapping of keys to values",
    "model": "a mapping of keys to values",
    "list": "a list",
    "string": "text. If it is, put it in quotes",
    "int": "a whole number",
    "float": "a number, such as 0.5",
    "bool": "true or false",
}
_AGENTS = "Agent objects or their names"
_PYTHON_TAKES = {
    "team": "a str as the team's name",
    "tools": "functions, Tool objects or their names",
    "model": "a Model or a str",
    "models": "Model objects",
    "budget": "a Budget or a dict",
    "join": "a Join or a dict",
    **dict.fromkeys(("delegates", "fallback", "debate", "by"), _AGENTS),
    **dict.fromkeys(("agent", "arbiter", "merge"), "an Agent or its name"),
}
"""By key, for the keys that take more in Python than in a file."""
_PYTHON_TYPES = {
    "dict": "a dict",
    "model": "a dict",
    "list": "a list",
    "string": "a str",
    "int": "an int",
    "float": "a number",
    "bool": "True or False",
}


def validated(data: Any, *, in_python: bool = False) -> t.TeamSpec | list[Finding]:
    try:
        return t.TeamSpec.model_validate(_tidied(data))
    except ValidationError as error:
        return list(findings_of(error, in_python=in_python))


def _tidied(data: Any) -> Any:
    """Treat a key with no value, such as `read_ref:`, as an empty entry or an unset setting."""
    if not isinstance(data, dict):
        return data
    tidy = _without_blanks(data, t.TeamSpec, (None, ""))
    for section, kind in _SECTIONS.items():
        if isinstance(entries := tidy.get(section), dict):
            tidy[section] = {name: _entry(kind, each) for name, each in entries.items()}
    return tidy


def _entry(kind: type[Spec], entry: Any) -> Any:
    if not isinstance(entry, dict):
        return {} if entry is None else entry
    if kind is not t.ModelSpec:
        return _without_blanks(entry, kind, (None,))
    model = _without_blanks(entry, kind, (None, ""))
    if "name" in model:
        model.pop("local", None)  # So `name: ${MODEL:-}` beside `local` is a switch.
        # Keep an empty `base_url` so that it is refused. Unset, it would send prompts meant for a
        # private server elsewhere.
        if entry.get("base_url") == "":
            model["base_url"] = ""
    return model


def _without_blanks(
    data: dict[Any, Any], kind: type[Spec], blanks: tuple[object, ...]
) -> dict[Any, Any]:
    return {k: v for k, v in data.items() if k not in kind.model_fields or v not in blanks}


def findings_of(
    error: ValidationError, prefix: tuple[str, ...] = (), *, in_python: bool = False
) -> Iterator[Finding]:
    for each in error.errors():
        loc: Where = (*prefix, *each["loc"])
        if (
            len(loc) > 3
            and loc[-2] in _UNIONS
            and each["type"] not in ("missing", "extra_forbidden")
        ):
            loc, cause = loc[:-1], f"`{loc[-2]}` must be {_UNIONS[str(loc[-2])]}."
        else:
            cause = (in_python and _wrong_type(each, loc)) or _cause(each, loc)
        yield Finding(tuple(key for key in loc if key not in (*_TAGS, "[key]")), cause)


def _wrong_type(error: ErrorDetails, loc: Where) -> str | None:
    """Name the Python types that a keyword takes, and the one that it was given."""
    kind, given = error["type"], error["input"]
    if kind == "union_tag_not_found" and callable(given):
        return "A function is not a step. Make it an agent, with Agent(name, python=...)."
    if not kind.endswith(("_type", "_parsing")) or loc[-1:] == ("[key]",):
        return None
    is_entry = len(loc) == 2 and loc[0] in _SECTIONS
    key = loc[0] if is_entry else _last_key(loc)
    if not (takes := _PYTHON_TAKES.get(str(key)) or _PYTHON_TYPES.get(kind.split("_")[0])):
        return None
    subject = "Team" if key == "team" else f"`{key}`"
    what = repr(given[:70]) if isinstance(given, str) else type(given).__name__
    cure = " An agent goes in `delegates`." * (key == "tools" and what == "Agent")
    return f"{subject} takes {takes}, not {what}.{cure}"


def _last_key(loc: Where) -> str | None:
    return next((k for k in reversed(loc) if isinstance(k, str) and k not in _TAGS), None)


def _cause(error: ErrorDetails, loc: Where) -> str:
    kind, given = error["type"], error["input"]
    key = _last_key(loc)
    subject = "A name" if key == "[key]" else f"`{key}`" if key else "The team"
    if kind in ("extra_forbidden", "invalid_key"):
        return f"Unknown key '{loc[-1]}'. {suggestion(str(loc[-1]), _keys_at(loc[:-1]))}"
    if kind == "missing":
        return f"The key {subject} is missing. Add it."
    if kind == "union_tag_not_found":
        return _not_a_step(given)
    if kind == "string_pattern_mismatch" and loc[0] == "agents" and loc[2:] == ("model",):
        return "`model` is a key of `models`. The provider's name for it goes there, as `name`."
    if kind == "string_pattern_mismatch" and key == "wait":
        return f"{signal_fault(given)}"
    if kind == "string_pattern_mismatch":
        return (
            f"'{given[:70]}' is not a valid name. Use a-z, 0-9 and _, starting with a letter."
            + " Several names go in a list: [a, b]." * ("," in given)
        )
    if kind == "literal_error":
        valid = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"{subject} cannot be '{str(given)[:70]}'. {suggestion(str(given), valid)}"
    if kind == "value_error":
        return f"{error['ctx']['error']}."
    if kind.endswith(("_type", "_parsing")) and (expected := _EXPECTED.get(kind.split("_")[0])):
        return f"{subject} must be {expected}."
    rule = error["msg"].partition("should ")[2] or error["msg"]
    return f"{subject} should {rule.replace(' after validation', '')}."


def _not_a_step(given: object) -> str:
    for key in given if isinstance(given, dict) else ():
        if near := get_close_matches(str(key), STEP_KINDS, n=1):
            return f"Unknown kind of step '{key}'. Did you mean '{near[0]}'?"
    return f"A step is an agent's name, a list, or has one of the keys {', '.join(STEP_KINDS)}."


def _keys_at(loc: Where) -> list[str]:
    if not loc:
        kind: type[Spec] = t.TeamSpec
    elif len(loc) > 1 and loc[0] == "quotas":
        kind = t.QuotaSpec
    elif tuple(loc) == ("guard",):
        kind = t.TeamGuardSpec
    elif len(loc) == 2 and loc[0] in _SECTIONS:
        kind = _SECTIONS[loc[0]]
    else:
        kind = _PARTS.get(loc[-1], Spec)
    keys = [info.alias or name for name, info in kind.model_fields.items()]
    return [*keys, "map"] if kind is DoSpec else keys
