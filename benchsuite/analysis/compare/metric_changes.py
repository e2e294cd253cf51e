"""How the metrics of two runs differ."""

from collections import defaultdict
from collections.abc import Iterator

from benchsuite.results.comparison import MetricChange
from benchsuite.results.metrics import METRICS
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.result import Result

COUNTS = ("synchronizations", "copies_to_device", "copies_to_host")
# A layer's idle time is reported if it changed by this share of the step's change, and by this share of the step.
LEAST_OF_CHANGE, LEAST_OF_STEP = 0.25, 0.02


def _by_layer(profile: ProfileRecord) -> dict[str, dict[str, float]]:
    """A metric that was not measured is left out."""
    idle_ms, activity = profile.clean_idle_ms_by_owner() or {}, profile.device_activity or []
    values: dict[str, dict[str, float]] = defaultdict(dict)
    for row in activity:
        path = profile.layers[row.owner].path if isinstance(row.owner, int) else f"({row.owner})"
        for name, value in ({name: getattr(row, name) for name in COUNTS} | {"idle_ms": idle_ms[row.owner]}).items():
            if value is not None:
                values[name][path] = value
    return values


def _of_layers(old: ProfileRecord, new: ProfileRecord, old_ms: float, change_ms: float) -> Iterator[MetricChange]:
    before, after = _by_layer(old), _by_layer(new)
    for name in filter(after.__contains__, before):
        for path in before[name] | after[name]:
            was, now = before[name].get(path, 0.0), after[name].get(path, 0.0)
            if name in COUNTS:
                changed = round(was) != round(now)
            else:
                least_ms = max(LEAST_OF_CHANGE * abs(change_ms), LEAST_OF_STEP * old_ms)
                changed = abs(now - was) >= least_ms and (now - was) * change_ms > 0
            if changed:
                yield MetricChange(name=name, old=was, new=now, layer=path)


def metric_changes(old: Result, new: Result, old_ms: float, change_ms: float) -> list[MetricChange]:
    """Each metric of the whole step that either run has, and then the metrics of single layers that changed.

    `change_ms` is the step's change, or 0 if none was found.
    """
    changes = [
        MetricChange(name=metric.name, old=metric.of(old), new=metric.of(new))
        for metric in METRICS.values()
        if metric.compared and (metric.of(old), metric.of(new)) != (None, None)
    ]
    # Compiling hides layers and renames them.
    if old.profile and new.profile and old.spec.compile == new.spec.compile:
        changes += _of_layers(old.profile, new.profile, old_ms, change_ms)
    return changes
