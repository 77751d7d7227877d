import subprocess
import sys
from collections.abc import Mapping

import pytest

from callboard.actors.expressions import evaluate, free_names, render, template_names
from callboard.contracts.errors import CallboardError

ORDER = {"items": [{"sku": "a", "n": 2}, {"sku": "b", "n": 3}], "paid": True, "note": "<it's é>"}
NAMES = {"order": ORDER, "later": None, "text": "{{ 6 * 7 }}", "range": 5, "result": 1}


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("order.paid", True),
        ("{{ order.paid }}", True),
        (" {{ order.items | length > 1 }}\n", True),
        ("order.items[0].sku", "a"),
        ("order.items.1.n", 3),
        ("order.items | map(attribute='n')", [2, 3]),
        ("{'a': {'b': order.items | map(attribute='sku')}}", {"a": {"b": ["a", "b"]}}),
        ("order.items() | length", 3),
        ("order.keys()", ["items", "paid", "note"]),
        ("order.keys() - ['paid']", ["items", "note"]),
        ("order.keys is defined", False),
        ("order.values | default('none')", "none"),
        ("order.get('x', 4)", 4),
        ("later.score.deep", None),
        ("later['x'][0]", None),
        ("later == null", True),
        ("(later.score or 0) + 1", 1),
        ("range(range - 3)", [0, 1]),
        ("result + 1", 2),
        ("text", "{{ 6 * 7 }}"),
        ("'is ' ~ order.paid ~ ' ' ~ later", "is true null"),
        ("order.note | tojson", '"<it\'s é>"'),
        ("order.note[:1] | e", "&lt;"),
        ("order.note.upper()", "<IT'S É>"),
        ("order.items | groupby('sku') | map(attribute='grouper')", ["a", "b"]),
        ("(1, 2 ** 3)", [1, 8]),
    ],
)
def test_an_expression_gives_plain_json(expression, value):
    result = evaluate(expression, NAMES)
    assert result == value
    assert type(result) is type(value)


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("{{ order.paid }}", True),
        ("{{ order.paid }} ", "true "),
        ("{{ range }}{{ range }}", "55"),
        ("Got {{ order.items[0] }}, {{ later }}\n", 'Got {"sku":"a","n":2}, null\n'),
        ("{% for i in order.items %}{{ loop.index }}{{ i.sku }}{% endfor %}", "1a2b"),
        ({"a": ["{{ range }}", 1, None], "{{ b }}": "c"}, {"a": [5, 1, None], "{{ b }}": "c"}),
        ("Said: {{ text }}", "Said: {{ 6 * 7 }}"),
        ("{#anchor} {{ range }}", "{#anchor} 5"),
    ],
)
def test_a_template_is_filled_in(template, value):
    assert render(template, NAMES) == value


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("ordr.paid", "Did you mean 'order'?"),
        ("order.payd", "Did you mean 'paid'?"),
        ("[{'a': order.payd}]", "Did you mean 'paid'?"),
        ("order[order.payd]", "Did you mean 'paid'?"),
        ("text.title", "`output` schema"),
        ("order.items[9]", "no element 9"),
        ("later.score > 1", "has not run is null"),
        ("order.items | lenght if later else 1", "Did you mean 'length'?"),
        ("order.items | random", "no filter 'random'"),
        ("lipsum()", "no name 'lipsum'"),
        ("order.items.append(1)", "unsafe"),
        ("order.items.clear()", "unsafe"),
        ("text.__class__", "no field"),
        ("order.paid ==", "unexpected"),
        ("{{ range }} > 3", "one expression"),
        ("1 / 0", "division by zero"),
        ("9 ** (9 ** 9)", "too large"),
        ("10 ** 10 * 'x'", "too large"),
        ("(" * 2000 + "1" + ")" * 2000, "recursion"),
    ],
    ids=lambda text: text[:30],
)
def test_a_failure_names_its_cause(expression, cause):
    with pytest.raises(CallboardError) as caught:
        evaluate(expression, NAMES)
    assert caught.value.code == "bad_expression"
    assert cause in caught.value.message
    assert len(ORDER["items"]) == 2


def test_only_the_names_in_use_are_fetched():
    fetched = []

    class Lazy(Mapping):
        def __getitem__(self, name):
            fetched.append(name)
            return 1

        __iter__ = __len__ = None

    assert evaluate("a + a + b", Lazy()) == 3
    assert fetched == ["a", "b"]


def test_free_names_leave_out_functions_and_loop_variables():
    assert free_names("range(a.b) | map('string') if c != null else dict") == {"a", "c", "dict"}
    assert template_names({"k": ["{% for x in xs %}{{ x }}{{ y }}{% endfor %}", 1]}) == {"xs", "y"}


def test_plain_text_does_not_import_jinja():
    code = (
        "import sys; from callboard.actors.expressions import render;"
        "assert render({'a': ['b']}, {}) == {'a': ['b']}; assert 'jinja2' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
