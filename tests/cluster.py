"""A private Slurm cluster on this host, for tests and benchmarks. `local-slurm` does the work."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from commands import until

SCRIPT = Path(__file__).with_name("local-slurm")
PATH = f"{os.environ['PATH']}:/usr/sbin"
# Where `recent-slurm` unpacks a newer Slurm.
RECENT = Path("/opt/benchsuite-recent-slurm")


def why_not():
    tools = ("slurmctld", "slurmd", "sbatch", "munged", "ss", "slurmdbd", "mariadbd", "my_print_defaults")
    if missing := [tool for tool in tools if not shutil.which(tool, path=PATH)]:
        return f"a test cluster needs {', '.join(missing)}: .ci/run lists the packages"
    return None if os.geteuid() == 0 else "a test cluster needs root"


class Cluster:
    def __init__(self, port, extra="", accounting=False, memory_mb=16384, cpus="CPUs=4", join=None, home=None):
        self.folder = Path(tempfile.mkdtemp(prefix="slurm", dir="/tmp"))  # Short, since it holds Unix sockets.
        self.conf = str(self.folder / "slurm.conf")
        self.env = os.environ | {"SLURM_CONF": self.conf, "PATH": PATH}
        self.env |= {"LOCAL_SLURM_PORT": str(port), "LOCAL_SLURM_EXTRA": extra, "LOCAL_SLURM_MEMORY_MB": str(memory_mb)}
        self.env["LOCAL_SLURM_ACCOUNTING"] = str(int(accounting))
        self.env |= {"LOCAL_SLURM_CPUS": cpus, "LOCAL_SLURM_JOIN": str(join.folder) if join else ""}
        if home:
            self.env |= {"LOCAL_SLURM_HOME": str(home), "PATH": f"{home}/bin:{PATH}"}
        self.has_accounting = accounting
        self.restarted = None

    def __call__(self, *command):
        return subprocess.check_output(command, env=self.env, errors="replace").strip()

    def __enter__(self):
        self(SCRIPT, "start", self.folder)
        return self

    def __exit__(self, *_):
        self(SCRIPT, "stop", self.folder)
        if self.restarted:
            self.restarted.terminate()
            self.restarted.wait()
        shutil.rmtree(self.folder)

    def jobs(self):
        return dict(line.split() for line in self("squeue", "-h", "-r", "-o", "%i %T").splitlines())

    def resume(self, node):
        """Slurm shows a resumed node as not responding, until the node has answered."""
        self("scontrol", "update", f"nodename={node}", "state=resume")
        until(lambda: "NOT_RESPONDING" not in self("scontrol", "show", "node", node))

    def runs(self):
        """The jobs, without the one that writes the report."""
        rows = (line.split() for line in self("squeue", "-h", "-r", "-o", "%i %T %j").splitlines())
        return {job: state for job, state, name in rows if not name.endswith("-report")}

    @contextmanager
    def used_by(self, shell):
        """Point a test's commands at this cluster, and leave its queue empty."""
        shell.env |= {"SLURM_CONF": self.conf, "PATH": self.env["PATH"]}
        yield self
        until(lambda: not (self("scancel", "--me") or self.jobs()))

    @contextmanager
    def controller_down(self):
        controller = psutil.Process(int((self.folder / "run" / "slurmctld.pid").read_text()))
        controller.terminate()
        with suppress(psutil.NoSuchProcess):
            until(lambda: controller.status() == psutil.STATUS_ZOMBIE)
        try:
            yield
        finally:
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            self.restarted = subprocess.Popen(["slurmctld", "-D"], env=self.env, **quiet)


def wrap(shell, program, body):
    """Put a shell script in front of one of Slurm's commands. `$real` is the command itself."""
    path = shell.folder / "bin" / program
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(os.fsencode(f"#!/bin/bash\nreal={shutil.which(program, path=shell.env['PATH'])}\n{body}\n"))
    path.chmod(0o755)
    shell.env["PATH"] = f"{path.parent}:{shell.env['PATH']}"


def without_torch(shell):
    """Flags for jobs that fail at once with a result of their own, because they find another version of torch."""
    other = shell.folder / "other" / "torch-1.13.0.dist-info"
    other.mkdir(parents=True)
    (other / "METADATA").write_text("Name: torch\nVersion: 1.13.0\n")
    return "--setup", f"export PYTHONPATH={other.parent}"
