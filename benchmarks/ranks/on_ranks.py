"""Checks runs on two ranks with gloo, on resnet18 and a small transformer.

bare        Under ddp and fsdp, the step is within 5% of a bare script's under torchrun.
straggler   A delay of 10% of the step in one layer of one rank is named in 90% of the trials, with the other rank's
            waiting within 20% of it. Without a delay, at most 5% name a rank. It also tries the harder case of a rank
            that is slow in all its layers.
short       With steps of a few milliseconds and no delay, at most 5% name a rank.
nodes       --each-node names a node whose layers are 20% slower. It starts a private cluster, so it needs root.
scale       512 simulated ranks with 500 layers are merged and reported in under 10 s, and the result is under 5 MB.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import asdict, replace
from multiprocessing.connection import Listener
from pathlib import Path
from statistics import fmean, median

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from helpers.pairs import ROOT, conclude, interleave, ratios, seconds, verdict, with_interval

from benchsuite.results import store
from benchsuite.results.spec import RunSpec
from benchsuite.runner import messages
from benchsuite.runner.launch.handle import Handle, Run
from benchsuite.runner.launch.measure import RunContext, measure
from benchsuite.runner.launch.pool import Pool, reply_in
from benchsuite.runner.launch.straggler import with_split
from benchsuite.runner.messages import Setup

FILE = Path(__file__).with_name("jobs.py")
CASES = [(name, parallel) for name in ("resnet18", "transformer") for parallel in ("ddp", "fsdp")]
LAYERS = {"resnet18": "layer2.0.conv1", "transformer": "layers.1.linear1"}
BATCH, ROUNDS, STEPS = 4, 8, 2


def spec_of(name, parallel, **settings):
    work = {"test": "train", "batch_size": BATCH, "ranks": 2, "parallel": parallel, "warmup": 2}
    return RunSpec(model=f"{FILE}:{name}", profile="none", **work | settings)


def run(pool, folder, *case, **settings):
    context = RunContext(log=folder / "log", trace=folder / "trace", setup=Setup(model_file=str(FILE)))
    result = measure(spec_of(*case, **settings), context, pool)
    assert result.status == "ok", result.error
    return result


@contextmanager
def under_torchrun(name, parallel):
    """Yields a function that does one step to warm up, and returns the median of the next steps."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with Listener(("127.0.0.1", 0), backlog=2) as listener:
        words = ["--nproc-per-node=2", FILE, name, parallel, BATCH, 1 + STEPS, listener.address[1]]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with subprocess.Popen([*torchrun, *map(str, words)], env=env), listener.accept() as a, listener.accept() as b:

            def step_ms():
                a.send(True), b.send(True)
                return fmean([median(a.recv()[1:]), median(b.recv()[1:])])

            yield step_ms
            a.send(False), b.send(False)


def in_turns(pool, folder, case):
    """Both jobs stay alive and take turns, because the machine's speed changes within seconds."""
    job = Run(
        spec=spec_of(*case, warmup=1, steps=STEPS), log=folder / "log", setup=messages.Setup(model_file=str(FILE))
    )
    job.preload(server := job.first_server(pool))
    with under_torchrun(*case) as bare_ms, job.processes(server, time.monotonic() + 600) as ranks:
        group = Handle(job, ranks)
        group.build()
        sides = {"ours": lambda: median(group.time().measured_ms), "bare": bare_ms}
        return ratios(interleave(sides, 1 + ROUNDS), "ours", "bare")[1:]


def bare(pool, folder, flags):
    for case in CASES:
        ratio, low, high = with_interval([each for _ in range(flags.pairs) for each in in_turns(pool, folder, case)])
        met = verdict(" ".join(case), abs(ratio - 1) <= 0.05)
        print(f"| {' | '.join(case)} | {ratio:.3f} ({low:.3f} to {high:.3f}) | {met} |")


def straggler(pool, folder, flags):
    steps_ms, alarms, named, layers, close, stretched = {case: [] for case in CASES}, 0, 0, 0, 0, 0
    cases = [CASES[trial % len(CASES)] for trial in range(flags.trials)]
    for case in cases:
        result = run(pool, folder, *case)
        steps_ms[case].append(result.timing.median_ms)
        alarms += result.distributed.straggler is not None
        print(f"| {' | '.join(case)} | no delay | {result.timing.median_ms:.0f} ms | {result.distributed.straggler} |")
    for trial, case in enumerate(cases):
        rank, delay_ms = trial // len(CASES) % 2, median(steps_ms[case]) / 10
        found = run(pool, folder, *case, env={"DELAY": f"{rank}:{delay_ms}"}).distributed
        waiting = found.ranks[1 - rank].waiting_ms / delay_ms
        named += found.straggler == rank
        layers += found.straggler == rank and found.delay.layer == LAYERS[case[0]]
        close += abs(waiting - 1) <= 0.2
        print(f"| {' | '.join(case)} | rank {rank} | waiting {waiting:.2f} | {found.straggler} | {found.delay} |")
    for case in cases[: flags.stretched]:
        found = run(pool, folder, *case, env={"STRETCH": "1:0.8"}).distributed
        stretched += found.straggler == 1
        print(f"| {' | '.join(case)} | stretched | {found.straggler} | {found.delay} |")
    trials = flags.trials
    print(f"False alarms in {alarms} of {trials}: {verdict('false alarms', alarms <= 0.05 * trials)}")
    print(f"Named in {named} of {trials}, with its layer in {layers}: {verdict('named', named >= 0.9 * trials)}")
    print(f"Waiting within 20% in {close} of {trials}: {verdict('waiting', close >= 0.9 * trials)}")
    print(f"A rank that is slow in all layers was named in {stretched} of {flags.stretched}.")


def short(pool, folder, flags):
    alarms = 0
    for trial in range(flags.trials):
        result = run(pool, folder, "small", "ddp", env={"WIDTH": str(64 * (1 + trial % 5))}, budget_s=1)
        alarms += result.distributed.straggler is not None
        print(f"| {result.timing.step_ms:.1f} ms | {result.distributed.straggler} | {result.distributed.delay} |")
    print(f"False alarms in {alarms} of {flags.trials}: {verdict('short steps', alarms <= 0.05 * flags.trials)}")


def nodes(_, folder, flags):
    from cluster import Cluster

    words = ["run", f"{FILE}:resnet18", "--bs=32", "--threads=1", "--no-profile", "--slurm", "--each-node"]
    words += [f"--processes={flags.processes}", "--budget=1"]
    if not flags.own_cores:  # One core of a shared machine can really be 30% slower than another, for a whole run.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with Cluster(port=16927) as cluster:
        for node in ("node2", "node1", "neither") * flags.repeats:
            command = [sys.executable, "-m", "benchsuite", *words, f"--env=STRETCH={node}:0.2", "--results-dir", folder]
            printed = subprocess.run(command, cwd=ROOT, env=cluster.env, capture_output=True, text=True, check=True)
            said = [line for line in printed.stdout.splitlines() if " slow: " in line or "stands out" in line]
            slow = [line.split()[0] for line in said if " is slow: " in line]
            print(node, said, verdict(f"{node} was slow", slow == [node] * (node != "neither")))


def scale(_, folder, __):
    from simulated import TEMPLATE, rank_steps, unsplit

    processes = rank_steps(512, {300: ("layer7", 10)}, layers=500, steps=50)
    sent = [[json.dumps({"reply": asdict(rank)}) for rank in process] for process in processes]

    def merge():
        replies = [
            [reply_in(json.loads(text), messages.call_of(messages.WorkloadCalls.time_rank, 50)) for text in process]
            for process in sent
        ]
        result = replace(TEMPLATE, distributed=with_split(unsplit(512), replies))
        assert result.distributed.straggler == 300
        store.write(folder / "result.json", result)
        for words in (["show"], ["report", "-o", folder / "page.html"]):
            command = [sys.executable, "-m", "benchsuite", *words, folder / "result.json"]
            subprocess.run(command, cwd=ROOT, check=True, capture_output=True)

    took_s, size = seconds(merge), (folder / "result.json").stat().st_size
    print(f"{took_s:.1f} s and {size / 1e6:.2f} MB: {verdict('512 ranks', took_s < 10 and size < 5e6)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["bare", "straggler", "short", "nodes", "scale"])
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--stretched", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--processes", type=int, default=3)
    parser.add_argument("--own-cores", action="store_true", help="the two nodes do not share one core")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Pool() as pool:
        globals()[flags.check](pool, Path(folder), flags)
    conclude()


if __name__ == "__main__":
    main()
