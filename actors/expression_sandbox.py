"""Jinja's sandbox, taught to treat values as JSON. Imported only when a team has expressions."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec
from jinja2 import StrictUndefined, Undefined, meta, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from callboard.actors.decimals import Computed, DecimalText, is_mistaken_for_text
from callboard.contracts.base import Json
from callboard.contracts.values import MAX_VALUE_BYTES, as_text, plain, suggestion

_FUNCTIONS = ("range", "dict", "namespace")
_MAX_POWER_BITS = 4096
_MAX_DECIMAL_POWER = 1000
_MAX_FIELDS_SUGGESTED = 100


@dataclass(frozen=True)
class Program:
    names: frozenset[str]
    run: Callable[[dict[str, Json]], Json]


def _as_json(value: object) -> Json:
    return plain(msgspec.to_builtins(value, enc_hook=_settled), "The result")


def _settled(value: object) -> object:
    if isinstance(value, Computed):
        return value.as_json()
    if isinstance(value, str | Undefined):
        return "".join(value)  # Drops a subclass of text, and makes what is undefined say why.
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"a {type(value).__name__} is not a JSON value")


def _text(value: object) -> str:
    return "".join(value) if isinstance(value, str) else as_text(_as_json(value))


def _json_text(value: object, indent: int | None = None) -> str:
    """Jinja's own `tojson` escapes for HTML, which would garble a prompt."""
    return json.dumps(_as_json(value), indent=indent, ensure_ascii=False)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "-", "+"})

    def __init__(self) -> None:
        super().__init__(
            undefined=StrictUndefined,
            finalize=_text,
            keep_trailing_newline=True,
            optimized=False,
            comment_start_string="{\0",  # No comments: `{#` is ordinary text.
        )
        self.globals = {f"_{name}": self.globals[name] for name in _FUNCTIONS} | {"null": None}
        self.filters.update(string=_text, tojson=_json_text)
        del self.filters["random"], self.filters["pprint"]

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(argument, Undefined):
            return argument
        if obj is None:
            return None
        if isinstance(obj, dict):
            if argument in obj:
                return obj[argument]
            hint = suggestion(str(argument), map(str, islice(obj, _MAX_FIELDS_SUGGESTED)))
            return self.undefined(f"there is no field '{argument}'. {hint}")
        found = super().getitem(obj, argument)
        missing = isinstance(found, Undefined) or callable(found)
        if missing and isinstance(obj, str) and isinstance(argument, str):
            return self.undefined(
                f"text has no field '{argument}'. An agent's output has fields only if it has "
                "an `output` schema."
            )
        return self.undefined(obj=obj, name=argument) if missing else found

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if _is_huge(operator, left, right) or (operator == "*" and _is_huge("*", right, left)):
            raise OverflowError(f"the result of {operator} would be too large")
        if is_mistaken_for_text(operator, left, right):
            raise TypeError(
                f"{operator} would treat an amount as text. Declare its field as a Decimal in the "
                "agent's `output`, or convert it with `| float`. To join texts, use ~"
            )
        result = super().call_binop(context, operator, left, right)
        # A difference of keys is a set, whose order would change from one process to the next.
        return sorted(result) if isinstance(result, set) else result


def _is_huge(operator: str, left: object, right: object) -> bool:
    if isinstance(left, DecimalText):
        return operator == "**" and abs(float(right)) > _MAX_DECIMAL_POWER  # type: ignore[arg-type]
    if not isinstance(right, int):
        return False
    if operator == "**" and isinstance(left, int):
        return (abs(left).bit_length() - 1) * right > _MAX_POWER_BITS
    if operator == "*" and isinstance(left, str | list | tuple):
        return len(_text(left)) * right > MAX_VALUE_BYTES
    return False


class _AsData(NodeTransformer):
    """Makes `a.b` always a field and `a.b()` always a method, so that neither hides the other."""

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:  # noqa: N802
        return nodes.Getitem(self.visit(node.node), nodes.Const(node.attr), node.ctx)

    def visit_Call(self, node: nodes.Call) -> nodes.Node:  # noqa: N802
        callee = node.node
        self.generic_visit(node)
        if isinstance(callee, nodes.Getattr) and isinstance(node.node, nodes.Getitem):
            node.node = nodes.Getattr(node.node.node, callee.attr, callee.ctx)
        elif isinstance(callee, nodes.Name) and callee.name in _FUNCTIONS:
            callee.name = f"_{callee.name}"  # The bare name stays free for a step.
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:  # noqa: N802
        parts = [self.visit(part) for part in node.nodes]
        return nodes.Concat([nodes.Filter(part, "string", [], [], None, None) for part in parts])


_sandbox = _Sandbox()


def syntax_of(source: str, *, is_expression: bool) -> nodes.Node:
    """Return the tree that is run: an expression if the text is only that, or else a template."""
    if is_expression:
        source = source.strip() if source.lstrip().startswith("{{") else f"{{{{ {source} }}}}"
    tree = _parsed(source)
    return _only_expression(tree) or tree


def compile_expression(source: str) -> Program:
    expression = syntax_of(source, is_expression=True)
    if not isinstance(expression, nodes.Expr):
        raise ValueError("this must be one expression. Remove the {{ }}")
    return _valued(expression)


def compile_template(source: str) -> Program:
    tree = _parsed(source)
    if (expression := _only_expression(tree)) is not None:
        return _valued(expression)
    names = _names(tree)
    template = _sandbox.from_string(tree)
    return Program(names, lambda values: plain(template.render(values), "The result"))


def _parsed(source: str) -> nodes.Template:
    tree = _sandbox.parse(source)
    # Jinja would find these, inside a condition, only when a task reached them.
    for kind, known in ((nodes.Filter, _sandbox.filters), (nodes.Test, _sandbox.tests)):
        for node in tree.find_all(kind):
            if node.name not in known:
                what = kind.__name__.lower()
                raise ValueError(
                    f"there is no {what} '{node.name}'. {suggestion(node.name, known)}"
                )
    _AsData().visit(tree)
    return tree


def _only_expression(tree: nodes.Template) -> nodes.Expr | None:
    match tree.body:
        case [nodes.Output(nodes=[only])] if not isinstance(only, nodes.TemplateData):
            return only
    return None


def _valued(expression: nodes.Expr) -> Program:
    tree = nodes.Template([nodes.Assign(nodes.Name("Value", "store"), expression)])
    names = _names(tree)
    template = _sandbox.from_string(tree)
    return Program(names, lambda values: _as_json(vars(template.make_module(values))["Value"]))


def _names(tree: nodes.Template) -> frozenset[str]:
    tree.set_lineno(1).set_environment(_sandbox)
    return frozenset(meta.find_undeclared_variables(tree))
