"""The manual's examples, run as a reader would run them, and its links."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

import oarlock
from tests.support import tools
from tests.support.cluster import free_port
from tests.support.project import Process

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# Commands that keep running, and what each logs once it is up.
SERVICES = {"oarlock worker ": "is ready", "oarlock serve ": "Listening on"}
WITH_CURL = pytest.mark.tools


class Reader:
    """Follows a page in an empty folder, with no Oarlock variable in the environment.

    A `python` block that starts with a file's name is added to that file. The other `python` blocks are one
    session, which runs where the first of them stands. A `console` block is commands and what they print,
    in which `...` stands for any text.
    """

    def __init__(self, folder):
        self.folder = folder
        self.python = Path(sys.executable)
        self.replacements = {}
        self.processes = []

    def follow(self, text):
        port = str(free_port())
        text = re.sub(r"(?<=[: ])80[08]0\b", port, text).replace(
            "oarlock serve ", f"oarlock serve --port {port} "
        )
        for shown, real in self.replacements.items():
            text = text.replace(shown, real)
        blocks = re.findall(r"^```(python|console)\n(?:# ([\w/]+\.py)\n)?(.*?)^```", text, re.S | re.M)
        assert blocks, "there is no example"
        session = "\n".join(code for language, file, code in blocks if language == "python" and not file)
        for language, file, code in blocks:
            if file:
                with (self.folder / file).open("a") as source:
                    source.write(code)
            elif language == "console":
                for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", code, re.M):
                    self.run(command, shown.splitlines())
            elif session:
                (self.folder / "session.py").write_text(session)
                self.run("python session.py", re.findall(r"print\(.*\)  # (.*)", session))
                session = None

    def run(self, command, shown=()):
        env = os.environ | {"PATH": f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"}
        log = self.folder / f"process{len(self.processes)}.log"
        process = Process(["sh", "-c", command], log, cwd=self.folder, env=env)
        self.processes.append(process)
        for start, ready in SERVICES.items():
            if command.startswith(start):
                return process.await_log(ready)
        assert process.wait() == 0, f"{command}\n{process.log}"
        for line in shown:
            assert re.search(".*".join(map(re.escape, line.split("..."))), process.log), process.log
        if command.startswith("oarlock "):
            assert process.log, f"{command} printed nothing"
        return None


@pytest.fixture
def reader(tmp_path):
    reader = Reader(tmp_path)
    yield reader
    for process in reader.processes:
        process.close()


def opening(page):
    return (ROOT / page).read_text().partition("\n## ")[0]


def readme_tasks():
    return re.search(r"```python\n# tasks.py\n.*?```\n", opening("README.md"), re.S)[0]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/from-celery.md", "docs/testing.md"])
def test_the_whole_page_runs(reader, page):
    reader.follow((ROOT / page).read_text())


@pytest.mark.parametrize(
    "page",
    [
        "databases",
        "declarations",
        "flow-control",
        "flow-recipes",
        "from-queueflow",
        "guarantees",
        "integrations",
        "personal-data",
        "reference",
        "schedules",
        "workflows",
        pytest.param("server", marks=WITH_CURL),
    ],
)
def test_the_opening_example_runs(reader, page):
    reader.follow(opening(f"docs/{page}.md"))


@WITH_CURL
@pytest.mark.parametrize("page", ["deployment", "operations", "telemetry"])
def test_the_opening_example_runs_with_the_readmes_tasks(reader, page):
    reader.follow(readme_tasks() + opening(f"docs/{page}.md"))


@pytest.mark.slow
def test_the_move_from_sqlite_runs(reader, postgres_url):
    reader.run("oarlock enqueue waiting")
    reader.replacements["postgresql://app@db/shop"] = shlex.quote(postgres_url)
    reader.follow(opening("docs/from-sqlite.md"))
    assert "waiting" in reader.processes[-1].log


@pytest.mark.tools
def test_the_django_example_runs(reader):
    reader.python = tools.newest_python()
    reader.run("python -m django startproject mysite . && python manage.py startapp shop")
    reader.run("""echo 'INSTALLED_APPS += ["shop"]' >> mysite/settings.py""")
    reader.replacements["# settings.py"] = "# mysite/settings.py"
    reader.follow(opening("docs/django.md"))


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in oarlock.__all__ if not re.search(rf"\b{name}\b", text)] == []


def test_the_architecture_names_every_folder_and_only_paths_that_exist():
    source = ROOT / "src" / "oarlock"
    paths = set(re.findall(r"`(\w[\w/]*(?:/|\.py|\.sql))`", (ROOT / "docs" / "architecture.md").read_text()))
    packages = [*source.glob("*/__init__.py"), *source.glob("store/*/__init__.py")]
    assert {f"{package.parent.relative_to(source)}/" for package in packages} <= paths
    assert [path for path in paths if not (source / path).exists() and not (ROOT / path).exists()] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!\w+:)([^)# ]*)#?([^) ]*)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
