"""Fits a schema to what providers accept. One that they refuse fails the whole request.

A fitted schema allows whatever the original does, given that `properties` implies an object and
`items` an array. A rule that cannot be sent as a keyword is stated in the `description`, and the
agent checks the reply against the original. So nothing has to be mapped back.

There are two forms. The portable one is sent first. The plain one, with no references and only
the commonest keywords, is for a server that has refused that.
"""

import re
import warnings
from collections.abc import Callable, Iterable
from functools import lru_cache, reduce

import msgspec

from callboard.actors.schemas.standard import (
    ANNOTATIONS,
    DEFS,
    Schema,
    map_parts,
    standard,
    types_of,
    walk,
)
from callboard.contracts.base import Json
from callboard.contracts.values import as_text

_PLAIN = {"type", "description", "enum", "properties", "required", "items", "anyOf"}
_PORTABLE = {
    *(*_PLAIN, *ANNOTATIONS, "$ref", "const", "additionalProperties", "prefixItems", "examples"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "uniqueItems"),
    *("minLength", "maxLength", "minItems", "maxItems", "pattern", "format"),
}
_STATED = (
    *("not", "if", "then", "else", "dependentRequired", "dependentSchemas", "propertyNames"),
    *("contains", "minContains", "maxContains", "minProperties", "maxProperties"),
    *("patternProperties", "contentEncoding", "contentMediaType", "deprecated", "example"),
)
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
# Lookaround, flags, named groups, backreferences, word boundaries and Unicode classes.
_UNPORTABLE_SYNTAX = re.compile(r"\(\?[^:]|\\[0-9ABbcDkPpWZz]|\\u[{dD]|\[\^?\]")
_ARGUMENT_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_MOST_EXPANSIONS = 200
"""References that refer to references can multiply a schema's size without bound."""


def parameters(schema: Schema, *, plain: bool = False, simple_names: bool = False) -> Schema:
    """A tool's parameters, as one object with no choice at its root. The result is shared."""
    return _parameters(msgspec.json.encode(schema), plain, simple_names)


@lru_cache(2048)
def _parameters(encoded: bytes, plain: bool, simple_names: bool) -> Schema:
    fitter = _Fitter(msgspec.json.decode(encoded))
    root = fitter.flattened(fitter.root) | {"type": "object"}
    root = _with_parts(_stating(root, ("enum", "const")))
    if plain or simple_names:
        root = _without_odd_names(root)
    return fitter.plain(root) if plain else fitter.with_defs(root)


@lru_cache(256)
def output(schema_text: str) -> Schema:
    """The schema of an output. The result is shared."""
    fitter = _Fitter(msgspec.json.decode(schema_text))
    return fitter.with_defs(fitter.root)


class _Fitter:
    def __init__(self, schema: Schema) -> None:
        root = standard(schema)
        self._written: Schema = root.pop("$defs", {})
        self._defs: dict[str, Schema] = {}
        self._expansions = 0
        self.root = self._fit(root)

    def with_defs(self, root: Schema) -> Schema:
        defs: Schema = {}
        holders = [root]
        for holder in holders:  # The list grows as references are found.
            for ref in (part["$ref"] for part in walk(holder) if "$ref" in part):
                if (name := ref.removeprefix(DEFS)) not in defs:
                    defs[name] = self._target(ref)
                    holders.append(defs[name])
        return root | {"$defs": defs} if defs else root

    def _target(self, ref: str) -> Schema:
        name = ref.removeprefix(DEFS)
        if name not in self._defs:
            self._defs[name] = {"$ref": ref}  # What it is to its own parts.
            fitted = self._fit(self._written[name])
            self._defs[name] = {} if fitted == {"$ref": ref} else fitted
        return self._defs[name]

    def _followed(self, node: Schema) -> Schema:
        seen = set()
        while (ref := node.get("$ref")) and ref not in seen:
            seen.add(ref)
            node = self._target(ref)
        return {} if "$ref" in node else node

    def _fit(self, written: Json) -> Schema:
        if not isinstance(written, dict):
            return {}
        node = map_parts(_without_booleans(written), self._fit)
        if "additionalProperties" in node and isinstance(written["additionalProperties"], bool):
            node["additionalProperties"] = written["additionalProperties"]
        if patterned := node.get("patternProperties"):
            rest = node.get("additionalProperties", True)
            others = [] if rest is False else [{} if rest is True else rest]
            node["additionalProperties"] = _any_of([*patterned.values(), *others])
        parts = node.pop("allOf", [])
        parts += [{"$ref": node.pop("$ref")}] if "$ref" in node else []
        if "oneOf" in node:
            node.setdefault("anyOf", node.pop("oneOf"))
        unsent = [key for key in _STATED if key in node]
        unsent += ["pattern"] if not _is_portable(node.get("pattern", "^$")) else []
        unsent += ["format"] if node.get("format") not in _FORMATS else []
        node = _stating(node | {key: written[key] for key in unsent if key in written}, unsent)
        node = self._joined({k: v for k, v in node.items() if k in _PORTABLE}, parts)
        if "anyOf" in node and "properties" in node:
            node = self.flattened(node)
        elif "anyOf" in node and "type" in node:
            shared = {key: node.pop(key) for key in ("type", "items") if key in node}
            choices = node["anyOf"]
            node["anyOf"] = [c if c.keys() & {"$ref", "anyOf"} else shared | c for c in choices]
            node["anyOf"] = list(map(_with_parts, node["anyOf"]))
        return _with_parts(node)

    def _joined(self, node: Schema, parts: list[Schema]) -> Schema:
        """One schema in place of an allOf, or of a reference with keywords beside it."""
        if len(parts) == 1 and "$ref" in parts[0] and node.keys() <= {*ANNOTATIONS}:
            if not node:
                return parts[0]
            if any("$ref" in part for part in walk(self._target(parts[0]["$ref"]))):
                return node | {"anyOf": parts}
        return reduce(_both, map(self._followed, parts), node)

    def flattened(self, node: Schema, depth: int = 8) -> Schema:
        """One object with the properties of every choice, and the choices in its description."""
        node = dict(self._followed(node))
        choices = [self.flattened(c, depth - 1) for c in node.pop("anyOf", ()) if depth]
        choices = [choice for choice in choices if "object" in (types_of(choice) or ["object"])]
        if len(choices) <= 1:
            return reduce(_both, choices, node)
        fields, outlines = dict(node.get("properties", {})), []
        for choice in choices:
            own = choice.get("properties", {})
            tags = {name: part["const"] for name, part in own.items() if "const" in part}
            outline = {"with": tags, "required": choice.get("required"), "properties": [*own]}
            outline["description"] = choice.get("description")
            outlines.append({key: value for key, value in outline.items() if value})
            for name in own.keys() - fields.keys():
                parts = [c["properties"][name] for c in choices if name in c.get("properties", ())]
                fields[name] = _any_of(parts)
        # The order of a set differs between processes, and a prompt's cache depends on the order.
        order = [name for each in (node, *choices) for name in each.get("properties", ())]
        node["properties"] = {name: fields[name] for name in order}
        always = [n for n in order if all(n in choice.get("required", ()) for choice in choices)]
        if required := list(dict.fromkeys([*node.get("required", ()), *always])):
            node["required"] = required
        if any(choice.get("additionalProperties") for choice in choices):
            node.setdefault("additionalProperties", True)
        return _stating(node | {"one of": outlines}, ["one of"])

    def plain(self, node: Schema, within: tuple[str, ...] = ()) -> Schema:
        if ref := node.get("$ref"):
            self._expansions += 1
            target, name = self._followed(node), ref.removeprefix(DEFS)
            if ref in within or self._expansions > _MOST_EXPANSIONS:
                outline = {key: target[key] for key in ("type",) if key in target}
                target = _with_parts(outline | {"description": f"Another {name}."})
            elif any(part.get("$ref") == ref for part in walk(target)):
                target = target | {
                    "description": f"{name}. {target.get('description', '')}".strip()
                }
            return self.plain(target, (*within, ref))
        node = {key: value for key, value in node.items() if key != "title"}
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if isinstance(node.get("additionalProperties"), bool):
            del node["additionalProperties"]
        node = map_parts(node, lambda part: self.plain(part, within))
        are_texts = all(isinstance(each, str) and each for each in node.get("enum", ()))
        node = _stating(
            node, [k for k in node if k not in _PLAIN or (k == "enum" and not are_texts)]
        )
        if len(types := types_of(node)) > 1:
            about = {"description": node.pop("description")} if "description" in node else {}
            return about | {"anyOf": [_of_type(node, name) for name in types]}
        return node


def _without_booleans(written: Schema) -> Schema:
    """Say in other words what `false` forbids. Afterwards any boolean can stand for `true`."""
    node = dict(written)
    if "properties" in node:
        node["properties"] = {k: v for k, v in node["properties"].items() if v is not False}
    if node.get("items") is False:
        del node["items"]
        room = len(node.get("prefixItems", ()))
        node["maxItems"] = min(room, node.get("maxItems", room))
    return node


def _with_parts(node: Schema) -> Schema:
    """Add the `type`, `properties` and `items` that JSON Schema lets one leave out."""
    node = dict(node)
    if not node.keys() & {"type", "anyOf", "$ref"}:
        values = node.get("enum", [node.get("const")])
        if "properties" in node:
            node["type"] = "object"
        elif node.keys() & {"items", "prefixItems"}:
            node["type"] = "array"
        elif values and all(isinstance(value, str) for value in values):
            node["type"] = "string"
    if "object" in types_of(node):
        fields = node.get("properties", {})
        unnamed = [name for name in node.get("required", ()) if name not in fields]
        if unnamed or "properties" not in node:
            # Grammars take an object that lists its properties to have no others.
            rest = node.setdefault("additionalProperties", True)
            node["properties"] = fields | dict.fromkeys(unnamed, rest if type(rest) is dict else {})
    if "array" in types_of(node):
        first = node.get("prefixItems", [])
        is_whole = first and node.get("maxItems", len(first) + 1) <= len(first)
        # Some servers know only `items`, so it must allow a tuple's first items too.
        node["items"] = _any_of(first if is_whole else [*first, node.get("items", {})])
    return node


def _any_of(choices: list[Schema]) -> Schema:
    flat = [c for each in choices for c in (each["anyOf"] if [*each] == ["anyOf"] else [each])]
    distinct = list({as_text(choice): choice for choice in flat}.values())
    if {} in distinct:
        return {}
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _both(one: Schema, other: Schema) -> Schema:
    """A schema for values that fit both. Where they differ, it may allow more."""
    if "$ref" in one or "$ref" in other:
        return one or other
    both = one | {key: value for key, value in other.items() if key not in one}
    if "properties" in one and "properties" in other:
        mine, theirs = one["properties"], other["properties"]
        both["properties"] = {k: _both(mine.get(k, {}), theirs.get(k, {})) for k in mine | theirs}
    if "required" in both:
        both["required"] = list(dict.fromkeys([*both["required"], *other.get("required", ())]))
    if one.get("description") and other.get("description", "") not in one["description"]:
        both["description"] = f"{one['description']} {other['description']}"
    return both


def _of_type(node: Schema, name: str) -> Schema:
    own = {"object": ("properties", "required"), "array": ("items",), "string": ("enum",)}
    return {"type": name} | {key: node[key] for key in own.get(name, ()) if key in node}


def _stating(node: Schema, keywords: Iterable[str]) -> Schema:
    """Move these keywords into the description."""
    node = dict(node)
    if rules := [f"{key}: {as_text(node.pop(key))}" for key in keywords if key in node]:
        node["description"] = f"{node.get('description', '')} ({'; '.join(rules)})".lstrip()
    return node


def _without_odd_names(root: Schema) -> Schema:
    """Anthropic refuses an argument named like `$filter` or `ids[]`, but lets a model give one."""
    fields, required = root["properties"], root.get("required", ())
    odd = {name: part for name, part in fields.items() if not _ARGUMENT_NAME.fullmatch(name)}
    if not odd:
        return root
    root = root | {"properties": {k: v for k, v in fields.items() if k not in odd}}
    root |= {"required": [name for name in required if name not in odd], "more properties": odd}
    root |= {"also required": needed} if (needed := [n for n in required if n in odd]) else {}
    return _stating(root | {"additionalProperties": True}, ["more properties", "also required"])


def _is_portable(pattern: str) -> bool:
    """Whether every server's engine reads the pattern. llama.cpp's needs both anchors."""
    if not re.fullmatch(r"\^.*\$", pattern) or _UNPORTABLE_SYNTAX.search(pattern):
        return False
    try:
        with warnings.catch_warnings(action="error"):  # Python warns of what Rust reads otherwise.
            re.compile(pattern)
    except (re.error, FutureWarning, OverflowError):
        return False
    return True


def rewrite_schema(schema: Json, change: Callable[[Schema], Schema]) -> Json:
    """Apply `change` to a schema and all its subschemas."""
    if not isinstance(schema, dict):
        return schema
    return change(map_parts(schema, lambda part: rewrite_schema(part, change)))
