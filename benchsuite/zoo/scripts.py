"""The names of users' scripts: SCRIPT.py, and module:NAME for what `python -m NAME` runs."""

from pathlib import Path

MODULE = "module:"


def is_script(name: str) -> bool:
    return name.endswith(".py") or name.startswith(MODULE)


def file_of(name: str) -> Path | None:
    """None for a module that is not under the working folder, such as an installed one."""
    if not name.startswith(MODULE):
        return Path(name).expanduser().absolute()
    path = Path.cwd().joinpath(*name.removeprefix(MODULE).split("."))
    return next((file for file in (path / "__main__.py", Path(f"{path}.py")) if file.is_file()), None)


def import_root(name: str, file: Path) -> Path:
    """The folder that Python puts first in sys.path. `file` may be a copy of the script's own."""
    if not name.startswith(MODULE):
        return file.parent
    return file.parents[name.count(".") + (file.name == "__main__.py" and not name.endswith(".__main__"))]
