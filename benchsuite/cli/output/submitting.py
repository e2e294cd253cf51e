"""Checks a plan with Slurm before it is submitted, and prints what its jobs ask for."""

from pathlib import Path

from benchsuite.errors import UsageError
from benchsuite.sweep.plan import Plan
from benchsuite.sweep.slurm import client, requests, submit
from benchsuite.sweep.slurm.nodes import partition_nodes


def check_with_slurm(plan: Plan, where: Path) -> tuple[Plan, list[requests.Request]]:
    assert plan.slurm is not None
    for key in plan.slurm.sbatch.keys() & requests.RESERVED:
        raise UsageError(f"--sbatch: benchsuite sets or relies on {key} to follow its jobs, so it cannot be changed.")
    nodes = partition_nodes(plan.slurm)
    plan = requests.within_memory(plan, nodes)
    wanted = requests.requests_for(plan, range(len(plan.entries)), nodes)
    for request in wanted:
        print(f"{len(request.entries):,} job(s) with {' '.join(client.as_flags(request.options))}")
    if hint := requests.idle_gpu_hint(plan, nodes):
        print(hint)
    submit.check(wanted, nodes, where)
    return plan, wanted
