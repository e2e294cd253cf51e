"""Copies the code into the sweep's folder, so that a `git pull` during the sweep does not change what jobs run."""

import os
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.plan import Entry, Plan
from benchsuite.versions import code
from benchsuite.versions.keeping import keep_model
from benchsuite.zoo.assets import PACKAGE
from benchsuite.zoo.registry import MODELS


def with_sources(plan: Plan) -> Plan:
    """Jobs run the code as it is now, so their results must name today's commit even if they start tomorrow."""
    keep = cache(keep_model)

    def described(entry: Entry) -> Entry:
        if entry.ab:  # Its sides have their own versions.
            return entry
        kept, source = keep(entry.spec.model, entry.model_file)
        return replace(entry, kept=kept, source=source)

    return replace(plan, entries=list(map(described, plan.entries)))


def take_snapshot(folder: SweepFolder) -> None:
    """The copy is made only once, so that resubmitted jobs run the same code."""
    if folder.code.exists():
        return
    staging = folder.code.with_name(".code")
    shutil.rmtree(staging, ignore_errors=True)
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(PACKAGE, staging / "benchsuite", ignore=caches, copy_function=shutil.copyfile)
    if not MODELS.is_relative_to(PACKAGE):
        shutil.copytree(MODELS, staging / "models", ignore=caches, copy_function=shutil.copyfile)
    for copied in staging.rglob("*/"):  # The original may be read-only, but its copy must be removable.
        copied.chmod(copied.stat().st_mode | 0o200)
    if roots := {entry.import_root for entry in folder.plan.entries if entry.import_root}:
        (staging / folder.user_code.name).mkdir(0o700)
    models = {Path(entry.model_file) for entry in folder.plan.entries if entry.model_file}
    for root in roots:
        code.snapshot(root, staging / folder.model_copy_path(str(root)).relative_to(folder.code), models)
    names = [os.fsencode(path.relative_to(staging)) for path in staging.rglob("*")]
    (staging / folder.code_list.name).write_bytes(b"\0".join(names))
    staging.rename(folder.code)
