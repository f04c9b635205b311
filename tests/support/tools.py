"""Finds or installs the programs for `tools` tests. `python -m tests.support.tools` readies them all.

What the system's package manager does not provide goes under `.tools/`, or OARLOCK_TEST_TOOLS.
"""

import fcntl
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import ParamSpec, TypeVar

from tests.support import cluster

ROOT = Path(__file__).parents[2]
HOME = Path(os.environ.get("OARLOCK_TEST_TOOLS", ROOT / ".tools")).resolve()

NEWEST_PYTHON = "3.15"
NEWEST_DJANGO = "Django==6.1.4"
# What the tests of the lowest versions import. Some of the `dev` extra needs newer versions than Oarlock.
TEST_LIBRARIES = (
    "alembic",
    "django",
    "httpx",
    "hypothesis",
    "opentelemetry-sdk",
    "playwright",
    "psycopg2-binary",
    "pytest-asyncio",
    "pytest-timeout",
    "pytest-xdist",
    "queueflow==0.5.0",
    "sqlalchemy[asyncio]",
    "starlette",
)
OLDEST_NODE = (22, 18)
CONDA_NODE = "nodejs=26"
NODE_PACKAGES = (
    "graphile-worker@0.18.0",
    "pg-boss@12.40.0",
    "@opentelemetry/api@1.10.0",  # pg-boss imports it
    "@electric-sql/pglite@0.6.3",
    "@electric-sql/pglite-socket@0.3.4",
)
AXE = "axe-core@4.14.1"
PGBOUNCER_WITH_PREPARED_STATEMENTS = (1, 21)
TRIXIE_PGBOUNCER = ("pgbouncer", "libc6", "libcares2", "libevent-2.1-7t64")
PROGRAM_NAMES = {
    "chromium": ("chromium", "chromium-browser", "google-chrome"),
    "pgbouncer": ("pgbouncer",),
    **({"nftables": ("nft",)} if sys.platform == "linux" else {}),
}
INSTALL_COMMANDS = {
    "apt-get": [
        "apt-get update",
        "env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends {}",
    ],
    "dnf": ["dnf install -y {}"],
    "zypper": ["zypper --non-interactive install {}"],
    "pacman": ["pacman -S --needed --noconfirm {}"],
    "apk": ["apk add {}"],
    "brew": ["brew install {}"],
}


P = ParamSpec("P")
T = TypeVar("T")

# conftest.py clears this during a test that lacks the `tools` marker, so `make test` installs nothing.
allowed = True


class ToolError(RuntimeError):
    pass


def _tool(find: Callable[P, T]) -> Callable[P, T]:
    cached = functools.cache(find)

    @functools.wraps(find)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        if not allowed:
            raise ToolError(f"A test that needs tools.{find.__name__}() must have @pytest.mark.tools.")
        return cached(*args, **kwargs)

    return checked


@_tool
def program(name: str) -> Path:
    """One of PROGRAM_NAMES, from the system's packages."""
    if _find(name) is None:
        with _locked("system"):
            if _find(name) is None:
                _install_system_packages([name])
    if found := _find(name):
        return found
    raise ToolError(f"Install {name} and put it on PATH.")


@_tool
def node() -> Path:
    """A Node that is new enough for graphile-worker, with npm beside it."""
    if (found := shutil.which("node")) and shutil.which("npm") and _version(found) >= OLDEST_NODE:
        return Path(found)
    return from_conda_forge(CONDA_NODE) / "node"


@_tool
def node_modules() -> Path:
    """The `node_modules` folder that holds NODE_PACKAGES. Scripts run in its parent can import them."""
    return _from_npm("npm", *NODE_PACKAGES)


@_tool
def axe() -> Path:
    """The script of axe-core, which checks a page's accessibility."""
    return _from_npm("axe", AXE) / "axe-core" / "axe.min.js"


@_tool
def nginx() -> Path:
    """Not from the system's packages, as installing Debian's would start a server."""
    found = shutil.which("nginx", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
    return Path(found) if found else from_conda_forge("nginx").parent / "sbin" / "nginx"


def _from_npm(name: str, *packages: str) -> Path:
    def install(directory: Path) -> None:
        options = ["--no-package-lock", "--ignore-scripts", "--no-audit", "--legacy-peer-deps"]
        path = os.pathsep.join([str(node().parent), os.environ["PATH"]])
        run("npm", "install", *options, f"--prefix={directory}", *packages, PATH=path)

    return installed(name, " ".join(packages), install) / "node_modules"


@_tool
def newest_python() -> Path:
    """The interpreter of an environment on the newest CPython, with this project, pytest and Django 6."""
    # constraints.txt keeps Django at the last release that runs on the oldest Python.
    pins = re.sub(r"(?im)^django==.*$", NEWEST_DJANGO, (ROOT / "constraints.txt").read_text())

    def install(directory: Path) -> None:
        if not (directory / "bin" / "pip").exists():
            name = f"python{NEWEST_PYTHON}"
            run(
                shutil.which(name) or from_conda_forge(f"python={NEWEST_PYTHON}") / name,
                "-m",
                "venv",
                directory,
            )
        (directory / "pins.txt").write_text(pins)
        options = ["--constraint", directory / "pins.txt", "--editable", f"{ROOT}[dev]"]
        run(directory / "bin" / "python", "-m", "pip", "install", *options)

    recipe = pins + (ROOT / "pyproject.toml").read_text()
    return installed(f"venv{NEWEST_PYTHON}", recipe, install) / "bin" / "python"


@_tool
def oldest_dependencies() -> Path:
    """The interpreter of an environment that has each dependency at the lowest version allowed for it."""
    recipe = (ROOT / "pyproject.toml").read_text()
    project = tomllib.loads(recipe)["project"]
    extras = [
        each for name, group in project["optional-dependencies"].items() if name != "dev" for each in group
    ]
    floors = dict(
        re.findall(r"^([\w-]+)(?:\[\w+\])?>=([\d.]+)", "\n".join(project["dependencies"] + extras), re.M)
    )
    # What they depend on is as new as they allow, which is what a user who keeps an old version gets.
    pins = [f"{name}=={version}" for name, version in floors.items()]

    def install(directory: Path) -> None:
        run(sys.executable, "-m", "venv", "--clear", directory)
        (directory / "pins.txt").write_text("\n".join(pins))
        options = ["--constraint", directory / "pins.txt", "--editable", f"{ROOT}[all]", *TEST_LIBRARIES]
        run(directory / "bin" / "python", "-m", "pip", "install", *options)

    return installed("venv-oldest", f"{ROOT} {TEST_LIBRARIES} {recipe}", install) / "bin" / "python"


@_tool
def recent_pgbouncer() -> list[Path | str]:
    """The command of a PgBouncer that can carry prepared statements, which Debian 12's cannot."""
    if _version(program("pgbouncer")) >= PGBOUNCER_WITH_PREPARED_STATEMENTS:
        return [program("pgbouncer")]

    def install(directory: Path) -> None:
        indexes = run("apt-get", "update", "--print-uris") if shutil.which("apt-get") else ""
        mirror = re.search(r"[^']+/debian(?=/dists/)", indexes)
        if mirror is None:
            raise ToolError("Put PgBouncer 1.21 or newer on PATH.")
        # Unpacked here from package lists of its own, so the system's packages stay as they are.
        (directory / "lists" / "partial").mkdir(parents=True, exist_ok=True)
        keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
        (directory / "sources.list").write_text(f"deb [signed-by={keyring}] {mirror[0]} trixie main\n")
        apt = ["apt-get", f"-oDir::Etc::SourceList={directory}/sources.list", "-oDir::Etc::SourceParts=-"]
        apt += [f"-oDir::State::Lists={directory}/lists", f"-oDir::Cache={directory}"]
        run(*apt, "update")
        run(*apt, "download", *TRIXIE_PGBOUNCER, cwd=directory)
        for package in directory.glob("*.deb"):
            run("dpkg-deb", "--extract", package, directory)

    unpacked = installed("pgbouncer", " ".join(TRIXIE_PGBOUNCER), install) / "usr"
    [loader] = unpacked.glob("lib/*-linux-gnu/ld-linux*")
    return [loader, "--library-path", loader.parent, unpacked / "sbin" / "pgbouncer"]


@_tool
def promtool() -> Path:
    """Prometheus's checker of rules and metrics."""

    def unpack(directory: Path) -> None:
        # Installing Debian's package would start a server. Newer releases package the tool alone.
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        with _locked("system"):
            if not run("apt-cache", "search", "--names-only", "^prometheus$"):
                _install_system_packages([])  # which fetches the lists of packages
        package = "promtool" if run("apt-cache", "search", "--names-only", "^promtool$") else "prometheus"
        run("apt-get", "download", package, cwd=directory)
        run("dpkg-deb", "--extract", next(directory.glob("*.deb")), directory)

    if found := shutil.which("promtool"):
        return Path(found)
    if shutil.which("apt-get"):
        return installed("promtool", "debian", unpack) / "usr" / "bin" / "promtool"
    raise ToolError("Put promtool, which comes with Prometheus, on PATH.")


def from_conda_forge(package: str) -> Path:
    """The `bin` folder of an environment that holds one package, such as "nodejs=26"."""

    def install(directory: Path) -> None:
        if not shutil.which("micromamba"):
            needed = package.replace("=", " ")
            raise ToolError(
                f"The tests need {needed}. Put it on PATH, or install micromamba to have it fetched."
            )
        shutil.rmtree(directory, ignore_errors=True)
        options = ["--yes", "--override-channels", "--channel=conda-forge", f"--prefix={directory}"]
        # Environments share micromamba's package cache, which it does not fill safely side by side.
        with _locked("micromamba"):
            run("micromamba", "create", *options, package)

    return installed(re.sub(r"[^\w.]", "", package), package, install) / "bin"


def installed(name: str, recipe: str, install: Callable[[Path], None]) -> Path:
    """A folder in which `install` has run to the end for this recipe."""
    directory = HOME / name
    stamp = directory / f".made-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"
    if not stamp.exists():
        with _locked(name):
            if not stamp.exists():
                print(f"Installing {directory}", file=sys.stderr)
                install(directory)
                stamp.touch()
    return directory


def run(*command: str | Path, cwd: Path | None = None, **environment: str) -> str:
    outcome = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment)
    if outcome.returncode != 0:
        raise ToolError(f"This failed: {' '.join(map(str, command))}\n{outcome.stderr[-2000:]}")
    return outcome.stdout


@contextmanager
def _locked(name: str) -> Iterator[None]:
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / f"{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _version(executable: str | Path) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", run(executable, "--version"))[:2]))


def _find(name: str) -> Path | None:
    # Debian puts servers in /usr/sbin, which is on root's PATH only.
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    return next(
        (Path(found) for each in PROGRAM_NAMES[name] if (found := shutil.which(each, path=path))), None
    )


def _install_system_packages(packages: list[str]) -> None:
    names = " ".join(packages)
    manager = next((name for name in INSTALL_COMMANDS if shutil.which(name)), None)
    if manager is None:
        raise ToolError(f"The tests need these installed: {names}")
    commands = [command.format(names) for command in INSTALL_COMMANDS[manager]]
    if manager != "brew" and os.geteuid() != 0:
        commands = [f"sudo {command}" for command in commands]
        if not shutil.which("sudo") or subprocess.run(["sudo", "-n", "true"], capture_output=True).returncode:
            raise ToolError(f"The tests need {names}. Run: {' && '.join(commands)}")
    print(f"Installing {names}", file=sys.stderr)
    for command in commands:
        run(*command.split())


def _system_programs() -> None:
    cluster.main()
    with _locked("system"):
        if missing := [name for name in PROGRAM_NAMES if _find(name) is None]:
            _install_system_packages(missing)
    recent_pgbouncer()
    promtool()


def main() -> None:
    with ThreadPoolExecutor() as pool:
        steps = [
            pool.submit(step)
            for step in (_system_programs, node_modules, axe, nginx, newest_python, oldest_dependencies)
        ]
    if failures := [str(error) for step in steps if (error := step.exception())]:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
