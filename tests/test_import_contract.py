"""The import contract in pyproject.toml refuses what it is meant to."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_an_upward_import_a_cycle_and_a_stray_module_are_each_reported(tmp_path):
    package = shutil.copytree(ROOT / "src/oarlock", tmp_path / "oarlock", ignore=lambda *_: ["__pycache__"])
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for_typing = "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import oarlock.{}\n".format
    (package / "client/upward.py").write_text(for_typing("app"))
    (package / "model/one.py").write_text(for_typing("model.two"))
    (package / "model/two.py").write_text(for_typing("model.one"))
    (package / "stray.py").touch()

    linted = subprocess.run(
        [Path(sys.executable).with_name("lint-imports"), "--no-cache"],
        cwd=tmp_path,
        env=os.environ | {"COLUMNS": "200"},
        capture_output=True,
        text=True,
    )

    assert linted.returncode == 1
    assert "oarlock.client.upward -> oarlock.app" in linted.stdout
    assert "No cycles are allowed in oarlock.model." in linted.stdout
    assert "- oarlock.stray" in linted.stdout
