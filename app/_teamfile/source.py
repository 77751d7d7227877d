"""What a team is read from: its file's text, its `.env`, and the `${}` that join the two."""

import io
import os
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path

from callboard._teamfile.problems import Problem, refusal
from callboard._text import MIB, BadFileError, read_utf8

MAX_FILE_MIB = 1
MAX_CHARACTERS = 8 * MIB

_TOKEN = re.compile(r"\$\$\{|\$\{(?!\{)(?:(?P<name>[A-Za-z_]\w*)(?P<ending>\}|:-))?|[{}]")
_MISWRITTEN = "Write ${NAME} or ${NAME:-default}, or $${ for the text ${."


def read_text(path: Path) -> str:
    try:
        return read_utf8(path, MAX_FILE_MIB)
    except BadFileError as error:
        raise refusal(Problem(str(path), error.line, error.cause)) from None


def read_env(base: Path) -> dict[str, str]:
    """The process's environment, over the `.env` in CALLBOARD_HOME, or else in that folder.

    Never both: an actor that runs from its own folder does not load the whole team's secrets.
    """
    home = os.environ.get("CALLBOARD_HOME")
    path = Path(home, ".env") if home and os.path.isfile(Path(home, ".env")) else base / ".env"
    exported = dict(os.environ)
    try:
        return _dotenv(read_text(path), exported) | exported if path.is_file() else exported
    except BadFileError as error:
        raise refusal(Problem(str(path), error.line, error.cause)) from None


def _dotenv(text: str, exported: dict[str, str]) -> dict[str, str]:
    """`dotenv_values` would pass over a bad line, and expand without a limit."""
    from dotenv.parser import parse_stream
    from dotenv.variables import Variable, parse_variables

    values: dict[str, str] = {}
    known, characters = ChainMap(exported, values), 0
    for entry in parse_stream(io.StringIO(text)):
        written = entry.original.string
        line = entry.original.line + written.removesuffix(written.lstrip()).count("\n")
        if entry.error or "\0" in written:
            cause = "This is not NAME=value in UTF-8. Correct it, or start the line with #."
            raise BadFileError(line, cause)
        if entry.key is None or entry.value is None:
            continue
        parts = list(parse_variables(entry.value))
        if any(isinstance(part, Variable) and "${" in (part.default or "") for part in parts):
            cause = "In .env, a default cannot hold another variable. Nest them in the team file."
            raise BadFileError(line, cause)
        pieces = [part.resolve(known) for part in parts]
        characters += sum(map(len, pieces))
        if characters > MAX_CHARACTERS:
            cause = "With its variables expanded, the file passes the limit of 8 MiB. Shorten it."
            raise BadFileError(line, cause)
        values[entry.key] = "".join(pieces)
    return values


def variables_in(text: str) -> set[str]:
    return {token["name"] for token in _TOKEN.finditer(text) if token["name"]}


def expand(text: str, env: Mapping[str, str]) -> Iterator[str]:
    """The text with its variables filled in, in pieces, so that the caller can stop at a limit.

    A default can hold variables and matching braces. A value is never expanded again.
    Raises ValueError with the cause and the cure.
    """
    # For each default that is open, and each brace in one: what its `}` gives, and whether what
    # surrounds it is wanted. A default is not wanted if its variable has a value.
    unclosed: list[tuple[str, bool]] = []
    wanted, position = True, 0
    for token in _TOKEN.finditer(text):
        was_wanted, name, piece = wanted, token["name"], token[0].replace("$$", "$")
        if token[0] == "${":
            raise ValueError(_MISWRITTEN)
        if token["ending"] == ":-":
            unclosed.append(("", wanted))
            piece = env.get(name, "")
            wanted = wanted and not piece
        elif name:
            piece = _required(name, env) if wanted else ""
        elif unclosed and piece == "}":
            piece, wanted = unclosed.pop()
        elif unclosed:
            unclosed.append(("}", wanted))
        if was_wanted:
            yield from (text[position : token.start()], piece)
        position = token.end()
    if unclosed:
        raise ValueError(f"A default has no }} to close it. {_MISWRITTEN}")
    yield text[position:]


def _required(name: str, env: Mapping[str, str]) -> str:
    if name in env:
        return env[name]
    # Never every name, as `suggestion` would give: the environment is not ours to print.
    near = [f" Did you mean '{each}'?" for each in get_close_matches(name, env, 1, 0.8)]
    raise ValueError(
        f"The variable {name} is not set. Export it, put it in .env beside this file, "
        f"or write ${{{name}:-default}}.{''.join(near)}"
    )
