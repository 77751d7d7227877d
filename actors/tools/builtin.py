"""What the built-in tools share."""

from importlib import import_module

from callboard.contracts.errors import CallboardError, missing_extra
from callboard.contracts.team import ToolSpec


def require(tool_name: str, extra: str, *modules: str) -> None:
    """Blocks, to import what the tool needs of an extra."""
    try:
        for module in modules:
            import_module(module)
    except ImportError:
        raise missing_extra(extra, f"The tool '{tool_name}'") from None


def bad_tool(name: str, problem: str) -> CallboardError:
    return CallboardError("bad_tool", f"The tool '{name}' {problem}")


def own_limit_seconds(spec: ToolSpec, default: float) -> float:
    """Just short of `timeout`, at which the agent cuts a call off and counts it as an outage.

    By stopping first, the tool can say what was slow and whose fault that is.
    """
    return spec.timeout - min(spec.timeout / 5, 1.0) if spec.timeout else default
