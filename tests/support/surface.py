"""The public surface, collected from the code: each item's name, and what is promised of it."""

import ast
import asyncio
import dataclasses
import inspect
import re
import tempfile
import textwrap
import typing
from collections.abc import Iterator
from contextlib import chdir
from typing import Literal, NamedTuple

import msgspec

import callboard
import callboard.steps
import callboard.testing
from callboard import _events
from callboard._cli import entry
from callboard._evals.cases import CaseSpec, _FileSpec
from callboard._gateway.app import create_app
from callboard.actors.tools.toolbox import BUILTINS
from callboard.contracts.team import TeamSpec
from callboard.observability import metrics
from support.error_codes import error_codes, source_trees

MODULES = (callboard, callboard.steps, callboard.testing)
REQUIRED, OPTIONAL = "required", "optional"
_Parameter = inspect.Parameter


class Item(NamedTuple):
    name: str
    traits: tuple[str, ...] = ()
    of: str = ""
    """For something that a user gives: the item that it is given to."""


def surface() -> list[Item]:
    items = [
        *_python(),
        *_keys("team", TeamSpec.model_json_schema()),
        *(Item(f"builtin {name}") for name in BUILTINS),
        *_keys("eval file", msgspec.json.schema(_FileSpec)),
        *_keys("eval case", msgspec.json.schema(CaseSpec)),
        *_commands(root := entry._app([]), "cli", root.default_parameter),
        *(Item(f"env {name}") for name in _variables()),
        *_http(),
        *_event_types(),
        *_metrics(),
        *(Item(f"error {code}") for code in error_codes()),
    ]
    return sorted({item.name: item for item in items}.values())


def _given(name: str, of: str, required: bool, *traits: str) -> Item:
    return Item(name, (REQUIRED if required else OPTIONAL, *traits), of)


def _python() -> Iterator[Item]:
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
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, each in enumerate(parameters, 1):
        required = each.default is each.empty
        if each.name.startswith("_"):
            continue
        if typing.get_origin(each.annotation) is typing.Unpack:
            (keys,) = typing.get_args(each.annotation)
            for key in keys.__annotations__:
                yield _given(f"{path}({key})", path, key in keys.__required_keys__, "by name")
        elif each.kind in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD):
            yield Item(f"{path}({'*' if each.kind == _Parameter.VAR_POSITIONAL else '**'})")
        elif each.kind == _Parameter.POSITIONAL_ONLY:
            yield _given(f"{path}({each.name})", path, required, f"position {place}")
        else:
            position = [f"position {place}"] * (each.kind != _Parameter.KEYWORD_ONLY)
            yield _given(f"{path}({each.name})", path, required, "by name", *position)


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
    for name in (name for name in names if not name.startswith("_")):
        if inspect.isroutine(member := getattr(kind, name, None)):
            yield from _function(f"{path}.{name}", member)
        else:
            yield Item(f"{path}.{name}")
    for field in msgspec.structs.fields(kind) if issubclass(kind, msgspec.Struct) else ():
        yield from _within(f"{path}.{field.name}", field.type)


def _attributes(kind: type) -> Iterator[str]:
    if dataclasses.is_dataclass(kind):
        yield from (field.name for field in dataclasses.fields(kind))
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def _within(path: str, annotation) -> Iterator[Item]:
    """What a field leads to: the values that it can have, or a type that has no public name."""
    if typing.get_origin(annotation) is Literal:
        yield from (Item(f"{path} = {value}") for value in typing.get_args(annotation))
    elif inspect.isclass(annotation) and _is_private(annotation):
        yield from _members(path, annotation)
    else:
        for inner in typing.get_args(annotation):
            yield from _within(path, inner)


def _keys(name: str, schema: dict) -> Iterator[Item]:
    yield Item(name)
    yield from _fields(name, schema, schema["$defs"], given=True, joint=" ")


def _fields(path, schema, types, *, given, joint=".", above=frozenset()) -> Iterator[Item]:
    """A type that holds itself, as a step does, is listed where it first occurs."""
    below = {"types": types, "given": given, "above": above}
    if reference := schema.get("$ref"):
        if reference not in above:
            below["above"] |= {reference}
            yield from _fields(path, types[reference.rpartition("/")[2]], joint=joint, **below)
        return
    kinds = {each["$ref"] for each in schema.get("oneOf", ())} - above
    for reference in kinds:
        kind = types[reference.rpartition("/")[2]]
        yield Item(inner := f"{path}<{kind['required'][0]}>")
        yield from _fields(inner, kind, **below | {"above": above | kinds})
    for each in schema.get("anyOf", ()):
        yield from _fields(path, each, joint=joint, **below)
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield Item(f"{path} = {value}")
    for key, each in schema.get("properties", {}).items():
        inner, required = f"{path}{joint}{key}", key in schema.get("required", ())
        yield _given(inner, path.rstrip(".*[]"), required) if given else Item(inner)
        yield from _fields(inner, each, **below)
    for each in [schema.get("additionalProperties"), *schema.get("patternProperties", {}).values()]:
        if isinstance(each, dict):
            yield from _fields(f"{path}.*", each, **below)
    if isinstance(schema.get("items"), dict):
        yield from _fields(f"{path}[]", schema["items"], **below)


def _commands(app, path: str, defaults) -> Iterator[Item]:
    yield Item(path)
    if app.default_command and not app.default_command.__module__.startswith("cyclopts"):
        for argument in app.assemble_argument_collection(default_parameter=defaults):
            if not argument.children:
                yield from _argument(argument, path)
    for name in app:
        if name.startswith("-"):
            yield from [Item(f"{path} {name}")] * (path == "cli")
        else:
            yield from _commands(app[name], f"{path} {name}", defaults)


def _argument(argument, command: str) -> Iterator[Item]:
    names = [(name, ()) for name in argument.names if name.startswith("-")]
    if argument.index is not None:
        names.append((argument.field_info.name.upper(), (f"position {argument.index + 1}",)))
    for name, position in names:
        yield _given(f"{command} {name}", command, argument.required, *position)
        yield from _within(f"{command} {name}", argument.hint)


def _variables() -> set[str]:
    """Any text in the source that is wholly the name of one."""
    return {
        node.value
        for tree in source_trees().values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and re.fullmatch(r"(CALLBOARD|OTEL|OPENAI)(_[A-Z0-9]+)+|[A-Z]+_API_KEY", node.value)
    }


async def _openapi() -> dict:
    team = callboard.Team("surface", agents=[callboard.Agent("same", python=lambda input: input)])
    async with team.connect("store.db") as client:
        return create_app(team, client).openapi()


def _http() -> Iterator[Item]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        document = asyncio.run(_openapi())
    for url, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"http {method.upper()} {url}"
            yield from _operation(route, operation, document["components"]["schemas"])


def _operation(route: str, operation: dict, types: dict) -> Iterator[Item]:
    yield Item(route)
    for each in operation.get("parameters", ()):
        yield _given(name := f"{route} {each['in']}.{each['name']}", route, each["required"])
        yield from _fields(name, each["schema"], types, given=True)
    bodies = {"body": operation.get("requestBody"), **operation["responses"]}
    for name, body in bodies.items():
        if body and name != "default":
            yield Item(f"{route} {name}")
            yield from (Item(f"{route} {name} header.{h}") for h in body.get("headers", ()))
        for content in (body or {}).get("content", {}).values():
            path = "http error" if name == "default" else f"{route} {name}"
            yield from _answer(path, content["schema"], types, given=name == "body")


def _answer(path: str, schema: dict, types: dict, *, given: bool) -> Iterator[Item]:
    """Many routes answer with one type, whose fields are listed once, under its name."""
    reference = schema.get("items", schema).get("$ref")
    if given or not reference or path == "http error":
        yield from _fields(path, schema, types, given=given)
        return
    name = reference.rpartition("/")[2]
    yield Item(path, (f"a list of {name}" if "items" in schema else name,))
    yield from _fields(f"http {name}", {"$ref": reference}, types, given=False)


def _event_types() -> Iterator[Item]:
    shown = list(_events._SHOWN.values())
    for node in ast.walk(source_trees()[_events.__name__]):
        match node:
            case ast.Yield(value=ast.Tuple(elts=[ast.Constant(value=name), ast.Dict(keys=keys)])):
                shown.append((name, [key.value for key in keys]))
    for name, fields in shown:
        yield Item(f"event {name}")
        yield from (Item(f"event {name} data.{field}") for field in fields)


def _metrics() -> Iterator[Item]:
    for metric in vars(metrics).values():
        if isinstance(metric, metrics.Metric):
            yield Item(f"metric {metric.name}", (metric.kind,))
            yield from (Item(f"metric {metric.name}{{{label}}}") for label in metric.labels)
