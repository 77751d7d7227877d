"""Users' Python functions, as tools and as agents."""

import copy
import dataclasses
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from callboard.actors.context import Context
from callboard.actors.threads import in_thread
from callboard.actors.tools.base import BoundTool
from callboard.actors.tools.type_shape import TypeShape
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, ToolError
from callboard.contracts.files import File, stored_in


class _Callee:
    """A user's function. Its `Context` parameters are filled by us, and the rest by its caller."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        inner, bound = function, set[str]()
        while isinstance(inner, partial):
            bound.update(inner.keywords)
            inner = inner.func
        self.name = getattr(inner, "__name__", type(inner).__name__)
        self.docstring = inspect.getdoc(inner) or ""
        body = inner if inspect.isroutine(inner) else type(inner).__call__
        self._is_async = inspect.iscoroutinefunction(body)
        self._globals = getattr(inspect.unwrap(body), "__globals__", {})
        try:
            self._signature = inspect.signature(function)
        except ValueError:
            raise _bad(f"{self.name} has no signature. Wrap it in a function.") from None
        every = [self._typed(p) for p in self._signature.parameters.values() if p.name not in bound]
        named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.rest = next((p.name for p in every if p.kind is p.VAR_KEYWORD), None)
        self._contexts = [
            p.name
            for p in named
            if Context in (p.annotation, get_origin(p.annotation), *get_args(p.annotation))
        ]
        self.parameters = [p for p in named if p.name not in self._contexts]

    def _typed(self, parameter: Parameter) -> Parameter:
        """Resolve one annotation, so that another that only type checkers import does no harm."""
        if parameter.annotation is Parameter.empty:
            return parameter.replace(annotation=Any)
        holder = SimpleNamespace(__annotations__={"type": parameter.annotation})
        try:
            hints = get_type_hints(holder, {"Context": Context, **self._globals}, None, True)
        except Exception as error:
            raise _bad(
                f"The type of '{parameter.name}' in {self.name} cannot be read: {error}. "
                "Define or import it at the top of the function's file."
            ) from error
        return parameter.replace(annotation=hints["type"])

    def returns(self) -> Any:
        result = Parameter("result", Parameter.KEYWORD_ONLY)
        try:
            declared = result.replace(annotation=self._signature.return_annotation)
            return self._typed(declared).annotation
        except CallboardError:
            return Any

    async def call(self, arguments: dict[str, Any], context: Context) -> object:
        bound = self._signature.bind_partial()
        bound.arguments.update(arguments, **dict.fromkeys(self._contexts, context))
        bound.apply_defaults()
        run = partial(self._function, *bound.args, **bound.kwargs)
        result = run() if self._is_async else await in_thread(run, context.cancelled)
        # A plain decorator around an async function hides what it is until it is called.
        while inspect.isawaitable(result):
            result = await result
        # A generator has done nothing until it is read, and may block or raise when it is.
        if isinstance(result, AsyncIterator):
            return [item async for item in result]
        if isinstance(result, Iterator):
            return await in_thread(partial(list, result), context.cancelled)
        return result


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
    callee = _Callee(function)
    docs = docstring_parser.parse(callee.docstring)
    notes = {each.arg_name: each.description for each in docs.params}
    # Fields are numbered and aliased, since a parameter may be called `schema` or `_id`.
    fields: dict[str, Any] = {
        f"p{n}": _field(each, notes.get(each.name)) for n, each in enumerate(callee.parameters)
    }
    config = ConfigDict(extra="allow" if callee.rest else "forbid", defer_build=True)
    shape = TypeShape(create_model(callee.name, __config__=config, **fields))
    shape.schema.pop("title", None)

    async def run(arguments: dict[str, Json], context: Context) -> object:
        try:
            given = await _converted(shape, arguments, context)
        except ValueError as error:
            raise ToolError(f"Wrong arguments for {name}: {error}", code="bad_arguments") from None
        values = {p.name: getattr(given, f"p{n}") for n, p in enumerate(callee.parameters)}
        if callee.rest:
            values[callee.rest] = given.model_extra
        return await callee.call(values, context)

    return BoundTool(name, description or (docs.description or "").strip(), shape, run)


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
    described = Field(description=note) if note else Field()
    return Annotated[annotation, described, Field(alias=parameter.name)], default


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
    """The type of its first parameter, if that holds a model or dataclass."""

    async def __call__(self, input: Json, context: Context) -> object:
        return await self.run(input, context)


def bind_agent(function: Callable[..., Any]) -> BoundAgent:
    """A function agent. Its first parameter gets the input, as a model if it is typed as one."""
    callee = _Callee(function)
    first = next(iter(callee.parameters), None)
    for other in callee.parameters[1:]:
        if other.default is Parameter.empty:
            raise _bad(
                f"{callee.name} needs '{other.name}', but an agent is given only its input and a "
                "Context. Give that parameter a default, or the type Context."
            )
    shape = TypeShape(first.annotation) if first and _holds_model(first.annotation) else None

    async def run(input: Json, context: Context) -> object:
        try:
            value = await _converted(shape, input, context)
        except ValueError as error:
            raise ToolError(f"Wrong input for {callee.name}: {error}", code="bad_input") from None
        return await callee.call({first.name: value} if first else {}, context)

    return BoundAgent(run, shape)


def declared_types(function: Callable[..., Any]) -> list[tuple[str, Any]]:
    """The function's parameters by name, and its result under an empty one."""
    callee = _Callee(function)
    return [*((each.name, each.annotation) for each in callee.parameters), ("", callee.returns())]


def _holds_model(annotation: Any) -> bool:
    if arguments := get_args(annotation):
        return any(map(_holds_model, arguments))
    return isinstance(annotation, type) and (
        issubclass(annotation, BaseModel | File) or dataclasses.is_dataclass(annotation)
    )


def _bad(message: str) -> CallboardError:
    return CallboardError("bad_function", message)
