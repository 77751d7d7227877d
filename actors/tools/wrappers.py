"""Looks through whatever wraps a user's callable, for its name, signature and `@tool` settings.

A callable is a stack of *layers*, from the outermost wrapper down to the code that does the work.
A layer either declares what it wraps, as a partial, a method or `functools.wraps` does, or is a
wrapper that takes `*args` and `**kwargs` and holds just one function. Any other wrapper has a
signature of its own, so of what it *holds* only `approval` and `untrusted` carry over.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial, partialmethod, singledispatchmethod
from inspect import Parameter, Signature, isclass
from itertools import islice
from types import CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from callboard.actors.tools.forwarding import may_forward, may_supply, supplied_by, takes_anything
from callboard.contracts.team import ToolSpec

TOOL_MARK = "__callboard_tool__"
"""The attribute in which `@tool` stores a ToolSpec on a function."""
MAX_LAYERS = 64
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def layers_of(function: Any) -> list[Any]:
    layers = [function]
    while len(layers) < MAX_LAYERS and (inner := _wrapped_by(layers[-1])) is not None:
        layers.append(inner)
    return layers


def _wrapped_by(layer: Any) -> Any:
    # A mock passes `isinstance` for its spec, so these look at its real type.
    kind = type(layer)
    if issubclass(kind, partial | partialmethod | singledispatchmethod):
        return layer.func
    if kind is MethodType:
        return layer.__func__
    if issubclass(kind, type):
        return None
    if method := _partialmethod_of(layer):
        return method
    if callable(declared := getattr(layer, "__wrapped__", None)):
        return _with_supplied(layer, declared)
    body = layer if kind is FunctionType else inspect.getattr_static(kind, "__call__", None)
    if isinstance(body, staticmethod | classmethod):
        return layer.__call__
    if type(body) is not FunctionType:
        return None
    if takes_anything(body.__code__) and not hasattr(layer, "__signature__"):
        held = [(name, each) for name, each in _held_by(layer) if callable(each)]
        held = [(name, each) for name, each in held if each is not layer and not isclass(each)]
        if len(held) == 1 and _is_wrapped(body, *held[0]):
            bound = _with_supplied(layer, inner := held[0][1])
            with suppress(ValueError, TypeError):
                names = signature_of(inner).parameters
                if bound is not inner or not may_supply(body.__code__, names):
                    return bound
    return None if body is layer else MethodType(body, layer)


def _is_wrapped(body: FunctionType, name: str, inner: Any) -> bool:
    return name != getattr(inner, "__name__", None) and may_forward(body.__code__, name)


def _with_supplied(wrapper: Any, inner: Any) -> Any:
    """A partial, which is never called, stands for the arguments that the wrapper supplies."""
    cells = cells_of(wrapper) if type(wrapper) is FunctionType else ()
    if name := next((name for name, each in cells if each is inner), None):
        positions, keywords = supplied_by(wrapper.__code__, name)
        if positions or keywords:
            return partial(inner, *[None] * positions, **dict.fromkeys(keywords))
    return inner


def _partialmethod_of(layer: Any) -> Any:
    return getattr(layer, "__partialmethod__", getattr(layer, "__dict__", {}).get("_partialmethod"))


def _attribute(value: object, name: str) -> Any:
    """Read an attribute without running the code of a proxy or a mock."""
    owner = value.__func__ if type(value) is MethodType else value
    return inspect.getattr_static(owner, name, None)


def cells_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents


def _held_by(layer: Any) -> list[tuple[str, Any]]:
    """The values that a layer was given when it was made, by the names that it has for them."""
    if type(layer) is FunctionType:
        defaults = [*(layer.__defaults__ or ()), *(layer.__kwdefaults__ or {}).values()]
        return [*cells_of(layer), *(("", each) for each in defaults)]
    if issubclass(type(layer), partial):
        return [("", each) for each in (*layer.args, *layer.keywords.values())]
    if type(layer) is MethodType:  # Of its object's attributes, only those that it names.
        names = layer.__func__.__code__.co_names if type(layer.__func__) is FunctionType else ()
        return [(f"self.{name}", each) for name, each in _state_of(layer.__self__) if name in names]
    return [(f"self.{name}", each) for name, each in _state_of(layer)]


def _state_of(value: Any) -> Iterator[tuple[str, Any]]:
    if issubclass(type(value), type):
        return
    yield from getattr(value, "__dict__", {}).items()
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            with suppress(AttributeError):  # The slot has no value yet.
                if type(slot) is MemberDescriptorType:
                    yield name, slot.__get__(value)


def _globals_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        yield from (
            (n, function.__globals__[n]) for n in code.co_names if n in function.__globals__
        )


def _used_by(layer: Any) -> Iterator[tuple[Any, bool]]:
    """Yield each callable that the layer refers to, and whether the layer only wraps it.

    A `def` that calls a function by its own name is code of its own, and no wrapper.
    """
    is_function = type(layer) is FunctionType
    is_lambda = is_function and layer.__code__.co_name == "<lambda>"
    for name, each in _held_by(layer):
        if callable(each):
            own_name = each.__name__ if type(each) is FunctionType else None
            yield each, is_lambda or name != own_name
        elif type(each) in (list, tuple, dict):  # As for a pipeline, or a table of handlers.
            parts = islice(each.values() if type(each) is dict else each, MAX_LAYERS)
            yield from ((part, True) for part in parts if callable(part))
    for _, each in _globals_of(layer) if is_function else ():
        if callable(each):
            yield each, is_lambda
    if is_lambda:  # As in `lambda order: shop.refund(order)`.
        for _, owner in (*cells_of(layer), *_globals_of(layer)):
            members = (_attribute(owner, name) for name in layer.__code__.co_names)
            yield from ((each, True) for each in members if type(each) is FunctionType)


def mark_of(layer: Any) -> ToolSpec | None:
    mark = _attribute(layer, TOOL_MARK)
    return mark if isinstance(mark, ToolSpec) else None


def settings_of(function: Any) -> ToolSpec:
    """Return what `@tool` has set on any layer. An outer setting overrides an inner one."""
    settings: dict[str, Any] = {}
    for mark in filter(None, map(mark_of, reversed(layers_of(function)))):
        settings |= {key: getattr(mark, key) for key in mark.model_fields_set}
    for mark in filter(None, map(mark_of, marked_within(function))):
        if mark.approval:
            # Its `when` was written for the inner function's arguments, so every call is asked.
            settings.setdefault("approval", mark.approval.model_copy(update={"when": None}))
        if mark.untrusted:
            settings.setdefault("untrusted", True)
    return ToolSpec().model_copy(update=settings)


def marked_within(function: Any) -> Iterator[Any]:
    """Yield each layer that has a mark: the function's own, and then those of what it holds."""
    pending, seen = [function], {id(function)}
    for each in islice(pending, MAX_LAYERS):
        layers = layers_of(each)
        yield from filter(mark_of, layers)
        for inner, is_wrapped in (used for layer in layers for used in _used_by(layer)):
            if is_wrapped and id(inner) not in seen:
                seen.add(id(inner))
                pending.append(inner)


def marked_neighbours(function: Any) -> list[Any]:
    """Return the functions with a mark that this one's own code calls by their names."""
    used = (each for layer in layers_of(function) for each in _used_by(layer))
    return [each for each, is_wrapped in used if not is_wrapped and mark_of(each)]


def name_of(function: Any) -> str:
    layers = layers_of(function)
    for layer, inner in zip(layers, [*layers[1:], None], strict=True):
        name = getattr(layer, "__name__", None)
        if type(inner) is MethodType and inner.__self__ is layer:
            return name if isinstance(name, str) else type(layer).__name__
        if isinstance(name, str) and name != "__call__" and not _has_wrappers_name(layer, inner):
            return name
    return type(next(each for each in layers if not isinstance(each, partial))).__name__


def _has_wrappers_name(layer: Any, inner: Any) -> bool:
    if type(layer) is MethodType:
        return True
    made_as = layer.__code__.co_name if type(layer) is FunctionType else None
    is_inner_def = made_as == layer.__name__ and "<locals>" in getattr(layer, "__qualname__", "")
    return inner is not None and is_inner_def


def signature_of(function: Any) -> Signature:
    """Like `inspect.signature`, which overlooks some layers. Raises ValueError or TypeError."""
    layers = layers_of(function)
    signature = read_signature(layers.pop())
    for layer in reversed(layers):
        signature = _through(layer, signature)
    return signature


def read_signature(function: Any, *, follow_wrapped: bool = True) -> Signature:
    """Call `inspect.signature`. If an annotation names what is undefined, all are given as text."""
    read = partial(inspect.signature, function, follow_wrapped=follow_wrapped)
    if sys.version_info >= (3, 14):  # Here, reading a signature evaluates its annotations.
        from annotationlib import Format

        try:
            return read()
        except NameError:
            return read(annotation_format=Format.STRING)
    return read()


def _through(layer: Any, inner: Signature) -> Signature:
    if type(layer) is MethodType:
        return _bound(inner, None)
    if isinstance(declared := getattr(layer, "__signature__", None), Signature):
        return declared
    if isinstance(layer, partial):
        return _bound(inner, *layer.args, **layer.keywords)
    if isinstance(layer, partialmethod):
        rest = _bound(inner, None, *layer.args, **layer.keywords)
        this = Parameter("self", Parameter.POSITIONAL_ONLY)
        return rest.replace(parameters=[this, *rest.parameters.values()])
    if type(getattr(getattr(layer, "register", None), "__self__", None)) is singledispatchmethod:
        return _bound(inner, None) if next(iter(inner.parameters), "") in ("self", "cls") else inner
    if type(layer) is FunctionType and not _partialmethod_of(layer):
        own = read_signature(layer, follow_wrapped=False)
        # `functools.wraps` also gives the inner signature to a wrapper that supplies an argument.
        if not any(p.kind in VARIADIC for p in own.parameters.values()):
            needed = sum(p.default is p.empty for p in own.parameters.values())
            if not needed <= len(inner.parameters) <= len(own.parameters):
                return own
    return inner


def _bound(signature: Signature, /, *args: object, **keywords: object) -> Signature:
    def stub() -> None: ...

    stub.__signature__ = signature  # type: ignore[attr-defined]
    return inspect.signature(partial(stub, *args, **keywords))
