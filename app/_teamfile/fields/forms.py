"""What is known of a value's fields and items.

A form lists the objects and lists that the value may be. Text, numbers and null have no parts, so
they are left out. Parts are worked out when asked for, since a type may contain itself.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import TypeAlias

from callboard.contracts.values import suggestion

Form: TypeAlias = tuple["Object | List | None", ...]
"""None among the alternatives stands for any value at all."""
Part: TypeAlias = Callable[[], Form]
ANYTHING: Form = (None,)
NO_PARTS: Form = ()
_ALIKE = 0.8
_MAX_SUGGESTED = 100


@dataclass(frozen=True, eq=False)
class Object:
    fields: Mapping[str, Part]
    complete: bool = True
    """If False there may be more fields, and only a near miss of a listed one is a mistake."""
    others: Part | None = None
    """The form of every other field, if it is declared to have any."""


@dataclass(frozen=True, eq=False)
class List:
    item: Part


def either(forms: Iterable[Form]) -> Form:
    return tuple(dict.fromkeys(each for form in forms for each in form))


def known(form: Form) -> Part:
    return lambda: form


def object_of(fields: Mapping[str, Form]) -> Form:
    return (Object({name: known(form) for name, form in fields.items()}),)


def list_of(item: Form) -> Form:
    return (List(known(item)),)


def item_of(form: Form) -> Form:
    return either(each.item() if isinstance(each, List) else ANYTHING for each in form)


def field_of(form: Form, name: str) -> Form:
    parts = [each.fields.get(name, each.others) for each in form if isinstance(each, Object)]
    if None in form or not any(parts):
        return ANYTHING
    return either(part() for part in parts if part)


def at_least(form: Form) -> Form:
    """Return the form of a value that is like this one, but may have been given more fields."""

    def inner(part: Part) -> Form:
        return at_least(part())

    def widened(each: Object | List) -> Object | List:
        if isinstance(each, List):
            return List(partial(inner, each.item))
        fields = {name: partial(inner, part) for name, part in each.fields.items()}
        return Object(fields, False, each.others and partial(inner, each.others))

    return tuple(each and widened(each) for each in form)


def lack_of(form: Form, name: str) -> str | None:
    """If the value cannot have the field, return words for that, to follow the value's name."""
    objects = [each for each in form if isinstance(each, Object)]
    if not form or None in form or any(name in each.fields or each.others for each in objects):
        return None
    if not objects:
        return f"is a list, so it has no field '{name}'. Take an item of it first."
    names = sorted({field for each in objects for field in each.fields})
    if near := get_close_matches(name, names, 1, _ALIKE):
        return f"has no field '{name}'. Did you mean '{near[0]}'?"
    if all(each.complete for each in objects):
        return f"has no field '{name}'. {suggestion(name, names[:_MAX_SUGGESTED])}"
    return None
