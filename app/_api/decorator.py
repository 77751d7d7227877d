"""The `@tool` decorator, which attaches a tool's settings to its function."""

import logging
from collections.abc import Callable
from functools import partial, partialmethod, singledispatchmethod, wraps
from typing import Any, TypeVar, Unpack, overload

from pydantic import ValidationError

from callboard._api.collect import APPROVAL_MARK, Collector
from callboard._api.declare import ToolSettings
from callboard._api.sites import SITE, bad_team, caller
from callboard._teamfile.problems import located, refusal
from callboard._teamfile.validation import findings_of
from callboard.actors.tools.annotations import remember_local_types
from callboard.actors.tools.wrappers import TOOL_MARK, layers_of, mark_of, name_of
from callboard.contracts.team import ToolSpec

F = TypeVar("F", bound=Callable[..., Any])
log = logging.getLogger("callboard.team")


@overload
def tool(function: F, /, **settings: Unpack[ToolSettings]) -> F: ...
@overload
def tool(**settings: Unpack[ToolSettings]) -> Callable[[F], F]: ...
def tool(function: Any = None, /, **settings: Unpack[ToolSettings]) -> Any:
    """Attach tool settings to a function, and return it.

    What cannot hold them, such as a bound method, is wrapped: use the function that is returned.
    """
    if function is None:
        return partial(tool, **settings)
    site = caller(f"@tool {name_of(function)}")
    holder = function.__func__ if isinstance(function, classmethod | staticmethod) else function
    if isinstance(holder, singledispatchmethod):
        holder = holder.func
    elif isinstance(holder, partialmethod):
        holder = _own_copy(holder.func)
        function = partialmethod(holder, *function.args, **function.keywords)
    elif not callable(holder):
        raise bad_team(site, f"{function!r} is no function. Give the settings by keyword.")
    try:
        spec = ToolSpec.model_validate(Collector().tool_keys(settings))
    except ValidationError as error:
        findings = findings_of(error, ("tools", name_of(function)), in_python=True)
        raise refusal(*located(findings, None, {}, {(): site})) from None
    _warn_of_lost_marks(holder, spec)
    try:
        setattr(holder, TOOL_MARK, spec)
    except (AttributeError, TypeError):
        function = holder = partial(holder)
        setattr(holder, TOOL_MARK, spec)
    setattr(holder, APPROVAL_MARK, settings.get("approval"))
    remember_local_types(holder)
    setattr(holder, SITE, site)
    return function


def _own_copy(function: Any) -> Callable[..., Any]:
    """Return a function to mark, where others share the original."""
    return wraps(function)(lambda *args, **keywords: function(*args, **keywords))


def _warn_of_lost_marks(function: Callable[..., Any], spec: ToolSpec) -> None:
    earlier, *inner = map(mark_of, layers_of(function))
    is_own = earlier and not any(earlier is mark for mark in inner)
    if earlier and is_own and (lost := earlier.model_fields_set - spec.model_fields_set):
        log.warning(
            "A second @tool on %s replaces the first, and drops its %s. Give them all in one.",
            name_of(function),
            ", ".join(sorted(lost)),
        )
