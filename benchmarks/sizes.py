"""The function agents of memory.yaml."""

from typing import Any


async def count(value: Any) -> int:
    return len(value)


async def write(characters: str) -> str:
    return "x" * int(characters)
