"""The modes, and TorchBench's flags for them, through the real command line."""

import json
import re

import pytest
from commands import QUICK, parser_of, private_zoo

from benchsuite.cli.flags.aliases import spelled_out
from benchsuite.cli.flags.files import merged
from benchsuite.results.spec import compiler_settings
from benchsuite.sweep.planning import one_entry

SLOW_TO_START = """
import time, torch, transformers
from benchsuite.zoo.families.generation import Generator

def wait(module, args, kwargs):
    time.sleep(0.2 if kwargs["input_ids"].shape[1] > 1 else 0.02)

class Model(Generator):
    architecture, new_tokens = transformers.GPT2LMHeadModel, 5
    config = transformers.GPT2Config(n_embd=12, n_layer=1)

    def make_batch(self):
        self._decoder.network.register_forward_pre_hook(wait, with_kwargs=True)
        return (torch.ones(self.batch_size, 3, dtype=torch.long),), None
"""


def figure(output, label):
    line = next(line for line in output.splitlines() if line.startswith(label))
    value = line.removeprefix(label).strip()
    assert line == f"{label:<20} {value:>20}"
    return value


def test_compiling_is_timed_cold_and_cached_and_its_kernels_are_named(shell):
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(shell.folder / "cache")}
    flags = "toys.py:breaks_its_graph", "--processes", 2, "--warmup", 2, "--steps", 5
    output = shell("run", *flags, "--torchdynamo", "inductor", "--accuracy", "--profile", **cache).stdout
    (result,) = shell.results()
    compilation = result["compilation"]
    assert "in dynamo inductor mode" in output
    assert (compilation["cache"], compilation["graphs"], compilation["graph_breaks"]) == ("cold", 2, 1)
    assert 0 < compilation["cached_s"] < compilation["seconds"] < result["timing"]["first_step_ms"] / 1000
    assert figure(output, "PT2 Compilation time:") == f"{compilation['seconds']:.3f} seconds"
    assert (figure(output, "PT2 Graph Breaks:"), figure(output, "Accuracy:")) == ("1", "pass")
    kernels = {"inductor::cpp_fused_add_sin", "inductor::cpp_fused_cos_mul"}
    assert kernels <= set(result["operator_samples"]["paths"])

    assert [each["layers"] for each in result["profile"]["graph_breaks"]] == [[0]]

    # Compiled code that has no layers is compared by its operators.
    sides = "toys.py:breaks_its_graph", "--threads", 1, "--b=--backend aot_eager", "--processes", 2, "--steps", 4
    process = shell.start("ab", *sides, "--json", "ab.json", **cache)
    assert process.wait(240) in (0, 3), process.communicate()
    pair = json.loads((shell.folder / "ab.json").read_text())[0]["pairs"][0]["layers"]
    assert {"aten::sin", "aten::cos"} <= set(pair["paths"])


def test_a_wrong_answer_exits_1_and_keeps_no_speed(shell):
    output = shell("run", "toys.py:wrong_in_bf16", "--precision", "fp32,bf16", "--accuracy", *QUICK, expect=1).stdout
    assert re.search(r"fp32: ok: .* passes the accuracy check\n.*bf16: failed: fail_accuracy", output)
    assert re.findall(r"^Accuracy: +(\w+)$", shell("show", "latest").stdout, re.MULTILINE) == ["pass", "fail_accuracy"]
    right, wrong = shell.results()
    assert (right["status"], wrong["status"], wrong["timing"]) == ("ok", "failed", None)
    assert "the worst, output 0, is off by 0." in wrong["error"]


def test_several_batch_sizes_give_a_scaling_table(shell):
    output = shell("run", "toys.py:naps", "--bs", "8,1,32", *QUICK).stdout
    rows = [row.split() for row in output.partition("Scaling of toys.py:naps eval cpu fp32\n")[2].splitlines()[2:5]]
    rates = {result["spec"]["batch_size"]: result["timing"]["samples_per_s"] for result in shell.results()}
    assert [(row[0], float(row[4].replace(",", "")), row[6]) for row in rows] == [
        (str(size), pytest.approx(rates[size], rel=0.006), f"{rates[size] / rates[1]:.2f}×") for size in (1, 8, 32)
    ]


def test_auto_finds_the_largest_batch_that_fits(shell):
    output = shell("run", "toys.py:needs_100_mib_a_sample", "--bs", "auto", *QUICK, SLURM_MEM_PER_NODE="3000").stdout
    (result,) = shell.results()
    search, size = result["batch_search"], result["spec"]["batch_size"]
    assert (search["limit"], search["fitted"][-1], search["too_large"][0]) == ("memory", size, size + 1)
    assert 0 <= search["memory_bytes"] / 2**20 - 100 * size < 250
    assert search["memory_bytes"] < 3000 * 2**20
    assert f"with input batch size {size} " in output
    assert result["timing"]["samples_per_s"] == pytest.approx(1000 * size / result["timing"]["median_ms"])


def test_steps_that_loss_scaling_skips_are_not_measured(shell):
    shell("run", "toys.py:steep", "-t", "train", "--precision", "amp_bf16,amp_fp16", *QUICK)
    assert [result["timing"]["warmup_steps"] for result in shell.results()] == [[1], [6]]
    assert "overflowed" not in str(shell.results()[1]["warnings"])


def test_generation_reports_its_first_token_and_the_rate_of_the_rest(shell):
    model = private_zoo(shell.folder)
    (model / "__init__.py").write_text(SLOW_TO_START)
    output = shell("run", "mlp", "--models-dir", "mine", "--bs", 2, *QUICK, "--steps", 5).stdout
    timing = shell.results()[0]["timing"]
    assert 200 < timing["first_token_ms"] < timing["median_ms"] - 4 * 20
    assert timing["throughput"] == pytest.approx(2 * 5 * 1000 / timing["median_ms"])
    assert timing["throughput"] < timing["later_tokens_per_s"] < 2 * 1000 / 20
    assert f"after {timing['first_token_ms']:.3f} ms, then {timing['later_tokens_per_s']:.2f} tokens/s" in output


def test_stress_shows_a_leak(shell):
    shell("run", "toys.py:leaks", "toys.py:naps", "--stress", 1.5, *QUICK)
    leaking, sound = shell.results()
    assert [len(result["stress"]["stretches"]) >= 3 for result in (leaking, sound)] == [True, True]
    assert sound["stress"]["seconds"] >= 1.5
    assert ["memory grew" in " ".join(result["warnings"]) for result in (leaking, sound)] == [True, False]


def test_metrics_choose_the_lines_and_the_trace_is_copied(shell):
    flags = "--processes", 1, "--steps", 2, "--warmup", 1, "--metrics", "model_flops,ttfb", "--profile-folder", "a/b"
    output = shell("run", "toys.py:right", "--bs", 4096, *flags).stdout
    (result,) = shell.results()
    flops = 2 * 4096 * (16 * 32 + 32 * 32 + 32 * 8)
    assert figure(output, "Model Flops:") == f"{flops / result['timing']['median_ms'] / 1e9:.4f} TFLOPs per second"
    assert "Time to first batch:" in output
    assert "CPU Peak Memory:" not in output
    (trace,) = (shell.folder / "a" / "b").iterdir()
    assert json.loads(trace.read_text())["traceEvents"]
    assert "aten::addmm" in result["operator_samples"]["paths"]


def test_a_mode_that_the_device_lacks_is_unsupported(shell):
    errors = shell("run", "toys.py:fine", "--compile", "reduce-overhead", *QUICK, expect=1).stderr
    assert "unsupported: reduce-overhead replays CUDA graphs, which do not exist on cpu." in errors


def test_a_precision_in_which_the_device_lacks_a_kernel_is_unsupported(shell):
    shell("run", "toys.py:transforms", "--precision", "fp32,bf16", *QUICK)
    assert shell.statuses() == ["ok", "unsupported"]
    assert "BFloat16" in shell.results()[1]["error"]


def test_a_model_that_needs_more_memory_than_there_is_is_not_tried(shell):
    errors = shell("run", "hf_T5_large", "-t", "train", expect=1, SLURM_MEM_PER_NODE="2048").stderr
    assert re.search(r"unsupported: hf_T5_large needs \d\d GiB to train, and this machine has 2 GiB.", errors)
    assert not list(shell.folder.glob("results/*/logs/*"))


def read(*layers):
    return merged(*(parser_of("run").read(list(spelled_out(layer.split()))) for layer in layers))


@pytest.mark.parametrize(
    ("layers", "compiling"),
    [
        (["--inductor"], {}),
        (["--compile resnet18"], {}),
        (["--compile max-autotune resnet18"], {"compile_mode": "max-autotune"}),
        (["--compile=max-autotune"], {"compile_mode": "max-autotune"}),
        (["--torchdynamo inductor --inductor-compile-mode max-autotune"], {"compile_mode": "max-autotune"}),
        (["--no-compile", "--dynamic-shapes"], {"dynamic_shapes": True}),
        (["--backend cudagraph"], {"backend": "cudagraph"}),
        (["--backend cudagraph", "--inductor"], {}),
        (["--compile max-autotune", "--no-compile"], None),
    ],
)
def test_ways_to_ask_for_compiling(layers, compiling):
    spec = one_entry("resnet18", merged(read(*layers)), {}, "It").spec
    assert (spec.compile, compiler_settings(spec)) == (compiling is not None, compiling or {})


def test_amp_overrules_an_earlier_precision_and_yields_to_a_later():
    assert read("--precision bf16", "--amp")["precision"] == ["amp"]
    assert read("--amp", "--precision bf16")["precision"] == ["bf16"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--distributed ddp", "--distributed is not supported"),
        ("--cudastreams", "--cudastreams is not supported"),
        ("--quantization=x", "--quantization is not supported"),
        ("--backend torchscript", "'torchscript' is not supported"),
        ("--torchdynamo tensorrt", "'tensorrt' is not supported"),
        ("--amp --precision fp16", "--amp cannot go with --precision fp16"),
        ("--no-compile --dynamic-shapes", "--dynamic-shapes cannot go with --no-compile"),
        ("--backend cudagraph --compile max-autotune", "cannot go with --backend cudagraph"),
        ("--compile=fast", "expected default or reduce-overhead"),
        ("--metrics flops --no-profile", "cannot go with --no-profile"),
        ("--profile-folder x --no-profile", "cannot go with --no-profile"),
        ("--metrics speed", "expected cpu_peak_mem or"),
    ],
)
def test_refused(cli, flags, message):
    assert message in cli("run", "resnet18", *flags.split(), expect=2)
