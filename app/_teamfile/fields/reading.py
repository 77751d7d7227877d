"""Follows forms through one expression or template, and finds the fields that are not there."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from jinja2 import nodes

from callboard._teamfile.fields import forms
from callboard._teamfile.fields.forms import ANYTHING, NO_PARTS, Form, either
from callboard.actors.expression_sandbox import syntax_of

_ONE_ITEM = ("first", "last", "min", "max")
_SAME_ITEMS = ("list", "sort", "reverse", "unique", "select", "reject", "selectattr", "rejectattr")
_ATTRIBUTE_FIRST = ("selectattr", "rejectattr", "groupby", "sum")
_DEFAULTS = ("default", "d")
_PRESENCE_TESTS = ("defined", "undefined")
Names = Mapping[str, Form]


@dataclass
class Reading:
    guarded: frozenset[str]
    """The fields that the author expects to be absent at times, since the text tests for them."""
    form: Form = ANYTHING
    mistakes: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls, source: str, names: Names, guarded: frozenset[str], *, is_expression: bool
    ) -> "Reading":
        tree = syntax_of(source, is_expression=is_expression)
        reading = cls(guarded.union(_guarded_in(tree)))
        reading.form = reading._value(
            tree, {**names, **dict.fromkeys(_assigned_in(tree), ANYTHING)}
        )
        return reading

    def follow(self, form: Form, path: list[str], subject: str) -> Form:
        """Return the form at the end of these fields, noting one that cannot be there."""
        for name in path:
            if name not in self.guarded and (lack := forms.lack_of(form, name)):
                self.mistakes.append(f"{subject} {lack}")
            form, subject = forms.field_of(form, name), f"`{name}`"
        return form

    def _value(self, node: nodes.Node, names: Names) -> Form:
        match node:
            case nodes.Name():
                return names.get(node.name, ANYTHING)
            case nodes.Const():
                return NO_PARTS
            case nodes.Getitem():
                return self._part(node, names)
            case nodes.Filter(node=nodes.Expr() as operand):
                return self._filtered(node, self._value(operand, names), names)
            case nodes.Or() | nodes.And():
                return either([self._value(node.left, names), self._value(node.right, names)])
            case nodes.CondExpr():
                self._value(node.test, names)
                return either(self._value(each, names) for each in (node.expr1, node.expr2) if each)
            case nodes.List():
                return forms.list_of(either(self._value(each, names) for each in node.items))
            case nodes.For(target=nodes.Name(name=name)):
                item = forms.item_of(self._value(node.iter, names))
                is_set_again = any(name in _assigned_in(each) for each in node.body)
                for each in filter(None, [node.test, *node.body]):
                    self._value(each, {**names, name: ANYTHING if is_set_again else item})
                for each in node.else_:
                    self._value(each, names)
                return NO_PARTS
        for child in node.iter_child_nodes():
            self._value(child, names)
        return NO_PARTS if isinstance(node, nodes.Template) else ANYTHING

    def _part(self, node: nodes.Getitem, names: Names) -> Form:
        whole = self._value(node.node, names)
        self._value(node.arg, names)
        match node.arg:
            case nodes.Const(value=str(name)) if not name.isdigit():
                return self.follow(whole, [name], _subject(node.node))
            case nodes.Const(value=int()) | nodes.Neg():
                return forms.item_of(whole)
            case nodes.Slice():
                return whole
        return ANYTHING

    def _filtered(self, node: nodes.Filter, operand: Form, names: Names) -> Form:
        arguments = [self._value(each, names) for each in node.args]
        keywords = {str(each.key): self._value(each.value, names) for each in node.kwargs}
        if node.name in _DEFAULTS:
            return either([operand, *arguments[:1], *keywords.values()])
        item = forms.item_of(operand)
        if (path := _attribute(node)) and not any(part.isdigit() for part in path):
            subject = f"An item of {_subject(node.node, 'the list')}"
            picked = self.follow(item, path, subject)
            if node.name == "map":
                return forms.list_of(either([picked, keywords.get("default", NO_PARTS)]))
        if node.name in _SAME_ITEMS:
            return forms.list_of(item)
        return item if node.name in _ONE_ITEM else ANYTHING


def _assigned_in(node: nodes.Node) -> set[str]:
    return {name.name for name in node.find_all(nodes.Name) if name.ctx != "load"}


def _attribute(node: nodes.Filter) -> list[str]:
    """Return the path of fields that a filter such as `map` reads from each item."""
    given = [each.value for each in node.kwargs if each.key == "attribute"]
    match given + node.args[: node.name in _ATTRIBUTE_FIRST]:
        case [nodes.Const(value=str(path))] if "," not in path:
            return path.split(".")
    return []


def _guarded_in(tree: nodes.Node) -> Iterator[str]:
    for node in (tree, *tree.find_all(nodes.Node)):
        match node:
            case nodes.Filter(name=name) | nodes.Test(name=name) if (
                name in _DEFAULTS + _PRESENCE_TESTS
            ):
                yield from _path(node.node)
            case nodes.Filter(args=[_, nodes.Const(value=test)]) if test in _PRESENCE_TESTS:
                yield from _attribute(node)
            case nodes.Filter() if any(each.key == "default" for each in node.kwargs):
                yield from _attribute(node)
            case nodes.Compare(expr=nodes.Const(value=str(name)), ops=[operand]):
                yield from [name] if operand.op in ("in", "notin") else []
            case nodes.Call(node=nodes.Getattr(attr="get"), args=[nodes.Const(value=name), *_]):
                yield str(name)


def _path(node: nodes.Node | None) -> Iterator[str]:
    while isinstance(node, nodes.Getitem):
        if isinstance(node.arg, nodes.Const):
            yield str(node.arg.value)
        node = node.node


def _subject(node: nodes.Node | None, otherwise: str = "This value") -> str:
    def written(part: nodes.Node | None) -> str | None:
        match part:
            case nodes.Name():
                return part.name
            case nodes.Getitem(arg=nodes.Const(value=key)) if start := written(part.node):
                return f"{start}.{key}" if isinstance(key, str) else f"{start}[{key}]"
        return None

    return f"`{text}`" if (text := written(node)) else otherwise
