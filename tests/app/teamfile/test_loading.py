import os
import re
from contextlib import suppress

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from callboard._teamfile import check, compile_plans, json_schema, load, mermaid
from callboard.contracts.errors import CallboardError

HEAD = "team: t\nmodels: {default: {name: unlisted}}\n"
ONE = HEAD + "agents:\n  a:\n"
TWO = HEAD + "agents: {writer: {}, critic: {}}\nflows:\n  main:\n"
TOOLS = ONE + "tools:\n"
EVERYTHING = """\
team: shop
models:
  default:
    name: ${SHOP_MODEL:-}
    local: some/model
    max_output_tokens: ${SHOP_TOKENS:-50}
tools:
  read_ref:
  pay: {python: tools.py:pay, approval: {by: critic, when: arguments.cents > 5}}
agents:
  writer: &writer
    instructions: |
      Écris. It costs $5, or $${PRICE}.
      Be brief.
    timeout: 2m
  critic: {<<: *writer, timeout: 30, fallback: [writer, human]}
  payer: {tools: [pay, read_ref, ask_human]}
flows:
  main:
    - value: [no, 2025-01-02, 010, "${{ input }}"]
    - loop: [writer, critic]
      until: critic.ok
    - map: previous.items
      do: [{agent: payer, input: "{{ item }}"}, {value: "{{ payer }} {{ writer }}"}]
      join: {need: 3}
    - route: input == "<b>"
      cases: {true: {flow: review}}
      else: {parallel: [writer, [critic]], join: {vote: x, arbiter: human}}
  review: [{debate: [writer, critic], join: {merge: payer}}, {gate: blocking, else: writer}]
"""


@pytest.fixture
def write(tmp_path):
    (tmp_path / "tools.py").write_text("def pay(cents: int): ...\n")

    def write(text, env=None):
        for name, content in {"team.yaml": text, ".env": env}.items():
            if content is not None:
                data = content if isinstance(content, bytes) else content.encode()
                (tmp_path / name).write_bytes(data)
        return tmp_path / "team.yaml"

    return write


def errors(path):
    with pytest.raises(CallboardError) as caught:
        load(path)
    assert caught.value.code == "bad_team"
    return caught.value.message.replace(f"{path.parent}/", "").split("\n")


def test_the_file_is_read_as_yaml_1_2(write):
    spec = load(write(EVERYTHING)).spec
    assert spec.flows["main"].do[0].value == ["no", "2025-01-02", 10, "${{ input }}"]
    assert spec.agents["critic"].instructions == "Écris. It costs $5, or ${PRICE}.\nBe brief.\n"
    assert (spec.agents["writer"].timeout, spec.agents["critic"].timeout) == (120, 30)


def test_a_variable_switches_from_the_local_model_to_a_hosted_one(write, monkeypatch):
    def model(env):
        spec = load(write(EVERYTHING, env)).spec.models["default"]
        return spec.name, spec.local, spec.max_output_tokens

    assert model("") == (None, "some/model", 50)
    assert model("SHOP_MODEL='a: [b'\nexport SHOP_TOKENS=9") == ("a: [b", None, 9)
    assert "SHOP_MODEL" not in os.environ
    monkeypatch.setenv("SHOP_MODEL", "exported")
    assert model("SHOP_MODEL=filed") == ("exported", None, 50)


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_saved_with_a_bom_and_other_line_ends_read_the_same(write, newline):
    files = EVERYTHING, "SHOP_MODEL=big\nSHOP_TOKENS=9\n"
    clean = load(write(*files)).spec
    assert load(write(*("\ufeff" + each.replace("\n", newline) for each in files))).spec == clean


MISTAKES = [
    ("", 1, "empty"),
    ("- a", 1, "must be a mapping"),
    (ONE.encode("utf-16"), 1, "not UTF-8"),
    (ONE.encode("utf-16-le"), 1, "control character"),
    ((ONE + "    instructions: é").encode("cp1252"), 5, "not UTF-8"),
    (ONE.replace("team: ", "team:\u00a0"), 1, "no-break space"),
    (ONE + "\tinstructions: x", 5, "tab"),
    (ONE + "    instructions: Note: this", 5, "needs quotes"),
    (ONE + "    instructions: 'open\n", 6, "from line 5"),
    (ONE + "    instructions: !!python/name:os.getcwd", 5, "not supported"),
    (ONE + "    instrutions: x", 5, "Did you mean 'instructions'?"),
    (ONE + "    budget: {token: 5}", 5, "Did you mean 'tokens'?"),
    (ONE + "  a:", 5, "already on line 4"),
    (ONE + "  Big-One:", 5, "not a valid name"),
    (ONE + "    timeout: soon", 5, "not a duration"),
    (ONE + "    timeout: " + "9" * 400 + "s", 5, "too long a duration"),
    (ONE + "    budget: {usd: inf}", 5, "finite"),
    (ONE + r'    instructions: "\ud83d\ude00"', 5, "Type the character"),
    (ONE + "    instructions: ${A:-${B:-x}", 5, "no } to close it"),
    ("```yaml\n" + ONE + "```", 1, "code fence"),
    (ONE + "    max_steps: 0", 5, "`max_steps` should be greater than or equal to 1"),
    (ONE + "    max_steps: .inf", 5, "not a value that JSON has"),
    (ONE + "    instructions: ${SHOP_UNSET}", 5, "SHOP_UNSET is not set"),
    (ONE + "    instructions: ${a.b}", 5, "$${"),
    (ONE + "    budget: {tokens: ${N}}", 5, "variable needs quotes"),
    (ONE + "    model: defalt", 5, "Did you mean 'default'?"),
    (ONE + "    tools:\n      - read_ref\n      - ask_humans", 7, "Did you mean 'ask_human'?"),
    (ONE + "    tools: [read_file]", 5, "needs `roots`"),
    (ONE + "    fallback: [humn]", 5, "Did you mean 'human'?"),
    (ONE + "    fallback: a", 5, "its own fallback"),
    (ONE + "    delegates: [b]", 5, "Unknown agent 'b'"),
    (ONE + "    output: 5", 5, "`output` must be"),
    (ONE + "    output: {intent: string}", 5, "accept anything"),
    (ONE + "    output: {type: strng}", 5, "not a JSON Schema"),
    (ONE + "    python: tools.py:pai", 5, "Did you mean 'pay'?"),
    (ONE + "    python: tools.py:pay\n    keep_rounds: 3", 6, "has no model"),
    (ONE + "budget: {usd: 1}", 2, "needs prices"),
    (ONE + "  b:", 3, "need a flow"),
    (HEAD + "agents:\n  router:", 4, "reserved"),
    (HEAD + "agents:\n  operator:", 4, "reserved"),
    (HEAD, 1, "`agents` is missing"),
    ("team: t\nagents:\n  a:", 3, "no `default`"),
    (ONE.replace("unlisted", "''"), 2, "needs `name`"),
    (TOOLS + "  read_file:", 6, "needs `roots`"),
    (TOOLS + "  read_fil: {roots: [.]}", 6, "Did you mean 'read_file'?"),
    (TOOLS + "  read_file: {roots: ['{{ input }}']}", 6, "no template but"),
    (TOOLS + "  pay: {python: tools.py:pay, roots: [.]}", 6, "only for read_file"),
    (TOOLS + "  pay: {python: tools.py:pay, retries: 1}", 6, "never retried"),
    (TOOLS + "  pay: {python: tools.py:pay, cache: true}", 6, "needs `effect: read`"),
    (TOOLS + "  pay: {python: tools.py:pay, effect: raed}", 6, "Did you mean 'read'?"),
    (TOOLS + "  pay: {python: tools.py:pay, approval: {when: argument.x}}", 6, "'arguments'?"),
    (ONE + "    tools: pay\ntools: {pay: {python: tools.py:pay, approval: a}}", 5, "its own use"),
    (TOOLS + "  pay: {python: tools.py:pay, approval: true}", 6, "write `approval: human`"),
    (ONE + "    model: gpt-4o", 5, "a key of `models`"),
    (ONE + "    tools: now\ntools: {clock: {mcp: [server]}}", 5, "name its entry"),
    (TWO + "    - writer\n    - critc", 7, "Did you mean 'critic'?"),
    (TWO + "    - paralel: [writer]", 6, "Did you mean 'parallel'?"),
    (TWO + "    - agent: writer\n      imput: 1", 7, "Did you mean 'input'?"),
    (TWO + "    - value: {{ input }}", 6, "in quotes"),
    (TWO + "    - value: {{ input }} and more", 6, "in quotes"),
    (TWO + "    - value:\n        a: 1\n        b: '{{ inpt }}'", 8, "Did you mean 'input'?"),
    (TWO + "    - {loop: writer, until: writer ==}", 6, "unexpected"),
    (TWO + "    - {loop: writer, patience: 2}", 6, "needs a `score`"),
    (TWO + "    - {value: 1, as: previous}", 6, "reserved"),
    (TWO + "    - {map: item, do: writer}", 6, "'item' cannot be seen"),
    (TWO + "    - {map: input, do: writer}\n    - value: '{{ writer }}'", 7, "cannot be seen"),
    (TWO + "    [writer, flow: sub]\n  sub: {value: '{{ writer }}'}", 7, "cannot be seen"),
    (TWO + "    flow: sub\n  sub: {flow: main}", 6, "main -> sub -> main"),
    (TWO + "    parallel: [writer, critic]\n    join: {need: 3}", 7, "only 2 branches"),
    (TWO + "    parallel: [writer, critic]\n    join: {need: most}", 7, "or `all`"),
    (TWO + "    {route: input, cases: {1: writer, '1': critic}}", 6, "same as text"),
    (TWO + "    " + "[" * 1500, 6, "levels deep"),
    (TWO + "    &again [*again]", 6, "levels deep"),
]


@pytest.mark.parametrize(("text", "line", "cause"), MISTAKES, ids=[each[2] for each in MISTAKES])
def test_a_mistake_gets_its_line_and_cause(write, text, line, cause):
    (error,) = errors(write(text))
    assert error.startswith(f"team.yaml:{line}: ")
    assert cause in error


def test_every_error_is_listed_in_order(write):
    found = errors(write(TOOLS.replace("a:", "a: {model: x}") + "  y:\nflows: {main: z}"))
    assert [each.split(":")[1] for each in found] == ["4", "6", "7"]


def test_a_key_in_place_of_its_variable_is_not_repeated(write):
    (error,) = errors(write(ONE.replace("unlisted", "m, api_key_env: sk-secret")))
    assert "api_key_env" in error
    assert "sk-secret" not in error


def test_a_bad_line_of_the_env_file_is_named_but_not_shown(write):
    (error,) = errors(write(ONE, "A=1\n\nKEY: secret\n"))
    assert error.startswith(".env:3: ")
    assert "secret" not in error


def test_a_default_in_the_env_file_is_not_half_expanded(write):
    assert errors(write(ONE, "A=1\nB=${C:-${A}}\n"))[0].startswith(".env:2: In .env, a default")


def test_a_missing_file_is_named(tmp_path):
    assert "absent.yaml: There is no such file" in errors(tmp_path / "absent.yaml")[0]


def test_risks_are_warnings_and_do_not_stop_loading(write):
    reads = "".join(f"  r{n}: {{builtin: read_ref}}\n" for n in range(5))
    text = f"{ONE}    tools: [r0, r1, r2, r3, r4, pay]\ntools:\n  pay: {{python: tools.py:pay}}\n"
    many, unapproved = check(load(write(text + reads)))
    assert (many.line, unapproved.line, many.severity) == (5, 7, "warning")
    assert "6 tools" in many.cause
    assert "no approval" in unapproved.cause


@pytest.mark.full
def test_a_damaged_file_compiles_or_is_explained(write):
    words = re.split(r"(\W)", EVERYTHING)
    debris = st.sampled_from([*words, "null", "[]", "{}", "1", "true", "!!int ", "? ", "*writer"])

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(st.dictionaries(st.integers(0, len(words) - 1), debris, min_size=1, max_size=2))
    def damage(edits):
        path = write("".join(edits.get(n, word) for n, word in enumerate(words)))
        definition = None
        with suppress(CallboardError):
            definition = load(path)
        if definition:
            assert compile_plans(definition).keys() == definition.spec.flows.keys()

    damage()


def test_the_graph_shows_each_kind_of_step_and_keeps_text_as_text(write):
    graph = mermaid(load(write(EVERYTHING)))
    for part in ('{"input == #34;#60;b#62;#34;"}', '[["flow review"]]', '-.->|"fallback"|'):
        assert part in graph
    assert 'n3 --> n4\n  n5["critic"]\n  n4 --> n5' in graph
    assert '-->|"no"| n3' in graph


@pytest.mark.full
def test_editors_accept_short_forms_and_flag_unknown_keys():
    validator = jsonschema.Draft202012Validator(json_schema())
    validator.check_schema(validator.schema)
    assert validator.is_valid(YAML(typ="safe", pure=True).load(EVERYTHING))
    for wrong in (ONE + "    instrutions: x", TWO + "    - paralel: [a]", ONE + "  Big: {}"):
        assert not validator.is_valid(YAML(typ="safe", pure=True).load(wrong))
