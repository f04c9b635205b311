"""Jobs to enqueue, as plain values. Names are few, so that jobs meet."""

from hypothesis import strategies as st

from tests.state_machine.reference import RETRY

ONE = {"name": "one", "concurrency": 1}
TWO = {"name": "two", "concurrency": 2, "shared": True}
WIDE = {"name": "wide", "concurrency": 18}
RATE = {"name": "rate", "rate": 2, "per": 100}
LINE = {"name": "line", "ordered": True}
SHARED_LINE = {"name": "all", "ordered": True, "shared": True}

_KEY_RULES = [
    {},
    {"key_while": "waiting"},
    {"on_conflict": "replace"},
    {"on_conflict": "replace", "append": "items"},
    {"on_conflict": "preserve_run_at"},
    {"throttle": 50},
    {"throttle": 50, "on_conflict": "replace"},
    {"debounce": 20},
    {"debounce": 20, "max_wait": 30, "append": "items"},
]
_LIMITS = [
    [ONE],
    [TWO],
    [WIDE],
    [RATE],
    [LINE],
    [SHARED_LINE],
    [ONE, TWO],
    [TWO, RATE],
    [LINE, TWO],
    [LINE, RATE],
]


def _at_times(rarity, *choices):
    return st.sampled_from([{}] * (rarity - 1) * len(choices) + list(choices))


def _merged(parts):
    request = {"task": "first"}
    for part in parts:
        request |= part
    if "debounce" in request:
        request.pop("delay", None)
    return request


_FLOW = [
    _at_times(2, *({"limits": limits} for limits in _LIMITS)),
    _at_times(3, {"group": "g"}, {"group": "h"}, {"group": "h", "weight": 2}),
    _at_times(3, {"priority": 1}, {"priority": -1}),
    _at_times(4, {"tenant": "acme"}),
    _at_times(5, {"delay": 5}, {"delay": 40}),
    _at_times(3, {"task": "second"}, {"queue": "other"}, {"labels": ["slow"]}, {"expires": 60}),
    _at_times(
        3, {"retention": 0}, {"retention": 30}, {"dead_letter": "dead"}, {"retry": RETRY | {"attempts": 1}}
    ),
]
_KEYS = st.tuples(
    st.sampled_from([{"key": "k"}, {"key": "k"}, {"key": "l"}]),
    st.sampled_from(_KEY_RULES),
    _at_times(5, {"idempotency_key": "i"}, {"idempotency_key": "k"}),
).map(_merged)

unkeyed = st.tuples(*_FLOW).map(_merged)
in_a_line = st.sampled_from([[LINE], [LINE, TWO]]).map(lambda limits: {"task": "first", "limits": limits})
keyed = st.tuples(_KEYS, *_FLOW).map(_merged)
requests = st.one_of(unkeyed, keyed, unkeyed.map(lambda request: request | {"idempotency_key": "i"}), keyed)

_SHAPES = [{"a": [], "b": ["a"]}, {"a": [], "b": [], "c": ["a", "b"]}, {"a": [], "b": ["a"], "c": ["a"]}]
graphs = st.sampled_from(_SHAPES).flatmap(
    lambda shape: st.fixed_dictionaries(
        {name: st.tuples(st.just(after), unkeyed) for name, after in shape.items()}
    )
)


def in_own_lane(request, number):
    own = {"name": f"own {number % 150}", "concurrency": 1}
    return request | {"group": f"own {number}", "limits": [*request.get("limits", ()), own]}
