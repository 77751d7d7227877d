"""The time that a built-in tool allows itself."""

from callboard.contracts.team import ToolSpec


def own_limit_seconds(spec: ToolSpec, default: float) -> float:
    """Just short of `timeout`, at which the agent cuts a call off and counts it as an outage.

    By stopping first, the tool can say what was slow and whose fault that is.
    """
    return spec.timeout - min(spec.timeout / 5, 1.0) if spec.timeout else default
