"""The keys of each kind of step, and what each key holds.

This is the only description of a step's structure. The checks, the plan compiler, the Python
API and both graphs read it, and have no code for any one kind. A kind declares:

- `compiles_to`, its stored form in `plan.py`;
- a `Key` on each field that is more than a setting stored under its own name;
- optionally `errors`, `unused` and `figure`, for what is special to it.

The classes have no docstrings, because pydantic would copy them into the editor's schema.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeAlias, get_args

from pydantic import BeforeValidator, Discriminator, Field, Tag

from callboard.contracts import plan as p
from callboard.contracts.spec import Count, Duration, Name, Spec, Texts
from callboard.contracts.values import as_text
from callboard.contracts.waits import SIGNAL_NAME

ChildRole = Literal[
    "sequence",  # Steps that run one after another.
    "branches",  # Steps that run at once.
    "cases",  # Steps by label, of which one runs.
    "each",  # A step that runs for every `item`. The names that it binds stay inside it.
    "round",  # A step that is repeated.
    "else",  # The step that runs when the others do not apply or succeed.
]
Role = Literal[
    ChildRole,
    "agent",  # The agent that does the step, and gives its name to the output.
    "peers",  # Agents that run at once.
    "flow",  # Another flow of the team, which gives its name to the output.
    "join",
    "expression",
    "template",
    "setting",
]
CHILD_ROLES: tuple[Role, ...] = get_args(ChildRole)
Where: TypeAlias = tuple[object, ...]
"""The keys and positions that lead to a value in the team file."""
Faults: TypeAlias = Iterator[tuple[Where, str]]
"""Messages for the team's author, each with the place in the step that it is about."""


@dataclass(frozen=True)
class Key:
    """What one key of a step holds, and how the plan stores it."""

    role: Role = "setting"
    stored_as: str = ""
    """The field of the stored form, if its name differs from the key's."""
    convert: Callable[[Any], object] = lambda value: value
    """Turns a setting into its stored value."""


class Figure(NamedTuple):
    """The step's own node in a flowchart."""

    shape: Literal["box", "data", "subflow", "repeat", "decision"]
    label: str
    exit_test: str = ""
    """For a step with a `round`: the label of the decision that follows each round."""


class JoinSpec(Spec):
    need: Count | Literal["all"] | None = None
    first: bool = False
    timeout: Duration | None = None
    vote: str | None = None
    agree_on: Texts = []
    arbiter: Name | None = None
    merge: Name | None = None


_Join: TypeAlias = Annotated[JoinSpec | None, Key("join")]
_Else: TypeAlias = Annotated["StepSpec | None", Key("else", "otherwise")]
_Expression: TypeAlias = Annotated[str | None, Key("expression")]


class BaseStepSpec(Spec):
    compiles_to: ClassVar[type[p.Step]]

    input: Any = None
    as_: Name | None = Field(default=None, alias="as")
    summarize: Count | None = Field(
        default=None, description="Hand on a summary of this many tokens."
    )

    def errors(self) -> Faults:
        """Yield the mistakes that only this kind of step can have."""
        return iter(())

    def unused(self) -> Faults:
        """Yield the keys that have no effect, given the step's other keys."""
        return iter(())

    def figure(self) -> Figure | None:
        """Return the step's own node in a flowchart, or None to draw only what it contains."""
        is_drawn_by_content = self.values("agent", "sequence", "branches")
        return None if is_drawn_by_content else Figure("box", self.compiles_to.kind())

    def values(self, *roles: Role) -> list[tuple[Where, Any]]:
        """Return what the keys with these roles hold, one step, name or text at a time."""
        found: list[tuple[Where, Any]] = []
        for field, key in keys_of(type(self)).items():
            if key.role not in roles or (value := getattr(self, field)) is None:
                continue
            name = field.removesuffix("_")
            if key.role in ("sequence", "branches", "peers", "cases"):
                entries = value.items() if key.role == "cases" else enumerate(value)
                found += [((name, place), each) for place, each in entries]
            else:
                found.append(((name,), value))
        return found

    def first(self, *roles: Role) -> Any:
        """Return the first of `values`, or None."""
        return next((value for _, value in self.values(*roles)), None)


@cache
def keys_of(kind: type[BaseStepSpec]) -> dict[str, Key]:
    """Return the kind's keys by field name, without those that every step has."""
    keys = {}
    for field, info in kind.model_fields.items():
        if field not in BaseStepSpec.model_fields:
            key = next((each for each in info.metadata if isinstance(each, Key)), Key())
            keys[field] = replace(key, stored_as=key.stored_as or field)
    return keys


class AgentStepSpec(BaseStepSpec):
    compiles_to = p.AgentStep

    agent: Annotated[Name, Key("agent")]


class DoSpec(BaseStepSpec):
    compiles_to = p.DoStep

    do: Annotated[list["StepSpec"], Key("sequence", "steps")] = Field(min_length=1)


class ValueSpec(BaseStepSpec):
    compiles_to = p.ValueStep

    value: Annotated[Any, Key("template")]

    def unused(self) -> Faults:
        if "input" in self.model_fields_set:
            yield (
                ("input",),
                "A `value` step cannot see its own `input`. Write what it needs in `value`.",
            )

    def figure(self) -> Figure:
        return Figure("data", self.as_ or "value")


class ParallelSpec(BaseStepSpec):
    compiles_to = p.ParallelStep

    parallel: Annotated[list["StepSpec"], Key("branches", "branches")] = Field(min_length=1)
    join: _Join = None


class MapSpec(BaseStepSpec):
    compiles_to = p.MapStep

    map: Annotated[str, Key("expression", "items")]
    do: Annotated["StepSpec", Key("each", "body")]
    concurrency: Count = 8
    join: _Join = None

    def unused(self) -> Faults:
        join = self.join or JoinSpec()
        if "input" in self.model_fields_set and not (join.arbiter or join.merge):
            yield (
                ("input",),
                "A map's `input` reaches only an arbiter or a merger, and this has neither. Write "
                "the list in `map`, or put `input` on the step under `do`.",
            )

    def figure(self) -> Figure:
        return Figure("repeat", f"map {self.map}")


class RouteSpec(BaseStepSpec):
    compiles_to = p.RouteStep

    route: Annotated[str, Key("expression", "on")]
    cases: Annotated[dict[Any, "StepSpec"], Key("cases")]
    else_: _Else = Field(default=None, alias="else")

    def errors(self) -> Faults:
        if not all(isinstance(case, str | int | float | None) for case in self.cases):
            yield ("cases",), "A case is text, a number, true, false or null."
        elif len(set(map(as_text, self.cases))) < len(self.cases):
            yield ("cases",), "Two cases are the same as text. Keep only one."

    def figure(self) -> Figure:
        return Figure("decision", self.route)


class LoopSpec(BaseStepSpec):
    compiles_to = p.LoopStep

    loop: Annotated["StepSpec", Key("round", "body")]
    until: _Expression = None
    max_rounds: int = Field(default=5, ge=1, le=10_000)
    score: _Expression = None
    patience: Count | None = None
    else_: _Else = Field(default=None, alias="else")

    def errors(self) -> Faults:
        if self.patience and not self.score:
            yield ("patience",), "`patience` needs a `score` to watch. Add one."

    def unused(self) -> Faults:
        if self.else_ and not self.until:
            yield (
                ("else",),
                "`else` runs when `until` is not met, and this loop has no `until`. Add one.",
            )
        if self.patience and self.patience >= self.max_rounds:
            yield (
                ("patience",),
                f"The loop ends after {self.max_rounds} rounds, before `patience` can stop it. "
                "Lower it, or raise `max_rounds`.",
            )

    def figure(self) -> Figure:
        label = f"loop, up to {self.max_rounds} rounds"
        return Figure("repeat", label, exit_test=self.until or "last round?")


class DebateSpec(BaseStepSpec):
    compiles_to = p.DebateStep

    debate: Annotated[list[Name], Key("peers", "peers")] = Field(min_length=2)
    max_rounds: int = Field(default=3, ge=1, le=10_000)
    join: _Join = None

    def errors(self) -> Faults:
        if len(set(self.debate)) < len(self.debate):
            yield ("debate",), "A peer is listed twice. Keep only one."

    def unused(self) -> Faults:
        if self.join and self.join.first and self.join.need in (None, 1):
            yield (
                ("join", "first"),
                "With `first`, the first answer ends the debate in round one. Set `need` above 1.",
            )

    def figure(self) -> Figure:
        return Figure("repeat", f"debate, up to {self.max_rounds} rounds")


class GateSpec(BaseStepSpec):
    compiles_to = p.GateStep

    gate: Annotated[
        Literal["blocking", "advisory"],
        Key(stored_as="blocking", convert=lambda mode: mode == "blocking"),
    ]
    question: Annotated[str | None, Key("template")] = None
    when: _Expression = None
    rate: Annotated[float, Field(ge=0, le=1)] | None = None
    timeout: Annotated[Duration | None, Key(stored_as="timeout_seconds")] = None
    else_: _Else = Field(default=None, alias="else")

    def unused(self) -> Faults:
        for key, given in (("timeout", self.timeout), ("else", self.else_)):
            if given and self.gate == "advisory":
                yield (
                    (key,),
                    f"An advisory gate never waits, so `{key}` is not used. Make it blocking.",
                )
        if self.gate == "blocking" and self.rate is not None and not self.when:
            yield (
                ("rate",),
                "This gate never blocks: what `rate` picks is reviewed without waiting. Say in "
                "`when` what must wait, remove `rate` to hold everything, or make the gate "
                "advisory.",
            )

    def figure(self) -> Figure:
        return Figure("decision", f"{self.gate} gate")


class UntilSpec(Spec):
    until: str


def _sleep_form(value: object) -> str:
    return "<until>" if isinstance(value, dict | UntilSpec) else "<duration>"


class SleepSpec(BaseStepSpec):
    compiles_to = p.SleepStep

    sleep: Annotated[
        Annotated[Duration, Tag("<duration>")] | Annotated[UntilSpec, Tag("<until>")],
        Discriminator(_sleep_form),
        Key(stored_as="when", convert=lambda when: getattr(when, "until", when)),
    ]

    def values(self, *roles: Role) -> list[tuple[Where, Any]]:
        if isinstance(self.sleep, UntilSpec) and "expression" in roles:
            return [(("sleep", "until"), self.sleep.until)]
        return super().values(*roles)

    def figure(self) -> Figure:
        when = self.sleep.until if isinstance(self.sleep, UntilSpec) else self.sleep
        return Figure("box", f"sleep {p.SleepStep(when).note()}")


class WaitSpec(BaseStepSpec):
    compiles_to = p.WaitStep

    wait: Annotated[str, Field(pattern=SIGNAL_NAME), Key(stored_as="signal")]
    timeout: Annotated[Duration | None, Key(stored_as="timeout_seconds")] = None
    else_: _Else = Field(default=None, alias="else")

    def unused(self) -> Faults:
        if self.else_ and not self.timeout:
            yield ("else",), "`else` runs when the `timeout` passes, and there is none. Add one."

    def figure(self) -> Figure:
        return Figure("decision", f"wait for {self.wait}")


class FlowSpec(BaseStepSpec):
    compiles_to = p.FlowStep

    flow: Annotated[Name, Key("flow")]

    def figure(self) -> Figure:
        return Figure("subflow", f"flow {self.flow}")


AnyStep: TypeAlias = (
    Annotated[AgentStepSpec, Tag("<agent>")]
    | Annotated[DoSpec, Tag("<do>")]
    | Annotated[ValueSpec, Tag("<value>")]
    | Annotated[ParallelSpec, Tag("<parallel>")]
    | Annotated[MapSpec, Tag("<map>")]
    | Annotated[RouteSpec, Tag("<route>")]
    | Annotated[LoopSpec, Tag("<loop>")]
    | Annotated[DebateSpec, Tag("<debate>")]
    | Annotated[GateSpec, Tag("<gate>")]
    | Annotated[SleepSpec, Tag("<sleep>")]
    | Annotated[WaitSpec, Tag("<wait>")]
    | Annotated[FlowSpec, Tag("<flow>")]
)
SPECS: dict[str, type[BaseStepSpec]] = {
    spec.compiles_to.kind(): spec for spec, _ in map(get_args, get_args(AnyStep))
}
STEP_KINDS = sorted(SPECS, key=lambda kind: kind == "do")
"""The keys that identify a step's kind. `do` is tried last, because a `map` has that key too."""
KEY_ROLES = {
    field.removesuffix("_"): key.role
    for spec in SPECS.values()
    for field, key in keys_of(spec).items()
}
"""Each key's role, for reading a step whose kind is not known yet."""


@cache
def has_role(kind: str, *roles: Role) -> bool:
    """Whether `kind` is a kind of step that has a key with one of these roles."""
    return kind in SPECS and any(key.role in roles for key in keys_of(SPECS[kind]).values())


def _step_kind(step: object) -> str | None:
    keys = step if isinstance(step, dict) else getattr(step, "__dict__", ())
    return next((f"<{kind}>" for kind in STEP_KINDS if kind in keys), None)


def _long_form(step: object) -> object:
    if isinstance(step, str):
        return {"agent": step}
    return {"do": step} if isinstance(step, list) else step


StepSpec: TypeAlias = Annotated[AnyStep, Discriminator(_step_kind), BeforeValidator(_long_form)]
"""A name is short for `{agent: name}`, and a list for `{do: list}`."""
