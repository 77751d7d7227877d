"""The commands' exit codes."""

from callboard.contracts.errors import CallboardError

OK, FAILED, USAGE, WAITING = 0, 1, 2, 3
_CODES = {"failed": FAILED, "cancelled": FAILED, "waiting": WAITING}


def exit_code(*states: str) -> int:
    """Return the exit code for tasks in these states. A failure outranks a wait."""
    return min((_CODES[state] for state in states if state in _CODES), default=OK)


class StoppedError(CallboardError):
    """A signal ended the command. The exit code is the one that a shell would give."""

    def __init__(self, signal_number: int, advice: str = "") -> None:
        super().__init__("interrupted", f"Stopped. {advice}".strip())
        self.exit_code = 128 + signal_number
