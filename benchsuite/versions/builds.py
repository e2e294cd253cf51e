"""Runs the user's build command in a checkout, so that whatever it installs goes into a new environment."""

import os
import site
import subprocess
import sysconfig
import venv
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL

from benchsuite.errors import BenchsuiteError
from benchsuite.versions import cache, git

_PIP = '#!/bin/sh\nexec "$(dirname "$0")/python" -m pip "$@"\n'


class BuildFailed(BenchsuiteError):
    pass


def _make_environment(folder: Path) -> None:
    """It sees the user's packages, but pip does not remove anything outside its own environment."""
    venv.create(folder, symlinks=True)
    user_site = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    lines = (f"import site; site.addsitedir({path!a})\n" for path in (*user_site, *site.getsitepackages()))
    Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}), "user-packages.pth").write_text("".join(lines))
    for name in ("pip", "pip3"):
        (folder / "bin" / name).write_text(_PIP)
        (folder / "bin" / name).chmod(0o755)


def build(command: str, checkout: Path, environment: Path, log: Path) -> str:
    """Returns the Python of the new environment."""
    _make_environment(environment)
    path = os.pathsep.join([str(environment / "bin"), os.environ.get("PATH", os.defpath)])
    env = git.environment() | {"PATH": path, "VIRTUAL_ENV": str(environment), "PYTHONDONTWRITEBYTECODE": "1"}
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, shell=True, cwd=checkout, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output,
            start_new_session=True,
        )  # fmt: skip
        try:
            status = process.wait()
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, SIGKILL)
            process.wait()
            raise
    if status:
        lines = log.read_text(errors="replace").strip().splitlines()
        if any(map(cache.says_full, lines)):
            raise cache.CacheFull
        raise BuildFailed(": ".join([f"the build exited with status {status}", *(line[:300] for line in lines[-1:])]))
    return str(environment / "bin" / "python")
