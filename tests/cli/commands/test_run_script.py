"""A user's script, through every command."""

import json
import re
import shlex

import pytest
from commands import QUICK
from hypothesis import given
from hypothesis import strategies as st
from repositories import SHORT, SIMULATED_TIME
from training_scripts import training

from benchsuite.cli.flags.ab_sides import read_flags
from benchsuite.cli.flags.aliases import with_script_args

SLEEPS = SIMULATED_TIME + training("import speed; model.nap.ms = speed.MS + float(sys.argv[-1]); open('data.bin')")


def test_every_command_reads_a_script_s_result(shell):
    (shell.folder / "train.py").write_text(training("assert sys.argv[1:] == ['--bs', '-h', '--', '']"))
    done = shell("run", "train.py", *QUICK[:-1], "--json", "out.json", "--", "--bs", "-h", "--", "")
    assert done.stdout.startswith("Running train.py --bs -h -- '': train on cpu, batch size 4, precision fp32.")
    assert "Step:         ends at each step of SGD" in shell("show", "latest").stdout
    assert "Linear" in shell("show", "out.json", "--view", "type").stdout
    shell("report", "latest", "-o", "page.html")
    assert "each step of SGD" in (shell.folder / "page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.py --backend openvino", "cannot be exported to openvino"),
        ("train.py --seq-len 3", "--seq-len is not for a script"),
        ("train.py --precision bf16", "--precision bf16 is not for a script"),
        ("train.py --bs auto", "--bs auto is not for a script"),
        ("train.py resnet18", "Run train.py and resnet18 apart"),
        ("train.py --lr 3", "does not take --lr"),
        ("gone.py", "There is no file"),
        ("-m a/b", "expected a module's name"),
        ("-m tools train.py", "and not both"),
        ("resnet18 --script-args x", "resnet18 is not one"),
    ],
)
def test_flags_that_a_script_cannot_take(cli, tmp_path, arguments, message):
    (tmp_path / "train.py").write_text("")
    assert message in cli("run", *arguments.split(), expect=2)


def test_the_sites_settings_for_models_do_not_apply_and_a_sweep_file_can_name_a_script(cli, tmp_path):
    (tmp_path / "night").mkdir()
    (tmp_path / "night" / "train.py").write_text("")
    (tmp_path / "night" / "sweep.toml").write_text('models = ["train.py"]\nscript-args = ["--lr", 3]')
    (tmp_path / "benchsuite.toml").write_text('compile = true\nbs = 64\nprecision = "bf16"')
    plan = cli("run", "--sweep", "night/sweep.toml", "--dry-run")
    assert "night/train.py" in plan and not re.search("64|bf16", plan)
    assert "resnet18" in cli("run", "--dry-run", "--", "resnet18")


@given(st.lists(st.text(st.characters(codec="ascii", exclude_characters="\0"))))
def test_every_word_after_the_dashes_reaches_the_script(words):
    assert read_flags(["train.py", "--b", "--threads 1", "--", *words]).get("script_args", []) == words
    assert with_script_args(["resnet18", "--", *words])[2:] == words


@pytest.fixture
def in_repository(shell, repository, cache_folder):
    """The script needs a file that git ignores."""
    shell.folder = repository.path
    repository.write({"data.bin": ""})
    return repository.commit({"train.py": SLEEPS, "speed.py": "MS = 10", ".gitignore": "results\n*.bin\n*.json\n__p*"})


def test_ab_with_other_arguments_for_a_script_with_few_steps(shell, repository, in_repository):
    repository.write({"train.py": SLEEPS.replace("10**9", "40")})
    shell("ab", "train.py", "--processes", "3", "--b=-- 10", "--json", "ab.json", "--", "0", expect=3)
    [found] = json.loads((shell.folder / "ab.json").read_text())
    assert (found["test"], found["batch_size"], found["layers"][0]["path"]) == ("train", 4, "nap")
    assert found["ratio"] == pytest.approx(2, abs=0.001)


def test_a_baseline_is_paired_bisect_finds_the_commit_and_an_early_failure_is_broken(shell, repository, in_repository):
    night = ("run", "train.py", *SHORT, "--processes", "2", "--baseline", "latest", "--", "0")
    shell(*night)
    bad = repository.commit({"speed.py": "MS = 16"})
    repository.commit()
    text = shell(*night, expect=3).stdout
    assert "slower (paired)" in text and "nap" in text
    command = shlex.split(re.search("To find the cause: (.*)", text)[1])
    assert command[-2:] == ["--", "0"]
    assert bad[:12] in shell(*command[1:-2], *SHORT, "--", "0").stdout

    repository.commit({"speed.py": "1 / 0"})
    text = shell(*night, expect=3).stdout
    assert "1 broken" in text and "missing" not in text and "added" not in text
    first, *_, last = sorted((shell.folder / "results").glob("2*"))
    assert "1 broken" in shell("compare", first, last, expect=3).stdout


def test_the_batch_size_is_that_of_the_measured_steps(shell):
    (shell.folder / "train.py").write_text(
        training(each="x, y = torch.ones(n := 2 if number < 4 else 4, 8), torch.ones(n).long()")
    )
    shell("run", "train.py", *QUICK[:-1], "--steps", 5)
    [result] = shell.results()
    assert result["spec"]["batch_size"] == 4 and result["profile"]["layers"][0]["input_shapes"] == [[4, 8]]
