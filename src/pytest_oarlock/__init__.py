"""Oarlock's pytest fixtures.

pytest loads this for every project in the environment. It stands outside the `oarlock` package, and
imports none of it, so that a run that uses no fixture pays nothing and its coverage is unaffected.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from oarlock import App
    from oarlock.testing import Sandbox


@pytest.fixture
def oarlock_app() -> "App":
    """Override this with a fixture that returns your oarlock.App."""
    pytest.fail(
        "oarlock_sandbox needs your App: in conftest.py, define a fixture named oarlock_app that returns it",
        pytrace=False,
    )


@pytest.fixture
def oarlock_database() -> Any:
    """Override this with your test's SQLAlchemy session, or its database's URL, if you enqueue with tx=."""
    return None


@pytest.fixture
def oarlock_sandbox(oarlock_app: "App", oarlock_database: Any) -> Iterator["Sandbox"]:
    """An open oarlock.testing.Sandbox: an empty queue, whose jobs run when the test says so."""
    from oarlock.testing import Sandbox

    with Sandbox(oarlock_app, oarlock_database) as sandbox:
        yield sandbox
