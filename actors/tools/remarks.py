"""Text that comes with a tool's result, which a model reads and `Context.call` leaves out.

It travels inside the result. So a cache or a stale result serves either reader, and a long text
is shortened and stored as any result is. An object keeps its fields in place, for `keep`.
"""

from callboard.contracts.base import Json

_TEXT, _RESULT = "callboard/text", "callboard/result"


def with_remarks(output: object, text: str) -> object:
    if not text:
        return output
    return {_TEXT: text, **output} if isinstance(output, dict) else {_TEXT: text, _RESULT: output}


def for_a_function(output: Json) -> Json:
    if not isinstance(output, dict) or _TEXT not in output:
        return output
    return output.get(_RESULT, {key: value for key, value in output.items() if key != _TEXT})


def for_a_model(output: Json) -> Json:
    if isinstance(output, dict) and _TEXT in output and isinstance(output.get(_RESULT), str):
        return f"{output[_RESULT]}\n{output[_TEXT]}"
    return output
