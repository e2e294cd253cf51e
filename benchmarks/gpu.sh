#!/usr/bin/env bash
# Everything that needs a GPU, meant to fit ten minutes: the GPU tests, the CUDA benchmarks and a sweep.
# It needs no network. Output goes to $OUT. If .wheels/ exists, whatever the interpreter lacks is installed from there:
#   pip download -d .wheels --no-deps --only-binary :all: --python-version 3.12 msgspec platformdirs plotly soundfile ...
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
out=${OUT:-results/gpu}
scratch=$(mktemp -d)
mkdir -p "$out"
status=0

for wheel in .wheels/*.whl; do
    name=$(basename "$wheel")
    [[ ! -e $wheel ]] || "$python" -m pip install -q --no-index --no-deps --find-links .wheels "${name%%-*}"
done

step() {
    local name=$1
    shift
    "$python" "$@" 2>&1 | tee "$out/$name.txt" | tail -n 25 || status=1
}

step tests -m pytest tests/gpu -q --tb=short --basetemp "$scratch/tests"
cp "$scratch/tests/cuda-trace.json" "$out/" || status=1
step timing benchmarks/timing_accuracy.py -d cuda --processes 3 --rounds 70
step overhead benchmarks/profiler_overhead.py -d cuda --pairs 30
step sweep run.py --suite core -d cuda --processes 1 --budget 0.5 --results-dir "$scratch/results" --json "$out/sweep.json"
step report -m benchsuite report "$scratch/results" -o "$out/report.html"
step doctor -m benchsuite doctor -d cuda
exit $status
