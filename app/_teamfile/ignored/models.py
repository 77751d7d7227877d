"""A model's settings and options that never reach its server."""

from collections.abc import Iterator

from callboard._teamfile.ignored.roles import Roles
from callboard._teamfile.problems import Finding
from callboard.actors.definition import Definition
from callboard.actors.models.protocols import adapter_of
from callboard.contracts.steps import Where
from callboard.contracts.team import ModelSpec


def ignored(definition: Definition, roles: Roles) -> Iterator[Finding]:
    for name, model in definition.spec.models.items():
        where = ("models", name)
        for option in model.options:
            cause = _never_sent(model, option) or _overridden(definition, roles, name, option)
            if cause:
                yield Finding((*where, "options", option), f"The option `{option}` {cause}")
        # If a variable has left `name` empty, the hosted settings apply once it is set.
        if model.local and (*where, "name") not in definition.lines:
            yield from _hosted_only(where, model)


def _never_sent(model: ModelSpec, option: str) -> str | None:
    value, rules = model.options[option], adapter_of(model).options
    if option in rules.reserved:
        is_harmless = value == {"n": 1, "best_of": 1, "stream": model.stream}.get(option)
        return None if is_harmless else f"is not sent. {rules.reserved[option]}"
    if option in rules.output_limits and value is not None:
        if type(value) is not int or value < 1:
            return "is not sent, as it is not a positive whole number. Set `max_output_tokens`."
        if value > (limit := _output_limit(model)):
            return f"cannot raise the output limit, which is {limit:,}. Set `max_output_tokens`."
    if option == "tools" and value:
        if model.local:
            return "is not sent to a local model. Give the agent `tools` of the team's own."
        if not isinstance(value, list | tuple):
            return "is not sent, as it is not a list. Write it as `[{type: ...}]`."
        if not all(map(rules.is_provider_tool, value)):
            return (
                "is for tools that the provider runs, such as `{type: web_search}`, and its "
                "other entries are not sent. Declare a function under the team's `tools`."
            )
    return None


def _output_limit(model: ModelSpec) -> int:
    from callboard.actors.agent.resolved import default_output_limit

    return model.max_output_tokens or default_output_limit(model)


def _overridden(definition: Definition, roles: Roles, model: str, option: str) -> str | None:
    spec, rules = definition.spec, adapter_of(definition.spec.models[model]).options
    users = [each for each in spec.agents if definition.needed_model_of(each) == model]
    if option == rules.output_format:
        for name in users:
            if spec.agents[name].output is not None or name in roles.reviewers:
                return (
                    f"is replaced by the schema that '{name}' must answer in. Remove it and use "
                    f"`output`, or give '{name}' another entry of `models`."
                )
    if option in rules.only_with_tools and users:
        has_tools = any(spec.agents[name].tools or spec.agents[name].helpers for name in users)
        if not has_tools and not rules.provider_tools(spec.models[model]):
            return "is sent only with tools, and no agent of this model has any. Remove it."
    return None


def _hosted_only(where: Where, model: ModelSpec) -> Iterator[Finding]:
    from callboard.actors.models.local.chat import Request

    for key in ("base_url", "api_key_env", "api", "headers"):
        if getattr(model, key) not in (None, "", "chat", {}):
            cause = f"A `local` model runs here, so `{key}` is not used. For a server's model, "
            yield Finding((*where, key), f"{cause}write `name` in place of `local`.")
    known = {*Request.__struct_fields__, *adapter_of(model).options.reserved}
    for option in model.options:
        if option not in known:
            cause = f"A `local` model has no option `{option}`. Remove it, or use a hosted model."
            yield Finding((*where, "options", option), cause)
