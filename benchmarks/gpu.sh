#!/usr/bin/env bash
# Everything that needs a GPU, with no network. Each part ends within ten minutes, and writes its output to $OUT.
#
#   benchmarks/gpu.sh [PART ...]    the parts are speed, profiler, workers, commands, scripts, memory, tune, ranks, sweep
#   benchmarks/gpu.sh wheels        on a machine with a network: fills .wheels/ with the small packages that GPU images
#                                   usually lack. The parts install what is there into a temporary folder
# shellcheck disable=SC2317 # The parts are called by name.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
out=${OUT:-results/gpu}
limit_s=570
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PYTHONUNBUFFERED=1
status=0

# Runs Python for what is left of the part's time. The part's whole output goes into one file.
step() {
    local left_s=$((limit_s - SECONDS))
    echo "\$ python $*" | tee -a "$out/$part.txt"
    timeout --kill-after 10 $((left_s > 0 ? left_s : 1)) "$python" "$@" 2>&1 | tee -a "$out/$part.txt" || status=1
}

tests() {
    step -m pytest -q --tb=short --durations 5 --basetemp "$scratch/tests" "$@"
}

part_speed() {
    step benchmarks/gpu_profiler.py
    step benchmarks/timing_accuracy.py -d cuda --processes 3 --rounds 70
    step benchmarks/profiler_overhead.py -d cuda --pairs 10
}

part_profiler() {
    tests tests/gpu --ignore=tests/gpu/test_cuda_{commands,memory,own_code,processes,ranks,tune,zoo}.py
    cp "$scratch/tests/cuda-trace.json" "$out/" || status=1
}

part_workers() {
    tests tests/gpu/test_cuda_{processes,zoo}.py
    step benchmarks/sweep_overhead.py -d cuda --rounds 1
}

part_commands() {
    tests tests/gpu/test_cuda_commands.py
}

part_scripts() {
    tests tests/gpu/test_cuda_own_code.py
}

part_memory() {
    local results=$scratch/memory
    tests tests/gpu/test_cuda_memory.py
    step run.py resnet50 timm_vision_transformer hf_Bert hf_GPT2 word_lstm -d cuda -t eval,train --processes 1 --steps 3 \
        --weights random --data synthetic --results-dir "$results"
    step benchmarks/memory/zoo.py "$(find "$results" -maxdepth 1 -name '[0-9]*' | sort | tail -1)" 5
}

part_tune() {
    tests tests/gpu/test_cuda_tune.py
    step -m benchsuite tune resnet18 -d cuda -t train --budget 6m --results-dir "$scratch/tune" --json "$out/tune.json"
}

part_ranks() {
    local gpus flags=(-d cuda --processes 2 --budget 1 --results-dir "$scratch/results")
    gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())')
    tests tests/gpu/test_cuda_ranks.py
    step run.py resnet18 --ranks "1,$gpus" --parallel ddp,fsdp "${flags[@]}" --json "$out/ranks.json"
    if ((gpus > 1)); then
        step run.py collectives --ranks "$gpus" "${flags[@]}" --json "$out/collectives.json"
    fi
}

part_sweep() {
    local results=(--results-dir "$scratch/results")
    step run.py resnet50 -d cuda -t eval,train "${results[@]}" --json "$out/resnet50.json"
    step -m benchsuite doctor -d cuda
    step run.py --suite core -d cuda --processes 1 --budget 0.5 "${results[@]}"
    step benchmarks/whole_zoo/on_cuda.py "$(find "$scratch/results" -maxdepth 1 -name '[0-9]*' | sort | tail -1)"
    step -m benchsuite report latest "${results[@]}" -o "$out/report.html"
}

if [[ $* == wheels ]]; then
    "$python" -m pip download -q -d .wheels --no-deps --only-binary :all: --python-version "${FOR_PYTHON:-3.12}" \
        --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
        cffi diffusers greenlet importlib_metadata msgspec platformdirs plotly pycparser pytest-rerunfailures \
        six soundfile submitit torchao torchtext==0.6.0 zipp
    exit
fi

(($#)) || set -- speed profiler workers commands scripts memory tune ranks sweep
for part; do
    declare -F "part_$part" >/dev/null || { echo "There is no part '$part'. See the top of $0." >&2; exit 2; }
done
SECONDS=0
if compgen -G '.wheels/*.whl' >/dev/null; then
    "$python" -m pip install -q --no-index --no-deps --no-compile --target "$scratch/site" .wheels/*.whl || exit
    export PYTHONPATH=$scratch/site${PYTHONPATH:+:$PYTHONPATH}
fi
mkdir -p "$out"
for part; do
    : >"$out/$part.txt"
    "part_$part"
    echo "The part '$part' took $SECONDS s." | tee -a "$out/$part.txt"
    SECONDS=0
done
exit $status
