"""One agent's declaration, resolved once into what its turns and effects need."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace
from pydantic import BaseModel

from callboard.actors.agent.rules import as_ordered
from callboard.actors.agent.validation import Checks, with_users_code
from callboard.actors.definition import Definition
from callboard.actors.models.prices import context_window_of, price_of
from callboard.actors.toolbox import Toolbox
from callboard.actors.tools.base import BoundTool, Shape, is_note_on
from callboard.actors.tools.files import for_task
from callboard.actors.tools.python import BoundAgent, bind_agent, bind_guard
from callboard.actors.tools.shapes import recorded_shape
from callboard.actors.tools.type_shape import TypeShape
from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.events.assignment import Brief, ModelAdopted, Offer
from callboard.contracts.messages import Assign
from callboard.contracts.models import ToolOffer
from callboard.contracts.plan import UNDO_SUFFIX, ToolRule
from callboard.contracts.team import AgentSpec, ModelSpec, Schema, ToolSpec
from callboard.contracts.usage import Amount, Price
from callboard.contracts.values import as_text

DEFAULT_OUTPUT_TOKENS = 4096
REASONING_OUTPUT_TOKENS = 16_384
_REASONS = re.compile(
    r"(?i)\b(gpt-[5-9]|o[1-9]\b|claude-[a-z]+-[4-9]|gemini-(2\.5|[3-9])|grok-[4-9])|reasoner"
)
SUMMARISE = (
    "Summarise the text that you are given in at most {words} words. Keep names, numbers and "
    "anything of the form ref:... exactly. Reply with the summary alone."
)


def _string_argument(name: str, description: str, **others: Json) -> dict[str, Json]:
    properties = {name: {"type": "string", "description": description}, **others}
    return {
        "type": "object",
        "properties": properties,
        "required": [name],
        "additionalProperties": False,
    }


READ_REF = Offer(
    ToolOffer(
        "read_ref",
        "Reads a stored result, one page at a time.",
        _string_argument(
            "ref", "A reference that starts with ref:", page={"type": "integer", "minimum": 1}
        ),
    ),
    source="read_ref",
)
QUESTION = _string_argument("question", "Complete in itself: they cannot see this conversation.")
TASK = _string_argument("task", "Complete in itself: the agent cannot see this conversation.")


class Verdict(BaseModel):
    approve: bool
    reason: str = ""


@dataclass
class ResolvedAgent:
    name: str
    definition: Definition
    toolbox: Toolbox
    offers: list[Offer] = field(default_factory=list)
    tools: dict[str, BoundTool] = field(default_factory=dict)
    function: BoundAgent | None = None
    clashes: list[Failure] = field(default_factory=list)
    """A note for each tool of an optional server that is left out because its name is taken."""

    @cached_property
    def spec(self) -> AgentSpec:
        return self.definition.spec.agents[self.name]

    @cached_property
    def instructor(self) -> BoundAgent | None:
        """The function that writes its instructions, if one does."""
        source = self.spec.instructions
        if isinstance(source, str) or source.python is None:
            return None
        return bind_agent(self.definition.function(source.python))

    @cached_property
    def guards(self) -> dict[str, BoundAgent]:
        """Every agent's output guard, since this one may stand in for any of them."""
        agents = self.definition.spec.agents.items()
        return {
            n: bind_guard(self.definition.function(a.guard.output)) for n, a in agents if a.guard
        }

    @cached_property
    def model(self) -> str | None:
        return self.definition.callable_model_of(self.name)

    @cached_property
    def price(self) -> Price | None:
        return price_of(self.model_spec, self.definition.env)

    @cached_property
    def rules(self) -> dict[str, ToolRule]:
        return {source: self.definition.rule_of(source) for source in self.spec.tools}

    @property
    def model_spec(self) -> ModelSpec:
        return self.definition.spec.models[self.model or ""]

    @property
    def model_name(self) -> str:
        return self.model_spec.name or self.model_spec.local or self.model or ""

    @cached_property
    def listed_window(self) -> int | None:
        """The model's context window. Looking it up is slow, so only long conversations do."""
        return context_window_of(self.model_spec)

    def output_of(self, order: Assign) -> Schema | None:
        if order.summary_tokens:
            return None
        if order.review:
            return Verdict
        agents = self.definition.spec.agents
        if (first := agents.get(order.step_agent or "")) and first.output is not None:
            return first.output
        return agents.get(order.stands_in_for or "", self.spec).output

    def _guards_of(self, order: Assign) -> tuple[str, ...]:
        """The step's own agent has the last word."""
        if order.summary_tokens or order.review or not self.guards:
            return ()
        owners = dict.fromkeys([order.step_agent, order.stands_in_for, self.name])
        return tuple(name for name in reversed(owners) if name and name in self.guards)

    def output_shape(self, order: Assign) -> Shape | None:
        schema = self.output_of(order)
        return None if schema is None else self.definition.shape(schema)

    def parameters(self, offer: Offer) -> Shape:
        if shape := self._own_parameters(offer):
            return shape
        own = next((each for each in self.offers if each.tool.name == offer.tool.name), None)
        if own is None or self.is_optional(offer):
            return recorded_shape(as_text(offer.tool.parameters))
        return self.definition.shape(own.tool.parameters)

    def is_optional(self, offer: Offer) -> bool:
        spec = self.definition.spec.tools.get(offer.source)
        return offer.kind == "tool" and bool(spec and spec.optional)

    def lacks(self, source: str, assignment: str) -> list[Failure]:
        """Notes on the tools of this entry that an assignment which starts now goes without."""
        clashes = (note for note in self.clashes if is_note_on(source, note))
        return [*self.toolbox.notes(source, assignment), *clashes]

    def spec_with_undo(self, source: str) -> ToolSpec | None:
        spec = self.definition.tool_spec(source) if source in self.spec.tools else None
        return spec if spec and spec.undo is not None else None

    async def tool_for(self, offer: Offer) -> BoundTool | None:
        if offer.source.endswith(UNDO_SUFFIX):
            has_undo = self.spec_with_undo(offer.source.removesuffix(UNDO_SUFFIX))
            return (await self.toolbox.open(offer.source))[0] if has_undo else None
        if self.is_optional(offer) and offer.source in self.spec.tools:
            return await self.toolbox.find(offer.source, offer.tool.name)
        return self.tools.get(offer.tool.name)

    def _own_parameters(self, offer: Offer) -> Shape | None:
        if offer.kind == "tool" and offer.tool.name in self.tools and not self.is_optional(offer):
            return self.tools[offer.tool.name].parameters
        if offer.kind == "delegate" and not offer.bare_input:
            return self.definition.shape(self.definition.spec.agents[offer.source].accepts or TASK)
        return None

    def checks(self, order: Assign) -> Checks:
        return Checks(self._checked_arguments, with_users_code(self.output_shape(order)))

    @cached_property
    def _checked_arguments(self) -> dict[str, TypeShape]:
        shapes = {offer.tool.name: self._own_parameters(offer) for offer in self.offers}
        return {name: found for name, shape in shapes.items() if (found := with_users_code(shape))}

    def brief(self, order: Assign, task: str) -> Brief:
        """The assignment's settings. It offers only what both this team and the router allow."""
        allowed = {*order.tools, *order.delegates}
        offers = tuple(
            _for_task(as_ordered(offer, order) if offer.tool.name in self.tools else offer, task)
            for offer in self.offers
            if offer.source in (order.handoffs if offer.kind == "handoff" else allowed)
        )
        shape = self.output_shape(order)
        schema = shape.schema if shape else None
        if not self.spec.has_model_loop:
            is_remote, guards = self.spec.a2a is not None, self._guards_of(order)
            offers = tuple(self.offers) if is_remote else offers
            return Brief(offers=offers, output_schema=schema, guards=guards, is_remote=is_remote)
        instructions, model = self.spec.instructions, self.model_spec
        if order.summary_tokens:
            instructions = SUMMARISE.format(words=max(1, order.summary_tokens * 6 // 10))
        limit = order.summary_tokens or model.max_output_tokens or self._output_limit(order.budget)
        return Brief(
            self.model,
            self.model_name,
            instructions if isinstance(instructions, str) else "",
            offers,
            schema,
            limit,
            self.price,
            awaits_instructions=not isinstance(instructions, str),
            must_use=() if order.summary_tokens else tuple(self.spec.must_use),
            guards=self._guards_of(order),
        )

    def adoption(self, order: Assign) -> ModelAdopted:
        assert self.model
        limit = self.model_spec.max_output_tokens or self._output_limit(order.budget)
        return ModelAdopted(self.model, self.model_name, limit, self.price)

    def _output_limit(self, budget: Amount | None) -> int:
        """The default output limit, lowered so that one call cannot use most of a budget."""
        limits = [default_output_limit(self.model_spec)]
        if window := self.model_spec.context_window:
            limits.append(window // 4)
        if budget:
            limits.append(budget.tokens // 8)
            if self.price and self.price.output:
                limits.append(int(budget.nano_usd / (self.price.output * 1000) / 8))
        return max(64, min(limits))


def default_output_limit(spec: ModelSpec) -> int:
    return REASONING_OUTPUT_TOKENS if _REASONS.search(spec.name or "") else DEFAULT_OUTPUT_TOKENS


def _for_task(offer: Offer, task: str) -> Offer:
    if "{{" not in offer.tool.description:
        return offer
    description = for_task(offer.tool.description, task)
    return replace(offer, tool=replace(offer.tool, description=description))
