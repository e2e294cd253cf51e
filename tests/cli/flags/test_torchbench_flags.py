"""Every flag of TorchBench's run.py and install.py works, or says what to use."""

import re
import shlex

import pytest
from commands import parser_of
from hypothesis import given
from hypothesis import strategies as st

from benchsuite.cli.flags.aliases import spelled_out
from benchsuite.cli.flags.files import merged, read_settings
from benchsuite.cli.flags.torchbench import INSTALL, RUN, translated
from benchsuite.sweep.planning import one_entry

SAME = {
    "--stress 0": "",
    "--stress=0.0": "",
    "--num-batch 1": "",
    "--metrics-gpu-backend torch": "",
    "--metrics ''": "--metrics none",
    "--profile-export-chrome-trace": "--profile",
    "--torchdynamo aot_eager": "--backend aot_eager",
    "--torchdynamo cudagraphs": "--backend cudagraph",
    "--cold-start": "--compile --env TORCHINDUCTOR_FORCE_DISABLE_CACHES=1",
    "--pt2_debug_log": "--compile --env TORCH_LOGS=+dynamo,+inductor,+aot",
    "--freeze_prepack_weights --env A=b": "--compile --env TORCHINDUCTOR_FREEZING=1 --env A=b",
    "--torchinductor_compile_threads 2": "--compile --env TORCHINDUCTOR_COMPILE_THREADS=2",
    "--pt2-max_autotune_gemm": "--compile --env TORCHINDUCTOR_MAX_AUTOTUNE_GEMM=1",
    "--no-pt2-max_autotune_gemm": "--compile --env TORCHINDUCTOR_MAX_AUTOTUNE_GEMM=0",
    "--pt2-triton-unique_kernel_names": "--compile --env TORCHINDUCTOR_UNIQUE_KERNEL_NAMES=1",
    "--no-pt2-triton-unique_kernel_names": "--compile --env TORCHINDUCTOR_UNIQUE_KERNEL_NAMES=0",
}
NO_EFFECT = [
    *("--profile-devices cpu,cuda", "--profile-devices=cpu", "--no-profile-detailed"),
    *("--disable-profile-options with_stack,with_flops", "--dynamo_disable_optimizer_step True"),
]
CONFIGS = ("fallback_random", "split_cat_fx_passes", "group_fusion", "batch_fusion", "debug")
REFUSED = {
    "--export-metrics": "--json",
    "--num-batch 10": "--steps",
    "--metrics-gpu-backend nvml": "torch's allocator",
    "--metrics-gpu-backend=dcgm": "torch's allocator",
    "--cudastreams": "--bs",
    "--use_cosine_similarity": "--accuracy",
    "--precision bypass": "torch_default",
    "--profile-eg": "--profile-folder",
    "--profile-eg-folder logs": "--profile-folder",
    "--profile-devices tpu": "Use -d",
    "--profile-devices": "without a value",
    "--disable-profile-options colour": "--no-profile",
    "--nopython": "graph breaks",
    "--dynamic-batch-only": "--dynamic-shapes",
    "--dynamo_disable_optimizer_step false": "never compiled",
    "--torchinductor_compile_threads 0": "whole number",
    "--torchinductor_post_grad_batch_fusion": "post_grad_fusion_options",
    "--pt2-triton-cudagraphs": "reduce-overhead",
    "--no-pt2-triton-cudagraphs": "max-autotune-no-cudagraphs",
    "--use_cuda_graph": "--backend cudagraph",
    "--torchdynamo eager": "aot_eager",
    **{f"--pt2-{name}": f"config.{name} = True" for name in CONFIGS},
    **{f"--no-pt2-{name}": f"config.{name} = False" for name in CONFIGS},
    **dict.fromkeys(["--distributed fsdp", "--distributed_wrap_fn a.b", "--rank 0", "--world_size 2"], "--ranks"),
    **dict.fromkeys(
        ["--precision fx_int8", "--precision=fp8", "--quantization int8dynamic", "--quant-engine x86"], "--quantize"
    ),
    **{f"--backend {name}": "or inductor" for name in ("torchscript", "fx2trt", "torch_trt", "fx2ait")},
    **dict.fromkeys(["--no-ofi", "--fuser fuser1", "--truncate_long_and_double", "--ir ts"], "Use --compile"),
    **dict.fromkeys(["--workspace_size 1", "--min_block_size 1"], "Use --compile"),
}


def read(line):
    return parser_of("run").read(list(spelled_out(shlex.split(line))))


def run_of(*layers):
    settings = merged(merged(*layers))
    return settings["models"], one_entry("resnet18", settings, {}, "It").spec


@pytest.mark.parametrize(("theirs", "ours"), SAME.items())
def test_a_flag_that_works_asks_for_the_same_run_before_or_after_the_model(theirs, ours, capsys):
    expected = run_of(read(f"resnet18 {ours}"))
    assert run_of(read(f"{theirs} resnet18")) == run_of(read(f"resnet18 {theirs}")) == expected
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("flags", NO_EFFECT)
def test_a_flag_without_effect_says_so(flags, capsys):
    assert read(f"{flags} resnet18") == read("resnet18")
    assert re.fullmatch(rf"Note: {re.split('[ =]', flags)[0]} has no effect: .+\n", capsys.readouterr().err)


@pytest.mark.parametrize(("flags", "advice"), REFUSED.items())
def test_a_refused_flag_says_what_to_use(cli, flags, advice):
    printed = cli("run", "resnet18", *flags.split(), expect=2)
    assert "is not supported" in printed and advice in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cold-start=0", "does not take --cold-start"),
        ("--metrics", "expected one argument"),
        ("--torchdynamo aot_eager --backend inductor", "--torchdynamo cannot go with --backend inductor"),
        ("--torchdynamo aot_eager --inductor", "cannot go with --backend"),
        ("--torchdynamo aot_eager --freeze_prepack_weights", "cannot go with --backend"),
        ("--torchdynamo aot_eager --no-compile", "cannot go with --no-compile"),
    ],
)
def test_mistakes_and_conflicts_are_refused(cli, flags, message):
    assert message in cli("run", "resnet18", *flags.split(), "--dry-run", expect=2)


def test_a_flag_overrules_torchdynamo_in_a_file(tmp_path):
    (tmp_path / "a.toml").write_text('torchdynamo = "aot_eager"')
    layers = (
        (read_settings(tmp_path / "a.toml"), read(f"resnet18 {flag}")) for flag in ("", "--inductor", "--no-compile")
    )
    specs = [run_of(*pair)[1] for pair in layers]
    assert [(one.compile, one.backend) for one in specs] == [
        (True, "aot_eager"),
        (True, "inductor"),
        (False, "inductor"),
    ]


@given(st.lists(st.text().filter(lambda word: not word.startswith("--"))), st.sampled_from(sorted(REFUSED)))
def test_other_words_and_all_after_two_dashes_are_passed_on(words, flags):
    arguments = [*words, "--", *flags.split()]
    assert list(translated(arguments, RUN)) == arguments


def test_no_rule_hides_a_flag_of_benchsuite_or_advises_one_that_it_lacks():
    for command, rules in (("run", RUN), ("install", INSTALL)):
        ours = set(parser_of(command).flags)
        for rule in rules:
            assert rule.value not in (None, ".*") or not ours.intersection(rule.flags.split())
            assert set(re.findall(r"--[\w-]+", f"{rule.same_as} {rule.note} {rule.advice}")) <= {*ours, rule.flags}


def test_install_s_flags(cli):
    for flag in ("--test-mode", "--canary"):
        assert f"Note: {flag} has no effect" in cli("install", flag, "dlrm")
    assert "name the models" in cli("install", "--userbenchmark", "dynamo", expect=2)
    assert cli("install", "dlrm", "--skip", "-v") == cli("install", "dlrm", "-v", "--skip")


@pytest.mark.parametrize(
    ("flags", "missing", "status"),
    [("", "transformers", 1), ("--torch", "transformers", 0), ("--torch", "torch", 1), ("--numpy", "torch", 0)],
)
def test_install_checks_only_the_libraries_that_are_asked_for(cli, monkeypatch, flags, missing, status):
    monkeypatch.setattr("benchsuite.cli.commands.install.find_spec", lambda name: None if name == missing else name)
    printed = cli("install", "hf_Bert_large", "--check-only", *flags.split(), expect=status)
    assert (f"{missing} must be installed" in printed) == bool(status)


@pytest.mark.slow
def test_torch_reads_the_variables_that_the_flags_set(shell):
    (shell.folder / "net.py").write_text(
        "import torch\n"
        "def make(batch_size):\n"
        "    from torch._inductor import config\n"
        "    assert config.force_disable_caches and config.freezing and config.max_autotune_gemm\n"
        "    assert config.cpp.weight_prepack and not config.triton.unique_kernel_names\n"
        "    assert config.compile_threads == 3\n"
        "    raise NotImplementedError('All are set.')\n"
    )
    flags = "--cold-start --freeze_prepack_weights --pt2-max_autotune_gemm --no-pt2-triton-unique_kernel_names"
    shell("run", "net.py:make", *flags.split(), "--torchinductor_compile_threads", 3, expect=1)
    assert "All are set." in shell.results()[0]["error"]


@pytest.mark.slow
def test_aot_eager_compiles_and_trains_with_the_eager_kernels(shell):
    flags = "-t", "train", "--processes", 1, "--warmup", 2, "--steps", 3, "--accuracy"
    shell("run", "toys.py:right", "--torchdynamo", "aot_eager", *flags)
    [result] = shell.results()
    assert (result["spec"]["backend"], result["compilation"]["graphs"]) == ("aot_eager", 1)
    assert "aten::addmm" in result["operator_samples"]["paths"]
    assert not [name for name in result["operator_samples"]["paths"] if name.startswith("inductor::")]
