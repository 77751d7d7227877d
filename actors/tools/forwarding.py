"""Reads how a decorator's `wrapper(*args, **kwargs)` calls the function that it wraps.

Its signature does not say whether it supplies an argument of its own, such as a connection.
"""

import ast
import dis
import inspect
import textwrap
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_BOTH_STARS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class Supplied(NamedTuple):
    positions: int = 0
    keywords: frozenset[str] = frozenset()


def takes_anything(wrapper: CodeType) -> bool:
    named = wrapper.co_varnames[: wrapper.co_argcount + wrapper.co_kwonlyargcount]
    return named in ((), ("self",)) and wrapper.co_flags & _BOTH_STARS == _BOTH_STARS


def may_forward(wrapper: CodeType, inner: str) -> bool:
    """Not if it only calls `inner` with arguments of its own, as it would a logger."""
    calls = _calls_of(inner, _nodes_of(wrapper, wrapper.co_filename))
    return not calls or any(map(_unpacks, calls))


def _unpacks(call: ast.Call) -> bool:
    starred = any(isinstance(each, ast.Starred) for each in call.args)
    return starred or any(each.arg is None for each in call.keywords)


def _calls_of(inner: str, nodes: list[ast.AST]) -> list[ast.Call]:
    return [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == inner]


@lru_cache(maxsize=256)
def _nodes_of(wrapper: CodeType, file: str) -> list[ast.AST]:
    """Two code objects can be equal though their files differ, so `file` is in the cache's key."""
    try:
        return list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(wrapper)))))
    except (OSError, SyntaxError):
        return []


def may_supply(wrapper: CodeType, parameters: Iterable[str]) -> bool:
    """Whether it could add an argument. This needs no source, and errs towards yes."""
    # A call such as `inner(db, *args)` extends a list, and `db=db` makes a constant of the name.
    words = [w for each in wrapper.co_consts for w in (each if type(each) is tuple else [each])]
    extends = any(step.opname == "LIST_EXTEND" for step in dis.get_instructions(wrapper))
    return extends or any(name in words for name in parameters)


def supplied_by(wrapper: CodeType, inner: str) -> Supplied:
    """Return what every call of the variable `inner` adds, where the source leaves no doubt."""
    if wrapper.co_argcount or wrapper.co_name == "<lambda>" or not takes_anything(wrapper):
        return Supplied()
    nodes = _nodes_of(wrapper, wrapper.co_filename)
    args, kwargs = wrapper.co_varnames[:2]
    changed = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    found = {_added_in(call, args) for call in _calls_of(inner, nodes)}
    if len(found) != 1 or changed & {args, kwargs}:
        return Supplied()
    positions, keywords = found.pop()
    texts = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    stored = {
        str(n.slice.value)
        for n in nodes
        if isinstance(n, ast.Subscript) and isinstance(n.ctx, ast.Store)
        if ast.unparse(n.value) == kwargs and isinstance(n.slice, ast.Constant)
    }
    # A name that it also reads, as in `kwargs.pop("db")`, is one that its caller may give.
    source = ast.unparse(nodes[0])
    own = {name for name in keywords if f"{kwargs}.pop({name!r}" not in source}
    return Supplied(positions, frozenset(own | {n for n in stored if texts.count(n) == 1}))


def _added_in(call: ast.Call, args: str) -> Supplied:
    starred = [ast.unparse(each) for each in call.args if isinstance(each, ast.Starred)]
    if starred != [f"*{args}"] or not isinstance(call.args[-1], ast.Starred):
        return Supplied()
    return Supplied(len(call.args) - 1, frozenset(each.arg for each in call.keywords if each.arg))
