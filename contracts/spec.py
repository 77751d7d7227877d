"""The base class and field types of the team file's schema."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from callboard.contracts.durations import seconds_of


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$", max_length=64)]
Count = Annotated[int, Field(ge=1)]
Duration = Annotated[
    float, Field(gt=0), BeforeValidator(seconds_of), WithJsonSchema({"type": ["string", "number"]})
]
DurationOrZero = Annotated[
    float, BeforeValidator(seconds_of), WithJsonSchema({"type": ["string", "number"]})
]
Names = Annotated[list[Name], BeforeValidator(_listed, json_schema_input_type=Name | list[Name])]
Texts = Annotated[list[str], BeforeValidator(_listed, json_schema_input_type=str | list[str])]


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)
