"""Variants of a pydantic schema, so that users' validators are applied to a value only once.

A value travels between steps and processes as JSON, and validating that JSON again would apply a
validator that converts, such as from euros to cents, a second time. So a value that has passed its
class's validators gets a *mark*: the digest of its JSON, mapped to the class's name. Marks
travel with the task. JSON that has one is rebuilt by the schema without the users' validators.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

import msgspec
from pydantic_core import SchemaValidator, ValidationError, core_schema

from callboard.contracts.base import Json
from callboard.contracts.values import digest

Node: TypeAlias = dict[str, Any]
_WRAPPERS = ("function-before", "function-after", "function-wrap")
_CONTAINERS = ("fields", "choices", "definitions", "steps")
_EMPTY_FACTORIES = (None, list, dict, set, tuple, frozenset)


def name_of(kind: type) -> str:
    """Without the module, whose name depends on how each process imported the file."""
    return kind.__qualname__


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


def decimal_fields(schema: Any) -> Iterator[str]:
    """The names under which the schema's Decimals, and its lists of them, appear in JSON."""
    for node in nodes(schema):
        for name, field in _fields(node):
            if is_decimal(field):
                yield field.get("serialization_alias", name)


def is_decimal(schema: Any) -> bool:
    kinds = {node["type"] for node in nodes(schema)}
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
                written = dict.fromkeys([field.get("serialization_alias", name), name])
                field["validation_alias"] = paths + [[key] for key in written if key not in taken]
        return node

    return _rewritten(schema, widen)


def without_validators(schema: Any) -> Any:
    def strip(node: Node) -> Node:
        if node["type"] == "dataclass":
            return node | {"post_init": False}
        if not _is_users(node):
            return node
        inner = node["schema"] if node["type"] in _WRAPPERS else core_schema.any_schema()
        return {**inner, **({"ref": node["ref"]} if "ref" in node else {})}

    return _rewritten(schema, strip)


def honouring_marks(schema: Any) -> Any:
    """Skips the validators of each object that has a mark in the validation's context."""
    definitions = without_validators(schema.get("definitions", []))

    def wrap(node: Node) -> Node:
        inner = node
        while inner["type"] in _WRAPPERS:
            inner = inner["schema"]
        if "ref" not in node or inner["type"] not in ("model", "dataclass"):
            return node
        own = {key: value for key, value in node.items() if key != "ref"}
        bare = validator_of(core_schema.definitions_schema(without_validators(own), definitions))
        rebuild = partial(_rebuild, name_of(inner["cls"]), bare)
        return dict(core_schema.with_info_wrap_validator_function(rebuild, own, ref=node["ref"]))

    return _rewritten(schema, wrap)


def _rebuild(
    name: str, bare: SchemaValidator, value: Json, validate: Callable[[Json], Any], info: Any
) -> Any:
    marks: Mapping[str, str] = info.context
    try:
        if marks.get(digest(value)) == name:
            return bare.validate_json(msgspec.json.encode(value))
    except (TypeError, ValidationError):
        pass  # An outer validator has made it something other than JSON, or the class has changed.
    return validate(value)


def validator_of(schema: Any) -> SchemaValidator:
    # Otherwise each model would bring its own validator, and ignore the changes to the schema.
    return SchemaValidator(schema, _use_prebuilt=False)


def _is_users(node: Node) -> bool:
    function = node.get("function")
    function = function["function"] if isinstance(function, dict) else function
    function = function.func if isinstance(function, partial) else function
    module = getattr(function, "__module__", None) or ""
    return function is not None and module.partition(".")[0] not in ("pydantic", "pydantic_core")


def _fields(node: Node) -> list[tuple[str, Node]]:
    if node["type"] == "dataclass-args":
        return [(field["name"], field) for field in node["fields"]]
    return list(node["fields"].items()) if node["type"] in ("model-fields", "typed-dict") else []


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
