"""Which runs are one benchmark, and what a verdict on a script is about."""

import json
import shutil
from dataclasses import replace

import pytest
from commands import QUICK
from repositories import SIMULATED_TIME, Repository
from training_scripts import training

from benchsuite.analysis.environment import Benchmark
from benchsuite.results.spec import RunSpec
from benchsuite.versions.code import location_of

SCRIPT = RunSpec(model="train.py", kind="script", location="abc:train.py")
NIGHT = ("--baseline", "latest", "--processes", "2", "--warmup", "1", "--steps", "20", "--threshold", "10%")


def of(arguments="", **fields):
    return Benchmark.of(replace(SCRIPT, script_args=arguments.split(), **fields))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("--outf runs/2027-01-03", "--outf runs/2027-01-04"),
        ("--tag=night_20270103-013000", "--tag=night_20270104-020000"),
        ("--output_dir=/tmp/tmp.x8Kq --lr 1", "--output_dir=/tmp/tmp.Zr31 --lr 1"),
        ("--run-name job-17", "--run-name job-18"),
        ("trainer.log_dir=a", "trainer.log_dir=b"),
    ],
)
def test_dates_and_outputs_do_not_cut_a_series(one, other):
    assert of(one) == of(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("--config small.yaml", "--config large.yaml"),
        ("--out 10", "--out 20"),
        ("--output_dim=10", "--output_dim=20"),
        ("--checkpoint a.pt", "--checkpoint b.pt"),
        ("--log_interval 1", "--log_interval 100"),
        ("--output --amp", "--output --compile"),
    ],
)
def test_other_arguments_make_another_benchmark_unless_it_has_a_label(one, other):
    assert of(one) != of(other)
    assert of(one, benchmark="gpt") == of(other, benchmark="gpt", model="b.py", location="b") != of(one, benchmark="b")


def test_what_a_script_was_seen_to_do_and_how_its_name_was_typed_do_not_count():
    assert of(batch_size=64, precision="fp32") == of(batch_size=65, precision=None, model="../a/train.py")
    assert of() != of(location="def:train.py")


def test_a_file_has_one_location_in_every_clone(repository, tmp_path):
    repository.commit({"tools/train.py": "one"})
    repository.commit()
    repository.git("clone", "--quiet", ".", tmp_path / "clone")
    other = Repository(tmp_path / "other")
    other.commit({"tools/train.py": "two"})
    here, cloned, elsewhere = (
        location_of(top / "tools/train.py") for top in (repository.path, tmp_path / "clone", other.path)
    )
    assert here == cloned != elsewhere and here.endswith(":tools/train.py")


def test_a_series_of_an_earlier_release_goes_on_and_another_script_of_its_name_starts_its_own(shell):
    for folder, ms in (("a", 10), ("b", 40)):
        (shell.folder / folder).mkdir()
        (shell.folder / folder / "train.py").write_text(SIMULATED_TIME + training(ms=ms))
    flags = ("train.py", *NIGHT, "--no-profile", "--results-dir", shell.folder / "results")
    home, shell.folder = shell.folder, shell.folder / "a"
    shell("run", *flags)
    [file] = home.glob("results/*/*.json")
    stored = json.loads(file.read_text())
    del stored["spec"]["location"], stored["timing"]["statistic"], stored["timing"]["samples_per_step"]
    file.write_text(json.dumps(stored))
    assert "1 same" in shell("run", *flags).stdout
    shell.folder = home / "b"
    assert "1 added" in shell("run", *flags).stdout
    shell.folder = home


def test_rare_steps_another_batch_and_another_precision_are_judged_in_one_series(shell, repository):
    def commit(before="", after="", ms=10):
        repository.commit({"train.py": SIMULATED_TIME + training(before, ms=ms, after=after)})

    def verdict(expect):
        shell("run", repository.path / "train.py", *NIGHT, "--no-profile", expect=expect)
        shell("compare", *sorted(shell.folder.glob("results/2*"))[-2:], "--json", "out", expect=expect)
        return json.loads((shell.folder / "out").read_text())[0]

    commit()
    shell("run", repository.path / "train.py", *NIGHT, "--no-profile")
    commit("x, y = torch.ones(8, 8), torch.ones(8, dtype=torch.long)", ms=20)
    assert (found := verdict(0))["verdict"] == "same" and "for each sample" in found["notes"][0]
    commit("model, x = model.double(), x.double()", after="time.sleep(0.025 * (number % 5 == 0))")
    found = verdict(3)
    assert (found["ratio"], found["new_ms"] / found["old_ms"]) == pytest.approx((1.5, found["ratio"]), rel=0.05)
    assert {"name": "precision", "old": "fp32", "new": "fp64"} in found["differences"]


def test_with_a_label_the_baseline_runs_with_its_own_arguments(shell, repository):
    text = SIMULATED_TIME + training(ms="int(open(sys.argv[1]).read())")
    repository.commit({"train.py": text, "small": "10"})
    shell.folder, home = repository.path, shell.folder
    flags = "run", "train.py", *NIGHT, "--no-profile", "--label=net", "--results-dir", home / "results"
    shell(*flags, "--", "small")
    (repository.path / "small").unlink()
    repository.commit({"large": "20"})
    assert "slower (paired)" in shell(*flags, "--", "large", expect=3).stdout
    shell.folder = home


SWEEP = """
models = ["toys.py:fine"]
precision = "bf16"
env = { SHARED = "1" }

[[run]]
model = "train.py"
label = "gpt"
folder = "nanoGPT"
args = ["--batch_size=4", 7]
env = { OWN = "2" }

[[run]]
model = "toys.py:fine"
label = "wide"
bs = 3

[[run]]
model = "renamed.py"
"""


def test_scripts_and_models_make_one_sweep_with_one_report_and_one_exit_status(shell):
    (team := shell.folder / "team" / "nanoGPT").mkdir(parents=True)
    checks = "open('data.bin'); os.environ['SHARED'], os.environ['OWN']; assert sys.argv[1:] == ['--batch_size=4', '7']"
    (team / "train.py").write_text(training(checks))
    (team / "data.bin").touch()
    (team.parent / "night.toml").write_text(SWEEP)
    shutil.copy(shell.folder / "toys.py", team.parent)
    (shell.folder / "secrets.py").write_text("KEY = 1")
    printed = shell("run", "--sweep", "team/night.toml", *QUICK, expect=1).stdout
    found = [
        (each["spec"]["benchmark"], each["status"], each["spec"]["batch_size"], each["spec"]["precision"])
        for each in shell.results()
    ]
    assert found == [
        (None, "ok", 1, "bf16"),
        ("gpt", "ok", 4, "fp32"),
        ("wide", "ok", 3, "bf16"),
        (None, "failed", None, None),
    ]
    assert "team/toys.py:fine" in printed.rpartition("Model")[2]
    assert "gpt" in printed.rpartition("Model")[2] and len(list(shell.folder.glob("results/*/report.html"))) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[run]\nmodel = 'gin'", "two pairs of brackets"),
        ("[[run]]\nlabel = 'a'", "[[run]] 1 needs one model"),
        ("[[run]]\nmodel = 'gin'\nfolder = 'gone'", "there is no folder"),
        ("[[run]]\nmodel = 'gin'\nbaseline = 'latest'", "baseline is for the whole sweep"),
        ("[[run]]\nmodel = 'gin'\nlable = 'a'", "Did you mean label"),
        ("[[run]]\nmodel = 'a.py'\nargs = '--lr 1'", "args must be a list"),
        ("[[run]]\nmodel = 'a.py'\nseq-len = 8", "--seq-len is not for a script"),
        ("[[run]]\nmodel = 'a.py'\nlabel = 'x'\n[[run]]\nmodel = 'a.py'\nlabel = 'x'\nargs = ['1']", "Two runs have"),
        ("models = ['gin', 'resnet18']\nlabel = 'x'", "--label names one benchmark"),
    ],
)
def test_a_mistake_in_a_run_is_named(cli, tmp_path, text, message):
    (tmp_path / "a.py").touch()
    (tmp_path / "night.toml").write_text(text)
    assert message in cli("run", "--sweep", "night.toml", "--dry-run", expect=2)


def test_a_second_sweep_file_is_not_dropped(cli):
    assert "--sweep takes one file" in cli("run", "--sweep", "a.toml", "--sweep=b.toml", expect=2)
