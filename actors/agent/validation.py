"""Runs users' validators for an agent. Only effects call this: a decision gets the outcome."""

from collections.abc import Mapping

from msgspec import Struct

from callboard.actors.agent.slips import mended
from callboard.actors.models.output import find_json
from callboard.actors.tools.base import Shape
from callboard.actors.tools.type_shape import TypeShape
from callboard.contracts.base import Json
from callboard.contracts.models import ModelReply


class Checked(Struct, frozen=True):
    """A value after its validators, or why they refused it."""

    value: Json = None
    marks: dict[str, str] = {}
    blobs: dict[str, bytes] = {}
    error: str | None = None


class Checks(Struct, frozen=True):
    """The schemas with users' validators, which an effect applies to calls and outputs."""

    arguments: dict[str, TypeShape] = {}
    """By the name of the tool or delegate."""
    output: TypeShape | None = None


def with_users_code(shape: Shape | None) -> TypeShape | None:
    return shape if isinstance(shape, TypeShape) and shape.runs_users_code else None


def check(shape: TypeShape, value: object, marks: Mapping[str, str]) -> Checked:
    try:
        return Checked(*shape.validate(value, marks))
    except ValueError as error:
        return Checked(error=str(error))


def check_any(shape: Shape, value: object, stored: Json, marks: Mapping[str, str]) -> Checked:
    """Check a user's value, which is `stored` as JSON, against a schema of either kind."""
    if isinstance(shape, TypeShape):
        return check(shape, value, marks)
    try:
        return Checked(shape.check(stored))
    except ValueError as error:
        return Checked(error=str(error))


def check_call(
    checks: Checks, name: str, arguments: Json, marks: Mapping[str, str]
) -> Checked | None:
    shape = checks.arguments.get(name)
    return check(shape, arguments, marks) if shape and isinstance(arguments, dict) else None


def concerns(checks: Checks, reply: ModelReply) -> bool:
    if reply.calls:
        return any(call.name in checks.arguments for call in reply.calls)
    return checks.output is not None


def check_reply(checks: Checks, reply: ModelReply) -> tuple[Checked | None, ...]:
    """Return an outcome for each of the reply's calls; or, if it has none, for its output.

    Whatever a model writes is a new value, so no mark applies.
    """
    reply = mended(reply, checks.arguments.get, checks.output)
    if reply.calls:
        return tuple(check_call(checks, call.name, call.arguments, {}) for call in reply.calls)
    assert checks.output
    try:
        return (check(checks.output, find_json(reply.text), {}),)
    except ValueError as error:
        return (Checked(error=str(error)),)
