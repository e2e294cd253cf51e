"""The checks, and `advise`, which runs them all. A check raises UsageError if the profile lacks the values it needs."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, fields, replace
from math import inf
from typing import Any, TypeVar

from benchsuite.document.text import BOLD, painted
from benchsuite.errors import UsageError
from benchsuite.profiler.query.answer import answer
from benchsuite.profiler.query.operator_views import calling_frame, frame_name, sites_of
from benchsuite.profiler.query.options import Query, View
from benchsuite.profiler.render.exports import Exportable
from benchsuite.profiler.render.nodes import name_of
from benchsuite.profiler.render.summary import rates_of
from benchsuite.results.profile import Layer, ProfileRecord, Site
from benchsuite.results.spec import Options, RunSpec, asks_for_cuda_graphs, default_precision
from benchsuite.results.units import printable, scaled

UNKNOWN_MODEL = "FILE.py:FUNCTION"
CHANGED_MODEL = "CHANGED.py:FUNCTION"
_SHORT_FLAGS = {"device": "-d", "test": "-t", "batch_size": "--bs"}
_SETTINGS = (*(field.name for field in fields(Options)), "threads", "models_dir", "ranks", "nodes", "parallel")
_T = TypeVar("_T")
MAX_EVIDENCE = 3
# A layer, operator or line is reported if it takes at least this share of the step, or of all operator time.
COSTLY_SHARE = 0.1
# Each is reported if it takes at least this share of the step.
IDLE_SHARE = OVERHEAD_SHARE = OPTIMIZER_SHARE = UNATTRIBUTED_SHARE = 0.25
# A type of layer is far from the limit if it could be this many times faster.
FAR_FACTOR = 4
_IMAGE_LAYERS = ("Conv2d", "BatchNorm2d", "Pool2d")
# Layout copies are reported if they take at least this share of the step.
LAYOUT_SHARE = 0.02


@dataclass(frozen=True, kw_only=True)
class Finding:
    """`saves_ms` is the most that a step could save. Findings overlap, so their savings do not add up."""

    kind: str = ""
    title: str
    evidence: list[str]
    remedy: str
    saves_ms: float
    saves_bytes: int | None = None
    command: str

    def _saving(self, step_ms: float) -> str:
        memory = f", and {scaled(self.saves_bytes, 'B')}" if self.saves_bytes else ""
        return f"{self.saves_ms:,.3f} ms ({self.saves_ms / step_ms:.0%} of the step){memory}"


@dataclass(repr=False, eq=False)
class Advice(Exportable):
    """Made by `Profile.advise`. `unchecked` maps each kind of finding that was not checked to the reason."""

    step_ms: float
    findings: list[Finding]
    unchecked: dict[str, str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    _data = to_dict

    def _lines(self, finding: Finding) -> list[str]:
        saving = finding._saving(self.step_ms)
        lines = [
            *finding.evidence,
            f"Could save at most {saving}. {finding.remedy}",
            f"To measure it: {finding.command}",
        ]
        return list(map(printable, lines))

    def text(self, *, color: bool = False) -> str:
        verdict = "the savings below overlap, so do not add them together" if self.findings else "nothing stands out"
        paragraphs = [f"Advice on a step of {self.step_ms:,.3f} ms: {verdict}."]
        for number, finding in enumerate(self.findings, 1):
            title = painted(f"{number}. {finding.title}", BOLD if color else None)
            paragraphs.append("\n   ".join([title, *self._lines(finding)]))
        return "\n\n".join([*paragraphs, *self._unchecked_lines()])

    def _unchecked_lines(self) -> list[str]:
        by_reason = defaultdict(list)
        for kind, reason in self.unchecked.items():
            by_reason[reason].append(kind)
        return [f"Not checked: {', '.join(kinds)}. {reason}" for reason, kinds in by_reason.items()]


@dataclass(frozen=True)
class AbCommands:
    """Side A is always the run that was profiled."""

    spec: RunSpec

    def _settings(self) -> Iterator[str]:
        spec = self.spec
        for name, flag in _SHORT_FLAGS.items():
            if (name, spec.model) != ("batch_size", UNKNOWN_MODEL):
                yield from [flag, str(getattr(spec, name))]
        defaults = RunSpec(model=spec.model, precision=default_precision(spec.model, spec.device))
        for name in _SETTINGS:
            if (value := getattr(spec, name)) != getattr(defaults, name):
                yield f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}"
        if spec.nodes > 1:
            yield "--slurm"
        for name, value in spec.env.items():
            yield f"--env={name}={value}"

    def with_flags(self, flags: str) -> str:
        if self.spec.kind == "trace":
            return "benchsuite compare OLD.json NEW.json"
        if self.spec.kind == "script":
            # A script runs as it is, so most changes are made in its code.
            side = f"--b={shlex.quote(flags)}" if flags.startswith("--threads") else "--a='--rev HEAD'"
            arguments = f" -- {shlex.join(self.spec.script_args)}" if self.spec.script_args else ""
            words = ["benchsuite", "ab", self.spec.model, "-d", self.spec.device]
            if self.spec.ranks:
                words.append(f"--ranks={self.spec.ranks}")
            if self.spec.nodes > 1:
                words += [f"--nodes={self.spec.nodes}", "--slurm"]
            return f"{shlex.join(words)} {side}{arguments}"
        return f"{shlex.join(['benchsuite', 'ab', self.spec.model, *self._settings()])} --b={shlex.quote(flags)}"

    def changed_code(self) -> str:
        return self.with_flags(f"--model {CHANGED_MODEL}")

    def compiled(self) -> str:
        """Try the next level of compilation."""
        if not self.spec.compile:
            return self.with_flags("--compile")
        if self.spec.backend == "inductor" and not self.spec.compile_mode.startswith("max-autotune"):
            return self.with_flags("--compile max-autotune")
        return self.changed_code()

    def graphed(self) -> str:
        """Try CUDA graphs, unless the run already uses them."""
        if asks_for_cuda_graphs(self.spec):
            return self.changed_code()
        return self.with_flags("--compile reduce-overhead")

    def other_layout(self) -> str:
        return self.with_flags("--no-channels-last" if self.spec.channels_last else "--channels-last")


def measured(value: _T | None) -> _T:
    if value is None:
        raise UsageError(
            "This profile lacks these values. `benchsuite.profile` and `run` measure them on CPU and CUDA."
        )
    return value


@dataclass(frozen=True)
class ProfiledRun:
    profile: ProfileRecord
    commands: AbCommands
    # The time of a run's clean step, which is steadier than that of the few beside the profile.
    run_step_ms: float | None = None

    @property
    def on_host(self) -> bool:
        return self.profile.device == "cpu"

    @property
    def step_ms(self) -> float:
        """The time of a clean step if it is known, or else of a profiled step."""
        profile = self.profile
        return self.run_step_ms or profile.clean_step_ms or profile.step_ms

    def without_slowdown(self, layers_ms: float) -> float:
        """The same share of `step_ms` as of the profiled step. Profiling does not change a kernel's time."""
        return layers_ms * self.step_ms / self.profile.step_ms if self.on_host else layers_ms

    def ms(self, layers_ms: float) -> str:
        return f"{self.without_slowdown(layers_ms):,.3f} ms"

    def part(self, layers_ms: float) -> str:
        return f"{self.ms(layers_ms)}, {self.without_slowdown(layers_ms) / self.step_ms:.0%} of the step"

    @property
    def idle_ms(self) -> float:
        """The device's idle time in a clean step. Profiling changes only the gaps, and not the kernels' times."""
        return max(self.step_ms - measured(self.profile.device_busy_ms), 0.0)

    @property
    def headroom_ms(self) -> float:
        """The most time that the whole model could save."""
        root = self.profile.layers[0]
        return self.without_slowdown(measured(root.total_ms) if root.headroom_ms is None else root.headroom_ms)


def _own_ms(layers: list[Layer]) -> float:
    return sum(layer.self_ms or 0.0 for layer in layers)


def _headroom_ms(layers: list[Layer]) -> float:
    """If a layer's headroom is not known, all its own time counts."""
    return sum(_own_ms([layer]) if layer.self_headroom_ms is None else layer.self_headroom_ms for layer in layers)


def _by_type(layers: list[Layer]) -> list[list[Layer]]:
    """Group the layers by type. The type that could save the most time comes first."""
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.type].append(layer)
    return sorted(groups.values(), key=_headroom_ms, reverse=True)


def costly_layers(run: ProfiledRun) -> Finding | None:
    profile = run.profile
    measured(profile.outside_ms)
    ranked = sorted(profile.layers, key=lambda layer: -_own_ms([layer]))[:MAX_EVIDENCE]
    costly = [layer for layer in ranked if _own_ms([layer]) >= COSTLY_SHARE * profile.step_ms]
    if not costly:
        return None
    return Finding(
        title="A few layers take much of the step",
        evidence=[
            f"{name_of(layer)} ({layer.type}): {run.part(_own_ms([layer]))}, without its children" for layer in costly
        ],
        saves_ms=run.without_slowdown(_headroom_ms(costly)),
        remedy="They would then run at the machine's limit. To save more, reduce their work.",
        command=run.commands.compiled(),
    )


def costly_optimizer(run: ProfiledRun) -> Finding | None:
    profile = run.profile
    measured(profile.outside_ms)
    optimizer_ms = profile.optimizer_ms or 0.0
    if optimizer_ms < OPTIMIZER_SHARE * profile.step_ms:
        return None
    return Finding(
        title="The optimizer takes much of the step",
        evidence=[run.part(optimizer_ms)],
        saves_ms=run.without_slowdown(optimizer_ms),
        remedy="Create the optimizer with fused=True, or use a larger batch.",
        command=run.commands.changed_code(),
    )


def slow_input(run: ProfiledRun) -> Finding | None:
    profile = run.profile
    measured(profile.outside_ms)
    data_ms, workers = profile.data_ms or 0.0, profile.loader_workers
    # An accelerator may still have work while the host waits.
    saves_ms = run.without_slowdown(data_ms) if run.on_host else min(data_ms, run.idle_ms)
    if saves_ms < COSTLY_SHARE * run.step_ms:
        return None
    remedy = "Give the DataLoader workers with num_workers, so that it loads while the model works."
    if workers and workers >= (profile.cores or inf):
        remedy = "Its workers already use every core. Do less for each sample, or prepare the samples once beforehand."
    elif workers:
        remedy = "Raise the DataLoader's num_workers, or do less for each sample."
    if workers:
        remedy += " With short epochs, set persistent_workers=True."
    has = "" if workers is None else f", and it has {workers or 'no'} worker(s)"
    return Finding(
        title="The step waits for its data",
        evidence=[f"The DataLoader takes {run.part(data_ms)}{has}"],
        saves_ms=saves_ms,
        remedy=remedy,
        command=run.commands.changed_code(),
    )


def work_outside_model(run: ProfiledRun) -> Finding | None:
    profile = run.profile
    outside_ms = measured(profile.unattributed_ms)
    if outside_ms < UNATTRIBUTED_SHARE * profile.step_ms or profile.layers[0].total_ms is None:
        return None
    return Finding(
        title="Much of the step is outside the model, its loss and its optimizer",
        evidence=[
            f"The unattributed time is {run.part(outside_ms)}",
            *(f"{line.where}: {run.ms(line.ms)} in {line.text}" for line in profile.unattributed_lines or ()),
        ][: 1 + MAX_EVIDENCE],
        saves_ms=run.without_slowdown(outside_ms),
        remedy="If the step makes its own batches, use a DataLoader with workers. The call graph shows what it does.",
        command=run.commands.changed_code(),
    )


def idle_accelerator(run: ProfiledRun) -> Finding | None:
    if run.on_host or run.idle_ms < IDLE_SHARE * measured(run.profile.clean_step_ms):
        return None
    return Finding(
        title="The accelerator is idle for much of the step",
        evidence=[f"Kernels run for {run.step_ms - run.idle_ms:,.3f} ms of a clean step's {run.step_ms:,.3f} ms"],
        saves_ms=run.idle_ms,
        remedy="Launch the kernels as a CUDA graph, or use a larger batch so that each does more work.",
        command=run.commands.graphed(),
    )


def python_overhead(run: ProfiledRun) -> Finding | None:
    profile = run.profile
    root = profile.layers[0]
    if run.on_host:
        lost_ms = run.without_slowdown(measured(profile.overhead_ms))
        evidence = [f"Overhead-bound layers waste {lost_ms / run.step_ms:.0%} of the step"]
    else:
        host_ms = measured(root.host_forward_ms) + (root.host_backward_ms or 0.0)
        lost_ms = min(run.idle_ms, host_ms - measured(root.total_ms))
        evidence = [f"The model's layers take {host_ms:,.3f} ms on the host, and {root.total_ms:,.3f} ms on the device"]
    if lost_ms < OVERHEAD_SHARE * run.step_ms:
        return None
    bound = [layer for layer in profile.layers if layer.bound == "overhead"]
    for layers in _by_type(bound)[:MAX_EVIDENCE]:
        calls = sum(layer.calls or 0 for layer in layers)
        evidence.append(f"{layers[0].type}: {run.ms(_own_ms(layers))} in {calls:,g} call(s)")
    return Finding(
        title="The step is bound by Python and the cost of calling operators",
        evidence=evidence,
        saves_ms=lost_ms,
        remedy="Compile the model, or give each call more work with a larger batch.",
        command=run.commands.compiled() if run.on_host else run.commands.graphed(),
    )


def far_from_limit(run: ProfiledRun) -> Finding | None:
    profile = run.profile
    limits = measured(profile.limits)
    working = [layer for layer in profile.layers if layer.bound in ("compute", "memory") and layer.self_moved_bytes]
    far = [
        layers
        for layers in _by_type(working)
        if _headroom_ms(layers) >= max(COSTLY_SHARE * profile.step_ms, (1 - 1 / FAR_FACTOR) * _own_ms(layers))
    ][:MAX_EVIDENCE]
    if not far:
        return None
    evidence = [
        f"{len(layers)} × {layers[0].type}: {run.ms(_own_ms(layers))}, but at peak speed they would take only"
        f" {run.ms(_own_ms(layers) - _headroom_ms(layers))}"
        for layers in far
    ]
    rates = rates_of(limits)
    of_images = far[0][0].type.endswith(_IMAGE_LAYERS) and not run.commands.spec.channels_last
    return Finding(
        title="Some layers run far below the machine's peak speed",
        evidence=[*evidence, f"The machine reaches {rates}"],
        saves_ms=run.without_slowdown(sum(map(_headroom_ms, far))),
        remedy="Try another memory format, or compile the model. Either may select faster kernels.",
        command=run.commands.other_layout() if of_images else run.commands.compiled(),
    )


def gradients_in_eval(run: ProfiledRun) -> Finding | None:
    root = run.profile.layers[0]
    measured(root.peak_bytes)
    if root.backward_flops is not None or root.saved_bytes is None:
        return None
    return Finding(
        title="Gradients are recorded, but backward never runs",
        evidence=[f"The model keeps {scaled(root.saved_bytes, 'B')} for backward, but the step has no backward pass"],
        saves_ms=run.headroom_ms,
        saves_bytes=root.saved_bytes,
        remedy="Use torch.no_grad() or torch.inference_mode(), and check that the model does not enable gradients.",
        command=run.commands.changed_code(),
    )


def too_many_threads(run: ProfiledRun) -> Finding | None:
    threads, cores = measured(run.profile.threads), measured(run.profile.cores)
    if not run.on_host or threads <= max(cores, 1):
        return None
    return Finding(
        title="There are more threads than cores",
        evidence=[f"{threads} threads share {cores:g} core(s)"],
        saves_ms=run.step_ms,
        remedy="Use fewer threads. A thread that waits for a core slows every layer, so the limit is the whole step.",
        command=run.commands.with_flags(f"--threads {max(int(cores), 1)}"),
    )


def _costly(run: ProfiledRun, view: View, title: str) -> Finding | None:
    measured(run.profile.outside_ms)
    rows = answer(run.profile, Query(view=view, within=".*", top=MAX_EVIDENCE)).rows
    rows = [row for row in rows if (row["share"] or 0) >= COSTLY_SHARE]
    if not rows:
        return None

    def described(row: dict[str, Any]) -> str:
        code = f": {row['code']}" if row.get("code") else ""
        return f"{row['name']}: {run.ms(row['total_ms'])}, {row['share']:.0%} of the time of all {view}s{code}"

    limits = run.profile.limits
    floors_ms = [1000 * (row["flops"] or 0) / limits.flops_per_s if limits else 0.0 for row in rows]
    above_floor_ms = sum(max(row["total_ms"] - floor_ms, 0.0) for row, floor_ms in zip(rows, floors_ms, strict=True))
    return Finding(
        title=title,
        evidence=list(map(described, rows)),
        saves_ms=min(run.without_slowdown(above_floor_ms), run.headroom_ms),
        remedy="Compiling may fuse them with their neighbours, or choose other kernels.",
        command=run.commands.compiled(),
    )


def costly_operators(run: ProfiledRun) -> Finding | None:
    return _costly(run, "operator", "A few operators take much of the time")


def costly_lines(run: ProfiledRun) -> Finding | None:
    if any(site.samples is None for site in sites_of(run.profile)):
        raise UsageError("The lines of compiled layers have no times.")
    return _costly(run, "line", "A few Python lines take much of the time")


def _by_line(run: ProfiledRun, sites: list[Site], ms: Callable[[Site], float | None]) -> list[str]:
    groups = defaultdict(list)
    for site in sites:
        groups[calling_frame(site, run.profile.frames or ())].append(site)

    def time_ms(group: Iterable[Site]) -> float:
        return sum(ms(site) or 0.0 for site in group)

    lines = []
    for frame, group in sorted(groups.items(), key=lambda item: -time_ms(item[1]))[:MAX_EVIDENCE]:
        longest = max(group, key=lambda site: time_ms([site])).name
        code = f": {frame.text}" if frame and frame.text else ""
        lines.append(f"{frame_name(frame)}: {run.ms(time_ms(group))}, the largest part in {longest}{code}")
    return lines


def layout_conversions(run: ProfiledRun) -> Finding | None:
    sites = [site for site in sites_of(run.profile) if site.layout_ms]
    measured(run.profile.outside_ms)
    copying_ms = run.without_slowdown(sum(site.layout_ms or 0.0 for site in sites))
    if copying_ms < LAYOUT_SHARE * run.step_ms:
        return None
    of_images = any(layer.type == "Conv2d" for layer in run.profile.layers)
    return Finding(
        title="Tensors are copied only to change their memory layout",
        evidence=_by_line(run, sites, lambda site: site.layout_ms),
        saves_ms=copying_ms,
        remedy="Use one memory format in the whole model, or compile it so that the copies are fused.",
        command=run.commands.other_layout() if of_images else run.commands.compiled(),
    )


def unfused_attention(run: ProfiledRun) -> Finding | None:
    sites = [site for site in sites_of(run.profile) if site.remark == "attention"]
    if not sites:
        return None
    floor_ms = 1000 * sum(site.flops or 0 for site in sites) / measured(run.profile.limits).flops_per_s
    fell_back = any(site.name == "aten::scaled_dot_product_attention" for site in sites)
    return Finding(
        title="Attention does not use a fused kernel, and writes all its scores to memory",
        evidence=_by_line(run, sites, lambda site: site.ms),
        saves_ms=run.without_slowdown(max(sum(site.ms or 0.0 for site in sites) - floor_ms, 0.0)),
        remedy=(
            "scaled_dot_product_attention fell back to unfused operators. It does so on a CPU with dropout, with a mask"
            " that needs a gradient, or for inputs without four dimensions."
            if fell_back
            else "Call torch.nn.functional.scaled_dot_product_attention, or compile the model, which may fuse it."
        ),
        command=run.commands.changed_code() if fell_back or run.commands.spec.compile else run.commands.compiled(),
    )


def host_synchronisation(run: ProfiledRun) -> Finding | None:
    sites = [site for site in sites_of(run.profile) if site.remark == "wait"]
    if not sites:
        return None
    summary = f"{sum(site.calls for site in sites):,g} call(s) in each step need a tensor's values on the host"
    remedy = "Keep such values in tensors, and use torch.where instead of branches and masks."
    if run.on_host:
        remedy = f"It costs little on a CPU, but on a GPU each call waits for all queued kernels. {remedy}"
    return Finding(
        title="The host waits for values inside the step",
        evidence=[summary, *_by_line(run, sites, lambda site: site.ms if run.on_host else site.host_ms)],
        saves_ms=run.without_slowdown(sum(site.ms or 0.0 for site in sites)) if run.on_host else run.idle_ms,
        remedy=remedy,
        command=run.commands.changed_code(),
    )


# A finding's kind is the name of its check.
CHECKS = (
    costly_layers,
    costly_operators,
    costly_lines,
    slow_input,
    costly_optimizer,
    work_outside_model,
    idle_accelerator,
    python_overhead,
    far_from_limit,
    layout_conversions,
    unfused_attention,
    host_synchronisation,
    gradients_in_eval,
    too_many_threads,
)


def _spec_of(profile: ProfileRecord) -> RunSpec:
    """Infer the settings of a profile that was made in Python and so has no RunSpec."""
    root = profile.layers[0]
    return RunSpec(
        model=UNKNOWN_MODEL,
        test="eval" if root.backward_ms is None and root.host_backward_ms is None else "train",
        device=profile.device,
        precision=default_precision(UNKNOWN_MODEL, profile.device),
        threads=profile.threads,
        compile=any(layer.opaque == "compiled" or layer.compiled for layer in profile.layers),
    )


def advise(profile: ProfileRecord, spec: RunSpec | None, run_step_ms: float | None = None) -> Advice:
    run = ProfiledRun(profile, AbCommands(spec if spec and spec.kind != "profile" else _spec_of(profile)), run_step_ms)
    findings, unchecked = [], {}
    for check in CHECKS:
        try:
            if finding := check(run):
                findings.append(replace(finding, kind=check.__name__, saves_ms=min(finding.saves_ms, run.step_ms)))
        except UsageError as error:
            unchecked[check.__name__] = str(error)
    return Advice(run.step_ms, sorted(findings, key=lambda finding: -finding.saves_ms), unchecked)
