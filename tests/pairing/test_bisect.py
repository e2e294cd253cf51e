"""`bisect`, with real workers, git and pip."""

import json
import re
import signal

import pytest
from commands import finish
from repositories import NET, SHORT, leftovers, wheels


def answer(shell):
    return json.loads((shell.folder / "out").read_text())


def test_it_names_the_commit_and_the_layer_after_a_skip_and_an_interruption(shell, repository, cache_folder):
    texts = ["MS = 3"] * 3 + ["MS = (", "MS = 3"] + ["MS = 3; THIRD_MS = 9"] * 2
    commits = [repository.speed(text) for text in texts]
    repository.write({"speed.py": "MS = 'not committed'"})
    before = repository.state()
    command = ("bisect", repository.model, *SHORT, "--good", commits[0][:8], "--bad", "main", "--json", "out")
    process = shell.start(*command)
    next(line for line in process.stderr if "skipped" in line)
    process.send_signal(signal.SIGINT)
    finish(process, 130)
    done, found = shell(*command), answer(shell)
    assert "Resuming after" in done.stderr and f"First bad: {commits[5]} A change" in done.stdout
    assert "It changed 1 file: speed.py" in done.stdout and re.search(r"\[\d of about \d\] Measuring", done.stderr)
    assert (found["first_bad"], found["range"], list(found["skipped"])) == (commits[5], commits[4:6], [commits[3]])
    assert (found["ratio"], found["layers"][0]["path"]) == (pytest.approx(1.6, abs=0.001), "2")
    assert (repository.state(), leftovers(cache_folder)) == (before, [])


def test_it_builds_each_commit_and_finds_the_one_that_broke_the_run(shell, repository):
    repository.commit({".gitignore": "speed.py", "net.py": NET})
    scripts = [
        "echo MS=1 > speed.py",
        "exit 7",
        "echo MS=1 > speed.py",
        "echo MS=-1 > speed.py",
        "echo MS=-1 > speed.py",
    ]
    commits = [repository.commit({"build.sh": f"{script} # {at}"}) for at, script in enumerate(scripts)]
    repository.write({"speed.py": "MS = 2"})
    shell(
        "bisect",
        repository.model,
        *SHORT,
        "--good",
        commits[0],
        "--bad",
        "HEAD",
        "--build",
        "sh build.sh",
        "--json",
        "out",
    )
    found = answer(shell)
    assert (found["first_bad"], found["ratio"], "must be non-negative" in found["error"]) == (commits[3], None, True)
    assert (repository.path / "speed.py").read_text() == "MS = 2"


def test_it_searches_the_versions_of_a_package(shell, cache_folder):
    pip = wheels(shell.folder / "wheels", {"1.0": "MS = 3", "1.1": "MS = 5", "2.0": "MS = 5"})
    (shell.folder / "net.py").write_text(NET)
    shell(
        "bisect", "net.py:make", *SHORT, "--package", "speed", "--good", "1.0", "--bad", "2.0", "--json", "out", **pip
    )
    assert (answer(shell)["first_bad"], answer(shell)["range"]) == ("1.1", ["1.0", "1.1"])


def test_wrong_usage_leaves_nothing_behind(cli, repository, tmp_path, cache_folder):
    first, _ = repository.speed("MS = 1"), repository.speed("MS = 2")
    repository.git("checkout", "--quiet", "-b", "other", first)
    repository.commit({"other": ""})
    (tmp_path / "alone.py").write_text(NET)
    for arguments, message in {
        (repository.model, "--good", "main"): "Give both ends",
        (repository.model, "--good", "v9", "--bad", "main"): "has no revision 'v9'",
        (repository.model, "--good=--all", "--bad", "main"): "has no revision '--all'",
        (repository.model, "--good", "main", "--bad", first): "must be a later commit",
        (repository.model, "--good", "other", "--bad", "main"): "not an ancestor",
        ("alone.py:make", "--good", "a", "--bad", "b"): "is not in a git repository",
        ("alone.py:make", "--good", "a", "--bad", "b", "--repo", "nowhere"): "there is no folder",
        ("torchvision:resnet18", "--good", "a", "--bad", "b"): "Give --repo",
        ("resnet18", "--package", "torch", "--good", "main", "--bad", "2"): "are versions",
        ("resnet18", "--package", "torch", "--good", "1", "--bad", "2", "--build", "make"): "cannot go with --package",
        ("resnet18", "--package=-r x", "--good", "1", "--bad", "2"): "the name of a package",
    }.items():
        assert message in cli("bisect", *arguments, expect=2)
    assert (leftovers(cache_folder), (tmp_path / "results").exists()) == ([], False)
