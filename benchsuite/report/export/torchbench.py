"""A report as the metrics file that TorchBench's dashboards and its regression_detector.py read."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchsuite.analysis.environment import Facts, agree, changed_settings, hardware, uses_mean, workload
from benchsuite.errors import UsageError
from benchsuite.report.data import ReportData
from benchsuite.report.text.run import GB
from benchsuite.results.result import Result
from benchsuite.results.spec import RunSpec
from benchsuite.results.store import started
from benchsuite.settings.table import SETTINGS
from benchsuite.zoo import registry

# regression_detector.py imports the userbenchmark of this name. It is the one whose keys this file has.
USERBENCHMARK = "test_bench"
# The detector needs text for a version that was not recorded. This is TorchBench's own.
UNKNOWN = "<unknown>"
# The models that have the name of one of TorchBench's, but another network, input or step: always, or in one test.
# docs/models/torchbench.md says how each differs.
OTHER_WORK = frozenset(
    {
        *("dcgan", "dlrm", "hf_Bert_large", "hf_T5_generate", "hf_Whisper", "hf_clip", "hf_distil_whisper"),
        *("maml", "moco", "soft_actor_critic", "stable_diffusion_text_encoder", "stable_diffusion_unet"),
        *("tacotron2", "vision_maskrcnn"),
    }
)
OTHER_WORK_IN_TRAIN = frozenset({"squeezenet1_1"})
OTHER_WORK_IN_EVAL_ON_A_CPU = frozenset({"hf_BigBird", "hf_GPT2", "hf_Longformer", "hf_Reformer", "hf_T5"})


def does_other_work(spec: RunSpec) -> bool:
    if spec.test == "train":
        return spec.model in OTHER_WORK | OTHER_WORK_IN_TRAIN
    return spec.model in OTHER_WORK or (spec.device_type == "cpu" and spec.model in OTHER_WORK_IN_EVAL_ON_A_CPU)


def _batch(spec: RunSpec) -> int | None:
    """None means TorchBench's default. Our default is the same on an accelerator, but not on a CPU."""
    if spec.device_type == "cpu" or spec.auto_batch or does_other_work(spec) or spec.model not in registry.names():
        return spec.batch_size
    usual = registry.metadata_of(spec.model).default_batch_size(spec.test, spec.device)
    return None if spec.batch_size == usual else spec.batch_size


def _extra_args(spec: RunSpec) -> Iterator[str]:
    """Each setting that makes a separate series. The precision is always there."""
    chosen: dict[str, Any] = {"precision": spec.precision} | changed_settings(spec, "work", "speed")
    for name, value in chosen.items():
        setting = SETTINGS[name]
        for text in [f"{key}={item}" for key, item in sorted(value.items())] if setting.pairs else [str(value)]:
            yield from [setting.flag] if value is True else [setting.flag, text]
    if does_other_work(spec):  # No key of TorchBench's own has this.
        yield from ["--workload", "benchsuite"]


def _metrics(result: Result) -> dict[str, float | str]:
    names = ["latencies", "cpu_peak_mem"]
    if result.spec.device_type != "cpu":
        names.append("gpu_peak_mem")
    if result.timing is None:
        # The log's path and the job's id are new in each sweep, and the detector would take that for a change.
        error = re.sub(r"^Slurm job \d\S*", "Slurm job", str(result.error).partition(" (log: ")[0])
        return dict.fromkeys(names, f"{result.status}: {error}")
    memory = result.memory
    peaks = zip(names[1:], (memory.cpu_peak_bytes, memory.device_peak_bytes) if memory else (), strict=False)
    # The detector divides by each value, so a peak of 0 is left out.
    step_ms = replace(result.timing, statistic="mean" if uses_mean(result) else "median").step_ms
    return {"latencies": step_ms, **{name: peak / GB for name, peak in peaks if peak}}


def report_torchbench(report: ReportData) -> str:
    results = sorted(report.results, key=started)
    if not results:
        raise UsageError("TorchBench's metrics file needs results, and there is none here.")
    metrics: dict[str, float | str] = {}
    facts: dict[str, Facts] = {}
    for result in results:
        spec = result.spec
        key = f"model={spec.name}, test={spec.test}, device={spec.device}, bs={_batch(spec)}"
        key += f", extra_args={list(_extra_args(spec))}"
        own = hardware(result) | workload(result)
        if not agree(own, facts.setdefault(key, own)):
            raise UsageError(f"{spec.label} ran on two kinds of machine, weights or data. Export one sweep at a time.")
        metrics |= {f"{key}, metric={name}": value for name, value in _metrics(result).items()}
    machines = (result.machine for result in results if result.machine and result.machine.packages)
    builds = {((one.packages or {}).get("torch"), (one.torch_build or {}).get("git_version")) for one in machines}
    if len(builds) > 1:
        versions = ", ".join(sorted(str(version) for version, _ in builds))
        raise UsageError(f"These runs used different builds of torch ({versions}). Export one sweep at a time.")
    version, commit = builds.pop() if builds else (None, None)
    environ = {"pytorch_git_version": commit or UNKNOWN, "pytorch_version": version or UNKNOWN}
    return json.dumps({"name": USERBENCHMARK, "environ": environ, "metrics": metrics}, indent=1) + "\n"
