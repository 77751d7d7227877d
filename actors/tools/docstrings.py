"""Splits a Google, NumPy or Sphinx docstring into its parameters' descriptions and the rest."""

import re
from contextlib import suppress
from functools import partial

from docstring_parser import DocstringStyle, ParseError, parse

_TITLE = r"(?i:(?:Keyword |Other )?(?:Args|Arguments|Parameters|Params)|Attributes)"
_INDENTED = r"(?:\n*\n[ \t]+.*)"
_ENTRY = r"(?:\n*\n(?!.*\n-{3,} *$)(?:\*{0,2}\w+(?:, *\w+)*(?: +:.*|: +\S.*| *)$|[ \t]+.*))"
_FIELD = r"(?:param|parameter|arg|argument|key|keyword|type)"
_SECTIONS = [
    (DocstringStyle.NUMPYDOC, "Parameters\n----------", rf"^{_TITLE} *\n-{{3,}} *({_ENTRY}+)\n*"),
    (DocstringStyle.GOOGLE, "Args:", rf"^{_TITLE}: *({_INDENTED}+)\n*"),
    (DocstringStyle.REST, "", rf"^(:{_FIELD} .*{_INDENTED}*)\n*"),
    (DocstringStyle.EPYDOC, "", rf"^(@{_FIELD} .*{_INDENTED}*)\n*"),
]
"""Each style, the title that its parser expects, and a pattern for a section of parameters."""
_GOOGLE_HEAD = r"(?:[-*] +)?`*(\*{0,2}\w+)`*(?: *\(.*?\))? *:"
_SPHINX_HEAD = r"^(:\w+ )[^:\n]+ ([^\s:]+) *:"


def split(docstring: str) -> tuple[str, dict[str, str]]:
    """Return the docstring without its parameters, and their descriptions by name."""
    notes: dict[str, str] = {}
    # When the title is the first line, cleaning the docstring has removed its entries' indent.
    if re.match(rf"{_TITLE}: *\n\S", docstring):
        docstring = docstring.replace("\n", "\n    ")
    for style, title, pattern in _SECTIONS:
        docstring = re.sub(pattern, partial(_take, notes, style, title), docstring, flags=re.M)
    return docstring.strip(), notes


def _take(notes: dict[str, str], style: DocstringStyle, title: str, section: re.Match[str]) -> str:
    """Move a section into `notes`. One that cannot be parsed stays in the description."""
    entries = _with_bare_names(section[1], style)
    with suppress(ParseError):
        for entry in parse(f"Summary.\n\n{title}{entries}", style).params:
            for name in entry.arg_name.split(",") if entry.description else ():
                notes[name.strip(" *\\")] = entry.description or ""
        return ""
    return section[0]


def _with_bare_names(entries: str, style: DocstringStyle) -> str:
    """Drop types and bullets. The parsers misread a bullet, and a type with a colon or a space."""
    if style is DocstringStyle.REST:
        return re.sub(_SPHINX_HEAD, r"\1\2:", entries)
    if style is DocstringStyle.GOOGLE:
        first = entries.lstrip("\n")
        indent = first.removesuffix(first.lstrip())  # A deeper line goes on with a description.
        return re.sub(f"^{indent}{_GOOGLE_HEAD}", rf"{indent}\1:", entries, flags=re.M)
    return entries
