"""Users' Python functions, as tools and as agents."""

import copy
import dataclasses
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from inspect import Parameter
from pathlib import PurePath
from types import GenericAlias
from typing import Annotated, Any, get_args, get_origin, get_type_hints
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic.fields import FieldInfo
from pydantic_core import to_json
from typing_extensions import is_typeddict

from callboard.actors.context import Context
from callboard.actors.threads import in_thread
from callboard.actors.tools import docstrings
from callboard.actors.tools.annotations import description_in, forms_of
from callboard.actors.tools.base import BoundTool
from callboard.actors.tools.callee import Callee, bad_function
from callboard.actors.tools.type_shape import TypeShape
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, ToolError
from callboard.contracts.files import File, stored_in

_NOT_JSON = (Enum, date, time, timedelta, Decimal, UUID, PurePath, set, frozenset, tuple)


async def _converted(shape: TypeShape | None, value: Json, context: Context) -> Any:
    """Return the value as the function takes it: always a copy, with its files loaded."""
    (marks, given, checked), refs = context._validation, context._refs  # noqa: SLF001
    if shape is None:
        converted = copy.deepcopy(value)
    elif not shape.runs_users_code:
        converted = shape.convert(value)
    elif checked is None:
        converted = await in_thread(partial(shape.convert, value, marks))
    else:
        converted = await in_thread(partial(shape.restore, given, checked, marks))
    return refs.with_files(converted) if refs and any(stored_in([value, checked])) else converted


def bind_function(
    name: str, function: Callable[..., Any], description: str | None = None
) -> BoundTool:
    """A tool whose schema comes from the function's signature and docstring."""
    callee = Callee(function)
    about, notes = docstrings.split(callee.docstring)
    parameters = {each.name: each for each in callee.parameters}
    # With `**kwargs` beside it, an untyped `*args` only says that anything is accepted.
    if (star := callee.star) and (_is_typed(star) or (star.annotation is Any and not callee.rest)):
        items = GenericAlias(tuple, (star.annotation, ...))
        as_list = star.replace(kind=Parameter.KEYWORD_ONLY, annotation=items, default=())
        parameters[f"*{star.name}"] = as_list
    # Fields are numbered and aliased, since a parameter may be called `schema` or `_id`.
    fields: dict[str, Any] = {
        f"p{n}": _field(each, notes.get(each.name)) for n, each in enumerate(parameters.values())
    }
    if callee.rest and _is_typed(callee.rest):
        extra = GenericAlias(dict, (str, callee.rest.annotation))
        fields["__pydantic_extra__"] = (extra, Field(init=False))
    config = ConfigDict(extra="allow" if callee.rest else "forbid", defer_build=True)
    shape = TypeShape(create_model(callee.name, __config__=config, **fields))
    shape.schema.pop("title", None)

    async def run(arguments: dict[str, Json], context: Context) -> object:
        try:
            given = await _converted(shape, arguments, context)
            others = given.model_extra or {}
            if taken := others.keys() & {*callee.hidden, *parameters}:
                raise ValueError(f"{min(taken)} cannot be set")
        except ValueError as error:
            raise ToolError(f"Wrong arguments for {name}: {error}", code="bad_arguments") from None
        values = {key: getattr(given, f"p{n}") for n, key in enumerate(parameters)}
        return await callee.call(values | others, context)

    return BoundTool(name, description or about, shape, run)


def _is_typed(variadic: Parameter) -> bool:
    """A call needs no `*args` or `**kwargs`, so a type that JSON cannot hold is passed over."""
    return variadic.annotation is not Any and _shape_if_any(variadic.annotation) is not None


def _shape_if_any(annotation: Any) -> TypeShape | None:
    with suppress(CallboardError):
        return TypeShape(annotation)
    return None


def _field(parameter: Parameter, note: str | None) -> tuple[Any, Any]:
    annotation, default = parameter.annotation, parameter.default
    if default is None:
        annotation = annotation | None
    elif default is Parameter.empty:
        default = ...
    elif not isinstance(default, FieldInfo) and not _is_json(default):
        default = Field(
            default_factory=lambda: parameter.default,
            exclude_if=lambda value: value is parameter.default,
        )
    if not note and not any(map(_has_description, get_args(parameter.annotation))):
        note = description_in(parameter.annotation)
    described = Field(description=note) if note else Field()
    return Annotated[annotation, described, Field(alias=parameter.name)], default


def _has_description(extra: object) -> bool:
    return isinstance(extra, FieldInfo) and bool(extra.description)


def _is_json(value: object) -> bool:
    try:
        to_json(value, inf_nan_mode="constants")
    except ValueError:
        return False
    return value not in (float("inf"), float("-inf"))


@dataclasses.dataclass(frozen=True)
class BoundAgent:
    run: Callable[[Json, Context], Awaitable[object]]
    input: TypeShape | None
    """The type of its first parameter, if that holds something that JSON lacks."""

    async def __call__(self, input: Json, context: Context) -> object:
        return await self.run(input, context)


def bind_agent(function: Callable[..., Any]) -> BoundAgent:
    """A function agent. Its first parameter gets the input, as the type that it names."""
    callee = Callee(function)
    first = next(iter(callee.parameters), callee.star)
    for other in callee.parameters[1:]:
        if other.default is Parameter.empty:
            raise bad_function(
                f"{callee.name} needs '{other.name}', but it is given only one value and a "
                "Context. Give that parameter a default, or the type Context."
            )
    shape = _input_shape(first.annotation) if first else None

    async def run(input: Json, context: Context) -> object:
        try:
            value = await _converted(shape, input, context)
        except ValueError as error:
            raise ToolError(f"Wrong input for {callee.name}: {error}", code="bad_input") from None
        if first and first is callee.star:
            return await callee.call({f"*{first.name}": [value]}, context)
        return await callee.call({first.name: value} if first else {}, context)

    return BoundAgent(run, shape)


def bind_guard(function: Callable[..., Any]) -> BoundAgent:
    """A function of a value, and of a Context if it likes, that returns the value."""
    callee = Callee(function)
    if not (callee.parameters or callee.star):
        raise bad_function(
            f"A guard is given the value, and {callee.name} has no parameter for it."
        )
    return bind_agent(function)


def bind_undo(name: str, function: Callable[..., Any]) -> BoundTool:
    """A tool that gives the function a call's `arguments` and `result`, in that order."""
    callee = Callee(function)
    taken, others = callee.parameters[:2], callee.parameters[2:]
    if (len(taken) < 2 and not callee.star) or any(p.default is p.empty for p in others):
        raise bad_function(
            f"An undo is given a call's arguments and its result, and a Context if it likes. "
            f"Give {callee.name} those parameters, as in `def {callee.name}(arguments, result)`."
        )
    shapes = [*(_input_shape(each.annotation) for each in taken), None, None]

    async def run(call: dict[str, Json], context: Context) -> object:
        parts = zip(shapes, (call["arguments"], call["result"]), strict=False)
        try:
            values = [await _converted(shape, part, context) for shape, part in parts]
        except ValueError as error:
            raise ToolError(f"Wrong input for {callee.name}: {error}", code="bad_input") from None
        named = {each.name: value for each, value in zip(taken, values, strict=False)}
        rest = {f"*{callee.star.name}": values[len(taken) :]} if callee.star else {}
        return await callee.call(named | rest, context)

    return BoundTool(name, "", TypeShape(dict[str, Any]), run)


def declared_types(function: Callable[..., Any]) -> list[tuple[str, Any]]:
    """The function's parameters by name, and its result under an empty one."""
    callee = Callee(function)
    return [*((each.name, each.annotation) for each in callee.parameters), ("", callee.returns())]


def _input_shape(annotation: Any) -> TypeShape | None:
    """Return None if the input is passed as JSON, since the type asks for nothing more."""
    parts = [annotation]
    for part in parts:
        inner = [each for form in forms_of(part) for each in (form, *get_args(form))]
        with suppress(NameError):
            inner += get_type_hints(part).values() if is_typeddict(part) else ()
        parts += [each for each in inner if each not in parts]
    kinds = [kind for part in parts if isinstance(kind := get_origin(part) or part, type)]
    if any(issubclass(k, BaseModel | File) or dataclasses.is_dataclass(k) for k in kinds):
        return TypeShape(annotation)
    if any(issubclass(kind, _NOT_JSON) for kind in kinds):
        return _shape_if_any(annotation)  # 0.1 ran a function whose type pydantic does not know.
    return None
