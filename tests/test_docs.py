"""The README's and the tutorial's code, run as a reader would run it."""

import re
import shlex
from pathlib import Path

import pytest

import oarlock

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_code_runs(page, make_project):
    """A block that starts with a file's name is that file. The other blocks are one Python session."""
    project = make_project("sqlite:///oarlock.db")
    session, commands = [], []
    for language, code in re.findall(r"```(python|console)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if language == "console":
            commands += [shlex.split(line.removeprefix("$ oarlock ")) for line in code.splitlines()]
        elif name := re.match(r"# (\w+\.py)\n", code):
            (project.folder / name[1]).write_text(code)
        else:
            session.append(code)
    (project.folder / "session.py").write_text("\n".join(session))
    worker, *others = commands
    project.start(*worker).await_log("is ready")
    reader = project.start(python=["session.py"])
    assert reader.wait() == 0, reader.log
    for shown in re.findall(r"print\(.*\)  # (.*)", "\n".join(session)):
        assert re.search(".*".join(map(re.escape, shown.split("..."))), reader.log)
    for command in others:
        assert project.cli(*command).stdout


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in oarlock.__all__ if not re.search(rf"\b{name}\b", text)] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
