"""Each kind of step is declared in full, since checks, plans and graphs read nothing else."""

import inspect
from typing import Any, ForwardRef, Literal, get_args, get_origin

import pytest

from callboard import steps
from callboard.actors.router.evolve import APPLIERS, NODES
from callboard.contracts import plan
from callboard.contracts.events.task import TaskEvent
from callboard.contracts.steps import (
    CHILD_ROLES,
    KEY_ROLES,
    SPECS,
    BaseStepSpec,
    JoinSpec,
    Key,
    keys_of,
)

every_kind = pytest.mark.parametrize("kind", SPECS)


def types_in(annotation):
    yield annotation
    if get_origin(annotation) is not Literal:
        for inner in get_args(annotation):
            yield from types_in(inner)


def is_step(annotation):
    is_class = inspect.isclass(annotation) and issubclass(annotation, BaseStepSpec)
    return is_class or isinstance(annotation, ForwardRef) or annotation == "StepSpec"


def test_every_kind_has_keys_a_stored_form_a_behaviour_and_a_function():
    assert {spec.compiles_to for spec in SPECS.values()} == set(get_args(plan.Step))
    assert set(SPECS) == set(NODES) - {"undo"} == set(steps.__all__) - {"Join", "Step"}


@every_kind
def test_a_behaviour_is_written_for_its_own_stored_form(kind):
    (base,) = next(c for c in NODES[kind].__mro__ if "__orig_bases__" in vars(c)).__orig_bases__
    assert get_args(base) == (SPECS[kind].compiles_to,)


@every_kind
def test_every_key_is_stored_and_every_stored_field_has_a_key(kind):
    keys = keys_of(SPECS[kind])
    filled_by_the_compiler = {"agent": {"summary_tokens"}, "flow": {"body", "names"}}
    assert next(iter(keys)) == kind
    assert {key.stored_as for key in keys.values()} == (
        set(SPECS[kind].compiles_to.__struct_fields__)
        - set(plan.BaseStep.__struct_fields__)
        - filled_by_the_compiler.get(kind, set())
    )


@every_kind
def test_a_key_that_can_hold_a_step_a_join_or_text_declares_its_role(kind):
    for field, key in keys_of(SPECS[kind]).items():
        info = SPECS[kind].model_fields[field]
        types = list(types_in(info.annotation))
        assert any(map(is_step, types)) == (key.role in CHILD_ROLES), field
        assert (JoinSpec in types) == (key.role == "join"), field
        if str in types or Any in types:
            assert any(isinstance(each, Key) for each in info.metadata), field


@every_kind
def test_kinds_that_share_a_key_agree_on_what_it_holds(kind):
    for field, key in keys_of(SPECS[kind]).items():
        roles = {key.role, KEY_ROLES[field.removesuffix("_")]}
        assert len(roles) == 1 or roles <= set(CHILD_ROLES) - {"cases"}, field


@every_kind
def test_the_python_function_takes_every_key(kind):
    _, *named, _ = inspect.signature(getattr(steps, kind)).parameters
    assert {kind, *named} - ({"until"} if kind == "sleep" else set()) == set(keys_of(SPECS[kind]))


def test_every_task_event_has_an_applier():
    assert set(APPLIERS) == set(get_args(TaskEvent))
