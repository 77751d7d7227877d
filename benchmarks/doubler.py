"""The function agent of team.yaml."""


async def double(number: int) -> int:
    return 2 * number
