"""Checks a plan with Slurm before it is submitted, and prints what its jobs ask for."""

from pathlib import Path

from benchsuite.errors import UsageError
from benchsuite.machine import nvidia
from benchsuite.masking import masked
from benchsuite.sweep.plan import Plan, SlurmOptions
from benchsuite.sweep.slurm import client, requests, submit
from benchsuite.sweep.slurm.nodes import partition_nodes


def _check_options(slurm: SlurmOptions) -> None:
    for key in slurm.sbatch.keys() & requests.RESERVED:
        raise UsageError(f"--sbatch: benchsuite sets or relies on {key} to follow its jobs, so it cannot be changed.")


def tell_about_idle_gpus(plan: Plan) -> None:
    """For a plan with the default device. A night on the CPUs is seldom what the owner of GPUs wants."""
    if any(entry.spec.kind == "script" for entry in plan.entries) and not plan.slurm:
        return
    if plan.slurm:
        _check_options(plan.slurm)
        place = next((f"partition {node.partition}" for node in partition_nodes(plan.slurm) if node.gpus), None)
    else:
        place = "this machine" if nvidia.visible() else None
    if place:
        print(f"Hint: these runs use the CPU, although {place} has GPUs. Add -d cuda to use them.")


def check_with_slurm(plan: Plan, where: Path) -> tuple[Plan, list[requests.Request]]:
    assert plan.slurm is not None
    _check_options(plan.slurm)
    nodes = partition_nodes(plan.slurm)
    plan = requests.within_memory(plan, nodes)
    wanted = requests.requests_for(plan, range(len(plan.entries)), nodes)
    for request in wanted:
        print(f"{len(request.entries):,} job(s) with {masked(' '.join(client.as_flags(request.options)))}")
    submit.check(wanted, nodes, where)
    return plan, wanted
