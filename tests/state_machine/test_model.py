"""Random histories of the whole engine, against a reference model.

The run is short, and the same every time. For a long one, with new histories or those of a seed:

    OARLOCK_MODEL_EXAMPLES=1000 pytest tests/state_machine [--hypothesis-seed=7]

Set OARLOCK_MODEL_SHRINK=1 as well to have a failing history made as short as it can be.
"""

import math
import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from oarlock.store.fetching import scanner
from tests.state_machine.engine import Engine
from tests.state_machine.machine import Machine

EXAMPLES = int(os.environ.get("OARLOCK_MODEL_EXAMPLES", 0))
SHRINKS = bool(os.environ.get("OARLOCK_MODEL_SHRINK"))


@pytest.mark.slow
@pytest.mark.timeout(0 if EXAMPLES else 300)
def test_every_history_goes_as_the_model_says(app, monkeypatch):
    # On a busy machine a claimer would scan on another thread, and no history could be repeated.
    monkeypatch.setattr(scanner, "CHEAP_SCAN", math.inf)
    engine = Engine(app)
    run_state_machine_as_test(
        lambda: Machine(engine),
        settings=settings(
            max_examples=EXAMPLES or 15,
            stateful_step_count=50,
            derandomize=not EXAMPLES,
            database=None,
            deadline=None,
            # Shrinking a history takes many minutes, and the timeout would then hide the failure.
            phases=[Phase.generate, Phase.shrink] if SHRINKS else [Phase.generate],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
