from collections import Counter
from pathlib import Path

from commands import ROOT

MOST_FILES = 16


def test_no_folder_has_too_many_files():
    tops = ("benchsuite", "tests", "benchmarks", "docs")
    files = (path for top in tops for path in (ROOT / top).rglob("*.*") if path.suffix != ".pyc" and path.is_file())
    assert {
        folder: count for folder, count in Counter(path.parent for path in files).items() if count > MOST_FILES
    } == {}


def test_the_tests_folders_mirror_the_package():
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    assert {folder for folder in folders if not (ROOT / "benchsuite" / folder).is_dir()} == {
        Path("gpu"),
        Path("public"),
    }
