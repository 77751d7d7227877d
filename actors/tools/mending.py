"""Mends a model's slips in a value, where its JSON Schema leaves exactly one reading.

A value *fits* a schema if it has the right types, constants and keys. Bounds, patterns and the
like are left to validation, so whatever is valid fits, and what fits is never changed. For a part
that does not fit, every reading that would is collected. The value is mended only if there is one.
"""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import islice, product
from typing import NamedTuple, TypeAlias

import msgspec

from callboard.actors.schemas.standard import DEFS, standard
from callboard.contracts.base import Json
from callboard.contracts.values import MAX_VALUE_DEPTH, as_text, digest, well_formed_json

MAX_STEPS = 100_000
"""Unions within unions can take exponential time. After this many steps, nothing is mended."""
WRAPPERS = frozenset(
    {"args", "arguments", "input", "kwargs", "parameters", "params", "properties"}
    | {"answer", "data", "item", "items", "json", "output", "response", "result", "value"}
)
"""Keys that add no meaning. Any other might, as `exclude` does in {"exclude": {"id": 5}}."""
_WORDS: dict[str, Json] = {"True": True, "False": False, "None": None}
_MAY_BE_SEVERAL = re.compile(r"""^\s*(?:[\["']|$)|[,;\n]""")
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_ABSENT = object()
Path: TypeAlias = tuple[str | int, ...]
Rules: TypeAlias = list[dict[str, Json]]
"""Schemas that all apply to one value, once references and unions have been followed."""


class Reading(NamedTuple):
    value: Json
    repairs: tuple[str, ...] = ()


class _TooHardError(Exception):
    pass


def mend(schema: Json, value: Json, name: str = "") -> Reading:
    """Return the value, mended or as it is. `name` is the tool's, which may wrap its arguments."""
    schema = _standard(as_text(schema))
    try:
        readings = _Reader(schema, name).readings(schema, value, ())
    except (_TooHardError, RecursionError):
        return Reading(value)
    return readings[0] if len(readings) == 1 else Reading(value)


def asks_for_text(schema: Json, text: str) -> bool:
    """Whether the schema names this text, or text in general. One that takes anything does not."""
    schema = _standard(as_text(schema))
    try:
        choices = _Reader(schema, "").choices(schema)
    except (_TooHardError, RecursionError):
        return False
    return any(
        _allows(rules, text) and any(rule.keys() & {"type", "enum", "const"} for rule in rules)
        for rules in choices
    )


@lru_cache(1024)
def _standard(schema_text: str) -> Json:
    schema = msgspec.json.decode(schema_text)
    return standard(schema) if isinstance(schema, dict) else schema


class _Reader:
    def __init__(self, root: Json, name: str) -> None:
        self._root, self._name, self._steps = root, name, 0

    def readings(self, schema: Json, value: Json, at: Path, lone: bool = True) -> list[Reading]:
        """Return none, one or two: more would decide nothing. `lone` allows an item for a list."""
        if len(at) >= MAX_VALUE_DEPTH:
            raise _TooHardError
        if self._fits(schema, value):
            return [Reading(value)]
        found: dict[str, Reading] = {}
        for reading in self._candidates(schema, value, at, lone):
            found.setdefault(digest(reading.value), reading)
            if len(found) > 1:
                break
        return list(found.values())

    def _candidates(self, schema: Json, value: Json, at: Path, lone: bool) -> Iterator[Reading]:
        if isinstance(value, str) and (decoded := _decoded(value)) is not _ABSENT:
            # The text itself, and not what it spells, is the lone item of a list of strings.
            readings = self.readings(schema, decoded, at, isinstance(decoded, dict) and lone)
            yield from _after("read the text as JSON", at, readings)
            if decoded is None or isinstance(decoded, list):
                return
        for rules in self.choices(schema):
            if _allows(rules, value) and isinstance(value, dict | list):
                yield from self._by_parts(rules, value, at)
            if (inner := self._unwrapped(rules, value, at)) is not _ABSENT:
                readings = self.readings({"allOf": rules}, inner, at, lone=False)
                yield from _after("removed a wrapper", at, readings)
            if lone and _may_be_item(value) and _is_list(rules):
                item = self.readings(_part(rules, 0), value, (*at, 0), lone=False)
                listed = [Reading([each.value], each.repairs) for each in item]
                fitting = [each for each in listed if self._follows(rules, each.value)]
                yield from _after("made a list of one item", at, fitting)

    def _by_parts(self, rules: Rules, value: Json, at: Path) -> Iterator[Reading]:
        options, required = {}, _required(rules)
        for key, part in _parts(value):
            options[key] = self.readings(_part(rules, key), part, (*at, key))
            is_optional = key in _named(rules) and key not in required
            if not options[key] and is_optional and part in (None, "null", "None"):
                options[key] = list(_after("left out a null", (*at, key), [Reading(_ABSENT)]))
            if not options[key]:
                return
        for chosen in islice(product(*options.values()), 2):
            kept = {
                k: r.value for k, r in zip(options, chosen, strict=True) if r.value is not _ABSENT
            }
            repairs = tuple(repair for each in chosen for repair in each.repairs)
            yield Reading(kept if isinstance(value, dict) else list(kept.values()), repairs)

    def _unwrapped(self, rules: Rules, value: Json, at: Path) -> Json:
        if not isinstance(value, dict) or value.keys() & _named(rules):
            return _ABSENT
        if not at and self._name and value.get("name") == self._name:
            value = {key: part for key, part in value.items() if key != "name"}
        own = [str(at[-1]) if at else self._name, *(str(rule.get("title", "")) for rule in rules)]
        neutral = WRAPPERS | {name.lower() for name in own if name}
        if len(value) == 1 and next(iter(value)).lower() in neutral:
            return next(iter(value.values()))
        return _ABSENT

    def _fits(self, schema: Json, value: Json) -> bool:
        return any(self._follows(rules, value) for rules in self.choices(schema))

    def _follows(self, rules: Rules, value: Json) -> bool:
        if not _allows(rules, value):
            return False
        return not rules or all(self._fits(_part(rules, k), part) for k, part in _parts(value))

    def choices(self, schema: Json) -> list[Rules]:
        """Return each way of satisfying the schema's unions."""
        self._spend(1)
        if not isinstance(schema, dict):
            return [] if schema is False else [[]]
        factors = [self.choices(part) for part in schema.get("allOf", ())]
        if "$ref" in schema:
            factors.append(self.choices(self._root["$defs"][schema["$ref"].removeprefix(DEFS)]))
        for union in filter(None, map(schema.get, ("anyOf", "oneOf"))):
            factors.append([rules for part in union for rules in self.choices(part)])
        own = {k: v for k, v in schema.items() if k not in ("allOf", "anyOf", "oneOf", "$ref")}
        choices = [[own] if own else []]
        for factor in factors:
            self._spend(len(choices) * len(factor) - 1)
            choices = [ours + theirs for ours in choices for theirs in factor]
        return choices

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise _TooHardError


def _after(repair: str, at: Path, readings: list[Reading]) -> Iterator[Reading]:
    note = f"{repair} at {'.'.join(map(str, at))[:100]}" if at else repair
    return (Reading(each.value, (note, *each.repairs)) for each in readings)


def _decoded(text: str) -> Json:
    try:
        return (
            _WORDS[text] if text in _WORDS else msgspec.json.decode(well_formed_json(text.encode()))
        )
    except ValueError:
        return _ABSENT


def _may_be_item(value: Json) -> bool:
    """Text may be a broken list or several items, and what is empty may stand for no items."""
    if isinstance(value, str):
        return not _MAY_BE_SEVERAL.search(value)
    return value not in (None, {}, [])


def _is_list(rules: Rules) -> bool:
    return any("array" in _types(rule) for rule in rules)


def _types(rule: dict[str, Json]) -> Collection[Json]:
    named = rule.get("type", ())
    return [named] if isinstance(named, str) else named


def _allows(rules: Rules, value: Json) -> bool:
    """Whether the value fits, leaving aside the values that it holds."""
    kinds = [next((name for kind, name in _TYPES.items() if isinstance(value, kind)), "number")]
    kinds += ["integer"] if kinds == ["number"] and value % 1 == 0 else []
    for rule in rules:
        if _types(rule) and not any(kind in _types(rule) for kind in kinds):
            return False
        constants = [rule["const"]] if "const" in rule else rule.get("enum", [value])
        if not any(
            c == value and isinstance(c, bool) == isinstance(value, bool) for c in constants
        ):
            return False
    return not isinstance(value, dict) or _required(rules) <= value.keys()


def _required(rules: Rules) -> set[str]:
    return {name for rule in rules for name in rule.get("required", ())}


def _named(rules: Rules) -> set[str]:
    return {name for rule in rules for name in rule.get("properties", ())}


def _parts(value: Json) -> list[tuple[str | int, Json]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


def _part(rules: Rules, key: str | int) -> Json:
    """Return the schema of an object's field or a list's item."""
    found = []
    for rule in rules:
        if isinstance(key, str):
            other = True if "patternProperties" in rule else rule.get("additionalProperties", True)
            found.append(rule.get("properties", {}).get(key, other))
            continue
        first, rest = rule.get("prefixItems", []), rule.get("items", True)
        found.append(first[key] if key < len(first) else rest)
    return found[0] if len(found) == 1 else {"allOf": found}
