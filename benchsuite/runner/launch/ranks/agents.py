"""Starts an agent on each node of a Slurm job."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from benchsuite.runner.launch.pool import Server
from benchsuite.runner.launch.ranks.connections import Port
from benchsuite.runner.messages import CONTROLLER_VARIABLE, RunError

# How long srun may take to end its tasks.
ENDING_S = 10


@contextmanager
def srun(server: Server, nodes: int, port: Port, log: Path) -> Iterator["subprocess.Popen[bytes]"]:
    if int(os.environ.get("SLURM_JOB_NUM_NODES", "0")) < nodes:
        raise RunError("failed", f"--nodes {nodes} needs a Slurm job with that many nodes. Add --slurm.")
    options = [
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        "--ntasks-per-node=1",
        "--overlap",
        "--export=ALL",
        "--mpi=none",
    ]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # Some versions of srun do not inherit it.
        options.append(f"--cpus-per-task={cpus}")
    with log.open("ab") as output:
        process = subprocess.Popen(
            ["srun", *options, *server.command, "agent"],
            env=server.env | {CONTROLLER_VARIABLE: f"{port.address} {port.number} {port.key.hex()}"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        yield process
    finally:
        port.close()  # The ranks and their agents then end by themselves, unless they hang.
        if not _has_ended(process):
            process.terminate()
        if not _has_ended(process):
            process.kill()
            process.wait()


def _has_ended(process: "subprocess.Popen[bytes]") -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(ENDING_S)
    return process.returncode is not None
