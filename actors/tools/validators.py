"""Variants of a pydantic core schema, which leave out users' validators or honour marks.

`contracts.validated` explains the marks. They have three kinds of tag:

- `passed_tag`: we ran the class's validators on this object. They do not run again.
- `built_tag`: users' code built it, and may have changed it since. The validators must accept it.
- `field_tag`: a person edited the object around this field, and left the field as it was.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

from pydantic_core import SchemaValidator, core_schema, to_json

from callboard.contracts.base import Json
from callboard.contracts.files import File, Files
from callboard.contracts.validated import has_mark
from callboard.contracts.values import digest

Node: TypeAlias = dict[str, Any]
Reader: TypeAlias = Callable[[Any], Any]
_WRAPPERS = ("function-before", "function-after", "function-wrap")
_CONTAINERS = ("fields", "choices", "definitions", "steps")
_EMPTY_FACTORIES = (None, list, dict, set, tuple, frozenset)
_BOUNDS = ("le", "lt", "ge", "gt", "multiple_of", "min_length", "max_length", "pattern")


def passed_tag(kind: type) -> str:
    module = kind.__module__
    if module.startswith(("__main__", "_team_")):  # Another process may import it by its name.
        module = Path(getattr(sys.modules.get(module), "__file__", None) or module).stem
    return digest(module, kind.__qualname__)[:12]


def built_tag(kind: type) -> str:
    return f"{passed_tag(kind)}?"


def field_tag(name: str) -> str:
    return f".{name}"


def nodes(schema: Any) -> list[Node]:
    found: list[Node] = []

    def note(node: Node) -> Node:
        found.append(node)
        return node

    _rewritten(schema, note)
    return found


def runs_users_code(schema: Any) -> bool:
    return any(
        _is_users(node)
        or _is_users(node.get("serialization", {}))
        or node.get("default_factory") not in _EMPTY_FACTORIES
        or callable(node.get("discriminator"))
        or any(map(node.get, ("post_init", "custom_init", "missing")))
        for node in nodes(schema)
    )


def writes_its_own_way(schema: Any) -> bool:
    return any(
        node.get("serialization_exclude") or _is_users(node.get("serialization", {}))
        for node in nodes(schema)
    )


def decimal_fields(schema: Any) -> list[tuple[list[str], str]]:
    """Return each field of Decimals by its name in JSON, with the names of its class's fields."""
    found = []
    for node in nodes(schema):
        fields = {_written_name(name, field): field for name, field in _fields(node)}
        kept = [name for name, field in fields.items() if not field.get("serialization_exclude")]
        found += [(kept, name) for name, field in fields.items() if is_decimal(field)]
    return found


def is_decimal(schema: Any) -> bool:
    """Whether it is a Decimal, or a list or dict of them."""
    without_keys = _rewritten(schema, lambda node: node | {"keys_schema": None})
    kinds = {node["type"] for node in nodes(without_keys)}
    return "decimal" in kinds and not kinds & {"str", "model", "dataclass", "typed-dict"}


def reading_own_output(schema: Any) -> Any:
    """Also takes each aliased field under the names that it can be written out with."""

    def widen(node: Node) -> Node:
        for name, field in _fields(node):
            if field.keys() & {"validation_alias", "serialization_alias"}:
                alias = field.get("validation_alias", name)
                path = [alias] if isinstance(alias, str) else alias
                paths = path if isinstance(path[0], list) else [path]
                taken = {_first_key(other, key) for key, other in _fields(node)}
                written = dict.fromkeys([_written_name(name, field), name])
                field["validation_alias"] = paths + [[key] for key in written if key not in taken]
        return node

    return _rewritten(schema, widen)


def without_validators(schema: Any) -> Any:
    """Also drops bounds, which apply to a value before a validator has converted it."""

    def strip(node: Node) -> Node:
        if node["type"] in ("model", "dataclass"):
            # Pydantic sets private attributes to their defaults in `post_init`.
            needed = getattr(node["cls"], "__private_attributes__", None)
            return _without(node, "custom_init", *(() if needed else ("post_init",)))
        if not _is_users(node):
            return _without(node, *_BOUNDS)
        holder = node if node["type"] in _WRAPPERS else node.get("serialization", {})
        inner = holder.get("schema", core_schema.any_schema())
        return {**inner, **({"ref": node["ref"]} if "ref" in node else {})}

    return _rewritten(schema, strip)


def honouring_marks(schema: Any, marks: Mapping[str, str]) -> Any:
    """Skips the validators of each marked object or field. The rest of the schema is unchanged."""
    tags = set(marks.values())

    def reader(part: Node, *, bare: bool) -> Reader:
        # Built on first use, since the definitions that it needs are still being rewritten.
        @cache
        def validator() -> SchemaValidator:
            definitions = (schema if bare else honouring).get("definitions", [])
            whole = core_schema.definitions_schema(part, definitions)
            return validator_of(without_validators(whole) if bare else whole)

        return lambda value: validator().validate_json(_json(value))

    def wrap(node: Node) -> Node:
        for name, field in _fields(node):
            if (tag := field_tag(_written_name(name, field))) in tags:
                holder = field["schema"] if field["schema"]["type"] == "default" else field
                read = partial(_read_field, tag, marks, reader(holder["schema"], bare=True))
                holder["schema"] = _wrapped(read, holder["schema"])
        inner = node
        while inner["type"] in _WRAPPERS:
            inner = inner["schema"]
        kind = inner["cls"] if "ref" in node and inner["type"] in ("model", "dataclass") else None
        if not kind or not tags & {passed_tag(kind), built_tag(kind)}:
            return node
        own = _without(node, "ref")
        read = partial(_read_object, kind, marks, reader(own, bare=True), reader(own, bare=False))
        return _wrapped(read, own) | {"ref": node["ref"]}

    honouring = _rewritten(schema, wrap)
    return honouring


def _read_field(tag: str, marks: Mapping[str, str], bare: Reader, value: Json, own: Reader) -> Any:
    with suppress(TypeError):  # An outer validator has made it something other than JSON.
        if has_mark(value, tag, marks):
            return bare(value)
    return own(value)


def _read_object(
    kind: type, marks: Mapping[str, str], bare: Reader, full: Reader, value: Json, own: Reader
) -> Any:
    try:
        passed, built = (has_mark(value, tag(kind), marks) for tag in (passed_tag, built_tag))
    except TypeError:  # An outer validator has made it something other than JSON.
        return own(value)
    if passed:
        with suppress(ValueError):  # The class has changed since.
            return bare(value)
    # `full` reads JSON text, as `own` does not, so that a strict model takes a date as text.
    return confirmed(value, full, partial(bare, value)) if built else full(value)


def confirmed(built: object, validate: Reader, as_it_is: Callable[[], Any]) -> Any:
    """Validate an object that users' code built, which may or may not have been validated then.

    Raises if the validators refuse it. What they make of it is kept only if applying them again
    changes nothing, as with lower-casing. Otherwise they convert, and did so when it was built.
    """
    once = validate(built)
    with suppress(ValueError):
        if _json(once) == _json(built) or _json(validate(once)) == _json(once):
            return once
    return as_it_is()


def _json(value: object) -> bytes:
    return to_json(value, by_alias=True, round_trip=True, context=Files())


def _wrapped(read: Callable[[Json, Reader], Any], schema: Node) -> Node:
    return dict(core_schema.no_info_wrap_validator_function(read, schema))


def _without(node: Node, *keys: str) -> Node:
    return {key: value for key, value in node.items() if key not in keys}


def validator_of(schema: Any) -> SchemaValidator:
    # Otherwise each model would bring its own validator, and ignore the changes to the schema.
    return SchemaValidator(schema, _use_prebuilt=False)


def _is_users(node: Node) -> bool:
    function = node.get("function")
    function = function["function"] if isinstance(function, dict) else function
    function = function.func if isinstance(function, partial) else function
    module = getattr(function, "__module__", None) or ""
    is_ours = module.partition(".")[0] in ("pydantic", "pydantic_core") or module == File.__module__
    return function is not None and not is_ours


def _fields(node: Node) -> list[tuple[str, Node]]:
    if node["type"] == "dataclass-args":
        return [(field["name"], field) for field in node["fields"]]
    return list(node["fields"].items()) if node["type"] in ("model-fields", "typed-dict") else []


def _written_name(name: str, field: Node) -> str:
    return str(field.get("serialization_alias", name))


def _first_key(field: Node, name: str) -> object:
    alias = field.get("validation_alias", name)
    while isinstance(alias, list):
        alias = alias[0]
    return alias


def _rewritten(part: Any, change: Callable[[Node], Node]) -> Any:
    """Copy a schema from the leaves up, passing each node through `change`."""
    if type(part) in (list, tuple):
        return type(part)(_rewritten(each, change) for each in part)
    if not isinstance(part, dict):
        return part
    is_node = isinstance(part.get("type"), str)
    copy = {
        key: _rewritten(value, change) if not is_node or _holds_schemas(key) else value
        for key, value in part.items()
    }
    return change(copy) if is_node else copy


def _holds_schemas(key: str) -> bool:
    return key in _CONTAINERS or key.endswith("schema")
