"""The team file's schema. A team written in Python is held in the same form."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainValidator,
    TypeAdapter,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from callboard.contracts.plan import ToolEffect
from callboard.contracts.quotas import Period
from callboard.contracts.schedules import Missed, Timing
from callboard.contracts.spec import Count, Duration, DurationOrZero, Name, Names, Spec, Texts
from callboard.contracts.steps import StepSpec
from callboard.contracts.tenants import MAX_TENANT_CHARACTERS, is_tenant_name


def _a_type(value: object) -> object:
    """Unions, generics and aliases are not classes, and share no base."""
    if not isinstance(value, type) and type(value).__module__ not in _TYPING_MODULES:
        raise ValueError("this is not a type")
    return value


_TYPING_MODULES = ("typing", "typing_extensions", "types", "collections.abc")
Function: TypeAlias = str | SkipJsonSchema[Callable[..., Any]]
"""`file.py:name`, `module:name`, or the function itself."""
Schema: TypeAlias = str | dict[str, Any] | SkipJsonSchema[Annotated[Any, AfterValidator(_a_type)]]
"""Any type that pydantic can validate or its `file.py:Name`, a JSON Schema, or `report`."""


class PriceSpec(Spec):
    input: float = Field(ge=0, description="USD per million input tokens.")
    output: float = Field(ge=0, description="USD per million output tokens.")
    cached_input: Annotated[float, Field(ge=0)] | None = Field(
        default=None, description="For input read from the cache. Default: `input`."
    )
    cache_write: Annotated[float, Field(ge=0)] | None = Field(
        default=None, description="For input written to the cache. Default: `input`."
    )


class BudgetSpec(Spec):
    tokens: Count | None = None
    usd: Annotated[float, Field(gt=0)] | None = None
    warn_at: float = Field(default=0.8, gt=0, le=1, description="The share at which to warn.")


class QuotaSpec(Spec):
    tokens: Count | None = None
    usd: Annotated[float, Field(gt=0)] | None = None
    per: Period = Field(description="A calendar hour, day or month, in UTC.")

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if self.tokens is None and self.usd is None:
            raise ValueError("a quota needs a limit: add `usd`, `tokens` or both")
        return self


def _tenant(name: str) -> str:
    if not is_tenant_name(name):
        raise ValueError(f"a tenant has 1 to {MAX_TENANT_CHARACTERS} characters, and no / or @")
    return name


class QuotasSpec(Spec):
    team: QuotaSpec | None = Field(default=None, description="For all tasks together.")
    tenant: QuotaSpec | None = Field(default=None, description="For each tenant.")
    tenants: dict[Annotated[str, AfterValidator(_tenant)], QuotaSpec] = Field(
        default={}, description="For these tenants, in place of `tenant`."
    )


class BreakerSpec(Spec):
    failures: Count = 3
    window: Count = Field(default=5, description="How many of the latest tasks are counted.")
    cooldown: Duration = 60
    max_wait: DurationOrZero | None = Field(
        default=None,
        description="How long work waits for a model or tool. Default: 0, and 5m for a batch.",
    )


class BackoffSpec(Spec):
    first: Duration = 1
    longest: Duration = 8


class ModelSpec(Spec):
    name: str | None = None
    local: str | None = Field(
        default=None, description="A hub name or a folder. The model runs here."
    )
    base_url: str | None = None
    api_key_env: str | None = Field(
        default=None, description="The name of the variable with the key."
    )
    api: Literal["chat", "responses", "messages"] = Field(
        default="chat", description="The server's protocol."
    )
    headers: dict[str, str] = Field(default={}, description="Sent with every call.")
    concurrency: Count | None = Field(default=None, description="Calls at once, per process.")
    price: PriceSpec | None = None
    max_output_tokens: Count | None = None
    context_window: Count | None = None
    stream: bool = False
    timeout: Duration = Field(default=300, description="For one call.")
    options: dict[str, Any] = Field(default={}, description="Passed to the endpoint.")
    breaker: BreakerSpec | None = None


class ApprovalSpec(Spec):
    by: list[Name] = Field(default=["human"], min_length=1)
    when: str | None = None
    timeout: Duration | None = Field(default=None, description="After this, a person has said no.")


def _approval(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("`approval` names who decides: write `approval: human`, or leave it out")
    if isinstance(value, str | list):
        value = {"by": value}
    if isinstance(value, dict) and isinstance(value.get("by"), str):
        return {**value, "by": [value["by"]]}
    return value


Approval = Annotated[
    ApprovalSpec,
    BeforeValidator(_approval, json_schema_input_type=Name | list[Name] | ApprovalSpec),
]


class EmbeddingsSpec(Spec):
    name: str | None = Field(default=None, description="A model at an embeddings endpoint.")
    local: str | None = Field(default=None, description="A model that runs here.")
    base_url: str | None = None
    api_key_env: str | None = None


class ToolSpec(Spec):
    builtin: str | None = None
    python: Function | None = None
    description: str | None = None
    effect: ToolEffect | None = None
    approval: Approval | None = None
    timeout: Duration | None = None
    retries: Annotated[int, Field(ge=0)] | None = None
    cache: bool = Field(default=False, description="Reuse a `read` tool's results within a task.")
    stale: bool = Field(default=False, description="Serve its last result while it is down.")
    poll: Duration | None = Field(
        default=None, description="A `read` tool's repeats are expected, and this far apart."
    )
    undo: Function | None = Field(
        default=None, description="Reverses a call, if its task fails or is cancelled."
    )
    untrusted: bool = Field(default=False, description="Its results count as outside text.")
    breaker: BreakerSpec | None = None
    roots: Texts | None = None
    encoding: str | None = Field(default=None, description="Of text files, in place of UTF-8.")
    hosts: Texts | None = None
    provider: Literal["searxng", "brave"] | None = None
    url: str | None = Field(default=None, description="A database's, or a search server's.")
    api_key_env: str | None = None
    max_bytes: Count | None = None
    max_results: Count | None = None
    max_rows: Count | None = None
    max_memory_mb: Count | None = None
    collection: str | None = Field(default=None, description="A name, or `task` for one per task.")
    notes: str | None = Field(default=None, description="A folder to load into the collection.")
    rows: str | None = Field(default=None, description="A CSV or JSON Lines file to load into it.")
    column: str | None = Field(default=None, description="The column of `rows` that is searched.")
    search: Literal["meaning", "words", "both"] | None = None
    embeddings: EmbeddingsSpec | None = None
    mcp: list[str] | str | None = Field(default=None, description="A server's command, or its URL.")
    allow: Texts | None = Field(default=None, description="Which of the server's tools to offer.")
    prefix: str | None = Field(default=None, description="Goes before the server's tools' names.")
    optional: bool | None = Field(
        default=None, description="While the server is down, agents go on without its tools."
    )
    env: dict[str, str] | None = Field(default=None, description="The server's environment.")
    headers: dict[str, str] | None = None


TEMPLATE_NAMES = ("input", "metadata", "tenant", "task_id")
"""What a template of instructions can use."""


class InstructionsSpec(Spec):
    file: str | None = Field(default=None, description="Its text is literal.")
    template: str | None = Field(default=None, description="Sees `input` and `metadata`.")
    python: Function | None = Field(default=None, description="Of the input and a Context.")

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(source is not None for _, source in self) != 1:
            raise ValueError(
                "`instructions` is text, or has one of `file`, `template` and `python`"
            )
        return self


def _instructions(value: object) -> str | InstructionsSpec:
    if isinstance(value, str):
        return value
    if isinstance(value, os.PathLike):
        value = {"file": value}
    if callable(value):
        value = {"python": value}
    if not isinstance(value, dict):
        raise ValueError(
            "`instructions` must be text, or have one of `file`, `template` and `python`. "
            "If it is text, put it in quotes"
        )
    paths = {key: os.fspath(part) for key, part in value.items() if isinstance(part, os.PathLike)}
    return InstructionsSpec.model_validate(value | paths)


Instructions: TypeAlias = Annotated[
    str | InstructionsSpec,
    PlainValidator(_instructions, json_schema_input_type=str | InstructionsSpec),
]


class HistorySpec(Spec):
    turns: Count = Field(default=10, description="Failed and cancelled ones too.")
    tools: bool = Field(default=False, description="Show the agent the calls that it made.")
    summary: bool = Field(default=False, description="Summarise older turns.")


def _history(value: object) -> int | HistorySpec:
    if isinstance(value, dict):
        return HistorySpec.model_validate(value)
    return TypeAdapter(NonNegativeInt).validate_python(value)


History: TypeAlias = Annotated[
    int | HistorySpec, PlainValidator(_history, json_schema_input_type=NonNegativeInt | HistorySpec)
]


class AgentGuardSpec(Spec):
    output: Function = Field(description="Returns the output, or raises ToolError to refuse it.")


class AgentSpec(Spec):
    description: str = ""
    instructions: Instructions = ""
    model: Name | None = None
    python: Function | None = None
    a2a: str | None = Field(default=None, description="The URL of a remote agent that does it.")
    headers: dict[str, str] = Field(default={}, description="Sent with every `a2a` request.")
    skill: str | None = Field(default=None, description="Which of the remote agent's to use.")
    accepts: Schema | None = None
    output: Schema | None = None
    tools: Names = []
    delegates: Names = []
    handoffs: Names = Field(default=[], description="Agents that it may hand the conversation to.")
    must_use: Texts = Field(default=[], description="No answer counts before these have been used.")
    fallback: Names = []
    max_children: Count = 4
    max_steps: Count = 12
    timeout: Duration | None = Field(
        default=None, description="Working time: not queueing or waiting."
    )
    retries: int = Field(default=2, ge=0)
    concurrency: Count | None = Field(default=None, description="Per process.")
    budget: BudgetSpec | None = Field(
        default=None, description="For one assignment and its delegates."
    )
    breaker: BreakerSpec | None = None
    history: History = 0
    guard: AgentGuardSpec | None = None
    max_result_chars: int = Field(default=16_000, ge=200, description="Longer results become refs.")
    keep_rounds: Count | None = Field(default=None, description="Older rounds are summarised.")
    keep: Texts = Field(
        default=[], description="Fields of results that summaries keep word for word."
    )

    @property
    def has_model_loop(self) -> bool:
        return self.python is None and self.a2a is None

    @property
    def helpers(self) -> list[str]:
        """The agents that it can give work to."""
        return [*self.delegates, *self.handoffs]


class LimitsSpec(Spec):
    requests_per_minute: Count = Field(default=600, description="For each identity and gateway.")
    body_bytes: Count = 2**20
    queue_depth: Count = Field(default=10_000, description="Above this, new tasks are refused.")


class WebhookSpec(Spec):
    url: str
    secret_env: str = Field(description="The name of the variable with the signing secret.")


class TeamGuardSpec(Spec):
    input: Function = Field(description="Returns the input, or raises ToolError to refuse it.")


class ScheduleSpec(Spec):
    cron: str = Field(description="Minute, hour, day, month, weekday. Seconds may come first.")
    timezone: str = Field(default="UTC", description="As in Europe/Paris.")
    flow: Name = "main"
    input: Any = ""
    missed: Missed = Field(default="latest", description="Which to run after an outage.")

    @property
    def timing(self) -> Timing:
        return Timing(" ".join(self.cron.split()), self.timezone)


class ExposeSpec(Spec):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$", max_length=64)] | None = Field(
        default=None, description="What callers know it as. Default: the flow's name."
    )
    description: str = Field(default="", description="Tells a caller when to use it.")
    accepts: Schema | None = Field(default=None, description="Default: one text, `input`.")


class TeamSpec(Spec):
    team: Name
    models: dict[Name, ModelSpec] = {}
    tools: dict[Name, ToolSpec] = {}
    agents: dict[Name, AgentSpec] = Field(min_length=1)
    flows: dict[Name, StepSpec] = {}
    schedules: dict[Name, ScheduleSpec] = {}
    expose: dict[Name, ExposeSpec] = Field(default={}, description="Offered over MCP and A2A.")
    budget: BudgetSpec | None = Field(default=None, description="For each task.")
    quotas: QuotasSpec = QuotasSpec.model_construct()
    deadline: Duration | None = Field(default=None, description="For each task, waiting included.")
    bus: str | None = None
    deps: Function | SkipJsonSchema[Any] = Field(
        default=None, description="Gives `deps` to any process that was handed none."
    )
    guard: TeamGuardSpec | None = None
    screen: Name | None = Field(default=None, description="An agent that can refuse any input.")
    limits: LimitsSpec = Field(default=LimitsSpec.model_construct(), description="For the gateway.")
    webhook: WebhookSpec | None = None
    retention: Duration | None = Field(
        default=None, description="How long after it ends a task is purged."
    )
    max_hops: Count = Field(default=8, description="How deep delegation may go.")
    silence: Duration = Field(default=120, description="After this, a silent agent is unavailable.")
    backoff: BackoffSpec = BackoffSpec.model_construct()
    breaker: BreakerSpec = BreakerSpec.model_construct()
