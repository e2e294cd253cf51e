"""The profile of a trace."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchsuite.profiler.imported import reading
from benchsuite.profiler.imported.attribution import Attribution
from benchsuite.profiler.imported.exposed import exposed_ms
from benchsuite.profiler.imported.owners import Owners
from benchsuite.profiler.imported.steps import Steps
from benchsuite.profiler.scopes import DURING_BACKWARD, FORWARD, RECOMPUTE, Columns, Scope, both_columns
from benchsuite.results.modes import TraceTotals
from benchsuite.results.profile import REGION, Layer, Operator, Owner, ProfileRecord, Region
from benchsuite.results.units import NS_PER_MS


@dataclass(frozen=True)
class Imported:
    record: ProfileRecord
    totals: TraceTotals
    times_ms: list[float]
    trains: bool
    warnings: list[str]
    exposed_ms: list[float]


class _Means:
    """Turns the totals of a trace into means per step."""

    def __init__(self, owners: Owners, found: Attribution, steps: Steps, *, on_host: bool) -> None:
        self._owners, self._found, self._steps, self._on_host = owners, found, steps, on_host
        self._timed_ns = found.host_ns if on_host else found.device_ns

    def _ms(self, total_ns: float) -> float:
        return total_ns / self._steps.count / NS_PER_MS

    def _columns(self, spent_ns: Counter[Scope], side: str) -> Columns:
        scopes, values, columns = list(spent_ns), list(map(self._ms, spent_ns.values())), Columns()
        phases = {"forward": FORWARD} | ({"backward": DURING_BACKWARD} if self._owners.has_backward else {})
        if not side and any(scope.phase == "recompute" for scope in scopes):
            phases["recompute"] = RECOMPUTE
        for name, members in phases.items():
            columns |= both_columns(f"{name}_ms", scopes, values, len(self._owners.paths), members)
        return {side + name: list(map(float, values)) for name, values in columns.items()}

    def _operators(self) -> dict[Owner, list[Operator]]:
        operators: dict[Owner, list[Operator]] = defaultdict(list)
        ranked = sorted(self._found.operators.items(), key=lambda item: (-item[1].device_ns, -item[1].host_ns))
        for (scope, name), totals in ranked:
            operators[scope.owner].append(
                Operator(
                    name=name,
                    phase=scope.phase,
                    calls=totals.calls / self._steps.count,
                    ms=self._ms(totals.host_ns if self._on_host else totals.device_ns),
                    host_ms=None if self._on_host or not totals.host_ns else self._ms(totals.host_ns),
                    kernels=sorted(totals.kernels),
                    chain=list(scope.chain),
                )
            )
        return operators

    def _layers(self, operators: dict[Owner, list[Operator]]) -> list[Layer]:
        owners, columns = self._owners, Columns()
        if owners.has_modules:
            columns = self._columns(self._timed_ns, "") | (
                {} if self._on_host else self._columns(self._found.host_ns, "host_")
            )
            columns["calls"] = [calls / self._steps.count for calls in owners.calls]
        return [
            Layer(
                path,
                kind,
                None,
                None,
                **{name: values[at] for name, values in columns.items()},
                operators=operators[at],
            )
            for at, (path, kind) in enumerate(zip(owners.paths, owners.types, strict=True))
        ]

    def _regions(self, own_ms: dict[Owner, float]) -> Iterator[Region]:
        for name, spans in self._owners.regions.items():
            host_ms, device_ms = map(self._ms, self._found.inside(spans))
            yield Region(
                name=name,
                calls=len(spans) / self._steps.count,
                ms=host_ms if self._on_host else device_ms,
                self_ms=own_ms.get(REGION + name, 0.0),
                host_ms=None if self._on_host else host_ms,
            )

    def _by_owner(self, spent_ns: Counter[Scope]) -> dict[Owner, float]:
        own_ms: dict[Owner, float] = defaultdict(float)
        for scope, total_ns in spent_ns.items():
            own_ms[scope.owner] += self._ms(total_ns)
        return dict(own_ms)

    def record(self) -> ProfileRecord:
        own_ms, operators = self._by_owner(self._timed_ns), self._operators()
        record = ProfileRecord(
            device="cpu" if self._on_host else "cuda",
            steps=self._steps.count,
            step_ms=self._ms(max(self._steps.end_ns - self._steps.start_ns, 1)),
            layers=self._layers(operators),
            outside_operators={owner: rows for owner, rows in operators.items() if isinstance(owner, str)},
            loss_ms=own_ms.get("loss"),
            optimizer_ms=own_ms.get("optimizer"),
            data_ms=self._by_owner(self._found.host_ns).get("data"),
            regions=list(self._regions(own_ms)),
        )
        if not self._on_host:
            record.device_idle_ms = max(record.step_ms - sum(own_ms.values()), 0.0)
        in_layers_ms = sum(ms for owner, ms in own_ms.items() if isinstance(owner, int))
        record.unattributed_ms = max(record.step_ms - in_layers_ms - sum(record.outside_parts.values()), 0.0)
        record.outside_ms = sum(record.outside_parts.values())
        return record


def _warnings(owners: Owners, found: Attribution, steps: Steps, devices: int) -> Iterator[str]:
    yield "These steps ran under torch.profiler, which slows the host. Use `benchsuite run` for clean times."
    if not steps.are_marked:
        counted = "all of it is one step" if steps.count == 1 else f"its time is divided by {steps.count}"
        yield f"The trace marks no steps, so {counted}. Give --steps, or record with a schedule and prof.step()."
    if not owners.has_modules:
        yield "The trace has no nn.Module frames, so it has no layers. Record with with_stack=True."
    if found.unlaunched:
        yield (
            f"{found.unlaunched:,} device activities, of {found.unlaunched_ns / NS_PER_MS:,.3f} ms together, were"
            " launched before the trace began or have no launch in it. They belong to no layer. The profile counts"
            " them as unattributed, and the step time leaves out those from before the trace."
        )
    if devices > 1:
        yield f"The trace has {devices} devices. Only the one with the most kernels counts."


def import_trace(path: Path, stated_steps: int | None = None, *, of_rank: bool = False) -> Imported:
    events = reading.read_events(path)
    devices = Counter(kernel.device for kernel in events.kernels)
    device = max(devices, key=devices.__getitem__, default=None)
    events.kernels = [kernel for kernel in events.kernels if kernel.device == device]
    owners = Owners(events)
    steps = Steps(events, owners.main, stated_steps)
    found = Attribution(events, owners, steps)
    totals = TraceTotals(
        file=str(path),
        device_activities=len(events.kernels),
        busy_ms=None if device is None else found.device_ns.total() / NS_PER_MS,
        module_frames=sum(len(thread.modules) for thread in events.threads.values()),
        unlaunched=found.unlaunched,
        device_name=None if device is None else reading.device_name(path, device),
    )
    warnings = list(_warnings(owners, found, steps, len(devices)))
    if events.launches and device is None:
        warnings.append("The trace has calls to CUDA but no kernels, so these are the host's times.")
    if stated_steps and steps.are_marked and stated_steps != steps.count:
        warnings.append(f"--steps has no effect, because the trace marks its own {steps.count} step(s).")
    record = _Means(owners, found, steps, on_host=device is None).record()
    record.kernel_launches = None if device is None else round((len(events.kernels) - found.unlaunched) / steps.count)
    exposed = exposed_ms(events, steps) if of_rank else []
    return Imported(record, totals, steps.times_ms(), owners.has_backward, warnings, exposed)
