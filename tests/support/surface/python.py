"""What the public modules export: names, members, parameters and defaults."""

import ast
import dataclasses
import inspect
import textwrap
import typing
from collections.abc import Iterator
from pathlib import PurePath
from typing import Literal

import msgspec

import callboard
import callboard.steps
import callboard.testing
from support.surface.items import Item, default_trait, given_item

MODULES = (callboard, callboard.steps, callboard.testing)
_Parameter = inspect.Parameter


def python_names() -> Iterator[Item]:
    for module in MODULES:
        for name in module.__all__:
            value, path = getattr(module, name), f"python {module.__name__}.{name}"
            if inspect.isfunction(value):
                yield from _function(path, value)
            elif inspect.isclass(value):
                yield from _class(path, value)
            else:
                yield Item(path)


def _function(path: str, function) -> Iterator[Item]:
    yield Item(path, ("async" if inspect.iscoroutinefunction(function) else "function",))
    yield from _parameters(path, function)


def _parameters(path: str, function) -> Iterator[Item]:
    # A signature shows a placeholder where a field's default comes from a factory.
    made = _field_defaults(function) if inspect.isclass(function) else {}
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, each in enumerate(parameters, 1):
        required = each.default is each.empty
        default = () if required else (python_default(made.get(each.name, each.default)),)
        if each.name.startswith("_"):
            continue
        if typing.get_origin(each.annotation) is typing.Unpack:
            (keys,) = typing.get_args(each.annotation)
            for key in keys.__annotations__:
                yield given_item(f"{path}({key})", path, key in keys.__required_keys__, "by name")
        elif each.kind in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD):
            yield Item(f"{path}({'*' if each.kind == _Parameter.VAR_POSITIONAL else '**'})")
        elif each.kind == _Parameter.POSITIONAL_ONLY:
            yield given_item(f"{path}({each.name})", path, required, f"position {place}", *default)
        else:
            position = [f"position {place}"] * (each.kind != _Parameter.KEYWORD_ONLY)
            yield given_item(f"{path}({each.name})", path, required, "by name", *position, *default)


def _class(path: str, kind: type) -> Iterator[Item]:
    bases = (
        f"inherits {base.__name__}" for base in kind.__mro__[1:] if issubclass(base, Exception)
    )
    yield Item(path, ("class", *bases))
    # A class that is made from something private is made by callboard alone.
    needs = [p.annotation for p in inspect.signature(kind).parameters.values()]
    if not any(inspect.isclass(each) and _is_private(each) for each in needs[:1]):
        yield from _parameters(path, kind)
    yield from _members(path, kind)


def _is_private(kind: type) -> bool:
    exported = any(kind.__name__ in module.__all__ for module in MODULES)
    return kind.__module__.startswith("callboard") and not exported


def _members(path: str, kind: type) -> Iterator[Item]:
    ours = [base for base in kind.__mro__ if base.__module__.startswith("callboard")]
    names = {name for base in ours for name in (*vars(base), *_attributes(base))}
    defaults = _field_defaults(kind)
    for name in (name for name in names if not name.startswith("_")):
        if inspect.isroutine(member := getattr(kind, name, None)) and callable(member):
            yield from _function(f"{path}.{name}", member)
        elif name in defaults:
            yield Item(f"{path}.{name}", (python_default(defaults[name]),))
        else:
            yield Item(f"{path}.{name}")
    for field in msgspec.structs.fields(kind) if issubclass(kind, msgspec.Struct) else ():
        yield from within(f"{path}.{field.name}", field.type)


def _attributes(kind: type) -> Iterator[str]:
    if dataclasses.is_dataclass(kind):
        yield from (field.name for field in dataclasses.fields(kind))
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def within(path: str, annotation) -> Iterator[Item]:
    """What a field leads to: the values that it can have, or a type that has no public name."""
    if typing.get_origin(annotation) is Literal:
        yield from (Item(f"{path} = {value}") for value in typing.get_args(annotation))
    elif inspect.isclass(annotation) and _is_private(annotation):
        yield from _members(path, annotation)
    else:
        for inner in typing.get_args(annotation):
            yield from within(path, inner)


def python_default(value) -> str:
    return default_trait(_written(value))


def _written(value) -> str:
    """The same on every machine, and after the value's type gains a field or changes its module."""
    if isinstance(value, PurePath):
        return repr(value.as_posix())
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__name__
    if usual := _field_defaults(type(value)):
        names = inspect.signature(type(value)).parameters
        own = [n for n in names if n not in usual or getattr(value, n) != usual[n]]
        fields = ",".join(f"{name}={_written(getattr(value, name))}" for name in own)
        return f"{'' if _is_private(type(value)) else type(value).__name__}({fields})"
    # An object with no value to write out, such as an event, shows its address.
    return "an object" if " at 0x" in repr(value) else repr(value)


def _field_defaults(kind: type) -> dict[str, object]:
    if issubclass(kind, msgspec.Struct):
        fields, missing = msgspec.structs.fields(kind), msgspec.NODEFAULT
    elif dataclasses.is_dataclass(kind):
        fields, missing = dataclasses.fields(kind), dataclasses.MISSING
    else:
        return {}
    found = {
        field.name: field.default if field.default_factory is missing else field.default_factory()
        for field in fields
    }
    return {name: value for name, value in found.items() if value is not missing}
