"""Reads the annotations of a user's function, also where they are text."""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, MethodType, SimpleNamespace, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

from callboard.actors.context import Context
from callboard.actors.tools.wrappers import cells_of, layers_of

_LOCALS = "__callboard_locals__"
"""The attribute that keeps the local names which a function's annotations use."""
_CONTEXT = re.compile(r"""["']?((\w+\.)?(Optional|Annotated)\[)*(callboard\.)?Context\b(?!\.)""")


def resolved(annotation: Any, layers: list[Any]) -> Any:
    """Return the type that the annotation names. Raises whatever evaluating it raises."""
    if isinstance(annotation, type) and not get_args(annotation):
        return annotation
    holder = SimpleNamespace(__annotations__={"type": annotation})
    names: dict[str, Any] = {"Context": Context}
    for layer in layers:
        names |= _names_around(layer)
    while True:
        try:
            return get_type_hints(holder, names, None, True)["type"]
        except NameError as error:
            if error.name and error.name not in names and (local := _local(error.name, layers)):
                names |= local
            elif isinstance(annotation, str) and _CONTEXT.match(annotation):
                return Context  # Only type checkers import the type of its deps.
            else:
                raise


def remember_local_types(function: Any) -> None:
    """Resolve its annotations now, while the function that defines it is still running."""
    layers = layers_of(function)
    if type(inner := layers[-1]) is FunctionType and "<locals>" in inner.__qualname__:
        with suppress(Exception):  # Building the team says what is wrong.
            for annotation in inner.__annotations__.values():
                resolved(annotation, layers)


def _names_around(layer: Any) -> dict[str, Any]:
    if type(layer) is MethodType:
        owner = layer.__self__ if isinstance(layer.__self__, type) else type(layer.__self__)
        return _in_class(owner)
    if issubclass(type(layer), type):
        module = sys.modules.get(layer.__module__)
        return (vars(module) if module else {}) | _in_class(layer)
    if type(layer) is FunctionType:
        return layer.__globals__ | _type_parameters(layer) | getattr(layer, _LOCALS, {})
    return {}


def _in_class(kind: type) -> dict[str, Any]:
    members = (each for base in reversed(kind.__mro__) for each in vars(base).items())
    inner = {name: member for name, member in members if isinstance(member, type)}
    return {kind.__name__: kind, **inner, **_type_parameters(kind)}


def _type_parameters(owner: object) -> dict[str, Any]:
    return {each.__name__: each for each in getattr(owner, "__type_params__", ())}


def _local(name: str, layers: list[Any]) -> dict[str, Any]:
    """Look in the function that defined this one, which can be done only until it returns."""
    function = layers[-1]
    if type(function) is not FunctionType:
        return {}
    scopes = [inspect.getclosurevars(function).nonlocals]
    # From Python 3.14, annotations without quotes have a closure of their own.
    if type(annotate := getattr(function, "__annotate__", None)) is FunctionType:
        scopes.append(dict(cells_of(annotate)))
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        is_around = function.__qualname__.startswith(f"{frame.f_code.co_qualname}.<locals>.")
        if is_around and frame.f_globals is function.__globals__:
            scopes.append(frame.f_locals)
    found = next(({name: scope[name]} for scope in scopes if name in scope), {})
    setattr(function, _LOCALS, getattr(function, _LOCALS, {}) | found)
    return found


def forms_of(annotation: Any) -> Iterator[Any]:
    """Yield the annotation, and whatever its aliases, unions and `Annotated` stand for."""
    forms = [annotation]
    for form in forms:
        yield form
        origin = get_origin(form)
        if origin is Annotated:
            inner = get_args(form)[:1]
        elif origin in (Union, UnionType):
            inner = get_args(form)
        elif type(origin or form).__name__ == "TypeAliasType":
            inner = ((origin or form).__value__,)
        else:
            inner = (form.__bound__,) if isinstance(form, TypeVar) and form.__bound__ else ()
        forms += [each for each in inner if each not in forms]


def is_context(annotation: Any) -> bool:
    return any((get_origin(form) or form) is Context for form in forms_of(annotation))


def description_in(annotation: Any) -> str | None:
    """Return the text or `Doc` in an `Annotated`. Pydantic reads a `Field` itself."""
    for form in forms_of(annotation):
        for extra in reversed(get_args(form)[1:]) if get_origin(form) is Annotated else ():
            if isinstance(text := getattr(extra, "documentation", extra), str):
                return inspect.cleandoc(text)
    return None
