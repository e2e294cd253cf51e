"""What TorchBench's tools need of the metrics file, and the keys of models that do other work than TorchBench's."""

import json
import re
from dataclasses import replace

import pytest
from commands import QUICK, ROOT
from reported import save_sweep, with_spec
from simulated import Network, failed

from benchsuite.report.export import torchbench
from benchsuite.zoo import registry

PLAIN = "['--precision', 'fp32']"
MARKED = "['--precision', 'fp32', '--workload', 'benchsuite']"


@pytest.fixture
def exported(cli, tmp_path):
    return lambda *runs: json.loads(cli("report", save_sweep(tmp_path, "1-a", runs), "--format", "torchbench"))


def test_the_file_names_a_userbenchmark_with_a_detector_and_has_no_value_that_it_cannot_divide_by(exported):
    result = Network("resnet50").result()
    written = exported(replace(result, memory=replace(result.memory, cpu_peak_bytes=0)))
    assert written["name"] == "test_bench"
    assert list(written["metrics"].values()) == [result.timing.median_ms]


def test_versions_are_text_also_if_no_run_recorded_them(exported):
    written = exported(replace(failed(Network("resnet50").result(), "oom", "no room"), machine=None))
    assert written["environ"] == {"pytorch_git_version": "<unknown>", "pytorch_version": "<unknown>"}


@pytest.mark.parametrize(
    ("model", "test", "device", "batch", "extra_args"),
    [
        ("dcgan", "train", "cuda", 128, MARKED),
        ("dcgan", "eval", "cuda", 256, MARKED),
        ("dlrm", "eval", "cuda", 8192, MARKED),
        ("hf_T5_generate", "eval", "cuda", 1, MARKED),
        ("hf_clip", "train", "cuda", 32, MARKED),
        ("tacotron2", "eval", "cuda", 64, MARKED),
        ("squeezenet1_1", "train", "cuda", 32, MARKED),
        ("squeezenet1_1", "eval", "cuda", None, PLAIN),
        ("hf_GPT2", "eval", "cpu", 1, MARKED),
        ("hf_GPT2", "train", "cpu", 1, PLAIN),
        ("hf_GPT2", "eval", "cuda", None, PLAIN),
    ],
)
def test_other_work_never_gets_torchbench_s_key(exported, model, test, device, batch, extra_args):
    size = registry.metadata_of(model).default_batch_size(test, device)
    written = exported(with_spec(Network(model).result(), test=test, device=device, batch_size=size))
    key = f"model={model}, test={test}, device={device}, bs={batch}, extra_args={extra_args}, metric=latencies"
    assert key in written["metrics"]


def test_the_manual_lists_the_same_models():
    section = (ROOT / "docs" / "models" / "torchbench.md").read_text().partition("## The same name, but other work")[2]
    first_cells = re.findall(r"^\| (.*?) \|", section.partition("\n## ")[0], re.MULTILINE)
    listed = set(re.findall(r"`(\w+)`", " ".join(first_cells)))
    assert listed == torchbench.OTHER_WORK | torchbench.OTHER_WORK_IN_TRAIN | torchbench.OTHER_WORK_IN_EVAL_ON_A_CPU
    assert listed <= set(registry.names())


def test_the_same_failure_on_two_nights_has_the_same_text(shell, cli):
    nights = []
    for _ in range(2):
        shell("run", "toys.py:raises", *QUICK, expect=1)
        nights.append(json.loads(cli("report", "latest", "--format", "torchbench"))["metrics"])
    assert nights[0] == nights[1]
    assert set(nights[0].values()) == {"failed: ValueError: no such shape"}


def test_a_failure_s_text_has_no_job_id(exported):
    written = exported(failed(Network("resnet50").result(), "oom", "Slurm job 41_7 ran out of memory (log: /a/b.log)"))
    assert set(written["metrics"].values()) == {"oom: Slurm job ran out of memory"}
