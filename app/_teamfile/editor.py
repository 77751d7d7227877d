"""The team file's JSON Schema, for editors."""

from typing import Any

from callboard.contracts.team import TeamSpec

_STEP = {"$ref": "#/$defs/Step"}
_VARIABLE = {"type": "string", "pattern": r"\$\{"}
_NOT_TEXT = ("integer", "number", "boolean")


def json_schema() -> dict[str, Any]:
    """Return a schema of the file as written, with its short forms, empty entries and `${}`."""
    kinds: list[Any] = []

    def as_typed(part: Any) -> Any:
        if isinstance(part, list):
            return [as_typed(each) for each in part]
        if not isinstance(part, dict):
            return part
        if {"$ref": "#/$defs/AgentStepSpec"} in part.get("oneOf", ()):
            kinds[:] = part["oneOf"]
            return _STEP
        if part.get("type") in _NOT_TEXT or part.keys() & {"enum", "pattern"}:
            notes = {key: part[key] for key in ("description", "default") if key in part}
            return {"anyOf": [part, _VARIABLE], **notes}
        if part.get("$ref") in ("#/$defs/ToolSpec", "#/$defs/AgentSpec", "#/$defs/ExposeSpec"):
            return {"anyOf": [part, {"type": "null"}]}
        closed = {"additionalProperties": False} if "patternProperties" in part else {}
        return {key: as_typed(value) for key, value in part.items()} | closed

    schema = as_typed(TeamSpec.model_json_schema())
    short_forms = [{"type": "string"}, {"type": "array", "items": _STEP, "minItems": 1}]
    schema["$defs"]["Step"] = {"anyOf": [*short_forms, *kinds]}
    approval = schema["$defs"]["ApprovalSpec"]["properties"]
    approval["by"] = {"anyOf": [approval["by"], approval["by"]["items"]]}
    draft = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": draft, **schema, "title": "A callboard team"}
