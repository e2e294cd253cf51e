"""Scores the trials that commits.py records."""

import random
from dataclasses import replace
from statistics import median

import msgspec
from helpers.commits import BISECTIONS, KINDS
from helpers.pairs import verdict
from helpers.scores import rate

from benchsuite.analysis.environment import environment
from benchsuite.analysis.unpaired import EarlierRun, History
from benchsuite.analysis.verdict import compare
from benchsuite.pairing.baseline import is_enough
from benchsuite.report.findings import ratio_line
from benchsuite.results.comparison import THRESHOLD, Comparison
from benchsuite.results.result import BaselineCheck, Result

LEAST_FOUND = {"spread 10%": 0.9, "spread 5%": 0.8, "unpaired 30%": 0.8, "one layer 5%": 0.8}
SWEEP_SIZE, SWEEPS, DRAWS = 140, 100, 10
CHANGES = ("slower", "faster")


def _with_pairs(old, new, pairs, pair_s, **settings):
    """`new` as it would have been stored with other settings. Pairs are taken until the stopping rule ends them."""
    check, taken = replace(new.baseline, id=old.id, **settings), []
    for pair in pairs:
        taken.append(pair)
        if is_enough(taken, pair_s * len(taken), check):
            break
    return replace(new, baseline=replace(check, pairs=taken))


def _score_unchanged(trials, earlier):
    olds = {result.id: result for night in earlier for result in night}
    news = [result for result, _, _ in trials]
    rate("false alarms", (found.verdict in CHANGES for _, found, _ in trials), most=0.05)
    rate("intervals that contain 1.0", (found.ci95[0] <= 1 <= found.ci95[1] for _, found, _ in trials))
    rate("`same` at the default threshold", (found.verdict == "same" for _, found, _ in trials))
    pair_s = median(new.baseline.seconds / len(new.baseline.pairs) for new in news)
    matches = [(olds[new.baseline.id], new) for new in news]
    replayed = [(old, _with_pairs(old, new, new.baseline.pairs, pair_s, threshold=0.05)) for old, new in matches]
    rate("`same` at a threshold of 5%", (compare([one], 0.05)[0].verdict == "same" for one in replayed), least=0.8)
    seconds = [new.baseline.seconds for new in news]
    met = verdict("the time of pairing", median(seconds) <= 45)
    print(f"  pairing adds {median(seconds):.0f} s, at most {max(seconds):.0f} s (median 45 s: {met})")

    draw = random.Random(0)
    pools = {
        new.spec.model: [pair for other in news if other.spec == new.spec for pair in other.baseline.pairs]
        for new in news
    }

    def resampled():
        new = draw.choice(news)
        old = draw.choice([old for old in olds.values() if old.spec == new.spec])
        pool = pools[new.spec.model]
        return old, _with_pairs(old, new, draw.sample(pool, len(pool)), pair_s, benchmarks=SWEEP_SIZE)

    sweeps = (compare([resampled() for _ in range(SWEEP_SIZE)], THRESHOLD) for _ in range(SWEEPS))
    alarms = (any(found.verdict in CHANGES for found in sweep) for sweep in sweeps)
    rate(f"resampled sweeps of {SWEEP_SIZE} with any alarm", alarms, most=0.05)


def _unpaired(new, earlier, *, probes=True):
    olds = [old for night in earlier for old in night if old.spec == new.spec]
    history = History([EarlierRun(old.timing.median_ms, old.probes, environment(old)) for old in olds])
    # As a night stores it whose code and packages are those of its baseline.
    check = BaselineCheck(id=olds[0].id, verdict="inconclusive", threshold=THRESHOLD, benchmarks=1)
    new = replace(new, baseline=check, probes=new.probes if probes else None)
    return compare([(olds[0], new)], THRESHOLD, histories={new.id: history})[0].verdict


def _score_with_drift(slowed, unchanged, earlier):
    """The earlier nights were recorded together, and the machine drifts. So draw them from the whole recording."""
    draw, pool = random.Random(0), [*(old for night in earlier for old in night), *unchanged]

    def verdicts(news, **how):
        for new in news:
            others = [old for old in pool if old.spec == new.spec and old.id != new.id]
            count = min(len(earlier), len(others))
            yield from (_unpaired(new, [draw.sample(others, count)], **how) for _ in range(DRAWS))

    print("unpaired, with the earlier nights drawn from all unchanged runs")
    rate("30% is found with drift", (found == "slower" for found in verdicts(slowed)), least=0.8)
    rate("found without probes", (found == "slower" for found in verdicts(slowed, probes=False)))
    rate("unpaired false alarms with drift", (found in CHANGES for found in verdicts(pool)), most=0.05)
    rate("the same, for the later runs only", (found in CHANGES for found in verdicts(unchanged)))


def score_commits(records, earlier_records):
    earlier = [msgspec.convert(record["results"], list[Result]) for record in earlier_records]
    by_kind = {kind: [] for kind in KINDS}
    for record in records:
        results = msgspec.convert(record["results"], list[Result])
        comparisons = msgspec.convert(record["comparisons"], list[Comparison])
        by_kind[record["kind"]] += zip(results, comparisons, record["layers"], strict=True)
    for kind, trials in by_kind.items():
        print(f"--baseline latest, {kind}")
        verdict(f"{kind}: 20 trials", len(trials) >= 20)
        if not trials:
            continue
        if kind == "unchanged":
            _score_unchanged(trials, earlier)
            rate("false alarms without the pairs", (_unpaired(new, earlier) in CHANGES for new, _, _ in trials))
            continue
        finds = [(found, layer) for _, found, layer in trials if found.verdict == "slower"]
        rate(f"{kind} is found", (found.verdict == "slower" for _, found, _ in trials), least=LEAST_FOUND[kind])
        print(f"  median ratio {median(found.ratio for _, found, _ in trials):.3f}")
        if kind.startswith("unpaired"):
            rate("found without probes", (_unpaired(new, earlier, probes=False) == "slower" for new, _, _ in trials))
            rate("found against one night", (_unpaired(new, earlier[-1:]) == "slower" for new, _, _ in trials))
            continue
        print(f"  pairing adds {median(new.baseline.seconds for new, _, _ in trials):.0f} s")
        if kind.startswith("one layer"):
            first = ([one.path for one in found.layers[:1]] == [layer] for found, layer in finds)
            rate("its layer is named first", first, least=0.9)
        else:
            rate("said to be spread", ("Spread over all layers" in " ".join(found.notes) for found, _ in finds))
    _score_with_drift(*([new for new, _, _ in by_kind[kind]] for kind in ("unpaired 30%", "unchanged")), earlier)


def score_bisections(records):
    print("bisect, spread 10%")
    verdict(f"{BISECTIONS} bisections", len(records) >= BISECTIONS)
    rate("the right commit", (record["found"]["first_bad"] == record["first_bad"] for record in records), least=0.9)
    seconds = [record["seconds"] for record in records]
    print(f"  {median(seconds):.0f} s, at most {max(seconds):.0f} s (600 s: {verdict('its time', max(seconds) < 600)})")


def show_other_torch(records):
    for found in msgspec.convert(records[0]["comparisons"], list[Comparison]):
        torch = next(f"{fact.old} → {fact.new}" for fact in found.differences if fact.name == "torch")
        print(f"torch {torch}, {found.model}: {found.verdict}, {ratio_line(found)}, {len(found.pairs)} pairs")
