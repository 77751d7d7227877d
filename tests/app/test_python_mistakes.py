"""A mistake in a team written in Python is reported at its line, in Python's words."""

import ast
import copy
import dataclasses
import pickle
import re
import runpy
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard import Agent, CallboardError, Model
from callboard._api.sites import site_of
from callboard.contracts.sites import PHRASES, in_python
from support.cli import Cli

ROOT = Path(__file__).parents[2]
START = """\
from callboard import Agent, Budget, Join, Model, Team, Tool, steps, tool
model = Model("m", base_url="http://127.0.0.1:9")
a, b = Agent("a", model=model), Agent("b", model=model)
def plain(input): ...
"""
MISTAKES = {
    "Agent(\"c\"): Unknown keyword 'instrutions'. Did you mean 'instructions'?": """
        Agent("c", instrutions="Hello.")  # here
    """,
    "Did you mean 'base_url'?": 'Model("m", baseurl="x")  # here',
    "Did you mean 'deadline'?": 'Team("t", agents=[a], dedline=1)  # here',
    "Tool(\"read_file\"): Unknown keyword 'root'. Did you mean 'roots'?": """
        notes = Tool("read_file", root=["."])  # here
        Team("t", agents=[a], tools=[notes])
    """,
    "Agent(\"c\"): `max_steps` takes an int, not 'many'.": """
        c = Agent("c", model=model, max_steps="many")  # here
        Team("t", agents=[c])
    """,
    "`tools` takes functions, Tool objects or their names, not Agent. An agent goes in": """
        c = Agent("c", model=model, tools=[a])  # here
        Team("t", agents=[c])
    """,
    "`delegates` takes Agent objects or their names, not function.": """
        c = Agent("c", model=model, delegates=[plain])  # here
        Team("t", agents=[c])
    """,
    "`model` takes a Model or a str, not dict.": """
        c = Agent("c", model={"name": "m"})  # here
        Team("t", agents=[c])
    """,
    "`python` must be a function.": """
        c = Agent("c", python=3)  # here
        Team("t", agents=[c])
    """,
    "Tool takes a str as its name, not function. Write Tool(name, python=...).": """
        wrong = Tool(plain)  # here
        Team("t", agents=[a], tools=[wrong])
    """,
    "`models` maps names to models": 'Team("t", agents=[a], models=[model])  # here',
    "Team takes a str as the team's name, not list.": "Team([a], agents=[a])  # here",
    "Two different agents are called 'a': this, and app.py:3.": """
        twin = Agent("a", model=model)  # here
        Team("t", agents=[a, twin])
    """,
    'Add `flows={"main": ["a", "b"]}`.': 'Team("t", agents=[a, b])  # here',
    'Model("n"): `stream` takes True or False': """
        other = Model("n", stream="often")  # here
        Team("t", agents=[a], models={"other": other})
    """,
    "Budget(...): `tokens` should be greater": """
        small = Budget(tokens=0)  # here
        Team("t", agents=[Agent("c", model=model, budget=small)])
    """,
    '@tool pay: `approval` names who decides: write `approval="human"`': """
        @tool(approval=True)  # here
        def pay(): ...
    """,
    '@tool pay: `cache` needs `effect="read"`': """
        @tool(cache=True)  # here
        def pay(): ...
        Team("t", agents=[a], tools=[Tool("renamed", python=pay)])
    """,
    "pay(): The type of 'x'": """
        def pay(x: "Missing"): ...  # here
        Team("t", agents=[a], tools=[pay])
    """,
    "steps.loop(...): In `{k: 1} +`: ": """
        again = steps.loop(a, until="{k: 1} +")  # here
        Team("t", flows={"main": [b, steps.route("1", {"value": [a, again]})]})
    """,
    "steps.map(...): Unknown agent 'nobody'": """
        each = steps.map("input", ["nobody"])  # here
        Team("t", agents=[a], flows={"main": steps.do([a, each])})
    """,
    "Join(...): `need` is 3": """
        join = Join(need=3)  # here
        Team("t", flows={"main": steps.parallel([a, b], join=join)})
    """,
    'Write `steps.flow("sub")`.': 'Team("t", flows={"main": "sub", "sub": a})  # here',
    'Team("t"), flow "main": A function is not a step.': """
        Team("t", flows={"main": [a, plain]})  # here
    """,
    "@tool pay: `stale` needs": """
        from functools import partial
        @tool(stale=True)  # here
        def pay(cents): ...
        Team("t", agents=[a], tools=[partial(pay, cents=1)])
    """,
}


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CALLBOARD_HOME", str(tmp_path / "home"))

    def write(code):
        """Return the place of the line that is marked."""
        (tmp_path / "app.py").write_text(source := START + textwrap.dedent(code))
        return f"app.py:{source[: source.index('# here')].count(chr(10)) + 1}: "

    return write


def refusal():
    with pytest.raises(CallboardError) as raised:
        runpy.run_path(str(Path("app.py").absolute()))
    return raised.value


@pytest.mark.parametrize("wanted", MISTAKES)
def test_a_mistake_names_its_line(program, wanted):
    place = program(MISTAKES[wanted])

    error = refusal()

    assert error.code == "bad_team"
    assert error.message.startswith(place)
    assert wanted in error.message


@pytest.mark.parametrize(
    ("code", "wanted"),
    [
        (
            'notes = Tool("sql_query", url="sqlite:///missing.db")  # here\n'
            'c = Agent("c", model=model, tools=[notes])',
            'Tool("sql_query"): The tool',
        ),
        (
            'search = Tool("web_search", provider="brave", api_key_env="UNSET_KEY")  # here\n'
            'c = Agent("c", model=model, tools=[search])',
            'Tool("web_search"): ',
        ),
        (
            'far = Model("m", base_url="http://127.0.0.1:9", api_key_env="UNSET_KEY")  # here\n'
            'c = Agent("c", model=far)',
            'Model("m"): ',
        ),
    ],
)
def test_a_mistake_found_at_the_start_names_its_line(program, code, wanted):
    place = program(f'{code}\nTeam("t", agents=[c]).run_sync("go")')

    message = refusal().message

    assert message.startswith(place + wanted)
    assert "team file" not in message
    assert message.count("app.py:") == 1


@pytest.mark.full
@pytest.mark.parametrize("name", ["team", "clerk"])
def test_check_warns_at_the_line_in_python(program, tmp_path, name):
    place = program("""
        def pay(): ...  # here
        clerk = Agent("c", model=model, tools=[pay])
        team = Team("t", agents=[clerk])
    """)

    ran = Cli(tmp_path).process("check", "-f", f"app.py:{name}")

    assert ran.code == 0
    assert ran.err.startswith(f"{place}warning: pay(): ")
    assert '`approval="human"`, or `effect="read"`' in ran.err


@pytest.mark.full
def test_check_lists_the_errors_of_a_team_in_python_as_those_of_a_file(program, tmp_path):
    place = program('team = Team("t", agents=[Agent("c", model=model, max_steps=0)])  # here')

    ran = Cli(tmp_path).process("check", "-f", "app.py:team", "--json")

    assert (ran.code, ran.json["error"]["code"]) == (2, "bad_team")
    assert ran.json["error"]["message"].startswith(f'{place}Agent("c"): `max_steps`')


def test_a_declaration_is_still_a_plain_dataclass():
    class Clerk(Agent):
        def __init__(self, desk):
            super().__init__(f"clerk_{desk}")

    model = Model("m", stream=True)
    changed = dataclasses.replace(model, name="n")

    assert pickle.loads(pickle.dumps(model)) == copy.deepcopy(model) == Model(**vars(model))
    assert site_of(changed).line == site_of(model).line + 1
    assert Clerk(desk=1).name == "clerk_1"
    with pytest.raises(TypeError):
        Model(nam="m")


def messages():
    """Yield each text in the source, with an x for every value that is filled in."""
    for folder in ("app", "actors", "contracts"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())) if path.name != "sites.py" else ():
                if isinstance(node, ast.JoinedStr):
                    parts = (p.value if isinstance(p, ast.Constant) else "x" for p in node.values)
                    yield path, "".join(parts)
                elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                    yield path, node.value


@pytest.mark.full
def test_every_phrase_is_in_use_and_no_yaml_is_left_in_a_finding():
    every = list(messages())
    only_for_files = ("document.py", "prompt_variables.py", "graph.py", "editor.py")

    assert [each for each in PHRASES if not any(each in text for _, text in every)] == []
    for path, text in every:
        if "_teamfile" in path.parts and path.name not in only_for_files and "\n" not in text:
            is_whole = text.count("`") % 2 == 0 and text.endswith(".")
            assert not (is_whole and re.search(r"[`{][a-z_]+: ", in_python(text))), text


WORDS = st.from_regex(r"[a-z]{1,3}_[a-z]{1,3}", fullmatch=True)
VALUES = st.recursive(
    WORDS | st.integers() | st.booleans() | st.none(),
    lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner),
    max_leaves=5,
)


def as_yaml(value):
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {as_yaml(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_yaml, value))}]"
    return "null" if value is None else str(value).lower()


@pytest.mark.full
@given(WORDS, VALUES)
def test_a_quoted_setting_means_the_same_in_python(key, value):
    keyword, _, code = in_python(f"`{key}: {as_yaml(value)}`").strip("`").partition("=")

    assert (keyword, ast.literal_eval(code)) == (key, value)
