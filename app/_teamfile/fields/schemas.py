"""Reads the form of a value from its Python type or its JSON Schema."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from pydantic import TypeAdapter

from callboard._teamfile.fields.forms import ANYTHING, NO_PARTS, Form, List, Object, Part, either
from callboard.actors.tools.base import Shape
from callboard.actors.tools.python import declared_types
from callboard.actors.tools.type_shape import TypeShape

_JSON_SCALARS = ("string", "number", "integer", "boolean", "null")
_ADD_FIELDS = {"patternProperties", "unevaluatedProperties", "dependentSchemas", "if", "$id"}
_CORE_SCALARS = ("none", "str", "int", "float", "bool", "decimal", "literal", "date", "datetime")
_CORE_WRAPPERS = ("default", "nullable", "function-before", "function-after", "function-wrap")


def form_of_shape(shape: Shape) -> Form:
    """Return the form of a value that has been validated and written out."""
    if isinstance(shape, TypeShape):
        return _of_type(shape.annotation, validated=True)
    return form_of_schema(shape.schema)


def form_of_input(shape: Shape) -> Form:
    """Return the form of a value as it is given, when a type may take a field by several names."""
    by_name = _of_type(shape.annotation, validated=False) if isinstance(shape, TypeShape) else ()
    return either([form_of_schema(shape.schema), by_name])


def form_of_result(function: Callable[..., Any]) -> Form:
    return _of_type(dict(declared_types(function)).get("", Any), validated=False)


def form_of_schema(root: Mapping[str, Any]) -> Form:
    def read(schema: Any, followed: tuple[str, ...] = ()) -> Form:
        if not isinstance(schema, dict) or schema.keys() & _ADD_FIELDS:
            return ANYTHING
        choices = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]
        forms = [read(each, followed) for each in choices]
        if ref := schema.get("$ref"):
            forms.append(NO_PARTS if ref in followed else read(_at(root, ref), (*followed, ref)))
        kinds = schema.get("type", [])
        kinds = [kinds] if isinstance(kinds, str) else kinds
        others = schema.get("additionalProperties")
        if "properties" in schema or ("object" in kinds and not forms):
            named = dict.fromkeys(schema.get("required", ())) | schema.get("properties", {})
            fields = {name: _later(read, each) for name, each in named.items()}
            rest = None if others is None or others is False else _later(read, others)
            forms.append((Object(fields, others is False, rest),))
        if "array" in kinds:
            item = None if "prefixItems" in schema else schema.get("items")
            forms.append((List(_later(read, item)),))
        return either(forms) if forms or set(kinds).intersection(_JSON_SCALARS) else ANYTHING

    return read(root)


def _at(root: Any, ref: str) -> Any:
    start, *keys = ref.split("/")
    for key in keys:
        root = root.get(key) if isinstance(root, dict) else None
    return root if start == "#" else None


def _later(read: Callable[[Any], Form], schema: Any) -> Part:
    return cache(partial(read, schema))


def _of_type(annotation: Any, *, validated: bool) -> Form:
    try:
        core = TypeAdapter(annotation).core_schema
        core["type"]  # A type whose names cannot be resolved raises only when it is read.
    except Exception:
        return ANYTHING  # A function may declare any type, even one that pydantic does not know.
    return _CoreReader(validated).read(core)


@dataclass
class _CoreReader:
    """Reads pydantic's core schema. A type's JSON Schema may hide fields, or be written by hand."""

    validated: bool
    """If False the type is only a promise: the value may be of a subclass, or a plain dict."""
    definitions: dict[str, Any] = field(default_factory=dict)

    def read(self, core: Any, followed: tuple[str, ...] = ()) -> Form:
        if core is None or "serialization" in core:
            return ANYTHING
        match core["type"]:
            case "definitions":
                self.definitions |= {each["ref"]: each for each in core["definitions"]}
                return self.read(core["schema"])
            case "definition-ref" if (ref := core["schema_ref"]) not in followed:
                return self.read(self.definitions.get(ref), (*followed, ref))
            case "union" | "tagged-union":
                given = core["choices"]
                listed = given.values() if isinstance(given, dict) else given
                choices = (each[0] if isinstance(each, tuple) else each for each in listed)
                return either(self.read(each, followed) for each in choices)
            case "list" | "set" | "frozenset" | "generator":
                return (List(_later(self.read, core.get("items_schema"))),)
            case "tuple":
                return (List(lambda: either(map(self.read, core["items_schema"]))),)
            case "dict":
                return (Object({}, others=_later(self.read, core.get("values_schema"))),)
            case "model" if core.get("root_model"):
                return self.read(core["schema"], followed)
            case "model" | "dataclass" | "typed-dict":
                return self._object(core)
            case kind if kind in _CORE_WRAPPERS:
                return self.read(core["schema"], followed)
        return NO_PARTS if core["type"] in _CORE_SCALARS else ANYTHING

    def _object(self, core: Any) -> Form:
        body = core
        while "fields" not in body or body["type"] == "dataclass":
            if (body := body.get("schema")) is None or "serialization" in body:
                return ANYTHING
        given, config = body["fields"], core.get("config", {})
        declared = given.items() if isinstance(given, dict) else ((f["name"], f) for f in given)
        fields: dict[str, Part] = {}
        for name, each in declared:
            part = fields[each.get("serialization_alias", name)] = _later(self.read, each["schema"])
            if not self.validated and (core["type"] != "model" or config.get("validate_by_name")):
                fields[name] = part
        for each in body.get("computed_fields", ()):
            fields[each.get("alias", each["property_name"])] = _later(self.read, None)
        extra = body.get("extra_behavior") or config.get("extra_fields_behavior")
        complete = self.validated or "cls" not in core or not core["cls"].__subclasses__()
        return (Object(fields, complete, _later(self.read, None) if extra == "allow" else None),)
