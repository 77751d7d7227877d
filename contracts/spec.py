"""The base class and field types of the team file's schema."""

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST_SECONDS = 36_500 * 86400


def seconds_of(duration: object) -> float:
    written = str(duration).strip()
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e[+-]\d+)?)\s?(ms|s|m|h|d|)", written)
    if not match:
        raise ValueError(
            f"{written[:70]!r} is not a duration. Write 30s, 2m, 3d or a number of seconds"
        )
    seconds = float(match[1]) * _UNIT_SECONDS[match[2]]
    if seconds > _LONGEST_SECONDS:
        raise ValueError(f"{written[:70]!r} is too long a duration. The limit is 36500d")
    return seconds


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
