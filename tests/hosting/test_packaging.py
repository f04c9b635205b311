"""Installed as users install it: outside the checkout, with only the declared dependencies."""

import ast
import os
import re
import shutil
import sys
import zipfile
from contextlib import closing
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import tools
from tests.support.project import Process

pytestmark = pytest.mark.tools

PIP = ("-m", "pip", "--disable-pip-version-check")
# Imported only by the parts that serve an application which already uses them.
THE_USERS_OWN = {"asgiref", "django", "pydantic", "pytest", "sqlalchemy"}
# Part of Python from 3.14, and of Jinja's own interface.
PROVIDED = {"annotationlib", "markupsafe"}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that what Git ignores is missing here too."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(tools.ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(tools.ROOT / name, folder)
    author = ["-c", "user.name=tests", "-c", "user.email=tests@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-verify", "--message=Snapshot"]):
        tools.run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    tools.run(sys.executable, *PIP, "wheel", "--no-deps", f"--wheel-dir={folder}", repository)
    [wheel] = folder.iterdir()
    return wheel


class Environment:
    """An empty virtual environment, and a folder to work in that is far from the source."""

    def __init__(self, folder, python):
        self.folder = folder
        self.python = python
        self.bin = folder / "venv" / "bin"
        tools.run(python, "-m", "venv", "--without-pip", self.bin.parent)

    def install(self, requirement):
        options = ["--no-compile", f"--constraint={tools.ROOT / 'constraints.txt'}"]
        target = f"--python={self.bin / 'python'}"
        tools.run(self.python, *PIP, target, "install", *options, requirement, PYTHONPATH="")

    def run_the_demo(self):
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        command = [self.bin / "oarlock", "demo", "--files", "120"]
        with closing(Process(command, self.folder / "demo.log", cwd=self.folder, env=env)) as demo:
            assert demo.wait(100) == 0, demo.log
        assert re.search(r"^Lost +0$", demo.log, re.MULTILINE), demo.log


def source_files(folder):
    files = (
        path
        for package in ("oarlock", "pytest_oarlock")
        for path in (folder / package).rglob("*")
        if path.is_file()
    )
    return {str(path.relative_to(folder)) for path in files if "__pycache__" not in path.parts}


def test_the_wheel_holds_every_file_of_the_package_and_no_other(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == source_files(tools.ROOT / "src")
    assert "oarlock/py.typed" in packed


def test_every_library_that_the_wheel_imports_is_declared(wheel):
    """The demo shows it for the core. This covers the extras, which take long to install."""
    [distribution] = metadata.distributions(path=[str(wheel)])
    declared = {
        canonicalize_name(Requirement(line).name) for line in distribution.requires if "'dev'" not in line
    }
    imported = set()
    for file in distribution.files:
        for node in ast.walk(ast.parse(file.read_text())) if file.suffix == ".py" else ():
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    providers = metadata.packages_distributions()
    undeclared = {
        module
        for module in imported - sys.stdlib_module_names - {"oarlock"}
        if not declared & set(map(canonicalize_name, providers.get(module, ())))
    }
    assert "litestar" in imported
    assert undeclared <= THE_USERS_OWN | PROVIDED


@pytest.mark.timeout(300)
def test_the_wheel_runs_the_demo(wheel, tmp_path):
    environment = Environment(tmp_path, sys.executable)
    environment.install(wheel)
    environment.run_the_demo()


@pytest.mark.timeout(300)
def test_an_install_from_git_runs_the_demo_on_the_newest_python(repository, tmp_path):
    environment = Environment(tmp_path, tools.newest_python())
    environment.install(f"git+{repository.as_uri()}")
    [site_packages] = environment.bin.parent.glob("lib/*/site-packages")
    assert source_files(site_packages) == source_files(tools.ROOT / "src")
    environment.run_the_demo()
