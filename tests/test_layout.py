from pathlib import Path

from commands import ROOT


def test_the_tests_folders_mirror_the_package():
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    assert {folder for folder in folders if not (ROOT / "benchsuite" / folder).is_dir()} == {
        Path("gpu"),
        Path("public"),
    }
