"""Targets: under `run.py --all --slurm`, at least 105 models are ok and the rest unsupported; under 5% of each step is
unattributed; and operators whose FLOPs are not counted take under 5% of each step.

It starts a private cluster, so it needs root, and uses one node that has this machine's memory. The first argument is
a results folder, and the rest go to run.py. Given only a sweep's folder, it checks that sweep.
"""

import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import psutil
from helpers.pairs import ROOT, conclude, verdict

sys.path.insert(0, str(ROOT / "tests"))
from cluster import Cluster

from benchsuite.sweep.folder import SweepFolder


def sweep(folder, flags):
    with Cluster(port=16847, memory_mb=psutil.virtual_memory().total >> 20) as cluster:
        command = [sys.executable, ROOT / "run.py", "--all", "--slurm", "--sbatch", "nodelist=node1", *flags]
        subprocess.run([*command, "--results-dir", folder], env=os.environ | {"SLURM_CONF": cluster.conf}, check=False)
    return SweepFolder.find("latest", folder)


def uncounted_share(profile):
    """Exact with --stacks. Otherwise an upper bound: the own time of those operators' layers, plus the loss."""
    if profile.sites:
        return sum(site.ms for site in profile.sites if site.flops is None) / sum(site.ms for site in profile.sites)
    around_ms = sum(layer.self_ms for layer in profile.layers if layer.uncounted)
    return (around_ms + (profile.loss_ms or 0)) / profile.step_ms


def judge(folder):
    results = folder.results().values()
    statuses = {}
    for result in results:
        statuses.setdefault(result.spec.model, set()).add(result.status)
    ok = sum(found == {"ok"} for found in statuses.values())
    rest = set().union(*statuses.values()) <= {"ok", "unsupported"} and not folder.unfinished()
    print(f"{ok} of {len(statuses)} models are ok, in {len(results)} runs: {verdict('models', ok >= 105 and rest)}")

    profiles = {result.spec.label: result.profile for result in results if result.status == "ok"}
    print(f"every ok run has a profile: {verdict('profiles', all(profiles.values()))}")
    share, label = max((p.unattributed_ms / p.step_ms, label) for label, p in profiles.items() if p)
    print(f"most unattributed: {share:.2%}, in {label}: {verdict('unattributed', share < 0.05)}")

    shares = {label: uncounted_share(p) for label, p in profiles.items() if p and p.uncounted}
    for label, share in shares.items():
        print(f"uncounted in {label}, at most {share:.2%}: {', '.join(profiles[label].uncounted)}")
    print(f"no uncounted operator is significant: {verdict('uncounted', max(shares.values(), default=0) < 0.05)}")


def main():
    where = Path(sys.argv[1])
    judge(SweepFolder(where) if (where / "plan.sweep").exists() else sweep(where, sys.argv[2:]))
    conclude()


if __name__ == "__main__":
    main()
