"""Importing another version of some code, however the current one is found."""

import subprocess
import sys

import pytest

EDITABLE = """
class Finder:
    def find_spec(name, path, target=None):
        from importlib.util import spec_from_file_location
        return spec_from_file_location(name, live + "/lib/__init__.py") if name == "lib" else None
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize(
    ("before", "after"), [("sys.path.append(live)", ""), ("", "sys.path.insert(0, live)"), (EDITABLE, "")]
)
def test_modules_and_relative_paths_come_from_the_other_folder(tmp_path, before, after):
    for version in ("live", "old"):
        (tmp_path / version / "lib/space").mkdir(parents=True)
        for name in ("lib/__init__.py", "lib/space/part.py", f"lib/only_{version}.py", "settings"):
            (tmp_path / version / name).write_text(f"V = {version!r}")
    script = f"""
import sys
from importlib.util import find_spec
from benchsuite.runner.worker import imports
live = {str(tmp_path / "live")!r}
{before}
imports.apply(imports.Imports(moved={{live: {str(tmp_path / "old")!r}}}))
{after}
import lib.space.part, lib.only_old
print(lib.V, lib.space.part.V, open("settings").read(), find_spec("lib.only_live"))
print(any(live in file for file in imports.imported_files()))
"""
    done = subprocess.run(
        [sys.executable, "-P", "-c", script], cwd=tmp_path / "live", capture_output=True, text=True, check=False
    )
    assert (done.stdout, done.stderr) == ("old old V = 'old' None\nFalse\n", "")
    assert list(tmp_path.rglob("__pycache__")) == []
