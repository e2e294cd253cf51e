"""Targets: against peaks from real GPUs, a median error of at most 2.2%, and 90% within 10%.

The argument is a CSV file with the columns gpu, workload, precision, batch_size and nvml_peak_mib. The peaks are
milabench's (https://github.com/mila-iqia/milabench, MIT). The size of CUDA's context is fitted on FITTED alone, and the
targets are for the other workloads. With --peer, under the null GPU, torch's MemTracker predicts the same steps.
"""

import argparse
import csv
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

from helpers.memory import MIB, answers
from helpers.pairs import conclude, verdict

FITTED = ("convnext_large_fp32", "convnext_large_amp_fp16", "reformer_amp_fp16")
WORKLOADS = Path(__file__).with_name("workloads.py")


def by_memtracker(name, size):
    """Its peak in two steps on the null GPU. With fake tensors it would fail in `Module.to` and in GradScaler."""
    import torch
    import workloads
    from torch.distributed._tools.mem_tracker import MemTracker

    model, step = getattr(workloads, name)(size, "cuda")
    tracker = MemTracker()
    tracker.track_external(model)
    with tracker:
        step()
        tracker.reset_mod_stats()
        step()
    return tracker.get_tracker_snapshot("peak")[torch.device("cuda", 0)]["Total"]


def summary(errors):
    sizes = list(map(abs, errors))
    within = sum(size <= 0.1 for size in sizes)
    text = f"median error {median(sizes):.1%}, {within} of {len(sizes)} within 10%"
    return f"{text}, from {min(errors):+.1%} to {max(errors):+.1%}", median(sizes), within / len(sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peaks", type=Path)
    parser.add_argument("--peer", action="store_true")
    options, peaks = parser.parse_args(), defaultdict(list)
    for row in csv.DictReader(options.peaks.read_text().splitlines()):
        peaks[f"{row['workload']}_{row['precision']}"].append((int(row["batch_size"]), int(row["nvml_peak_mib"]) * MIB))
    errors, of_peer, contexts, in_range = defaultdict(list), defaultdict(list), [], []
    for name, rows in peaks.items():
        sizes = sorted({size for size, _ in rows})
        found = answers("memory", f"{WORKLOADS}:{name}", "-d", "cuda", "-t", "train", "--bs", ",".join(map(str, sizes)))
        predicted = {each["batch_size"]: each for each in found}
        tracked = {size: by_memtracker(name, size) for size in sizes if options.peer and name not in FITTED}
        for size, real in rows:
            errors[name].append(predicted[size]["total_bytes"] / real - 1)
            if name in FITTED:
                contexts.append(real - predicted[size]["reserved_bytes"])
                continue
            low, high = predicted[size]["range_bytes"]
            in_range.append(low <= real <= high)
            if peak := tracked.get(size):
                context = predicted[size]["total_bytes"] - predicted[size]["reserved_bytes"]
                of_peer["MemTracker"].append(peak / real - 1)
                of_peer["MemTracker with our context"].append((peak + context) / real - 1)
        print(f"{name}{' (fitted)' if name in FITTED else ''}: {summary(errors[name])[0]}")
    print(f"The fitted context is {median(contexts) / MIB:.0f} MiB ({min(contexts) // MIB} to {max(contexts) // MIB}).")
    text, middle, share = summary([error for name in errors if name not in FITTED for error in errors[name]])
    print(f"The other workloads: {text}: {verdict('median', middle <= 0.022)}, {verdict('within 10%', share >= 0.9)}")
    print(f"The range holds {sum(in_range)} of their {len(in_range)} peaks.")
    for name, values in of_peer.items():
        print(f"{name}: {summary(values)[0]}")
    conclude()


if __name__ == "__main__":
    main()
