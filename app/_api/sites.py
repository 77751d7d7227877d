"""Notes the line on which a program declares each part of its team, for messages about mistakes.

Only the file's name and the line's number are taken from the stack. No source is read.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from callboard.contracts.errors import CallboardError
from callboard.contracts.sites import Site
from callboard.contracts.values import one_line, suggestion

SITE = "__callboard_site__"
"""The attribute that holds the Site of a declared object, a step or a marked function."""
_GO_BETWEENS = ("callboard", "copy", "copyreg", "dataclasses", "functools", "typing")


def caller(call: str) -> Site:
    """Return the line of the program that has called into this package."""
    frame = sys._getframe(1)  # noqa: SLF001
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _GO_BETWEENS:
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno, call)


def call_of(kind: str, name: object) -> str:
    return f'{kind}("{name[:70]}")' if isinstance(name, str) else f"{kind}(...)"


def site_of(declared: object) -> Site | None:
    site = getattr(declared, SITE, None)
    return site if isinstance(site, Site) else None


def bad_team(site: Site, message: str) -> CallboardError:
    return CallboardError("bad_team", one_line(site.blame(message)))


class KeywordError(CallboardError, TypeError):
    """A keyword that a class does not take. It is also what Python would have raised."""


class Declared:
    """The base of the classes that declare a team. An instance knows the line that made it."""

    __slots__ = (SITE,)

    if not TYPE_CHECKING:  # Type checkers go by each class's own `__init__`.

        def __new__(cls, *arguments, **keywords):
            name = arguments[0] if arguments else keywords.get("name") or keywords.get("local")
            site, known = caller(call_of(cls.__name__, name)), _keywords_of(cls.__init__)
            for keyword in keywords if known else ():
                if keyword not in known:
                    cause = f"Unknown keyword '{keyword}'. {suggestion(keyword, known)}"
                    raise KeywordError("bad_team", one_line(site.blame(cause)))
            object.__setattr__(made := super().__new__(cls), SITE, site)
            return made

    def __getstate__(self) -> dict[str, Any]:
        """Leave the site out, since a frozen copy could not be given it."""
        return vars(self)


@cache
def _keywords_of(initializer: Callable[..., None]) -> frozenset[str] | None:
    """Return None if it takes any keyword."""
    _, *parameters = inspect.signature(initializer).parameters.values()
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return frozenset(each.name for each in parameters)


class DeclaredStep(dict[str, Any]):
    """A step's keys, with the line that made it."""

    __slots__ = (SITE,)

    @classmethod
    def here(cls, keys: Mapping[str, Any]) -> "DeclaredStep":
        setattr(step := cls(keys), SITE, caller(f"steps.{next(iter(keys), '')}(...)"))
        return step
