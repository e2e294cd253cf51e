"""Writes a sweep's batch scripts."""

import os
import sys
from pathlib import Path
from shlex import join, quote

from benchsuite.masking import masked
from benchsuite.results.atomic import write_atomically
from benchsuite.sweep.folder import SweepFolder
from benchsuite.zoo.assets import PACKAGE

START_LINE = "benchsuite: the job starts"
NOT_FED = "benchsuite: no more jobs were submitted"
# The exit status with which `unattended` asks the job that ran it to write the report.
REPORT_IS_DUE = 75
_UNATTENDED = "benchsuite.sweep.slurm.unattended"

# The setup lines are in a subshell, so that the jobs which this one submits do not inherit their effects.
# Unlike `set -e`, the trap spares commands inside a sourced file or a function, such as `module` or `conda`.
_JOB = """\
#!/bin/bash
# submitit runs this script in Python's place.
benchsuite_arguments=("$@")
set --
echo {start_line}
(
    trap '((${{#BASH_SOURCE[@]}} > 1)) ||
        {{ echo "benchsuite: a --setup line failed: ${{benchsuite_line:-$BASH_COMMAND}}"; exit 1; }}' ERR
    {setup}
    trap - ERR
    {run} "${{benchsuite_arguments[@]}}"
)
status=$?
{then}
exit $status
"""


def job_path(folder: SweepFolder) -> Path:
    return folder.slurm / "job.sh"


def last_job_path(folder: SweepFolder) -> Path:
    return folder.slurm / "report.sh"


def _python(code: Path, *arguments: str) -> str:
    # -P keeps the working folder off sys.path. It may be the checkout, which would hide the snapshot.
    command = join([sys.executable, "-P", "-u", *arguments])
    return f'PYTHONPATH={quote(str(code))}"${{PYTHONPATH:+:$PYTHONPATH}}" {command}'


def _setup_command(lines: str) -> str:
    """If it fails, the job's log must not get its secrets."""
    shown = "" if masked(lines) == lines else masked(lines)
    return f"benchsuite_line={quote(shown)}; eval -- {quote(lines)}"


def write(folder: SweepFolder, *, unattended: bool) -> None:
    """If the sweep is `unattended`, each job submits more of the backlog when it ends."""
    assert folder.plan.slurm is not None
    setup = "\n    ".join(map(_setup_command, folder.plan.slurm.setup))
    where = str(folder.path)
    # The snapshot of release 0.1.0 can run an entry, but cannot feed the queue.
    code = folder.code if (folder.code / f"{_UNATTENDED.replace('.', '/')}.py").exists() else PACKAGE.parent
    feed, status = _python(code, "-m", _UNATTENDED, where), _python(code, "-m", "benchsuite", "status", where)
    run = _python(folder.code)
    then = f"{feed}\n[ $? != {REPORT_IS_DUE} ] || {status}" if unattended else ""
    job = _JOB.format(start_line=quote(START_LINE), setup=setup, run=run, then=then)
    write_atomically(job_path(folder), os.fsencode(job), mode=0o600 if folder.private_plan.exists() else None)
    if unattended:
        write_atomically(last_job_path(folder), os.fsencode(f"#!/bin/bash\n{feed} last\n{status}\n"))
