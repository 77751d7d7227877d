"""`check` finds a field that a value cannot have, and never one that it may have."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    RootModel,
    computed_field,
    create_model,
    model_serializer,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from callboard import Agent, File, Model, Team, steps, tool
from callboard._api.team import deployment_of
from callboard._teamfile import load
from callboard._teamfile.fields import unknown_fields

EXAMPLES = Path(__file__).parents[3] / "examples"


@dataclass
class Line:
    price: int


class Author(TypedDict):
    name: str


class Review(BaseModel):
    score: int
    is_done: bool = Field(alias="isDone")
    lines: list[Line]
    author: Author | None
    parent: "Review | None" = None
    by_name: dict[str, Line] = {}
    hidden: SkipJsonSchema[int] = 0
    anything: Any = None
    scan: File | None = None

    @model_validator(mode="before")
    @classmethod
    def same(cls, value):
        return value

    @computed_field
    def grade(self) -> int:
        return self.score


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: int


class Puppy(Dog):
    weeks: int


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    score: int


class Rewritten(BaseModel):
    score: int

    @model_serializer
    def write(self):
        return {"scores": [self.score]}


class Opaque: ...


def returning(annotation):
    def function(input): ...

    function.__annotations__["return"] = annotation
    return function


def warnings(flow, *agents, sub=None, **review):
    agents = [Agent("review", **(review or {"output": Review})), Agent("other"), *agents]
    flows = {"main": flow} | ({"sub": sub} if sub else {})
    team = Team("t", agents=agents, flows=flows, models={"default": Model("m")})
    return [each.cause for each in unknown_fields(deployment_of(team).definition)]


def reading(expression, **review):
    return warnings(["review", steps.gate(when=expression)], **review)


@pytest.mark.parametrize(
    ("expression", "wanted"),
    [
        ("review.scroe > 1", "`review` has no field 'scroe'. Did you mean 'score'?"),
        ("previous['scroe']", "Did you mean 'score'?"),
        ("review.is_done", "Did you mean 'isDone'?"),
        ("review.verdict", "no field 'verdict'"),
        ("review.lines[0].prise", "`review.lines[0]` has no field 'prise'"),
        ("review.lines[1:][-1].prise", "'price'"),
        ("review.lines.price", "`review.lines` is a list"),
        ("review.author.nam.lower()", "'name'"),
        ("review.parent.parent.scroe", "'score'"),
        ("review.by_name.any.prise", "'price'"),
        ("(review.lines | sort(attribute='price') | first).prise", "'price'"),
        ("review.lines | map(attribute='prise') | sum", "An item of `review.lines`"),
        ("review.lines | selectattr('prise', 'gt', 1) | list", "'price'"),
        ("(review.parent or review).scroe", "'score'"),
        ("review.extra | default(review.scroe)", "'score'"),
    ],
)
def test_a_field_that_the_type_lacks_is_found(expression, wanted):
    [warning] = reading(expression)
    assert wanted in warning


@pytest.mark.parametrize(
    "expression",
    [
        "review.score and review.isDone and review.hidden and review.grade",
        "review.scroe | default(0)",
        "review.scroe is defined and review.scroe > 1",
        "'scroe' in review and review.scroe",
        "review.get('scroe') and review.scroe",
        "review.keys() | length and review.author.name.startswith('a')",
        "review.anything.at.all and review.scan['$file'].name",
        "review[input.field].prise",
        "review.lines | map(attribute='tax', default=0) | sum",
        "review.lines | selectattr('tax', 'defined') | sum(attribute='tax')",
        "input.whatever",
    ],
)
def test_what_may_be_there_or_is_guarded_is_left_alone(expression):
    assert reading(expression) == []


SCORED = {"type": "object", "properties": {"score": {"type": "integer"}}}
CLOSED = SCORED | {"additionalProperties": False}
PET = Annotated[Cat | Dog, Field(discriminator="kind")]


@pytest.mark.parametrize(
    ("review", "quiet", "wrong"),
    [
        ({"output": CLOSED}, "score", "verdict"),
        ({"output": SCORED}, "verdict", "scroe"),
        ({"output": SCORED | {"additionalProperties": True}}, "scroe", None),
        ({"output": SCORED | {"patternProperties": {"^s": {}}}}, "scroe", None),
        ({"output": {"type": "object"}}, "scroe", None),
        ({"output": {"$ref": "#/$defs/a", "$defs": {"a": CLOSED}}}, "score", "scroe"),
        ({"output": {"anyOf": [CLOSED, {"type": "null"}]}}, "score", "scroe"),
        ({"output": {"allOf": [SCORED, {"properties": {"scores": {}}}]}}, "scores", "scroe"),
        ({"output": "report"}, "refs", "reffs"),
        ({"output": Open}, "scroe", None),
        ({"output": Rewritten}, "scores", None),
        ({"output": PET}, "lives", "lifes"),
        ({"output": Line | Author | None}, "name", "verdict"),
        ({"output": RootModel[PET]}, "tricks", "weeks"),
        ({"instructions": "It has no schema."}, "scroe", None),
        ({"python": returning(Cat | Line | None)}, "price", "verdict"),
        ({"python": returning(Author)}, "name", "verdict"),
        ({"python": returning(Dog)}, "weeks", "triks"),
        ({"python": returning(Iterator[Line])}, "get('x')", None),
        ({"python": returning(dict)}, "scroe", None),
        ({"python": returning(Opaque)}, "scroe", None),
        ({"python": returning("Unheard")}, "scroe", None),
        ({"python": returning(Cat), "fallback": ["human"]}, "lifes", None),
    ],
)
def test_each_source_of_a_schema_is_read(review, quiet, wrong):
    assert reading(f"review.{quiet}", **review) == []
    if wrong:
        [warning] = reading(f"review.{wrong}", **review)
        assert f"no field '{wrong}'" in warning


def says(template):
    return steps.value(f"{{{{ {template} }}}}")


CAT = Agent("cat", output=Cat)
FLOWS = {
    "until": lambda f: steps.loop("review", until=f"previous.{f} > 1"),
    "score": lambda f: steps.loop("review", score=f"review.{f}"),
    "a later step of a loop": lambda f: steps.loop([says(f"review.{f}"), "review"]),
    "route": lambda f: ["review", steps.route(f"review.{f}", {1: "other"})],
    "after a route": lambda f: [steps.route("1", {1: "review"}, else_=CAT), says(f"previous.{f}")],
    "input": lambda f: ["review", steps.agent("other", input={"a": [f"Is {{{{ review.{f} }}}}"]})],
    "question": lambda f: ["review", steps.gate(question=f"{{{{ review.{f} }}}}?")],
    "after a gate": lambda f: ["review", steps.gate(), says(f"previous.{f}")],
    "a gate's else": lambda f: ["review", steps.gate(else_=says(f"previous.value.{f}"))],
    "as": lambda f: [
        steps.agent("review", as_="r"),
        steps.value({"x": "{{ r }}"}, as_="v"),
        says(f"v.x.{f}"),
    ],
    "item": lambda f: ["review", steps.map("[review]", says(f"item.{f}"))],
    "a map's results": lambda f: [steps.map("input", "review"), says(f"previous[0].{f}")],
    "for": lambda f: [
        steps.map("input", "review"),
        steps.value(f"{{% for r in previous %}}{{{{ r.{f} }}}}{{% endfor %}}"),
    ],
    "branches": lambda f: [steps.parallel(["review", "other"]), says(f"previous.review.{f}")],
    "vote": lambda f: steps.parallel(["review", CAT], join={"vote": f}),
    "agree_on": lambda f: steps.map("input", "review", join={"agree_on": [f"parent.{f}"]}),
    "a winner": lambda f: [
        steps.debate(["review", CAT], join={"vote": "score"}),
        says(f"previous.{f}"),
    ],
    "merge": lambda f: [steps.parallel([CAT], join={"merge": "review"}), says(f"previous.{f}")],
    "keep": lambda f: Agent("lead", delegates=["review"], keep=[f]),
    "accepts": lambda f: [Agent("first", accepts=Review), says(f"input.{f}")],
}


@pytest.mark.parametrize("flow", FLOWS.values(), ids=FLOWS)
def test_a_form_is_followed_through_every_step(flow):
    assert warnings(flow("score")) == []
    [warning] = warnings(flow("scroe"))
    assert warning.endswith("has no field 'scroe'. Did you mean 'score'?")


def test_a_form_is_followed_into_and_out_of_another_flow():
    assert len(warnings(["review", steps.flow("sub")], sub=says("input.scroe"))) == 1
    assert len(warnings([steps.flow("sub"), says("sub.scroe")], sub="review")) == 1


def test_a_name_that_is_bound_twice_or_tested_by_a_route_has_either_form():
    twice = ["review", steps.agent(CAT, as_="review"), says("review.lives + review.score")]
    tested = ["review", steps.route("review.tax is defined", {True: says("review.tax")})]
    shadowed = ["review", steps.value("{% set review = input %}{{ review.tax }}")]

    assert warnings(twice) == warnings(tested) == warnings(shadowed) == []


def test_an_approval_is_checked_against_the_tools_parameters():
    @tool(approval={"when": "arguments.cnets > 5 or arguments.line.prise or arguments.cents"})
    def refund(cents: int, line: Line): ...

    assert warnings(Agent("clerk", tools=[refund])) == [
        "`arguments` has no field 'cnets'. Did you mean 'cents'?",
        "`arguments.line` has no field 'prise'. Did you mean 'price'?",
    ]


NAMES = st.sampled_from(["score", "scores", "core", "label", "labels"])
TREES = st.recursive(
    st.none(),
    lambda inner: st.dictionaries(NAMES, inner, min_size=1) | st.tuples(inner),
    max_leaves=6,
)


def type_of(tree):
    if isinstance(tree, dict):
        return create_model("Made", **{name: (type_of(each), ...) for name, each in tree.items()})
    return list[type_of(tree[0])] if tree else int


def paths(tree, start):
    """Yield each path into the tree, with the object that it ends at, if any."""
    yield start, tree if isinstance(tree, dict) else None
    if isinstance(tree, dict):
        for name, each in tree.items():
            yield from paths(each, f"{start}.{name}")
    elif tree:
        yield from paths(tree[0], f"{start}[0]")


@pytest.mark.full
@settings(max_examples=25, deadline=None)
@given(st.dictionaries(NAMES, TREES, min_size=1), NAMES, st.booleans())
def test_exactly_the_absent_fields_are_found(tree, name, as_json_schema):
    model = type_of(tree)
    output = model.model_json_schema() if as_json_schema else model
    every = dict(paths(tree, "review"))
    near = {path: found for path, found in every.items() if found}

    assert reading(" or ".join(every), output=output) == []
    if not as_json_schema:
        found = reading(" or ".join(f"{path}.{name}" for path in near), output=output)
        lacking = [path for path, fields in near.items() if name not in fields]
        assert [each.split("`")[1] for each in found] == lacking


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*/team.yaml")), ids=lambda p: p.parent.name)
def test_the_examples_get_no_warning(path):
    assert unknown_fields(load(path)) == []


def test_a_template_of_instructions_is_checked_against_what_the_agent_accepts():
    template = {"template": "{{ input.scroe }} {{ input.verdict }} {{ metadata.scroe }}"}

    [warning] = warnings(Agent("clerk", accepts=Review, instructions=template))

    assert warning == "`input` has no field 'scroe'. Did you mean 'score'?"


def test_an_input_may_use_any_name_that_its_type_takes():
    class Order(BaseModel, populate_by_name=True):
        customer_name: str = Field(alias="customerName")

    flow = [Agent("first", accepts=Order), says("input.customer_name or input.customerName")]

    assert warnings(flow) == []


def test_a_sleep_passes_its_form_on_and_a_signal_may_be_anything():
    read = steps.gate(when="previous.scor")
    assert len(warnings(["review", steps.sleep("1d"), read])) == 1
    assert len(warnings(["review", steps.sleep(until="previous.when")])) == 1
    assert warnings(["review", steps.wait("n", timeout=1, else_="review"), read]) == []
    late = [steps.gate(when=f"previous.value.{name}") for name in ("score", "scor")]
    found = [warnings(["review", steps.wait("n", timeout=1, else_=each)]) for each in late]
    assert list(map(len, found)) == [0, 1]
