"""Checks what a nightly sweep needs: the installed assets, and Slurm."""

from collections.abc import Iterator
from pathlib import Path

from benchsuite.errors import UsageError
from benchsuite.machine.finding import Finding
from benchsuite.results.units import scaled
from benchsuite.sweep.plan import SlurmOptions
from benchsuite.sweep.slurm import client
from benchsuite.sweep.slurm.nodes import clusters_of, partition_nodes
from benchsuite.zoo import registry
from benchsuite.zoo.assets import home

MAX_NAMED_MODELS = 3


def assets(models_dir: Path | None) -> Finding:
    """Checks that the default assets exist. Checksums take minutes, so only `install --check-only` verifies them."""
    try:
        needs = {
            model: registry.needs_of(model, models_dir).assets for model in registry.installed_by_default(models_dir)
        }
        every = {asset for wanted in needs.values() for asset in wanted}
        missing = {asset for asset in every if not asset.is_installed()}
    except (UsageError, OSError) as error:
        return Finding("assets", "warning", str(error), "Fix this error, or runs will fail with it too.")
    if not missing:
        return Finding("assets", "ok", f"All {len(every)} sets of weights and data are installed in {home()}.")
    models = [model for model, wanted in needs.items() if missing.intersection(wanted)]
    names = ", ".join(models[:MAX_NAMED_MODELS])
    if len(models) > MAX_NAMED_MODELS:
        names += ", …"
    text = (
        f"{len(missing)} of {len(every)} sets of weights and data are not in {home()}, so {len(models)} model(s)"
        f" would run with random weights or synthetic data ({names})."
    )
    size = scaled(sum(asset.size_bytes for asset in missing), "B")
    return Finding("assets", "warning", text, f"Run `benchsuite install` ({size}).")


def slurm(options: SlurmOptions) -> Iterator[Finding]:
    """Checks Slurm and the partition, without submitting a job."""
    try:
        client.require_slurm()
    except client.SlurmError:
        yield Finding("slurm", "unchecked", "Slurm's commands are not on the PATH.", "For --slurm, use a login node.")
        return
    try:
        chosen = dict.fromkeys(node.partition for node in partition_nodes(options))
        clusters = client.each_cluster(clusters_of(options))
        found = [row for cluster in clusters for row in client.partitions(cluster).items()]
    except client.SlurmError as error:
        remedy = "For --slurm, check SLURM_CONF, and check that the controller is up (`scontrol ping`)."
        yield Finding("slurm", "warning", f"Slurm does not answer: {str(error).rstrip('.')}.", remedy)
        return
    except UsageError as error:
        yield Finding("slurm", "warning", str(error), "Correct `partition` in benchsuite.toml.")
        return
    if not chosen:
        text = f"Slurm has no default partition among {', '.join(dict(found))}."
        yield Finding("slurm", "warning", text, "Give --partition, or set it in benchsuite.toml.")
    for name, (state, usable, total) in (row for row in found if row[0] in chosen):
        text = f"Slurm answers: partition {name} is {state}, and {usable} of its {total} node(s) take jobs."
        if state == "up" and usable:
            yield Finding("slurm", "ok", text)
        else:
            yield Finding("slurm", "warning", text, "Jobs would wait. See `sinfo -R`, or choose another --partition.")
