import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard._teamfile.document import expand, variables_in
from support.properties import seeded

ENV = {"SET": "${OTHER}}", "OTHER": "other", "EMPTY": ""}


def expanded(text):
    return "".join(expand(text, ENV))


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("${UNSET:-${OTHER}}", "other"),
        ("${EMPTY:-a${UNSET:-b}c}d", "abcd"),
        ("${OTHER:-${UNSET}}", "other"),
        ("${UNSET:-drafts/{{ task_id }}}/x", "drafts/{{ task_id }}/x"),
        ("${OTHER:-drafts/{{ task_id }}}/x", "other/x"),
        ("${OTHER:-$${x}}${UNSET:-$${x}}", "other${x}"),
        ("} $5 ${{ input }} {", "} $5 ${{ input }} {"),
        ("${SET}", "${OTHER}}"),
        ("${UNSET:-4${OTHER:+0}}/4${EMPTY:+${UNSET}}", "40/4"),
    ],
)
def test_defaults_nest_and_values_stay_as_they_are(text, wanted):
    assert expanded(text) == wanted


def test_a_variable_inside_a_default_counts_as_used():
    assert variables_in("${A:-${B}} $${C}") == {"A", "B"}


templates = st.recursive(
    st.sampled_from(["a", "/", ":-", "${SET}", "${EMPTY}"]),
    lambda inner: (
        st.lists(inner, max_size=3).map("".join)
        | st.builds("${{{}:-{}}}".format, st.sampled_from([*ENV, "UNSET"]), inner)
    ),
    max_leaves=8,
)


@pytest.mark.full
@seeded
@given(templates)
def test_expansion_agrees_with_the_shell(text):
    env = {**ENV, "PATH": os.defpath}
    shell = subprocess.run(["sh", "-c", f'printf %s "{text}"'], env=env, capture_output=True)

    assert expanded(text) == shell.stdout.decode()


@seeded
@given(st.lists(st.sampled_from(["$", "${", "{", "}", ":-", "SET", "x"])).map("".join))
def test_any_text_expands_or_is_explained_and_can_be_escaped(text):
    try:
        expanded(text)
    except ValueError as error:
        assert "${" in str(error)
    assert expanded(text.replace("${", "$${")) == text
