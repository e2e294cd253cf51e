"""How often `ab`, `compare`, `--baseline` and `bisect` raise a false alarm, and how often they find extra work.

Recording takes about three hours on an idle machine. You can stop it at any time, and the same command resumes it.
"""

import argparse
import gzip
import json
import random
from dataclasses import replace
from functools import partial
from itertools import combinations, product
from pathlib import Path
from statistics import median

import msgspec
from helpers.commit_scores import score_bisections, score_commits, show_other_torch
from helpers.commits import BISECTIONS, EARLIER_NIGHTS, KINDS, ROUNDS, CommitRecorder
from helpers.pairs import ROOT, conclude, verdict
from helpers.scores import rate
from helpers.trials import AB_TRIALS, MODELS, NIGHTS, SHARES

from benchsuite.analysis.paired import LAST_ALPHA, LOOK_ALPHA, LOOKS, estimate, is_clear
from benchsuite.analysis.verdict import compare
from benchsuite.results.comparison import THRESHOLD, Comparison
from benchsuite.results.result import Result

SWEEP_SIZE, SWEEPS = 140, 200
CHANGES = ("slower", "faster")
PARTS = ("compare", "ab", "commits", "bisect", "torch")


def score(command, trials, least_found):
    """Each trial is its share of extra work, its layer, the comparison, and the ratio of two single medians."""
    print(f"{command}, identical sides")
    same = [trial for trial in trials if not trial[0]]
    verdict(f"{command}: 40 identical trials", len(same) >= 40)
    rate(f"{command}'s false alarms", (found.verdict in CHANGES for _, _, found, _ in same), most=0.05)
    rate("intervals that contain 1.0", (found.ci95[0] <= 1 <= found.ci95[1] for _, _, found, _ in same))
    rate("the 7% rule's false alarms", (abs(single - 1) > 0.07 for *_, single in same))
    for share in SHARES:
        slowed = [trial for trial in trials if trial[0] == share]
        finds = [(layer, found) for _, layer, found, _ in slowed if found.verdict == "slower"]
        aim = share == 0.05
        print(f"{command}, {share:.0%} extra work")
        rate(
            f"{command} finds it",
            (trial[2].verdict == "slower" for trial in slowed),
            least=least_found if aim else None,
        )
        right = ([change.path for change in found.layers[:1]] == [layer] for layer, found in finds)
        rate(f"{command} names its layer first", right, least=0.9 if aim else None)
        rate("the 7% rule finds it", (single > 1.07 for *_, single in slowed))
        for model in MODELS:
            if ones := [found for _, _, found, _ in slowed if found.model.endswith(model)]:
                sizes = median(one.ratio for one in ones), median(one.layer_ratio or 1 for one in ones)
                print(f"  {model}: median ratio {sizes[0]:.3f}, by layers {sizes[1]:.3f}")


def is_same_at(pairs, threshold):
    """Whether `ab` would have said `same` for these pairs with another threshold."""
    for count in LOOKS:
        if count <= len(pairs) and is_clear(pairs[:count], threshold):
            return estimate(pairs[:count]).is_within(threshold, LOOK_ALPHA)
    return estimate(pairs).is_within(threshold, LAST_ALPHA)


def score_ab(records):
    trials = []
    for record in records:
        found = msgspec.convert(record["comparison"], Comparison)
        # Steps from two different pairs, as two separate runs would give.
        single = median(found.pairs[1].b_ms) / median(found.pairs[0].a_ms)
        trials.append((record["share"], record["layer"], found, single))
    score("ab", trials, 0.9)
    same = [found for share, _, found, _ in trials if not share]
    print("ab, identical sides again")
    rate("`same` at the default threshold", (found.verdict == "same" for found in same))
    rate("`same` at a threshold of 5%", (is_same_at(found.pairs, 0.05) for found in same), least=0.51)
    for share in (0, *SHARES):
        if seconds := [record["seconds"] for record in records if record["share"] == share]:
            met = verdict(f"ab's time at {share:.0%}", max(seconds) <= 120)
            print(f"ab, {share:.0%}: {median(seconds):.0f} s a trial, at most {max(seconds):.0f} s (120 s: {met})")


def single_ratio(old, new):
    return median(new.timing.samples_ms[0]) / median(old.timing.samples_ms[0])


def night_trials(nights):
    """Each night against the latest unchanged one before it, model by model."""
    baseline = nights[0]
    for night in nights[1:]:
        for model, old, new in zip(MODELS, baseline["results"], night["results"], strict=True):
            yield night["share"], night["layers"][model], old, new
        if not night["share"]:
            baseline = night


def with_added(result, layer, share):
    """The recorded result, changed so that this layer takes longer by `share` of the step."""
    samples, timing = result.layer_samples, result.timing
    column = samples.paths.index(layer)
    rows = [[ms + share * sum(row) * (at == column) for at, ms in enumerate(row)] for row in samples.self_ms]
    steps = [[ms * (1 + share) for ms in process] for process in timing.samples_ms]
    timing = replace(timing, samples_ms=steps, median_ms=timing.median_ms * (1 + share))
    return replace(result, timing=timing, layer_samples=replace(samples, self_ms=rows))


def score_sweeps(unchanged, trials):
    draw = random.Random(0)

    def sweep(slowed=()):
        rest = [draw.sample(draw.choice(unchanged), 2) for _ in range(SWEEP_SIZE - len(slowed))]
        return compare([*slowed, *rest], THRESHOLD)

    print(f"Sweeps of {SWEEP_SIZE}, resampled")
    alarms = (any(found.verdict in CHANGES for found in sweep()) for _ in range(SWEEPS))
    rate("unchanged sweeps with any alarm", alarms, most=0.05)
    for share in SHARES:
        slowed = [(old, new) for size, _, old, new in trials if size == share]
        rate(
            f"{share:.0%} of real work is found",
            (found.verdict == "slower" for found in sweep(slowed)[: len(slowed)]),
        )
    for share in (0.02, 0.025, 0.03, 0.04, 0.05):
        found = []
        for _ in range(20):
            pairs = [draw.sample(draw.choice(unchanged), 2) for _ in range(10)]
            slowed = [(old, with_added(new, draw.choice(new.layer_samples.paths), share)) for old, new in pairs]
            found += sweep(slowed)[:10]
        rate(f"{share:.1%} added to a recorded layer is found", (one.verdict == "slower" for one in found))


def score_compare(nights):
    nights = [night | {"results": msgspec.convert(night["results"], list[Result])} for night in nights]
    trials = list(night_trials(nights))
    alone = partial(compare, threshold=THRESHOLD)
    score("compare", [(*extra, alone([(old, new)])[0], single_ratio(old, new)) for *extra, old, new in trials], 0.8)
    unchanged = list(zip(*(night["results"] for night in nights if not night["share"]), strict=True))
    every = [alone([pair])[0] for runs in unchanged for pair in combinations(runs, 2)]
    print("compare, every two unchanged nights")
    rate("false alarms", (found.verdict in CHANGES for found in every))
    rate("intervals that contain 1.0", (found.ci95[0] <= 1 <= found.ci95[1] for found in every))
    rate("false reports of memory growth", (bool(found.memory_growth) for found in every))
    score_sweeps(unchanged, trials)


def export(records, path):
    """For the tests: no profiles or paths, layers only where 5% was added or a night ran, and to a microsecond."""
    for record in records:
        for result in record.get("results", ()):
            result["profile"] = result["kept"] = result["spec"]["location"] = None
        for pair in record["comparison"]["pairs"] if "comparison" in record and record["share"] != 0.05 else ():
            pair["layers"] = None
    rounded = json.loads(json.dumps(records), parse_float=lambda text: round(float(text), 3))
    path.write_bytes(gzip.compress(json.dumps(rounded).encode(), mtime=0))


def record(folder, parts, kinds):
    recorder = CommitRecorder(folder)
    for number in range(len(NIGHTS)) if "compare" in parts else ():
        recorder.night(number)
    for number in range(len(AB_TRIALS)) if "ab" in parts else ():
        recorder.ab(number)
    if "commits" in parts:
        for number in range(EARLIER_NIGHTS):
            recorder.earlier_night(number)
        for number, kind in product(range(ROUNDS), kinds):
            recorder.trial_night(kind, number)
    for number in range(BISECTIONS) if "bisect" in parts else ():
        recorder.bisection(number)
    if "torch" in parts:
        recorder.other_torch()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "results" / ".regressions")
    parser.add_argument("--only", choices=PARTS, action="append", help="you can repeat this flag")
    parser.add_argument("--kind", choices=KINDS, action="append", help="record only these commits")
    parser.add_argument("--no-record", action="store_true", help="score what is recorded so far")
    parser.add_argument("--export", type=Path, metavar="DIR", help="such as tests/analysis/recorded")
    given = parser.parse_args()
    parts = given.only or PARTS
    if not given.no_record:
        record(given.folder.absolute(), parts, given.kind or KINDS)

    def recorded(prefix, least=3):
        records = [json.loads(path.read_text()) for path in sorted(given.folder.glob(f"{prefix}-*.trial"))]
        if len(records) < least:
            parser.error(f"{given.folder} holds too few files {prefix}-*.trial")
        return records

    for part, prefix, scorer in (("compare", "night", score_compare), ("ab", "ab", score_ab)):
        if part in parts:
            scorer(recorded(prefix))
            if given.export:
                export(recorded(prefix), given.export / f"{prefix}.json.gz")
    if "commits" in parts:
        score_commits(recorded("commit"), recorded("earlier"))
    if "bisect" in parts:
        score_bisections(recorded("bisect"))
    if "torch" in parts:
        show_other_torch(recorded("torch", 1))
    conclude()


if __name__ == "__main__":
    main()
