"""The keys of team files and eval files, and the walk through a JSON Schema that finds them."""

import json
from collections.abc import Iterator

import msgspec

from callboard._evals import cases
from callboard.contracts.team import TeamSpec
from support.surface.items import Item, default_trait, given_item


def file_keys() -> Iterator[Item]:
    yield from _keys("team", TeamSpec.model_json_schema())
    yield from _keys("eval file", msgspec.json.schema(cases._FileSpec))
    yield from _keys("eval case", msgspec.json.schema(cases.CaseSpec))


def _keys(name: str, schema: dict) -> Iterator[Item]:
    yield Item(name)
    yield from schema_fields(name, schema, schema["$defs"], given=True, joint=" ")


def schema_fields(path, schema, types, *, given, joint=".", above=frozenset()) -> Iterator[Item]:
    """A type that holds itself, as a step does, is listed where it first occurs."""
    below = {"types": types, "given": given, "above": above}
    if reference := schema.get("$ref"):
        if reference not in above:
            below["above"] |= {reference}
            yield from schema_fields(
                path, types[reference.rpartition("/")[2]], joint=joint, **below
            )
        return
    choices = schema.get("oneOf", ())
    are_kinds = all("$ref" in each for each in choices)
    kinds = {each["$ref"] for each in choices} - above if are_kinds else set()
    for reference in kinds:
        kind = types[reference.rpartition("/")[2]]
        yield Item(inner := f"{path}<{kind['required'][0]}>")
        yield from schema_fields(inner, kind, **below | {"above": above | kinds})
    for each in schema.get("anyOf", () if are_kinds else choices):
        yield from schema_fields(path, each, joint=joint, **below)
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield Item(f"{path} = {value}")
    for key, each in schema.get("properties", {}).items():
        inner, required = f"{path}{joint}{key}", key in schema.get("required", ())
        if given:
            yield given_item(inner, path.rstrip(".*[]"), required, *schema_default(each, types))
        else:
            yield Item(inner)
        yield from schema_fields(inner, each, **below)
    for each in [schema.get("additionalProperties"), *schema.get("patternProperties", {}).values()]:
        if isinstance(each, dict):
            yield from schema_fields(f"{path}.*", each, **below)
    if isinstance(schema.get("items"), dict):
        yield from schema_fields(f"{path}[]", schema["items"], **below)


def schema_default(schema: dict, types: dict) -> tuple[str, ...]:
    """The trait of a key's default, if it has one."""
    if "default" not in schema:
        return ()
    value = schema["default"]
    if isinstance(value, dict) and "$ref" in schema:
        # Each key inside has a line of its own. Repeated here, a new one would pass for a change.
        inside = types[schema["$ref"].rpartition("/")[2]]["properties"]
        value = {key: each for key, each in value.items() if each != inside[key].get("default")}
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return (default_trait(json.dumps(value, sort_keys=True)),)
