"""Every error code that callboard can give, read from its source.

A code is text that is passed to a parameter or field named `code`. An argument that cannot be read
is an error here, so that a new way of making codes does not go unnoticed.
"""

import ast
from collections.abc import Iterator
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = ("app", "actors", "bus", "contracts", "observability")
# The local model's server answers our own client, in OpenAI's codes. No user sees those.
_UNSEEN = {f"callboard.actors.models.local.{name}" for name in ("chat", "engine", "server")}
_SANDBOX = "callboard.actors.tools.sandbox"
"""Its own functions' `code` is Python's."""
_FUNCTION = ast.FunctionDef | ast.AsyncFunctionDef


@cache
def source_trees() -> dict[str, ast.Module]:
    """By the name that each module is imported as."""
    trees = {}
    for path in sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")):
        parts = path.relative_to(ROOT).with_suffix("").parts
        name = ".".join(("callboard", *parts[parts[0] == "app" :])).removesuffix(".__init__")
        trees[name] = ast.parse(path.read_bytes())
    return trees


def error_codes() -> set[str]:
    return {
        code
        for module in source_trees().keys() - _UNSEEN
        for value in _given_codes(module)
        for code in _texts(value, module)
    }


@cache
def _nodes(module: str) -> list[ast.AST]:
    return list(ast.walk(source_trees()[module]))


def _given_codes(module: str) -> Iterator[ast.expr]:
    for node in _nodes(module):
        match node:
            case ast.Call(func=called, args=arguments, keywords=keywords):
                for names in _signatures(called, module):
                    # Too few arguments mean another function of the same name.
                    enough = min(len(names), 2) <= len(arguments)
                    if enough and "code" in names[: len(arguments)]:
                        yield arguments[names.index("code")]
                yield from (each.value for each in keywords if each.arg == "code")
            case ast.arguments(args=plain, defaults=defaults, kwonlyargs=named):
                pairs = [*zip(plain[::-1], defaults[::-1], strict=False)]
                pairs += zip(named, node.kw_defaults, strict=True)
                yield from (default for each, default in pairs if each.arg == "code" and default)
            case ast.ClassDef(bases=[ast.Name(id="CallboardError")], body=body):
                for inner in (inner for member in body for inner in ast.walk(member)):
                    if isinstance(inner, ast.Call) and _name(inner.func) == "__init__":
                        yield inner.args[0]


def _signatures(called: ast.expr, module: str) -> list[list[str]]:
    if isinstance(called, ast.Name):
        found = _definition(called.id, module)
        return [_parameters(*found)] if found and not found[1].startswith(_SANDBOX) else []
    return [] if _name(called) == "__init__" else _by_name().get(_name(called), [])


@cache
def _by_name() -> dict[str, list[list[str]]]:
    """What `something.name(...)` may call."""
    found = {}
    for module in (each for each in source_trees() if not each.startswith(_SANDBOX)):
        for node in _nodes(module):
            if isinstance(node, _FUNCTION | ast.ClassDef):
                found.setdefault(node.name, []).append(_parameters(node, module))
    return found


@cache
def _definition(name: str, module: str):
    for node in _nodes(module) if module in source_trees() else ():
        if isinstance(node, _FUNCTION | ast.ClassDef) and node.name == name:
            return node, module
        for each in node.names if isinstance(node, ast.ImportFrom) else ():
            if (each.asname or each.name) == name and node.module != module:
                return _definition(each.name, node.module)
    return None


def _parameters(node, module: str) -> list[str]:
    if isinstance(node, _FUNCTION):
        return [each.arg for each in node.args.args if each.arg not in ("self", "cls")]
    for member in node.body:
        if isinstance(member, _FUNCTION) and member.name == "__init__":
            return _parameters(member, module)
    annotated = [member for member in node.body if isinstance(member, ast.AnnAssign)]
    fields = [m.target.id for m in annotated if "ClassVar" not in ast.unparse(m.annotation)]
    parents = filter(None, (_definition(_name(base), module) for base in node.bases))
    return [name for parent in parents for name in _parameters(*parent)] + fields


def _texts(value: ast.expr, module: str, seen: tuple[str, ...] = ()) -> Iterator[str]:
    match value:
        case ast.Constant(value=str(text)):
            yield text
            return
        case ast.IfExp(body=one, orelse=other):
            parts = [one, other]
        case ast.BoolOp(values=parts) | ast.Dict(values=parts):
            pass
        case ast.Name(id=name):
            module = _imported_from(name, module) or module
            parts, seen = [] if name in seen else _assigned(name, module), (*seen, name)
        case ast.Subscript(value=inner) | ast.Starred(value=inner) | ast.Tuple(elts=[inner, *_]):
            parts = [inner]
        case ast.Call(func=ast.Name(id=name)) if found := _definition(name, module):
            function, module = found
            parts = [node.value for node in ast.walk(function) if isinstance(node, ast.Return)]
        case ast.Call(func=ast.Attribute(value=table, attr="get"), args=[_, *default]):
            parts = [table, *default]
        case ast.Attribute(attr="code" | "kind") | ast.Constant(value=None):
            return  # Made elsewhere, and passed on.
        case _:
            raise AssertionError(
                f"{module}, line {value.lineno}: cannot tell which error codes "
                f"`{ast.unparse(value)}` gives. Write each one out."
            )
    for part in parts:
        yield from _texts(part, module, seen)


def _imported_from(name: str, module: str) -> str | None:
    imports = (node for node in _nodes(module) if isinstance(node, ast.ImportFrom))
    return next((node.module for node in imports if name in [n.name for n in node.names]), None)


def _assigned(name: str, module: str) -> Iterator[ast.expr]:
    for node in _nodes(module):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if _name(target) == name:
                yield node.value


def _name(node: ast.expr) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")
