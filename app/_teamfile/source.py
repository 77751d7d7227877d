"""Reads a team file and its `.env` into plain data, and notes the line of every value."""

import io
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from callboard._teamfile.problems import Problem, refusal
from callboard._teamfile.tree import Where

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 64
MAX_VALUES = 100_000
MAX_CHARACTERS = 8 * 2**20

_VARIABLE = re.compile(r"\$\$\{|\$\{(?!\{)(?:([A-Za-z_]\w*)(?::-((?:(?!\$\{)[^}])*))?\})?")
_TOO_DEEP = f"This is nested more than {MAX_DEPTH} levels deep. Move a part into a flow of its own."
_QUOTE_IT = 'YAML reads a bare { as the start of a mapping. Put the value in quotes: "{{ ... }}".'
_SLIPS = (
    (r"^\s*\t|^[^#'\"]*\t", "YAML does not allow a tab here. Use spaces."),
    (r"^\s*[\u00a0\u2000-\u200b\u3000]", "This line is indented with special spaces. Retype them."),
    (r"[:\[,-]\s*\{[{%]", _QUOTE_IT),
    (r"[{\[][^\"']*\$\{", 'Inside { } or [ ], a variable needs quotes: "${NAME}".'),
    (r"^\s*[\w -]+: [^\"'{\[].*:(\s|$)", "Text that contains ': ' needs quotes around it."),
)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            line, cause = None, "This file is over the limit of 1 MiB. Keep data in other files."
        else:
            return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except FileNotFoundError:
        line, cause = None, "There is no such file. Name one with -f, or run `callboard init`."
    except OSError as error:
        line, cause = None, f"This cannot be read: {error.strerror}."
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        cause = "This file is not UTF-8 text. Save it with the encoding UTF-8."
    raise refusal(Problem(str(path), line, cause))


def read_env(base: Path) -> dict[str, str]:
    """The process's environment, over the `.env` in CALLBOARD_HOME, or else in that folder.

    Never both: an actor that runs from its own folder does not load the whole team's secrets.
    """
    home = os.environ.get("CALLBOARD_HOME")
    path = Path(home, ".env") if home and os.path.isfile(Path(home, ".env")) else base / ".env"
    if not path.is_file():
        return dict(os.environ)
    from dotenv.main import resolve_variables
    from dotenv.parser import parse_stream

    pairs = []
    for entry in parse_stream(io.StringIO(read_text(path))):
        if entry.error or "\0" in entry.original.string:
            text = entry.original.string
            line = entry.original.line + text[: len(text) - len(text.lstrip())].count("\n")
            cause = "This is not NAME=value in UTF-8. Correct it, or start the line with #."
            raise refusal(Problem(str(path), line, cause))
        if entry.key:
            pairs.append((entry.key, entry.value))
    values = resolve_variables(pairs, override=False)
    return {name: value for name, value in values.items() if value is not None} | dict(os.environ)


def variables_in(text: str) -> set[str]:
    return {found[1] for found in _VARIABLE.finditer(text) if found[1]}


def read_yaml(path: Path, env: Mapping[str, str]) -> tuple[Any, dict[Where, int]]:
    """The file's data with variables expanded, and its lines. Raises `bad_team`."""
    from ruamel.yaml import YAML

    text = read_text(path)
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH + 1
    try:
        root = yaml.compose(text)
    except Exception as error:  # Not only YAMLError: a bad %YAML line fails an assertion.
        raise refusal(Problem(str(path), *_explained(error, text))) from None
    if root is None:
        raise refusal(Problem(str(path), 1, "This file is empty. It needs `team` and `agents`."))
    reader = _Reader(str(path), env, yaml.constructor)
    data = reader.value(root, (), 0)
    if reader.problems:
        raise refusal(*dict.fromkeys(reader.problems))
    return data, reader.lines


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
        # YAML takes such a line for text, and stumbles only on a later one.
        cause = "The space after this colon is a special one, such as a no-break space. Retype it."
        return text.count("\n", 0, odd.start()) + 1, cause
    if slip := next((cure for pattern, cure in _SLIPS if re.search(pattern, written)), None):
        return line, slip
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
    problems: list[Problem] = field(default_factory=list)
    values: int = 0
    characters: int = 0

    def value(self, node: Any, where: Where, depth: int) -> Any:
        self._count(node, depth)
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
        if not isinstance(scalar, str):
            return scalar
        self.characters += len(scalar)
        return _VARIABLE.sub(lambda found: self._expanded(found, node), scalar)

    def _count(self, node: Any, depth: int) -> None:
        self.values += 1
        if depth > MAX_DEPTH:
            cause = _TOO_DEEP
        elif self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            cause = (
                f"With its aliases expanded, the file passes the limit of {MAX_VALUES:,} values "
                "or 8 MiB of text. Keep data in other files."
            )
        else:
            return
        raise refusal(Problem(self.file, node.start_mark.line + 1, cause))

    def _mapping(self, node: Any, where: Where, depth: int) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        inherited: dict[Any, Any] = {}
        for key_node, child in node.value:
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
                self.characters += len(key_node.value)
                self.lines[(*where, key)] = key_node.start_mark.line + 1
                own[key] = self.value(child, (*where, key), depth + 1)
        return inherited | own

    def _scalar(self, node: Any) -> Any:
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

    def _expanded(self, found: re.Match[str], node: Any) -> str:
        name, default = found.groups()
        if found[0] == "$${":
            return "${"
        if name is None:
            self._note(node, "Write ${NAME} or ${NAME:-default}, or $${ for the text ${.")
        elif default is None and name not in self.env:
            # Never every name, as `suggestion` would give: the environment is not ours to print.
            near = [f" Did you mean '{n}'?" for n in get_close_matches(name, self.env, 1, 0.8)]
            self._note(
                node,
                f"The variable {name} is not set. Export it, put it in .env beside this file, "
                f"or write ${{{name}:-default}}.{''.join(near)}",
            )
        text = self.env.get(name or "") or default or ""
        self.characters += len(text)
        self._count(node, 0)
        return text

    def _note(self, node: Any, cause: str) -> None:
        self.problems.append(Problem(self.file, node.start_mark.line + 1, cause))
