"""The settings that may make a run faster. `--advise` names those with a clear cause, and `tune` measures them all.

Each function gives the candidates of one kind that suit a run. The shares in their guesses are what the setting
typically saved of that time. They only order the advice.
"""

import platform
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import ceil, inf
from pathlib import Path
from typing import Any

from benchsuite.profiler.advice.findings import MAX_EVIDENCE, Finding, ProfiledRun, Ranked, own_ms
from benchsuite.profiler.render.nodes import name_of
from benchsuite.results.profile import Layer, repeated_blocks
from benchsuite.results.spec import EXPORTERS, RunSpec, asks_for_cuda_graphs

KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
# A part of the step that is smaller than this is not worth a trial.
MIN_SHARE = 0.015
# From this share on, overhead or idle time decides which settings are tried.
LARGE_SHARE = 0.15
MAX_WORKERS = 8
_PRODUCTS = ("Linear", "Conv1d", "Conv2d", "Conv3d", "Conv1D", "ConvTranspose2d", "MultiheadAttention")
_RECURRENT = ("LSTM", "GRU", "RNN")
_CONVOLUTIONS = ("Conv1d", "Conv2d", "Conv3d", "ConvTranspose2d")
_FULL_PRECISIONS = ("fp32", "tf32", "torch_default")
_EXPORTS = {
    "onnxruntime": 'torch.onnx.export(model, args, "model.onnx", kwargs=kwargs)\n'
    'session = onnxruntime.InferenceSession("model.onnx")',
    "openvino": 'torch.onnx.export(model, args, "model.onnx", kwargs=kwargs)\n'
    'compiled = openvino.compile_model("model.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})',
    "aoti": "package = torch._inductor.aoti_compile_and_package(torch.export.export(model, args, kwargs))\n"
    "compiled = torch._inductor.aoti_load_package(package)",
}


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """`flags` make `run` apply it, and `settings` are the fields of `RunSpec` that they set.

    `how` has the lines that make the change without benchsuite. It replaces any candidate of the same `group`.
    """

    name: str
    flags: tuple[str, ...]
    settings: Mapping[str, Any]
    how: str
    group: str
    # Further groups whose candidates it replaces.
    replaces: tuple[str, ...] = ()
    lowers_precision: bool = False
    # True if it cannot change any value, so that it needs no check.
    is_exact: bool = False
    # It is tried only if the earlier candidates of its group failed, took too long, or gave wrong values.
    is_fallback: bool = False
    # What its user must know.
    caution: str | None = None
    cause: Ranked | None = field(default=None, compare=False)

    def applied_to(self, spec: RunSpec) -> RunSpec:
        settings = {**self.settings, "env": spec.env | self.settings.get("env", {})}
        if spec.kind == "script" and "precision" in settings:
            settings["applied_precision"] = settings.pop("precision")
        return replace(spec, **settings)

    def because(
        self, run: ProfiledRun, kind: str, title: str, evidence: list[str], remedy: str, ms: float, worth_ms: float
    ) -> "Candidate":
        command = run.ab_command(self.flags)
        found = Finding(
            kind=kind, title=title, evidence=evidence, remedy=remedy, saves_ms=ms, how=self.how, command=command
        )
        return replace(self, cause=Ranked(found, worth_ms))


def _switch(name: str, setting: str, how: str) -> Candidate:
    return Candidate(
        name=name, flags=(f"--{setting.replace('_', '-')}",), settings={setting: True}, how=how, group=name
    )


def _for_glibc(name: str, group: str, variables: dict[str, str]) -> Candidate:
    pairs = [f"{name}={value}" for name, value in variables.items()]
    flags, how = tuple(word for pair in pairs for word in ("--env", pair)), f"export {' '.join(pairs)}"
    return Candidate(name=name, flags=flags, settings={"env": variables}, how=how, group=group, is_exact=True)


def _has_variable(run: ProfiledRun, *starts: str) -> bool:
    machine = run.result and run.result.machine
    return any(name.startswith(starts) for name in {**(machine.env if machine else {}), **run.spec.env})


def page_faults(run: ProfiledRun) -> Iterator[Candidate]:
    """It is tried even without faults, which may come in another process, or with another setting."""
    profile, timing = run.profile, run.result and run.result.timing
    if not run.on_host or _has_variable(run, "MALLOC_", "GLIBC_TUNABLES"):
        return
    candidate = _for_glibc("keep freed memory", "allocator", KEEP_FREED_MEMORY)
    count = timing.page_faults if timing and timing.page_faults is not None else profile.page_faults
    if not (count and profile.page_fault_ns):
        yield candidate
        return
    ms = min(count * profile.page_fault_ns / 1e6, run.step_ms)
    evidence = [
        f"A step has {count:,.0f} page faults. At {profile.page_fault_ns:,.0f} ns each, that is up to {run.share(ms)}"
    ]
    worst = sorted(
        (each for each in profile.layers if each.self_page_faults), key=lambda each: each.self_page_faults or 0
    )
    if worst:
        counts = (f"{name_of(layer)} {layer.self_page_faults:,}" for layer in worst[::-1][:MAX_EVIDENCE])
        evidence.append(f"In one profiled step, the most were in: {', '.join(counts)}")
    title, remedy = "Page faults slow the work that gets new memory", "Let glibc keep the memory that is freed."
    # A fused optimizer would have none of those that are in the optimizer.
    in_optimizer_ms = run.clean_ms(profile.optimizer_ms or 0.0) * bool(profile.fusable_optimizers)
    worth_ms = ms * (1 - min(in_optimizer_ms / run.step_ms, 1.0))
    yield candidate.because(run, "page_faults", title, evidence, remedy, ms, worth_ms)


def has_huge_pages_on_request() -> bool:
    """Whether the kernel gives transparent huge pages only to those who ask, and glibc can ask."""
    name, version = platform.libc_ver()
    with suppress(OSError):
        is_on_request = "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
        return is_on_request and name == "glibc" and tuple(map(int, version.split("."))) >= (2, 35)
    return False


def small_pages(run: ProfiledRun) -> Iterator[Candidate]:
    if run.on_host and has_huge_pages_on_request() and not _has_variable(run, "GLIBC_TUNABLES", "THP_MEM"):
        yield _for_glibc("huge pages", "huge pages", {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})


def memory_format(run: ProfiledRun) -> Iterator[Candidate]:
    convolutions_ms, others_ms = run.time_in("Conv2d", "ConvTranspose2d"), run.time_in("Norm2d", "Pool2d")
    if convolutions_ms < MIN_SHARE * run.step_ms or run.profile.channels_last is not False:
        return
    candidate = _switch(
        "channels-last", "channels_last", run.for_each_model("{model}.to(memory_format=torch.channels_last)")
    )
    ms = min(convolutions_ms + others_ms, run.step_ms)
    evidence = [f"2-D convolutions, normalisation and pooling take {run.share(ms)}, in the contiguous format"]
    worth_ms = 0.15 * ms + 0.5 * run.time_in("MaxPool2d")
    if not run.on_host and run.spec.precision in _FULL_PRECISIONS:  # Tensor cores gain from it in 16 bits.
        worth_ms = 0
    title, remedy = "The convolutions use the slower memory format", "Use channels-last, which their kernels prefer."
    yield candidate.because(run, "memory_format", title, evidence, remedy, ms, worth_ms)


def costly_optimizer(run: ProfiledRun) -> Iterator[Candidate]:
    names, ms = run.profile.fusable_optimizers, run.clean_ms(run.profile.optimizer_ms or 0.0)
    if not run.on_host and run.profile.device_activity:  # Its many launches leave the device idle.
        ms += (run.profile.clean_idle_ms_by_owner() or {}).get("optimizer", 0.0)
    if names and ms >= MIN_SHARE * run.step_ms:
        how = "\n".join(f"torch.optim.{name}(..., fused=True)  # and no foreach=True" for name in names)
        evidence = [f"{' and '.join(names)} takes {run.share(ms)}, with several operators for each parameter"]
        yield _switch("fused optimizer", "fused_optimizer", how).because(
            run, "costly_optimizer", "The optimizer is not fused", evidence, "Use its fused kernel.", ms, 0.6 * ms
        )


def _workers(count: int) -> Candidate:
    return Candidate(
        name=f"{count} loader worker(s)",
        flags=("--loader-workers", str(count)),
        settings={"loader_workers": count},
        how=f"DataLoader(..., num_workers={count}){'' if count else '  # and no other option for workers'}",
        group="loader",
    )


def waiting_for_data_ms(run: ProfiledRun) -> float:
    """An accelerator may still have work while the host waits."""
    data_ms = run.profile.data_ms or 0.0
    return run.clean_ms(data_ms) if run.on_host or run.profile.device_busy_ms is None else min(data_ms, run.idle_ms)


def slow_input(run: ProfiledRun) -> Iterator[Candidate]:
    workers, cores, ms = run.profile.loader_workers, int(run.profile.cores or MAX_WORKERS), waiting_for_data_ms(run)
    if workers is None or run.profile.streams_data:
        return
    if ms >= MIN_SHARE * run.step_ms and workers < cores:
        needed = ceil(max(workers, 1) * (ms / max(run.step_ms - ms, 0.01 * ms) + bool(workers)))
        count = min(max(needed, workers + 1), cores, max(MAX_WORKERS, 2 * workers))
        evidence = [f"The wait for the DataLoader takes {run.share(ms)}, and it has {workers or 'no'} worker(s)"]
        # On a CPU, workers take the cores that the model's threads use.
        is_crowded = run.on_host and count + (run.profile.threads or 1) > cores
        worth_ms = max(ms - run.step_ms / 4, 0.0) / 2 if is_crowded else ms
        remedy = "Give it more workers, so that it loads while the model works."
        yield _workers(count).because(run, "slow_input", "The step waits for its data", evidence, remedy, ms, worth_ms)
    elif workers and run.on_host and workers + (run.profile.threads or 1) > cores:
        yield _workers(0)
    if not run.on_host and not run.spec.pin_memory:
        yield replace(_switch("pinned memory", "pin_memory", "DataLoader(..., pin_memory=True)"), is_exact=True)


def _threads(count: int) -> Candidate:
    return Candidate(
        name=f"{count} thread(s)",
        flags=("--threads", str(count)),
        settings={"threads": count},
        how=f"torch.set_num_threads({count})",
        group="threads",
    )


def too_many_threads(run: ProfiledRun) -> Iterator[Candidate]:
    threads, cores = run.profile.threads, max(int(run.profile.cores or 1), 1)
    if not (run.on_host and threads) or run.spec.ranks:
        return
    if threads > cores:
        title, evidence = "There are more threads than cores", [f"{threads} threads share {cores} core(s)"]
        remedy = "Use fewer. A thread that waits for a core slows every layer."
        yield _threads(cores).because(run, "too_many_threads", title, evidence, remedy, run.step_ms, run.step_ms / 2)
    elif threads > 1 and (_overhead_ms(run) >= LARGE_SHARE * run.step_ms or run.profile.loader_workers is not None):
        yield _threads(threads // 2)
    elif threads == 1 < cores and not run.spec.threads:
        yield _threads(min(cores, MAX_WORKERS))


def cudnn_autotuning(run: ProfiledRun) -> Iterator[Candidate]:
    machine, ms = run.result and run.result.machine, run.time_in(*_CONVOLUTIONS)
    switches = (machine.switches if machine else None) or {}
    if run.spec.device_type == "cuda" and ms and switches.get("cudnn_benchmark") is False:
        candidate = _switch("cudnn.benchmark", "cudnn_benchmark", "torch.backends.cudnn.benchmark = True")
        candidate = replace(candidate, caution="cuDNN times its algorithms again for each new shape of input")
        title, remedy = "cuDNN guesses its algorithms", "Let it time them, if the inputs keep their shapes."
        yield candidate.because(
            run, "cudnn_autotuning", title, [f"Convolutions take {run.share(ms)}"], remedy, ms, ms / 20
        )


def _has_products(layer: Layer) -> bool:
    if layer.self_forward_flops is None:
        return layer.type.endswith((*_PRODUCTS, *_RECURRENT, "Attention"))
    return layer.self_forward_flops > 0


def _overhead_ms(run: ProfiledRun) -> float:
    return run.clean_ms(run.profile.overhead_ms or 0.0)


def _compiling(name: str, how: str, *flags: str, **settings: Any) -> Candidate:
    return Candidate(name=name, flags=flags, settings={"compile": True, **settings}, how=how, group="compiler")


def cuda_graphs(run: ProfiledRun) -> Iterator[Candidate]:
    spec = run.spec
    can_replay = not asks_for_cuda_graphs(spec) and spec.backend == "inductor" and spec.compile_mode == "default"
    if spec.device_type == "cuda" and can_replay and (spec.compile or not run.is_compiled):
        how = run.for_each_model('{model}.compile(mode="reduce-overhead")')
        candidate = _compiling("CUDA graphs", how, "--compile-mode", "reduce-overhead", compile_mode="reduce-overhead")
        yield replace(candidate, caution="Each replay of a CUDA graph overwrites the outputs of the one before")


def compiling(run: ProfiledRun) -> Iterator[Candidate]:
    profile, spec = run.profile, run.spec
    if spec.backend in EXPORTERS or (
        run.is_compiled and not (spec.compile and spec.test == "eval" and not spec.freeze)
    ):
        return
    how = run.for_each_model("{model}.compile()")
    whole = plain = _compiling("compile", how, "--compile")
    if spec.test == "eval" and profile.layers[0].saved_bytes is None:
        whole = _compiling(
            "compile with freezing", f"torch._inductor.config.freezing = True\n{how}", "--freeze", freeze=True
        )
        whole = replace(whole, caution="A frozen model ignores later changes of its weights")
    if run.is_compiled:
        yield whole
        return
    small_ms = run.clean_ms(own_ms(each for each in profile.layers if not _has_products(each)))
    if profile.outside_ms is not None and len(profile.layers) > 1:
        evidence = [f"Layers that have no matrix product and no convolution take {run.share(small_ms)}"]
        worth_ms = (0.45 if spec.test == "eval" else 0.2) * small_ms * (not run.time_in(*_RECURRENT))
        remedy = "Compile the model, which fuses these operators. It can also be slower, so measure it."
        whole = whole.because(
            run, "unfused_operators", "Small operators run one by one", evidence, remedy, small_ms, worth_ms
        )
    yield whole
    # Freezing folds a normalisation into its convolution, but its packed Linear layers can be slower.
    if whole.name != plain.name and run.time_in(*_CONVOLUTIONS) < LARGE_SHARE * run.step_ms:
        yield plain
    types = {layer.path: layer.type for layer in profile.layers}
    if blocks := sorted({types[path] for path in repeated_blocks(types)}):
        lines = (
            f"for block in {{model}}.modules():\n    if type(block).__name__ in {blocks!r}:\n        block.compile()"
        )
        by_block = _compiling("compile each block", run.for_each_model(lines), "--compile-blocks", compile_blocks=True)
        yield replace(by_block, is_fallback=True)


def exporting(run: ProfiledRun) -> Iterator[Candidate]:
    spec = run.spec
    if spec.kind != "model" or spec.test != "eval" or spec.compile:
        return
    machine = run.result and run.result.machine
    packages = (machine.packages if machine else None) or {}
    names: list[str] = [name for name in ("onnxruntime", "openvino") if run.on_host and name in packages]
    if not run.on_host or _overhead_ms(run) >= 2 * LARGE_SHARE * run.step_ms:
        names.append("aoti")
    for name in names:
        candidate = _compiling(name, _EXPORTS[name], "--backend", name, backend=name)
        yield replace(
            candidate,
            replaces=("channels-last",),
            caution="An export takes only these shapes of input. `args` and `kwargs` are those of the model's call",
        )


def _precision(run: ProfiledRun, name: str, precision: str, how: str) -> Candidate:
    if run.spec.kind == "model" and run.spec.precision == "torch_default" and run.time_in(*_CONVOLUTIONS):
        how += "\ntorch.backends.cudnn.benchmark = True"  # For a model, --precision switches it on.
    settings = {"precision": precision}
    return Candidate(
        name=name,
        flags=("--precision", precision),
        settings=settings,
        how=how,
        group="precision",
        lowers_precision=True,
    )


def full_precision(run: ProfiledRun) -> Iterator[Candidate]:
    spec = run.spec
    if spec.precision not in _FULL_PRECISIONS or not run.profile.has_bf16 or spec.backend in EXPORTERS:
        return
    if spec.device_type == "cuda" and spec.precision != "tf32":
        how = "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True"
        yield _precision(run, "TF32", "tf32", how)
    how = f'with torch.autocast("{spec.device_type}", torch.bfloat16):\n    output = model(x).float()'
    ms = run.clean_ms(own_ms(filter(_has_products, run.profile.layers)))
    evidence = [f"Layers with matrix products or convolutions take {run.share(ms)}, and this device has bf16"]
    remedy = "Use autocast, if your results allow a lower precision."
    yield _precision(run, "autocast to bf16", "amp_bf16", how).because(
        run, "full_precision", "The products run in fp32", evidence, remedy, ms, 0.3 * ms
    )


KINDS = (
    page_faults,
    small_pages,
    memory_format,
    costly_optimizer,
    slow_input,
    too_many_threads,
    cudnn_autotuning,
    compiling,
    cuda_graphs,
    exporting,
    full_precision,
)


def candidates_for(run: ProfiledRun) -> list[Candidate]:
    """In the order for `tune`: the most promising first. Compilers come last, since other changes alter the graph."""

    def rank(candidate: Candidate) -> float:
        return (
            inf
            if candidate.group in ("compiler", "precision")
            else -(candidate.cause.worth_ms if candidate.cause else 0)
        )

    return sorted((candidate for kind in KINDS for candidate in kind(run)), key=rank)
