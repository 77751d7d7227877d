"""Reconciles an agent's own definition of a tool with the router's. The stricter holds."""

from collections.abc import Mapping

from msgspec.structs import replace

from callboard.contracts.events.assignment import Offer
from callboard.contracts.messages import Assign
from callboard.contracts.plan import ToolRule, strictest


def under_rule(offer: Offer, rule: ToolRule | None) -> Offer:
    """Return the offer, made at least as strict as the rule."""
    if rule is None:
        return offer
    effect = strictest(offer.effect, rule.effect)
    needs_grant = offer.needs_grant or effect != "read" or bool(rule.approvers)
    cache = offer.cache and rule.cache
    if (effect, needs_grant, cache) == (offer.effect, offer.needs_grant, offer.cache):
        return offer
    stale = offer.stale and effect == "read"
    return replace(offer, effect=effect, needs_grant=needs_grant, cache=cache, stale=stale)


def as_ordered(offer: Offer, order: Assign) -> Offer:
    """Apply the router's rule. If it sent none, every call of the tool needs a grant."""
    rule = order.rules.get(offer.source)
    return under_rule(offer, rule) if rule else replace(offer, needs_grant=True)


def stricter_than_ordered(
    order: Assign, offers: tuple[Offer, ...], own: Mapping[str, ToolRule]
) -> dict[str, ToolRule]:
    """Return the rules that are stricter here, or in the recorded offers, than the router's."""
    stricter = {}
    for offer in offers:
        if offer.kind == "tool" and (theirs := order.rules.get(offer.source)):
            rule = own.get(offer.source, theirs)
            if (effect := strictest(rule.effect, offer.effect)) != rule.effect:
                rule = replace(rule, effect=effect)
            if rule.demands_more_than(theirs):
                stricter[offer.source] = rule
    return stricter
