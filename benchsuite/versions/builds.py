"""Runs the user's build command in a checkout, so that whatever it installs goes into a new environment."""

import os
import site
import subprocess
import sysconfig
import venv
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchsuite.errors import BenchsuiteError
from benchsuite.masking import masked_output
from benchsuite.runner.launch.logs import refused_write
from benchsuite.sandbox import kernel
from benchsuite.sandbox.process import SYSTEM_FOLDERS, cache_home
from benchsuite.versions import cache, git

_PIP = '#!/bin/sh\nexec "$(dirname "$0")/python" -m pip "$@"\n'
# The input is a pipe from this process, so it ends even after kill -9. The build's whole process group is then killed.
_UNTIL_INPUT_ENDS = 'exec 3<&0; { read -r _ <&3; kill -9 0; } & sh -c "$0" </dev/null 3<&-'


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


def _caches() -> list[str]:
    """Those of pip, uv, ccache, sccache, cargo and Go."""
    named = ("PIP_CACHE_DIR", "UV_CACHE_DIR", "CCACHE_DIR", "SCCACHE_DIR", "CARGO_HOME", "GOCACHE")
    usual = [cache_home() / name for name in ("pip", "uv", "ccache", "sccache", "go-build")]
    for folder in usual:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
    usual += [Path.home() / ".ccache", Path.home() / ".cargo"]
    return [*filter(None, map(os.environ.get, named)), *map(str, usual)]


def build(command: str, checkout: Path, scratch: Path, allowed: Sequence[str]) -> str:
    """Returns the Python of the new environment. `checkout` is inside `scratch`."""
    environment, log, temporary = scratch / "environment", scratch / "build.log", scratch / "tmp"
    _make_environment(environment)
    temporary.mkdir()
    path = os.pathsep.join([str(environment / "bin"), os.environ.get("PATH", os.defpath)])
    env = git.environment() | {"PATH": path, "VIRTUAL_ENV": str(environment), "PYTHONDONTWRITEBYTECODE": "1"}
    writable = [*SYSTEM_FOLDERS, str(scratch), *_caches(), *allowed]
    restrict = partial(kernel.allow_writes_only_under, writable) if kernel.landlock_version() else None
    with log.open("wb") as output:
        process = subprocess.Popen(
            ["sh", "-c", _UNTIL_INPUT_ENDS, command], cwd=checkout, env=env | {"TMPDIR": str(temporary)},
            stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True,
            preexec_fn=restrict,  # noqa: PLW1509
        )  # fmt: skip
        with process:
            status = process.wait()
    if status:
        lines = log.read_text(errors="replace").strip().splitlines()
        if any(map(cache.says_full, lines)):
            raise cache.CacheFull
        cause = ": ".join(
            [f"the build exited with status {status}", *(masked_output(line)[:300] for line in lines[-1:])]
        )
        raise BuildFailed(". ".join(filter(None, [cause, masked_output(refused_write(log) or "")])))
    return str(environment / "bin" / "python")
