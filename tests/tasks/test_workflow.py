"""What is refused when a workflow is declared, and what conditions mean."""

import itertools

import pytest

from oarlock import App, InvalidJob, Workflow
from oarlock.model import codec, conditions


@pytest.fixture
def app(tmp_path):
    yield App(f"sqlite:///{tmp_path}/jobs.db")
    assert not list(tmp_path.iterdir())


def nest(flow, call, depth):
    for _ in range(depth):
        flow.add("inner", flow := Workflow("inner"))
    flow.add("a", call)


REFUSALS = {
    "has no steps": lambda flow, call: None,
    "two steps named 'a'": lambda flow, call: [flow.add("a", call) for _ in range(2)],
    "depends on 'z'": lambda flow, call: flow.add("a", call, after=["z"]),
    "cycle: 'a' -> 'b' -> 'a'": lambda flow, call: [flow.add(x, call, after=[y]) for x, y in ("ab", "ba")],
    "cycle: 'a' -> 'a'": lambda flow, call: flow.add("a", call, after=["a"]),
    "after must be a list": lambda flow, call: flow.add("b", call, after=flow.add("a", call)),
    "name must be": lambda flow, call: flow.add(" ", call),
    "on_failure must be": lambda flow, call: flow.add("a", call, on_failure="ignore"),
    "an option of a step": lambda flow, call: flow.add("a", call, depends_on=[]),
    "made by task.bind": lambda flow, call: flow.add("a", print),
    "args is for": lambda flow, call: flow.add("a", call, args={"n": 1}),
    "metadata cannot be stored": lambda flow, call: flow.add("a", call, metadata={"x": object()}),
    "limit of 8 deep": lambda flow, call: nest(flow, call, 9),
    "nested more": lambda flow, call: flow.add("a", flow),
    "more items than the limit": lambda flow, call: flow.map("a", call, over=itertools.count()),
    "max_items must be": lambda flow, call: flow.map("a", call, over="x", max_items=10_001),
    "what a step maps": lambda flow, call: flow.map("a", Workflow("inner"), over="x"),
    "exactly one of": lambda flow, call: flow.add("a", call, when={"path": "x", "not": {"path": "y"}}),
    "not empty": lambda flow, call: flow.add("a", call, when={"all": []}),
    "op must be": lambda flow, call: flow.add("a", call, when={"any": [{"path": "x", "op": "like"}]}),
    "needs a value": lambda flow, call: flow.add("a", call, when={"path": "x", "op": "gt", "value": None}),
    "op 'in' must be": lambda flow, call: flow.add("a", call, when={"path": "x", "op": "in", "value": "ab"}),
    "condition's field": lambda flow, call: flow.add("a", call, when={"path": "x", "equals": 1}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_graph_is_refused_before_the_database_is_touched(app, message):
    flow = Workflow("flow")
    with pytest.raises(InvalidJob, match=message):
        (REFUSALS[message](flow, app.bind("work")), app.start(flow))


def test_options_with_no_meaning_for_a_step_or_a_workflow_are_refused(app):
    flow = Workflow("flow")
    with pytest.raises(InvalidJob, match="has a key"):
        flow.add("a", app.bind("work", key="k"))
    nest(flow, app.bind("work"), 8)
    flow.bind()
    with pytest.raises(InvalidJob, match="option of a whole workflow"):
        app.start(flow, queue="fast")


def test_a_mapped_task_must_lack_only_its_item(app):
    @app.task
    def resize(image: str, width: int, sharpen: bool = False):
        pass

    flow = Workflow("flow")
    with pytest.raises(InvalidJob, match=r"'width' of .* is missing"):
        flow.map("a", resize, over="images")
    with pytest.raises(InvalidJob, match="no parameter 'picture'"):
        flow.map("a", resize, over="images", item="picture", args={"width": 1})
    with pytest.raises(InvalidJob, match=r"'width' of .* does not fit"):
        flow.map("a", resize, over="images", args={"width": "wide"})
    with pytest.raises(InvalidJob, match=r"'image' of .* does not fit"):
        flow.map("a", resize, over=["x.png", 5], args={"width": 1})


CONTEXT = codec.load_fields('{"a": {"n": 1, "yes": true, "s": "row", "list": [1, {"k": 2}], "none": null}}')


@pytest.mark.parametrize(
    ("path", "op", "value", "holds"),
    [
        ("a.n", None, None, True),
        ("a.none", None, None, False),
        ("a.n", None, 1.0, True),
        ("a.yes", "eq", 1, False),
        ("a.list", "eq", [True, {"k": 2}], False),
        ("a.list.1.k", "eq", 2, True),
        ("a.list.2", "exists", None, False),
        ("a.s.0", "exists", None, False),
        ("missing", "ne", 1, True),
        ("missing", "lt", 1, False),
        ("a.n", "ne", 1, False),
        ("a.n", "gt", 0.5, True),
        ("a.n", "gte", "0", False),
        ("a.s", "lt", "sail", True),
        ("a.yes", "gt", False, True),
        ("a.list", "lte", [2], False),
        ("a.list", "contains", {"k": 2}, True),
        ("a.s", "contains", "ow", True),
        ("a", "contains", "n", True),
        ("a.n", "contains", 1, False),
        ("a.s", "in", ["row", "sail"], True),
        ("a.n", "in", [True], False),
    ],
)
def test_conditions(path, op, value, holds):
    condition = {"path": path, "op": op, "value": value, "all": None}
    for form, expected in [
        (condition, holds),
        ({"not": condition}, not holds),
        ({"all": [{"path": "a"}, condition]}, holds),
        ({"any": [{"path": "missing"}, condition]}, holds),
    ]:
        assert conditions.holds(conditions.checked(form), CONTEXT) is expected
