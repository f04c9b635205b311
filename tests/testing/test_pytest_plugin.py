"""The fixtures, in a pytest run of a user's project."""

import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

TESTS = """
import sys

import pytest


def test_an_unrelated_test_loads_none_of_oarlock():
    assert "pytest_oarlock" in sys.modules and "oarlock" not in sys.modules


def test_without_an_app(oarlock_sandbox): ...


class TestWithAnApp:
    @pytest.fixture
    def oarlock_app(self):
        from tasks import app

        return app

    @pytest.mark.parametrize("n", [1, 2])
    def test_each_has_a_queue_of_its_own(self, oarlock_sandbox, n):
        from tasks import double

        job = double.enqueue(n)
        assert oarlock_sandbox.assert_enqueued(double).args == {"n": n}
        assert oarlock_sandbox.finish(job) == 2 * n
        double.enqueue(0)
"""


@pytest.mark.slow
def test_the_plugin_is_idle_until_its_fixture_is_used(make_project):
    [plugin] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][
        "pytest11"
    ].values()
    project = make_project("sqlite:///real.db")
    project.write("""
        @app.task
        def double(n: int) -> int:
            return 2 * n
    """)
    (project.folder / "test_it.py").write_text(TESTS)
    run = project.start(
        "-p", plugin, "-W", "error", python=["-m", "pytest"], env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    )
    run.wait()
    assert "3 passed, 1 error" in run.log
    assert "define a fixture named oarlock_app" in run.log
    assert not (project.folder / "real.db").exists()
