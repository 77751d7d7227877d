"""The `@tool` decorator, which attaches a tool's settings to its function."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, Unpack, overload

from pydantic import ValidationError

from callboard._api.collect import APPROVAL_MARK, Collector, name_of
from callboard._api.declare import ToolSettings
from callboard._api.sites import SITE, bad_team, caller
from callboard._teamfile.problems import located, refusal
from callboard._teamfile.validation import findings_of
from callboard.actors.definition import TOOL_MARK
from callboard.contracts.team import ToolSpec

F = TypeVar("F", bound=Callable[..., Any])
log = logging.getLogger("callboard.team")


@overload
def tool(function: F, /, **settings: Unpack[ToolSettings]) -> F: ...
@overload
def tool(**settings: Unpack[ToolSettings]) -> Callable[[F], F]: ...
def tool(function: Any = None, /, **settings: Unpack[ToolSettings]) -> Any:
    """Attach tool settings to a function, and return the same function."""
    if function is None:
        return partial(tool, **settings)
    site = caller(f"@tool {name_of(function)}")
    try:
        spec = ToolSpec.model_validate(Collector().tool_keys(settings))
        _warn_of_lost_marks(function, spec)
        setattr(function, TOOL_MARK, spec)
    except ValidationError as error:
        findings = findings_of(error, ("tools", name_of(function)), in_python=True)
        raise refusal(*located(findings, None, {}, {(): site})) from None
    except AttributeError:
        raise bad_team(site, f"Cannot mark {function!r}. Use Tool(name, python=...).") from None
    setattr(function, APPROVAL_MARK, settings.get("approval"))
    setattr(function, SITE, site)
    return function


def _warn_of_lost_marks(function: Callable[..., Any], spec: ToolSpec) -> None:
    earlier = getattr(function, TOOL_MARK, None)
    if isinstance(earlier, ToolSpec) and (lost := earlier.model_fields_set - spec.model_fields_set):
        log.warning(
            "A second @tool on %s replaces the first, and drops its %s. Give them all in one.",
            name_of(function),
            ", ".join(sorted(lost)),
        )
