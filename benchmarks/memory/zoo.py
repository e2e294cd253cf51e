"""Targets: for 90 models of the zoo, the predicted allocated peak is within 2% of a run's on the null GPU. 99% of a
peak's bytes have a kind other than `other`.

The argument is the folder of a sweep with -d cuda, such as that of whole_zoo/on_cuda.py. For a smaller
sweep, a second argument says how many models must be within 2%.
"""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

from helpers.memory import answers
from helpers.pairs import conclude, verdict

from benchsuite.sweep.folder import SweepFolder


def main():
    results = [each for each in SweepFolder(Path(sys.argv[1])).results().values() if each.status == "ok"]
    wanted = int(sys.argv[2]) if sys.argv[2:] else 90
    models = sorted({result.spec.model for result in results})
    found = answers("memory", *models, "-d", "cuda", "-t", "eval,train", "--precision", results[0].spec.precision)
    predicted = {(each["model"], each["test"]): each for each in found}
    errors, reserved, others = defaultdict(list), [], []
    for result in results:
        prediction, memory = predicted.get((result.spec.model, result.spec.test)), result.memory
        error = prediction and prediction["allocated_bytes"] / memory.device_peak_bytes - 1
        errors[result.spec.model].append(abs(error) if prediction else float("inf"))
        if prediction:
            reserved.append(abs(prediction["reserved_bytes"] / memory.device_reserved_bytes - 1))
        others.append(result.peak.by_kind().get("other", 0) / result.peak.bytes if result.peak else 1.0)
        if errors[result.spec.model][-1] > 0.02 or others[-1] > 0.01:
            print(f"{result.spec.label}: {f'{error:+.1%}' if prediction else 'no prediction'}, other {others[-1]:.1%}")
    close, runs = sum(max(each) <= 0.02 for each in errors.values()), [one for each in errors.values() for one in each]
    print(f"{close} of {len(errors)} models are within 2% in all their tests: {verdict('models', close >= wanted)}")
    print(f"{sum(error <= 0.02 for error in runs)} of {len(runs)} runs are. The median error is {median(runs):.2%}.")
    print(f"Reserved: median error {median(reserved):.1%}, {sum(each <= 0.1 for each in reserved)} within 10%.")
    named = sum(share <= 0.01 for share in others)
    print(f"In {named} of {len(others)} runs, at most 1% is `other`: {verdict('kinds', named == len(others))}")
    conclude()


if __name__ == "__main__":
    main()
