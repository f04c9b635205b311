"""Finds or installs PostgreSQL, Redis, Node and the peers, each apart from the others under `.envs/`."""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.errors import BenchmarkError
from tests.support.cluster import find_bindir

HOME = Path(__file__).parent
ENVIRONMENTS = HOME / ".envs"
POSTGRESQL_VERSION = 18
REDIS_VERSION = 8
OLDEST_NODE = (22, 18)


@functools.cache
def postgresql_bindir() -> Path:
    return find_bindir(POSTGRESQL_VERSION) or _from_conda_forge(
        "postgresql", f"={POSTGRESQL_VERSION}", needed=f"PostgreSQL {POSTGRESQL_VERSION}"
    )


@functools.cache
def redis_server() -> Path:
    installed = shutil.which("redis-server")
    if installed and int(re.findall(r"\d+", _run(installed, "--version"))[0]) >= REDIS_VERSION:
        return Path(installed)
    bindir = _from_conda_forge("redis-server", f"={REDIS_VERSION}", needed=f"Redis {REDIS_VERSION}")
    return bindir / "redis-server"


@functools.cache
def node() -> Path:
    installed = shutil.which("node")
    if installed and shutil.which("npm"):
        major, minor, *_ = re.findall(r"\d+", _run(installed, "--version"))
        if (int(major), int(minor)) >= OLDEST_NODE:
            return Path(installed)
    oldest = ".".join(map(str, OLDEST_NODE))
    return _from_conda_forge("nodejs", f">={oldest}", needed=f"Node {oldest} or newer") / "node"


def node_version() -> str:
    return _run(node(), "--version").strip().removeprefix("v")


def requirements(peer: str) -> Path:
    """The file that pins a peer's packages, the peer itself first."""
    return HOME / "peers" / f"{peer}.txt"


@functools.cache
def python_with(peer: str) -> Path:
    """An interpreter that can import the peer."""

    def install(directory: Path) -> None:
        _run(sys.executable, "-m", "venv", directory)
        _run(directory / "bin" / "python", "-m", "pip", "install", "-r", requirements(peer))

    return _environment(peer, requirements(peer).read_text(), install) / "bin" / "python"


@functools.cache
def node_project_with(peer: str) -> Path:
    """A directory from which Node can require the peer."""
    packages = requirements(peer).read_text()

    def install(directory: Path) -> None:
        path = os.pathsep.join([str(node().parent), os.environ["PATH"]])
        options = ["--no-package-lock", "--ignore-scripts", f"--prefix={directory}"]
        _run("npm", "install", *options, *packages.split(), env={**os.environ, "PATH": path})

    return _environment(peer, packages, install)


def _from_conda_forge(package: str, constraint: str, *, needed: str) -> Path:
    def install(directory: Path) -> None:
        if not shutil.which("micromamba"):
            raise BenchmarkError(f"Install {needed}, or install micromamba and the benchmark will fetch it.")
        options = ["--yes", "--override-channels", "--channel=conda-forge", f"--prefix={directory}"]
        _run("micromamba", "create", *options, package + constraint)

    return _environment(package, constraint, install) / "bin"


def _environment(name: str, recipe: str, install: Callable[[Path], None]) -> Path:
    """Build an environment, unless it was built to the end from this same recipe."""
    directory = ENVIRONMENTS / name
    stamp = directory / ".recipe"
    if not stamp.exists() or stamp.read_text() != recipe:
        print(f"Installing {name} into {directory}", file=sys.stderr)
        shutil.rmtree(directory, ignore_errors=True)
        ENVIRONMENTS.mkdir(exist_ok=True)
        install(directory)
        stamp.write_text(recipe)
    return directory


def _run(*command: str | Path, env: dict[str, str] | None = None) -> str:
    outcome = subprocess.run(command, capture_output=True, text=True, env=env)
    if outcome.returncode != 0:
        raise BenchmarkError(f"This failed: {' '.join(map(str, command))}\n{outcome.stderr[-2000:]}")
    return outcome.stdout
