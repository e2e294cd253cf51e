import json
import os
import re
import subprocess
import sys

import jsonschema
import pytest
import torch
from commands import QUICK, ROOT, private_zoo

SCHEMA = json.loads((ROOT / "docs" / "result.schema.json").read_text())


@pytest.mark.hub
def test_the_main_job(shell, installed, photographs):
    installed("resnet50")
    del shell.env["BENCHSUITE_HOME"]
    flags = ["--data", photographs, "--steps", "2", "--warmup", "1", "--profile", "--json", "out.json"]
    printed = shell("run", "resnet50", "-d", "cpu", "-t", "eval", *flags).stdout
    (result,) = shell.results()
    jsonschema.validate(result, SCHEMA)
    assert json.loads((shell.folder / "out.json").read_text()) == [result]
    assert [result[key] for key in ("status", "weights", "data", "workload_version")] == [
        "ok",
        "pretrained",
        "custom",
        1,
    ]
    assert result["profile"]["layers"][0]["forward_flops"] == pytest.approx(2 * 2 * 4.089e9, rel=1e-4)
    assert 102e6 < result["memory"]["cpu_peak_bytes"] < 400e6
    assert result["machine"]["packages"]["torch"] == torch.__version__
    assert None not in [result["machine"][key] for key in ("hostname", "cpu", "os", "python", "affinity", "threads")]

    wall = f"{result['timing']['median_ms']:.3f} milliseconds"
    lines = printed.splitlines()
    assert lines[:3] == [
        "Running eval method from resnet50 on cpu in eager mode with input batch size 2 and precision fp32.",
        f"CPU Wall Time per batch: {wall:>20}",
        f"CPU Wall Time:       {wall:>20}",
    ]
    assert re.fullmatch(r"Time to first batch: [ \d]{12}\.\d{4} ms", lines[3])
    assert re.fullmatch(r"CPU Peak Memory: {16}0\.\d{4} GB", lines[4])
    assert "GPU" not in printed
    assert json.loads(next(shell.folder.rglob(result["trace_file"])).read_text())["traceEvents"]
    for name in ("latest", "out.json", "results", lines[-2].removeprefix("Result: ")):
        assert shell("show", name).stdout.splitlines()[:5] == lines[:5]
    assert "· aten::conv2d" in shell("show", "latest", "--all").stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_says_so_in_a_line(shell):
    done = shell("run", "toys.py:fine", "-d", "cuda", expect=1)
    [line] = (done.stdout + done.stderr).splitlines()
    assert "No CUDA GPU" in line
    assert shell.statuses() == ["unsupported"]


def test_slow_processes_are_three_and_a_given_number_is_exact(shell):
    (shell.folder / "slow.py").write_text(
        "import time, toys\ndef make(batch_size):\n    time.sleep(2.5)\n    return toys.naps(batch_size)\n"
    )
    shell("run", "slow.py:make", "toys.py:naps", "--no-profile")
    shell("run", "toys.py:naps", "--no-profile", "--processes", "3")
    assert [len(result["timing"]["samples_ms"]) for result in shell.results()] == [3, 4, 3]


def test_compile_runs_and_has_layer_rows(shell):
    printed = shell("run", "toys.py:plain", *QUICK[:-1], "--compile").stdout
    assert "in dynamo inductor mode" in printed
    root, *layers = shell.results()[0]["profile"]["layers"]
    assert not root["opaque"] and any(layer["compiled"] and layer["forward_ms"] for layer in layers)


@pytest.mark.parametrize(
    "arguments",
    [["run.py", "--help"], ["run.py", "--list"], ["run.py", "--all", "--dry-run"], ["install.py", "--dry-run"]],
)
def test_planning_imports_no_torch(arguments):
    done = subprocess.run([sys.executable, "-X", "importtime", *arguments], cwd=ROOT, capture_output=True, check=True)
    assert b"benchsuite" in done.stderr
    assert not re.search(rb"\|\s+(torch|numpy)$", done.stderr, re.MULTILINE)


def test_the_list_as_json(cli, tmp_path):
    assert "word_lstm" in cli("run", "--list", "--json", "zoo.json")
    zoo = json.loads((tmp_path / "zoo.json").read_text())
    assert {"name": "hf_Bert", "domain": "language", "library": "transformers", "tests": ["eval", "train"]} in zoo
    assert len(zoo) == len(list(ROOT.glob("models/*/__init__.py")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Name one or more models"),
        ("resnet5", "Did you mean resnet50"),
        ("net.py", "There is no file"),
        ("net.py:make", "There is no file"),
        ("resnet18 --all", "Name one or more"),
        ("--suite smok", "The suites are"),
        ("--all --skip resnet", "Did you mean"),
        ("resnet18 --bs 0", "whole number from 1"),
        ("resnet18 --bs 1,,2", "whole number"),
        ("resnet18 -d gpu", "expected cpu, cuda"),
        ("resnet18 -t test", "eval or train"),
        ("resnet18 --timeout nan", "seconds above 0"),
        ("resnet18 --proceses 2", "Did you mean --processes"),
        ("resnet18 --env X", "NAME=VALUE"),
        ("resnet18 --data nowhere", "no file or folder"),
        ("conformer --weights pretrained", "no pretrained weights"),
        ("resnet18 --json nowhere/a.json", "folder that exists"),
        ("resnet18 --data ~nobody-at-all/x", "no such user"),
        ("resnet18 --partition gpu", "Add --slurm"),
        ("resnet18 --no-wait", "Add --slurm"),
        ("resnet18 --slurm --mem 16", "with its unit"),
        ("resnet18 --slurm --time soon", "HH:MM:SS"),
        ("resnet18 --slurm --sbatch array=1-2", "cannot be changed"),
        ("--all --bs " + ",".join(map(str, range(1, 5000))), "at most 100,000"),
    ],
    ids=lambda value: value[:30],
)
def test_wrong_usage_is_one_line_and_nothing_runs(cli, tmp_path, arguments, message):
    (line,) = [line for line in cli("run", *arguments.split(), expect=2).splitlines() if line.startswith("benchsuite")]
    assert message in line
    assert not (tmp_path / "results").exists()


def test_missing_slurm_is_never_a_local_run(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "Slurm is not on this host" in cli("run", "resnet18", "--slurm", expect=1)
    assert not (tmp_path / "results").exists()


def test_the_wheel_runs_from_any_folder_with_its_zoo(tmp_path):
    def run(*command, **options):
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    site = tmp_path / "site"
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl"))
    assert not (site / "models").exists()
    env = {**os.environ, "PYTHONPATH": str(site), "XDG_DATA_HOME": str(tmp_path / "data"), "BENCHSUITE_HOME": ""}
    command = site / "bin" / "benchsuite"
    assert str(tmp_path / "data" / "benchsuite") in run(command, "install", "--dry-run", cwd=tmp_path, env=env)
    assert "Running eval method from resnet18" in run(command, "run", "resnet18", *QUICK, cwd=tmp_path, env=env)


def test_a_run_with_several_threads_probes_their_exchange(shell):
    shell("run", "toys.py:fine", "--threads", "2", *QUICK[:-1])
    [result] = shell.results()
    assert set(result["probes"]["probe_ms"]) == {"copy", "matmul", "python", "exchange"}


def test_an_old_transformers_stops_only_its_own_models(shell):
    (old := shell.folder / "old" / "transformers-4.57.6.dist-info").mkdir(parents=True)
    (old / "METADATA").write_text("Name: transformers\nVersion: 4.57.6\n")
    shell("run", "hf_MiniLM", "gat", "-t", "eval", "--env", f"PYTHONPATH={old.parent}", *QUICK)
    assert {result["spec"]["model"]: result["error"] for result in shell.results()} == {
        "gat": None,
        "hf_MiniLM": "hf_MiniLM needs transformers>=5.5, but 4.57.6 is installed.",
    }


def test_a_model_that_needs_a_newer_library_is_unsupported_and_says_which(shell):
    with (private_zoo(shell.folder) / "metadata.toml").open("a") as file:
        file.write('needs = ["torch>=2", "timm>=99"]\n')
    shell("run", "mlp", "--models-dir", "mine", *QUICK, expect=1)
    [result] = shell.results()
    assert result["status"] == "unsupported" and result["error"].startswith("mlp needs timm>=99, but 1.")
