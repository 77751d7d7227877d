import functools
import sys

import pytest

from callboard.actors.definition import Definition
from callboard.actors.toolbox import Toolbox
from callboard.actors.tools.wrappers import TOOL_MARK
from callboard.contracts.errors import CallboardError
from callboard.contracts.team import TeamSpec, ToolSpec


def team(base, files=(), **keys):
    for name, text in dict(files).items():
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).write_text(text)
    return Definition(TeamSpec(**{"team": "t", "agents": {"a": {}}, **keys}), base, {})


def test_two_teams_with_the_same_file_names_keep_their_own_code(tmp_path):
    uses_sibling = "import words\ndef who(): return words.WHO\ndef module(): return words"
    one, two = (
        team(tmp_path / who, {"tools.py": uses_sibling, "late.py": uses_sibling} | words)
        for who, words in {w: {"words.py": f"WHO = '{w}'"} for w in ("one", "two")}.items()
    )
    assert [each.function("tools.py:who")() for each in (one, two, one)] == ["one", "two", "one"]
    assert one.function("late.py:module")() is one.function("tools.py:module")()
    assert two.function("tools:who")() == "two"


def test_a_file_that_is_named_and_also_imported_runs_once(tmp_path):
    files = {"kinds.py": "class Kind: ...", "uses.py": "from kinds import Kind"}
    definition = team(tmp_path, files)
    assert definition.function("uses.py:Kind") is definition.function("kinds.py:Kind")


def test_a_file_may_share_its_name_with_the_standard_library(tmp_path):
    definition = team(tmp_path, {"email.py": "import email.utils\ndef send(): return email.utils"})
    assert definition.function("email.py:send")() is sys.modules["email.utils"]


def test_a_file_in_a_package_can_import_relatively(tmp_path):
    files = {"shop/__init__.py": "", "shop/a.py": "from .b import f", "shop/b.py": "f = lambda: 3"}
    assert team(tmp_path, files).function("shop/a.py:f")() == 3


@pytest.mark.parametrize(
    ("ref", "cause"),
    [
        ("tool.py:refund", "Did you mean 'tools.py'?"),
        ("tools.py:refnd", "Did you mean 'refund'?"),
        ("tools.py", "Write file.py:name"),
        ("tools.py:LIMIT", "Name a function"),
        ("broken.py:f", "ZeroDivisionError: division by zero (broken.py, line 2)"),
        ("quits.py:f", "SystemExit"),
        ("not_installed:f", "Install it"),
    ],
)
def test_a_bad_reference_gives_its_cause(tmp_path, ref, cause):
    files = {"tools.py": "LIMIT = 1\ndef refund(): ...", "broken.py": "\n1 / 0"}
    with pytest.raises(CallboardError) as caught:
        team(tmp_path, files | {"quits.py": "raise SystemExit(1)"}).function(ref)
    assert cause in caught.value.message


def test_the_file_wins_over_the_decorator_and_the_default_is_once(tmp_path):
    def marked(): ...

    setattr(marked, TOOL_MARK, ToolSpec(effect="idempotent", approval="human", timeout=5))
    tools = {
        "kept": {"python": functools.partial(marked), "approval": None},
        "changed": {"python": marked, "effect": "read"},
        "bare": {"python": lambda: 1},
        "notes": {"builtin": "read_file", "roots": "."},
    }
    definition = team(tmp_path, tools=tools)

    effects = [definition.effect_of(name) for name in (*tools, "ask_human")]
    assert effects == ["idempotent", "read", "once", "read", "read"]
    assert definition.approval_of("kept").by == ["human"]
    assert definition.tool_spec("changed").timeout == 5
    assert [definition.tool_spec(n).builtin for n in ("bare", "notes", "read_ref")] == [
        None,
        "read_file",
        "read_ref",
    ]


def test_a_function_agent_has_no_model(tmp_path):
    definition = team(tmp_path, agents={"a": {}, "b": {"model": "big"}, "c": {"python": len}})
    assert [definition.model_of(name) for name in "abc"] == ["default", "big", None]


async def test_tools_and_shapes_are_made_once(tmp_path):
    definition = team(tmp_path, tools={"one": {"python": lambda: 1}})
    toolbox = Toolbox(definition)
    assert await toolbox.open("one") is await toolbox.open("one")
    assert definition.shape("report") is definition.shape("report")
