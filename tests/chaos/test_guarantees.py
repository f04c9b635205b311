"""The page of guarantees cites only tests and checks that exist."""

import re
from pathlib import Path

from tests.chaos.checker import CHECKS

PAGE = Path(__file__).parents[2] / "docs" / "guarantees.md"
NAMES = [check.__name__ for check in CHECKS]


def promises():
    return PAGE.read_text().partition("\n## Writing an idempotent task")[0]


def test_each_test_that_a_promise_cites_exists():
    """A citation is a link to a file, whose title lists the tests that are meant."""
    cited = re.findall(r'\]\((\.\./tests/\S+?)(?: "([^"]*)")?\)', promises())
    assert cited
    for file, tests in cited:
        assert tests, f"the link to {file} has no title"
        for test in tests.split(", "):
            assert f"def {test}(" in (PAGE.parent / file).read_text()


def test_the_promises_cite_every_check_and_no_other():
    sentences = re.findall(r"The\s+chaos\s+run\s+checks\s([^.]+)", promises())
    assert set(re.findall(r"`(\w+)`", " ".join(sentences))) == set(NAMES)


def test_the_table_of_checks_is_the_checkers():
    _, _, table = PAGE.read_text().partition("| Check | Holds if |\n")
    assert re.findall(r"^\| `(\w+)`", table.partition("\n\n")[0], re.MULTILINE) == NAMES
