"""A user's callable: the parameters that it takes, and how to call it."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from inspect import Parameter
from types import FunctionType, MethodType, NoneType, UnionType
from typing import (
    Any,
    NotRequired,
    Required,
    TypeVar,
    Union,
    Unpack,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from callboard.actors.context import Context
from callboard.actors.threads import in_thread
from callboard.actors.tools.annotations import forms_of, is_context, resolved
from callboard.actors.tools.draining import LazyResult
from callboard.actors.tools.wrappers import VARIADIC, layers_of, name_of, signature_of
from callboard.contracts.errors import CallboardError

LEFT_OUT = object()
"""The default of an optional key of `**keys: Unpack[...]`, which is then not passed at all."""
_CONTEXT_MAKERS = [
    contextlib.contextmanager(cast(Any, print)).__code__,
    contextlib.asynccontextmanager(cast(Any, print)).__code__,
]
"""Every function that one of these decorators makes has the same code."""
_JSON_CLASSES = (dict, list, str, int, float)
_LAZY = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Callee:
    """Its `Context` parameters are filled by us, and the rest by its caller."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._layers = function, layers_of(function)
        self.name = name_of(function)
        self._codes = [each.__code__ for each in self._layers if type(each) is FunctionType]
        self._is_async = bool(self._codes and self._codes[0].co_flags & inspect.CO_COROUTINE)
        try:
            self._signature = signature_of(function)
        except (ValueError, TypeError) as error:
            cause = f"{self.name} has no signature that can be used: {error}."
            raise bad_function(f"{cause} Wrap it in a function.") from None
        partials = [each for each in self._layers if isinstance(each, partial | partialmethod)]
        bound = {name for each in partials for name in each.keywords}
        every = [self._typed(p) for p in self._signature.parameters.values() if p.name not in bound]
        self._contexts = [
            p.name for p in every if p.kind not in VARIADIC and is_context(p.annotation)
        ]
        self.hidden = {*bound, *self._contexts}
        """The names that a caller may not set, even through `**kwargs`."""
        self.parameters = [p for p in every if p.kind not in VARIADIC and p.name not in self.hidden]
        self.star = next((p for p in every if p.kind is p.VAR_POSITIONAL), None)
        self.rest = next((p for p in every if p.kind is p.VAR_KEYWORD), None)
        if self.rest and _is_unpack(self.rest.annotation):
            self.parameters += _keys_of(get_args(self.rest.annotation)[0])
            self.rest = None
        if fault := next(self._faults(), None):
            raise bad_function(f"{self.name} {fault}")

    def _faults(self) -> Iterator[str]:
        """Yield each reason why calls would fail, or would quietly do nothing."""
        if self._lacks_its_object():
            yield "is a method with no object. Take it from an instance of its class."
        if self._codes and self._codes[0] in _CONTEXT_MAKERS:
            yield "makes a context manager. Use it with `with`, inside a function."
        if any(hasattr(type(each), "cache_info") and _is_functools(each) for each in self._layers):
            if self._codes and self._codes[-1].co_flags & _LAZY:
                yield "would cache a coroutine or generator, which runs once. Use `cache=True`."
            for each in self.parameters:
                kinds = [get_origin(form) or form for form in forms_of(each.annotation)]
                has_choice = each.default is not each.empty or Union in kinds or UnionType in kinds
                if not has_choice and any(kind in (list, dict, set) for kind in kinds):
                    yield f"has a cache, which cannot hash '{each.name}'. Use `cache=True`."

    def _lacks_its_object(self) -> bool:
        """A caller can supply a `self` that has a type, or that is JSON, as for `str.upper`."""
        first, inner = next(iter(self._signature.parameters.values()), None), self._layers[-1]
        owner = getattr(inner, "__qualname__", "").rpartition(".")[0]
        if not owner or owner.endswith("<locals>") or not first or first.name != "self":
            return False
        is_json = getattr(inner, "__objclass__", None) in _JSON_CLASSES
        return not is_json and first.default is first.annotation is first.empty

    @property
    def docstring(self) -> str:
        """The outermost layer's that has one. A callable object adds that of its `__call__`."""
        for at, layer in enumerate(self._layers):
            if text := _docstring_of(layer):
                inner = self._layers[at + 1] if at + 1 < len(self._layers) else None
                if type(inner) is MethodType and inner.__self__ is layer:
                    return f"{text}\n\n{_docstring_of(inner)}"
                return text
        return ""

    def _typed(self, parameter: Parameter) -> Parameter:
        """Resolve one annotation, so that another that only type checkers import does no harm."""
        if parameter.annotation is Parameter.empty:
            return parameter.replace(annotation=Any)
        try:
            return parameter.replace(annotation=resolved(parameter.annotation, self._layers))
        except Exception as error:
            raise bad_function(
                f"The type of '{parameter.name}' in {self.name} cannot be read: {error}. "
                "Define or import it at the top of the function's file."
            ) from error

    @property
    def needs_deps(self) -> bool:
        """Whether it takes a `Context[T]` whose T rules out None."""
        typed = (self._typed(self._signature.parameters[name]) for name in self._contexts)
        forms = (form for each in typed for form in forms_of(each.annotation))
        return any(
            all(each not in (Any, object, None, NoneType) for each in forms_of(deps))
            for form in forms
            if get_origin(form) is Context
            for deps in get_args(form)
            if not isinstance(deps, TypeVar)
        )

    def returns(self) -> Any:
        result = Parameter("result", Parameter.KEYWORD_ONLY)
        try:
            declared = result.replace(annotation=self._signature.return_annotation)
            return self._typed(declared).annotation
        except CallboardError:
            return Any

    async def call(self, arguments: dict[str, Any], context: Context) -> object:
        """Call it with arguments by name. Those that it does not name go to its `**kwargs`."""
        run = self._with(arguments | dict.fromkeys(self._contexts, context))
        lazy = None if self._is_async else await in_thread(partial(_read, run), context.cancelled)
        result = await lazy.whole(context.cancelled) if lazy else run()
        if not inspect.isawaitable(result):
            return result
        # A plain decorator around an async function hides what it is until it is called.
        while inspect.isawaitable(result):
            result = await result
        return await LazyResult(result).whole(context.cancelled)

    def _with(self, arguments: dict[str, Any]) -> Callable[[], object]:
        positional: list[object] = []
        by_position = self._takes_positions()
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is Parameter.VAR_POSITIONAL:
                positional += arguments.pop(f"*{name}", ())
            elif parameter.kind is Parameter.POSITIONAL_ONLY or (
                parameter.kind is Parameter.POSITIONAL_OR_KEYWORD and by_position
            ):
                positional.append(arguments.pop(name, parameter.default))
        if isinstance(self._layers[-1], type):
            # In a model's signature, a default that a factory makes is only a placeholder.
            usual = {name: p.default for name, p in self._signature.parameters.items()}
            arguments = {k: v for k, v in arguments.items() if v is not usual.get(k, LEFT_OUT)}
        keywords = {name: value for name, value in arguments.items() if value is not LEFT_OUT}
        return partial(self._function, *positional, **keywords)

    def _takes_positions(self) -> bool:
        """Not if the real code behind a generated or wrapped signature takes only `**kwargs`."""
        return not any(
            code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) == inspect.CO_VARKEYWORDS
            and code.co_varnames[: code.co_argcount] in ((), ("self",))
            for code in self._codes
        )


def _read(run: Callable[[], object]) -> LazyResult:
    """Read the result in the function's own thread, to which a database's cursor may be tied."""
    lazy = LazyResult(run())
    lazy.read_blocking()
    return lazy


def _is_functools(layer: object) -> bool:
    return type(layer).__module__ == "functools"


def _is_unpack(annotation: Any) -> bool:
    origin = get_origin(annotation)
    return origin is Unpack or repr(origin) == "typing_extensions.Unpack"


def _keys_of(typed_dict: Any) -> Iterator[Parameter]:
    for name, hint in get_type_hints(typed_dict, include_extras=True).items():
        is_required = name in typed_dict.__required_keys__
        if get_origin(hint) in (Required, NotRequired):
            is_required, hint = get_origin(hint) is Required, get_args(hint)[0]
        default = Parameter.empty if is_required else LEFT_OUT
        yield Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=hint)


def _docstring_of(layer: Any) -> str:
    if isinstance(layer, partial | partialmethod):
        return inspect.cleandoc(vars(layer).get("__doc__") or "")
    if type(layer).__module__ == "unittest.mock":
        return ""
    if isinstance(layer, type):  # What a class inherits describes its base, such as BaseModel.
        init = vars(layer).get("__init__")
        parts = (layer.__doc__, init.__doc__ if type(init) is FunctionType else None)
        return "\n\n".join(map(inspect.cleandoc, filter(None, parts)))
    text = inspect.getdoc(layer) or ""
    return "" if text == type.__call__.__doc__ else text


def bad_function(message: str) -> CallboardError:
    return CallboardError("bad_function", message)
