"""What is public stays public."""

from contextlib import closing

import pytest

from oarlock import App
from tests.upgrades import surface


@pytest.mark.slow
def test_the_public_surface_is_the_recorded_one(sqlite_url, postgres_url):
    for url in (sqlite_url, postgres_url):
        with closing(App(url)) as app:
            app.migrate()
    breaks, additions = surface.compare(surface.recorded(), surface.current(sqlite_url, postgres_url))
    assert not breaks, "These would break users of a release:\n" + "\n".join(breaks)
    assert not additions, "To keep these for ever, run `python -m tests.upgrades`:\n" + "\n".join(additions)


@pytest.mark.parametrize(
    ("dropped", "added", "breaks"),
    [
        ([], ["python f | takes b"], False),
        ([], ["python g | takes a", "python g | requires a"], False),
        (["python f | requires a"], ["python f | defaults a to 1"], False),
        ([], ["python f | takes b", "python f | requires b"], True),
        (["python f | takes a"], [], True),
    ],
)
def test_an_addition_is_told_from_a_break(dropped, added, breaks):
    old = {"python f | takes a", "python f | requires a"}
    broken, harmless = surface.compare(old, old.difference(dropped).union(added))
    assert (bool(broken), len(broken + harmless)) == (breaks, len(dropped + added))
