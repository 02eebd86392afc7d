import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankplane.compiler.scenes.formulas import evaluate
from rankplane.contract.errors import InvalidError
from rankplane.contract.formula import Formula
from rankplane.contract.scenes import Scene
from rankplane.contract.wiring import check_scene

CTR = {"name": "ctr", "model": {"bundle": "v1"}}


def fetch(name, key, store="users", **more):
    return {"name": name, "fetch": {"store": store, "key": key}, **more}


@pytest.mark.parametrize(
    ("nodes", "score", "message"),
    [
        ([fetch("a", "{b.x}"), fetch("b", "{a.x}"), CTR], None, "in a cycle: a → b → a"),
        (
            [CTR | {"after": ["usr"]}, fetch("user", "k")],
            None,
            'after "usr", which is not among the nodes. Did you mean user?',
        ),
        ([fetch("user", "k", store="user"), CTR], None, "Did you mean users?"),
        ([fetch("user", "{request.id"), CTR], None, "unmatched brace"),
        ([fetch("user", "{user_id}"), CTR], None, 'there is no node "user_id"'),
        ([fetch("item", "k"), CTR], None, 'the name "item" is taken'),
        ([CTR, CTR], None, 'the name "ctr" is taken'),
        ([{"name": "empty"}], "1", "exactly one of fetch, call, model and select"),
        ([fetch("user", "k")], None, "nothing gives a score"),
        ([CTR], "ctx.score", 'no node "ctx". Did you mean ctr?'),
        ([CTR], "ctr * 2", "Write ctr.<field>"),
    ],
)
def test_a_broken_graph_is_refused_with_a_message_that_points_at_it(nodes, score, message):
    with pytest.raises(InvalidError) as refusal:
        check_scene(Scene.model_validate({"name": "feed", "nodes": nodes, "score": score}), ["users"], [])
    assert str(refusal.value).startswith('scene "feed": ') and message in str(refusal.value)


def test_a_formula_is_arithmetic_over_columns():
    formula = Formula("-a.x ** 2 +\n max(b.y.raw, 1e-1) / (1 + 1)")
    assert formula.names == ["a.x", "b.y.raw"]
    assert evaluate(formula, {"a.x": [3, 3], "b.y.raw": [0, 4]}) == pytest.approx([-8.95, -7])


def test_a_dash_from_a_word_processor_is_named():
    with pytest.raises(InvalidError, match="typographic dashes"):
        Formula("item.rating \u2013 4")


def test_any_column_can_be_named_in_a_formula():
    formula = Formula("item.class + item.7d_clicks * item.`unit price-€` - 1.5e1")
    assert formula.names == ["item.class", "item.7d_clicks", "item.unit price-€"]
    assert evaluate(formula, dict(zip(formula.names, [[1], [2], [3]], strict=True))).tolist() == [-8]


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "a.x if b.y",
        "a.x[0]",
        "'text'",
        "f(1).x",
        "a.x ^ 2",
        "log(1, 2)",
        "1 +",
        "-" * 500 + "1",
        "1" * 2000,
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(InvalidError):
        Formula(text)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"+-*/(),. 0\0'\\", "a.x", "1e999", "9" * 400, "**", "min", "1j", "é"])).map("".join))
def test_any_text_is_a_formula_or_a_message(text):
    try:
        formula = Formula(text)
    except InvalidError as error:
        assert "formula" in str(error)
    else:
        assert np.shape(evaluate(formula, {name: [2] for name in formula.names})) == (1,)
