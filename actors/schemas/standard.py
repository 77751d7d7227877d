"""Rewrites a JSON Schema of any dialect as the draft 2020-12 schema that its author meant.

Real schemas mix drafts 3 to 2020-12 with OpenAPI, whatever their `$schema` says, and carry the
marks of the language that encoded them. Each such form has one reading, so all are read in every
schema. What has no reading is left as it is, for a validator to refuse.

In the result, every reference is `#/$defs/NAME`, and `$defs` holds only what is referred to. So
its parts can be moved, and it can be put inside another schema.
"""

import re
from collections.abc import Callable, Iterator
from typing import TypeAlias
from urllib.parse import unquote, urldefrag, urljoin

from callboard.contracts.base import Json

Schema: TypeAlias = dict[str, Json]
DEFS = "#/$defs/"
ANNOTATIONS = ("title", "description", "default")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_IN_PLACE = (
    *("items", "prefixItems", "additionalItems", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_ADDRESSES = ("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor")
_IGNORES_SIBLINGS = re.compile(r"draft-0[3-7]")
_TYPES = {
    **dict.fromkeys(("int", "long"), "integer"),
    **dict.fromkeys(("float", "double"), "number"),
    "str": "string",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}


def standard(schema: Schema, on_missing: Callable[[str], None] = lambda ref: None) -> Schema:
    """`on_missing` is told of each reference that leads nowhere, which then allows any value."""
    return _Document(schema, on_missing).rewritten()


def map_parts(schema: Schema, change: Callable[[Json], Json]) -> Schema:
    """Return a copy in which `change` has been applied to each direct subschema."""
    result = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            result[key] = {name: change(part) for name, part in value.items()}
        elif key in _IN_PLACE:
            result[key] = list(map(change, value)) if isinstance(value, list) else change(value)
    return result


def parts_of(schema: Schema) -> list[Schema]:
    """The direct subschemas, apart from `true` and `false`."""
    found: list[Json] = []
    map_parts(schema, found.append)
    return [part for part in found if isinstance(part, dict)]


def walk(schema: Schema) -> Iterator[Schema]:
    yield schema
    for part in parts_of(schema):
        yield from walk(part)


def types_of(schema: Schema) -> list[Json]:
    named = schema.get("type", [])
    return named if isinstance(named, list) else [named]


class _Document:
    def __init__(self, root: Schema, on_missing: Callable[[str], None]) -> None:
        self._root, self._on_missing = root, on_missing
        self._ignores_siblings = bool(_IGNORES_SIBLINGS.search(str(root.get("$schema"))))
        self._by_address: dict[str, Schema] = {"": root}
        self._bases: dict[int, str] = {}
        self._names: dict[int, str] = {}
        self._targets: list[tuple[str, Json]] = []
        self._index(root, "")

    def rewritten(self) -> Schema:
        root: Schema = self._rewrite(self._root)
        # The list grows as the targets' own references are found.
        defs = {name: self._rewrite(target) for name, target in self._targets}
        return root | {"$defs": defs} if defs else root

    def _index(self, node: Schema, base: str) -> None:
        if isinstance(own := node.get("$id", node.get("id")), str):
            self._by_address.setdefault(_joined(base, own), node)
            base = urldefrag(_joined(base, own)).url
        for key in ("$anchor", "$dynamicAnchor"):
            if key in node:
                self._by_address[f"{base}#{node[key]}"] = node
        self._bases[id(node)] = base
        for part in parts_of(node):
            self._index(part, base)

    def _find(self, ref: str, base: str) -> Json:
        address = _joined(base, ref)
        if address in self._by_address:
            return self._by_address[address]
        document, pointer = urldefrag(address)
        found: Json = self._by_address.get(document) if pointer.startswith("/") else None
        for step in unquote(pointer).split("/")[1:]:
            if isinstance(found, list):
                found = {str(at): item for at, item in enumerate(found)}
            key = step.replace("~1", "/").replace("~0", "~")
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def _outermost(self, key: str, ref: str, target: Json) -> Json:
        """A dynamic reference leads to the whole schema's own anchor, if that has the same one."""
        if key == "$dynamicRef":
            mark, anchor = "$dynamicAnchor", urldefrag(ref).fragment
            own = self._by_address.get(f"{self._bases[id(self._root)]}#{anchor}", {})
            is_dynamic = isinstance(target, dict) and target.get(mark) == own.get(mark) == anchor
            return own if is_dynamic else target
        if key == "$recursiveRef" and isinstance(target, dict) and target.get("$recursiveAnchor"):
            return self._root if self._root.get("$recursiveAnchor") else target
        return target

    def _reference(self, key: str, ref: str, holder: Schema) -> Schema:
        target = self._outermost(key, ref, self._find(ref, self._bases.get(id(holder), "")))
        if target is None:
            # Generators paste one schema into another with its `$defs`, and mend no reference.
            pasted = (self._inside(part, ref) for part in walk(self._root))
            target = next((found for found in pasted if found is not None), None)
        if not isinstance(target, dict | bool):
            self._on_missing(ref)
            return {}
        if id(target) not in self._names:
            name = re.sub(r"[^\w.-]", "_", re.split("[/#]", ref)[-1], flags=re.ASCII) or "Root"
            if name in self._names.values():
                name = f"{name}_{len(self._names)}"
            self._names[id(target)] = name
            self._targets.append((name, target))
        return {"$ref": DEFS + self._names[id(target)]}

    @staticmethod
    def _inside(part: Schema, ref: str) -> Json:
        defs = part.get("$defs")
        return defs.get(ref.removeprefix(DEFS)) if isinstance(defs, dict) else None

    def _rewrite(self, written: Json) -> Json:
        if not isinstance(written, dict):
            return written
        node = {
            key: value
            for key, value in written.items()
            if key not in (*_ADDRESSES, "$defs", "definitions")
            # Go and Java write null for whatever is unset.
            and (value is not None or key in ("const", "default"))
        }
        if self._ignores_siblings and "$ref" in node:
            node = {k: v for k, v in node.items() if k in ("$ref", "nullable", *ANNOTATIONS)}
        for mend in (_mend_type, _mend_object, _mend_array, _mend_bounds):
            mend(node)
        node = map_parts(node, self._rewrite)
        for key in _REFERENCES:
            if isinstance(node.get(key), str):
                node |= self._reference(key, node.pop(key), written)
        return _or_null(node) if node.pop("nullable", None) is True else node


def _joined(base: str, ref: str) -> str:
    # urljoin knows only some schemes, and an id may be a URN.
    return (base + ref if ref.startswith("#") else urljoin(base, ref)).removesuffix("#")


def _mend_type(node: Schema) -> None:
    if "examples" in node and not isinstance(node["examples"], list):
        node["examples"] = [node["examples"]]
    written = ["null" if name is None else name for name in types_of(node)]
    if not written or not all(isinstance(name, str) for name in written):
        return
    names = list(dict.fromkeys(_TYPES.get(name.lower(), name.lower()) for name in written))
    node["type"] = names if len(names) > 1 else names[0]
    if "any" in names:
        del node["type"]


def _mend_object(node: Schema) -> None:
    for key in ("properties", "additionalProperties"):
        if node.get(key) == []:  # PHP and Lua write an empty object so.
            node[key] = {}
    if isinstance(node.get("required"), bool):
        del node["required"]  # As in draft 3, it is about this property, and its parent reads it.
    fields, required = node.get("properties"), node.get("required", [])
    if isinstance(required, list) and all(isinstance(name, str) for name in required):
        marked = [
            name
            for name, part in (fields.items() if isinstance(fields, dict) else ())
            if isinstance(part, dict) and part.get("required") is True
        ]
        if required or marked:
            node["required"] = list(dict.fromkeys([*required, *marked]))
    if isinstance(node.get("dependencies"), dict):
        for name, needs in node.pop("dependencies").items():
            key = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            node[key] = {**node.get(key, {}), name: needs}


def _mend_array(node: Schema) -> None:
    rest = node.pop("additionalItems", None)
    if isinstance(node.get("items"), list):
        if first := node.pop("items"):
            node["prefixItems"] = first
        if rest is not None:
            node["items"] = rest


def _mend_bounds(node: Schema) -> None:
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)


def _or_null(node: Schema) -> Schema:
    if node.keys() & {"$ref", "allOf", "anyOf", "oneOf", "const", "not"}:
        notes = {key: node.pop(key) for key in ANNOTATIONS if key in node}
        return {"anyOf": [node, {"type": "null"}], **notes}
    if "type" in node and "null" not in types_of(node):
        node["type"] = [*types_of(node), "null"]
    if isinstance(node.get("enum"), list) and None not in node["enum"]:
        node["enum"] = [*node["enum"], None]
    return node
