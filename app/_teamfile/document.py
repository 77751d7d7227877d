"""Reads a team's YAML and `.env` into plain data, expanding `${}` and noting each value's line."""

import io
import math
import os
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from callboard._teamfile.problems import Problem, refusal
from callboard.actors.text_files import MIB, BadFileError, read_utf8
from callboard.contracts.steps import Where

MAX_DEPTH = 64
MAX_VALUES = 25_000
"""The parser is pure Python, and takes about two seconds to read this many values."""

_TOO_LARGE = (
    f"With its aliases and variables expanded, the file passes the limit of {MAX_VALUES:,} keys "
    "and values, or 8 MiB of text. Keep data in other files."
)
_TOO_DEEP = f"This is nested more than {MAX_DEPTH} levels deep. Move a part into a flow of its own."
_QUOTE_IT = 'YAML reads a bare { as the start of a mapping. Put the value in quotes: "{{ ... }}".'
_COMMON_MISTAKES = (
    (r"^\s*```", "This is a code fence from Markdown. Remove it, and the one that closes it."),
    (r"^\s*\t|^[^#'\"]*\t", "YAML does not allow a tab here. Use spaces."),
    (r"^\s*[\u00a0\u2000-\u200b\u3000]", "This line is indented with special spaces. Retype them."),
    (r"[:\[,-]\s*\{[{%]", _QUOTE_IT),
    (r"[{\[][^\"']*\$\{", 'Inside { } or [ ], a variable needs quotes: "${NAME}".'),
    (r"^\s*[\w -]+: [^\"'{\[].*:(\s|$)", "Text that contains ': ' needs quotes around it."),
)
MAX_FILE_MIB = 1
MAX_CHARACTERS = 8 * MIB
_TOKEN = re.compile(r"\$\$\{|\$\{(?!\{)(?:(?P<name>[A-Za-z_]\w*)(?P<ending>\}|:[-+]))?|[{}]")
_MISWRITTEN = "Write ${NAME} or ${NAME:-default}, or $${ for the text ${."


class Document(NamedTuple):
    data: Any
    """The data, with variables expanded. None if the file is empty."""
    lines: dict[Where, int]
    variables: dict[Where, list[str]]
    """The names of the variables that each value is filled in from."""


def read_yaml(path: Path, env: Mapping[str, str]) -> Document:
    """Read a YAML file. Raises `bad_team`."""
    text, yaml = read_text(path), _parser()
    try:
        root = yaml.compose(text)
    except BadFileError as error:
        raise refusal(Problem(str(path), error.line, error.cause)) from None
    except Exception as error:  # Not only YAMLError: a bad %YAML line fails an assertion.
        raise refusal(Problem(str(path), *_explained(error, text))) from None
    if root is None:
        return Document(None, {}, {})
    reader = _Reader(str(path), env, yaml.constructor)
    data = reader.value(root, (), 0)
    if reader.problems:
        raise refusal(*dict.fromkeys(reader.problems))
    return Document(data, reader.lines, reader.variables)


def _parser() -> Any:
    """Return a parser that stops at the limits: a megabyte of tiny values would take a minute."""
    from ruamel.yaml import YAML
    from ruamel.yaml.composer import Composer

    values = count()

    class Counting(Composer):
        def compose_node(self, parent: Any, index: Any) -> Any:
            if next(values) > MAX_VALUES:
                raise BadFileError(self.parser.peek_event().start_mark.line + 1, _TOO_LARGE)
            return super().compose_node(parent, index)

    yaml = YAML(typ="safe", pure=True)
    yaml.Composer, yaml.max_depth = Counting, MAX_DEPTH + 1
    return yaml


def _explained(error: Exception, text: str) -> tuple[int, str]:
    from ruamel.yaml.composer import MaxDepthExceededError
    from ruamel.yaml.reader import ReaderError

    if isinstance(error, ReaderError):
        cause = "There is a control character here. Remove it, and save the file as UTF-8."
        return text.count("\n", 0, error.position) + 1, cause
    mark, opened = getattr(error, "problem_mark", None), getattr(error, "context_mark", None)
    line = mark.line + 1 if mark else 1
    if isinstance(error, MaxDepthExceededError | RecursionError):
        return line, _TOO_DEEP
    written = "".join(text.split("\n")[line - 1 : line])[:1000]
    if odd := re.search(r"(?m)^[ -]*\w+:[\u00a0\u2000-\u200b\u3000]", text):
        # YAML reads such a line as text, and reports an error only on a later one.
        cause = "The space after this colon is a special one, such as a no-break space. Retype it."
        return text.count("\n", 0, odd.start()) + 1, cause
    if advice := next(
        (cure for pattern, cure in _COMMON_MISTAKES if re.search(pattern, written)), None
    ):
        return line, advice
    cause = f"This is not valid YAML: {getattr(error, 'problem', None) or error}"
    if opened and opened.line + 1 != line:
        cause += f" ({getattr(error, 'context', '')}, from line {opened.line + 1})"
    return line, f"{cause}. Check the indentation, quotes and brackets."


@dataclass
class _Reader:
    """Turns YAML nodes into data. Each use of an alias counts towards the limits afresh."""

    file: str
    env: Mapping[str, str]
    constructor: Any
    lines: dict[Where, int] = field(default_factory=dict)
    variables: dict[Where, list[str]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    values: int = 0
    characters: int = 0

    def value(self, node: Any, where: Where, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise refusal(self._problem(node, _TOO_DEEP))
        self._count(node, values=1)
        self.lines.setdefault(where, node.start_mark.line + 1)
        if not str(node.tag).startswith("tag:yaml.org,2002:") or "python" in str(node.tag):
            return self._note(
                node, f"The tag {node.tag} is not supported. If it is text, quote it."
            )
        if node.id == "mapping":
            return self._mapping(node, where, depth)
        if node.id == "sequence":
            return [self.value(each, (*where, n), depth + 1) for n, each in enumerate(node.value)]
        scalar = self._scalar(node)
        return self._expanded(scalar, node, where) if isinstance(scalar, str) else scalar

    def _count(self, node: Any, values: int = 0, characters: int = 0) -> None:
        self.values += values
        self.characters += characters
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            raise refusal(self._problem(node, _TOO_LARGE))

    def _mapping(self, node: Any, where: Where, depth: int) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        inherited: dict[Any, Any] = {}
        for key_node, child in node.value:
            self._count(key_node, values=1, characters=len(key_node.value))
            if key_node.id != "scalar":
                self._note(key_node, _QUOTE_IT)
            elif str(key_node.tag).endswith(":merge"):
                for parent in child.value if child.id == "sequence" else [child]:
                    if isinstance(keys := self.value(parent, where, depth + 1), dict):
                        inherited = keys | inherited
                    else:
                        self._note(key_node, "`<<` takes a mapping, or an alias of one.")
            elif (key := self._scalar(key_node)) in own:
                first = self.lines[(*where, key)]
                self._note(key_node, f"The key '{key}' is already on line {first}. Keep only one.")
            else:
                self.lines[(*where, key)] = key_node.start_mark.line + 1
                own[key] = self.value(child, (*where, key), depth + 1)
        return inherited | own

    def _scalar(self, node: Any) -> Any:
        if re.search(r"[\ud800-\udfff]", node.value):
            return self._note(node, r"YAML has no pairs of \u escapes. Type the character itself.")
        # YAML 1.2 has no dates: like everything else, one is text.
        if not str(node.tag).endswith((":null", ":bool", ":int", ":float")):
            return node.value
        try:
            value = self.constructor.construct_object(node)
            if value is None or math.isfinite(value):
                return value
        except (ValueError, LookupError, OverflowError):
            pass
        return self._note(node, "This is not a value that JSON has. If it is text, quote it.")

    def _expanded(self, text: str, node: Any, where: Where) -> str:
        self._count(node, characters=len(text))
        if "${" not in text:
            return text
        # `${NAME:+text}` tests the variable, and gives nothing of its value.
        tokens = [each for each in _TOKEN.finditer(text) if each["name"] and each["ending"] != ":+"]
        self.variables[where] = list(dict.fromkeys(token["name"] for token in tokens))
        pieces = []
        try:
            for piece in expand(text, self.env):
                self._count(node, characters=len(piece))
                pieces.append(piece)
        except ValueError as error:
            self._note(node, str(error))
        return "".join(pieces)

    def _note(self, node: Any, cause: str) -> None:
        self.problems.append(self._problem(node, cause))

    def _problem(self, node: Any, cause: str) -> Problem:
        return Problem(self.file, node.start_mark.line + 1, cause)


def read_text(path: Path) -> str:
    try:
        return read_utf8(path, MAX_FILE_MIB)
    except BadFileError as error:
        raise refusal(Problem(str(path), error.line, error.cause)) from None


def read_env(base: Path) -> dict[str, str]:
    """Return the environment, over the `.env` in CALLBOARD_HOME or else the one in `base`.

    Only one is read, so that an actor with its own folder does not load the whole team's secrets.
    """
    home = os.environ.get("CALLBOARD_HOME")
    path = Path(home, ".env") if home and os.path.isfile(Path(home, ".env")) else base / ".env"
    exported = dict(os.environ)
    try:
        return _dotenv(read_text(path), exported) | exported if path.is_file() else exported
    except BadFileError as error:
        raise refusal(Problem(str(path), error.line, error.cause)) from None


def _dotenv(text: str, exported: dict[str, str]) -> dict[str, str]:
    """Parse a `.env`. `dotenv_values` would skip bad lines, and expand variables without limit."""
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
    """Yield the text with its variables expanded, in pieces, so the caller can stop at a limit.

    A default can hold variables and matching braces. A value is never expanded again. Raises
    ValueError with a message for the user.
    """
    # One entry for each open default or brace in one: the text that its `}` yields, and whether the
    # surrounding text is output. A default is not output if its variable has a value.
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
        elif token["ending"] == ":+":
            unclosed.append(("", wanted))
            piece, wanted = "", wanted and bool(env.get(name))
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
    # Not `suggestion`, which could list every name in the environment.
    near = [f" Did you mean '{each}'?" for each in get_close_matches(name, env, 1, 0.8)]
    raise ValueError(
        f"The variable {name} is not set. Export it, put it in .env beside this file, "
        f"or write ${{{name}:-default}}.{''.join(near)}"
    )
