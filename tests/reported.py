"""Stored results for the reports' tests."""

from dataclasses import replace
from functools import cache

import torch
from layers import Fn, train_step
from simulated import TEMPLATE, Network, failed, ranks_of, save
from torch import nn

import benchsuite
from benchsuite.results import store
from benchsuite.results.modes import Accuracy
from benchsuite.results.result import Memory
from benchsuite.results.spec import RunSpec
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.plan import Entry, Plan, entries_of, plan_of
from benchsuite.sweep.saved_profiles import timing_of

# Without a dot, which a module's name may not hold.
HOSTILE = "=</script><img src=x onerror=alert(1)><a href='//a'>x</a> %{x} $x$ &lt; {{7*7}} `|` [a](b) \x1b[2J\u202e"
SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


@cache
def real_profile(name="shared"):
    """Of a training step in which two blocks call one layer of that name."""
    shared = nn.Linear(256, 256)
    first = Fn(lambda block, x: shared(block.own(x)), own=nn.Linear(64, 256))
    second = Fn(lambda block, x: block.act(shared(x)), act=nn.ReLU())
    model = Fn(lambda net, x: net.second(net.first(x)), first=first, second=second, **{name: shared})
    return benchsuite.profile(model, train_step(model, torch.randn(512, 64)), steps=3)._record


def with_spec(result, **spec):
    return replace(result, spec=replace(result.spec, **spec))


def on_ranks(ranks, ms, profile=None, **spec):
    result = replace(TEMPLATE, id=str(ranks), timing=replace(TEMPLATE.timing, median_ms=ms), profile=profile)
    return with_spec(replace(result, distributed=ranks_of(ranks)), ranks=ranks, **spec)


def served(ms, batch_size=1, *, megabytes=100, cosine=None, slowest=None, steps=100, **settings):
    spec = RunSpec(model="m", batch_size=batch_size, max_latency_ms=20, **settings)
    accuracy = cosine and Accuracy(
        passed=True, reference="fp32", judged=1, unjudged=0, failed=0, worst=[], cosine=cosine
    )
    memory = Memory(cpu_peak_bytes=megabytes * 10**6, cpu_baseline_bytes=0, device_peak_bytes=None)
    timing = timing_of([ms] * (steps - 2) + [slowest or ms] * 2, batch_size)
    return replace(store.new_result(spec, "ok"), timing=timing, memory=memory, accuracy=accuracy)


def save_sweep(results_dir, name, results, **plan):
    """A RunSpec among `results` is an entry that has none."""
    specs = [one if isinstance(one, RunSpec) else one.spec for one in results]
    entries = [Entry(spec=spec, cpus=1, memory_gb=1, minutes=1) for spec in specs]
    known = {"created_at": store.now(), "torch": None, "git_commit": None, "assets": "", "slurm": None}
    folder = SweepFolder.create(results_dir, Plan(schema_version=1, id=name, entries=entries, **known | plan))
    for index, result in enumerate(results):
        if not isinstance(result, RunSpec):
            folder.store(index, result)
    return folder.path


def two_nights(results_dir, *more):
    """On the second, `slow` gained 3 ms in block2.1 and lost most of block5.0's time, and `oom` broke."""
    steady, slow, oom = (Network(name, seed=seed) for seed, name in enumerate(["steady", "slow", "oom"]))
    steady.ms *= 40
    save_sweep(results_dir, "1-a", [network.result() for network in (steady, slow, oom)])
    night = [
        replace(steady.result(night=1), profile=real_profile()),
        slow.result(change=slow.adding("block2.1", 0.1) | {"block5.0": 0.4}, night=1, torch="2.15.0"),
        failed(oom.result(night=1), "oom", "it ran out of memory"),
    ]
    return save_sweep(results_dir, "2-b", [*night, *more])


def forty_nights(folder):
    """`net` loses 10% in block2.1 with a new torch on the 21st of January, and fails on the 6th and the last."""
    net, calm = Network("net"), Network("calm", seed=1)
    for night in range(40):
        later = {"change": net.adding("block2.1", 0.1), "torch": "2.15.0"} if night >= 20 else {}
        result = net.result(night=night, **later)
        save(folder / str(night), failed(result) if night in (5, 39) else result, calm.result(night=night))
    return folder


def hostile_nights(results_dir):
    """The text is a model's name, a layer's path and kind, a host, a version, a warning and an error."""
    network, other = Network(HOSTILE), Network("other")
    network.paths[0], network.kinds[0] = HOSTILE, f"{HOSTILE}!"
    for night in range(6):
        result = network.result(
            change={HOSTILE: 9} if night > 2 else {}, night=night, torch=HOSTILE + str(night > 2), hostname=HOSTILE
        )
        result = replace(result, warnings=[HOSTILE], profile=real_profile(HOSTILE))
        second = other.result(night=night)
        folder = save_sweep(results_dir, f"{night}-a", [result, failed(second, error=HOSTILE) if night > 2 else second])
    return folder.with_name("3-a")


def with_passes_listed(stored):
    """Stored JSON as it reads today, by the changelog: a spec's three keys for passes are names in its `passes`."""
    if isinstance(stored, list):
        return list(map(with_passes_listed, stored))
    if not isinstance(stored, dict):
        return stored
    old = [name for name in ("stacks", "flow", "call_graph") if "timeout_s" in stored and name in stored]
    today = {key: with_passes_listed(value) for key, value in stored.items() if key not in old}
    return today | {"passes": [*filter(stored.get, old), *stored.get("passes", [])]} if old else today


def make_plan(axes, template, slurm=None):
    return plan_of(entries_of(axes, template), slurm)
