"""Checks that the libraries work together. It compares their requirements, imports them, and looks inside torch."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from benchsuite.doctor import importer
from benchsuite.machine import libraries, nvidia, processor, remedies
from benchsuite.machine.finding import Finding
from benchsuite.runner.launch.pool import IMPORT_TIMEOUT_S, SERVER_ENV
from benchsuite.zoo.assets import PACKAGE

REINSTALL = "Install the version that matches this torch."


def _own_requirements() -> list[str]:
    if (PACKAGE / "models").is_dir():
        return metadata.requires("benchsuite") or []
    file = PACKAGE.parent / "requirements.txt"
    return file.read_text().splitlines() if file.exists() else []


def _imported(names: list[str]) -> dict[str, dict[str, Any]]:
    """Imports the libraries in a subprocess. If one crashes it, the rest are tried in a new subprocess."""
    if not names:
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        env = {**os.environ, **SERVER_ENV, "TMPDIR": scratch, "XDG_CACHE_HOME": scratch}
        env["PYTORCH_NVML_BASED_CUDA_CHECK"] = "0"  # Only CUDA itself notices that the driver is too old.
        command = [sys.executable, "-P", importer.__file__, *names]
        try:
            done = subprocess.run(
                command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=IMPORT_TIMEOUT_S, check=False
            )
            lines, ending = done.stdout, f"the interpreter died with status {done.returncode}"
        except subprocess.TimeoutExpired as error:
            lines, ending = error.stdout or b"", f"it took over {IMPORT_TIMEOUT_S} s"
    answers = [*map(json.loads, lines.splitlines()), {"error": ending}]
    return dict(zip(names, answers, strict=False)) | _imported(names[len(answers) :])


def _gpu_support(torch: dict[str, Any]) -> Iterator[Finding]:
    gpus = nvidia.visible()
    if not gpus or torch["gpu"]:
        return
    build = f"CUDA {torch['cuda']}" if torch["cuda"] else "the CPU only"
    text = f"torch, built for {build}, cannot use the {gpus[0].name} with driver {gpus[0].driver}."
    yield Finding("libraries", "warning", text, "Install torch for a CUDA version that this driver supports.")


def _compiler() -> Iterator[Finding]:
    """Looks for a C compiler in the same way as Triton."""
    named = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    # Debian's default scheme points to a folder without the headers.
    headers = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not any(map(shutil.which, named)):
        problem = f"There is no C compiler ({' or '.join(named)})."
    elif not headers.exists():
        problem = f"Python's headers are missing ({headers})."
    else:
        return
    yield Finding("libraries", "warning", f"{problem} {remedies.NEEDS_COMPILER}", remedies.INSTALL_COMPILER)


def _private_names(answer: dict[str, Any] | None) -> Iterator[Finding]:
    """`answer` is None if torch was not imported."""
    if answer is None:
        text = "torch was not imported to check its private names."
        yield Finding("libraries", "unchecked", text, "Try again when no run is measuring.")
    elif "error" in answer:
        text = f"torch's private names could not be checked: {answer['error'].rstrip('.')}."
        yield Finding("libraries", "unchecked", text, "Install torch again.")
    elif answer["losses"]:
        for loss in answer["losses"]:
            yield Finding("libraries", "warning", loss, "Upgrade benchsuite, or use an earlier torch.")
    else:
        text = f"torch has all {answer['count']} of its private or patched names that benchsuite uses."
        yield Finding("libraries", "ok", text)


def checked(threads: int | None, *, importing: bool) -> Iterator[Finding]:
    """`threads` is the value of `--threads`, if it was given."""
    versions = {name: libraries.version_of(name) for name in libraries.LIBRARIES}
    installed = [name for name, version in versions.items() if version]
    found = [*libraries.conflicts(), *libraries.unmet("benchsuite", _own_requirements())]
    if absent := [name for name in versions if name not in installed]:
        text = f"{', '.join(absent)} is not installed, so the models that need it fail."
        found.append(Finding("libraries", "warning", text, "Run `pip install -r requirements.txt`."))
    imports = _imported([*installed, importer.PRIVATE_NAMES]) if importing else {}
    private_names = imports.pop(importer.PRIVATE_NAMES, None)
    torch = imports.get("torch", {})
    for name, answer in ({"torch": torch} if "error" in torch else imports).items():
        if "error" in answer:
            text = f"{name} {versions[name]} fails to import: {answer['error'].rstrip('.')}."
            remedy = remedies.remedy_for(answer.get("message", ""), torch.get("cuda")) or REINSTALL
            found.append(Finding("libraries", "warning", text, "Install it again." if name == "torch" else remedy))
    found += _gpu_support(torch) if "gpu" in torch else ()
    found += _compiler() if torch.get("gpu") or nvidia.visible() else ()
    listing = ", ".join(f"{name} {versions[name]}" for name in installed)
    agree = "import without errors" if importing else "have compatible versions"
    yield from found or [Finding("libraries", "ok", f"{listing} {agree}.")]
    yield from _private_names(private_names)
    if count := threads or torch.get("threads"):
        yield processor.threads(count)
    else:
        yield Finding("threads", "unchecked", "torch was not imported to count its threads.", "Give --threads.")
