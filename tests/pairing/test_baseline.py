"""`run --baseline` with real workers, after a change of the code or of a package that no noise can hide."""

import json
import re
import shlex
import shutil
from xml.etree import ElementTree

import pytest
from commands import private_zoo, python_path
from repositories import NET, leftovers

NIGHT = ("--warmup", "1", "--steps", "5", "--budget", "0.2", "--processes", "2", "--baseline", "latest")
# A busy machine adds less than this to a step that only sleeps.
LARGE = ("--threshold", "60%")
NEVER = ("--threshold", "900%")


def last(shell):
    return max(shell.results(), key=lambda result: result["started_at"])


def test_a_slowdown_of_all_layers_is_paired_stays_open_and_can_be_accepted(shell, cli, repository, cache_folder):
    night = ("run", repository.model, *NIGHT, *LARGE, "--tag", "site=a b")
    good = repository.speed("MS = 5")
    assert "had no baseline" in shell(*night).stdout
    first = last(shell)
    assert (first["source"], first["tags"]) == ({"commit": good, "dirty": False, "branch": "main"}, {"site": "a b"})
    exchange = {"exchange"} if first["machine"]["threads"] > 1 else set()
    assert set(first["probes"]["probe_ms"]) == {"copy", "matmul", "python"} | exchange

    bad = repository.speed("MS = 20")
    summary = shell.folder / "summary"
    text = shell(*night, "--junit", "tests.xml", expect=3, GITHUB_STEP_SUMMARY=str(summary)).stdout
    check = last(shell)["baseline"]
    assert (check["id"], check["verdict"], len(check["pairs"]) >= 4) == (first["id"], "slower", True)
    assert "slower (paired)" in text and "Spread over all layers" in text and "**slower**" in summary.read_text()
    assert ElementTree.parse(shell.folder / "tests.xml").find(".//failure").get("message") == "slower"
    command = shlex.split(re.search("To find the cause: (.*)", text)[1])
    assert (command[2], command[-4:]) == (repository.model, ["--good", good[:12], "--bad", bad[:12]])

    earlier, tonight = sorted((shell.folder / "results").iterdir())
    cli("compare", earlier, tonight, "--threshold", "10%", "--json", "compared", expect=3)
    cli("history", "--json", "changes")
    [compared], [change] = (json.loads((shell.folder / name).read_text()) for name in ("compared", "changes"))
    assert compared["ratio"] == change["ratio"] == pytest.approx(3.6, abs=1)
    assert f"{change['ratio']:.3f}" in text and (change["old_commit"], change["new_commit"]) == (good, bad)

    repository.commit({"README": ""})
    assert f"commit {bad[:12]}: it has lasted for 2 runs" in shell(*night, expect=3).stdout
    assert "Accepted 1 run(s)" in cli("accept")
    shell(*night)
    assert (last(shell)["baseline"]["pairs"], leftovers(cache_folder)) == ([], [])


def test_an_upgraded_package_is_paired_with_its_kept_files_until_they_are_gone(shell, cache_folder):
    (site := shell.folder / "site-packages" / "speed-1.dist-info").mkdir(parents=True)
    (shell.folder / "net.py").write_text(NET)

    def night(text, expect):
        (site.parent / "speed.py").unlink(missing_ok=True)
        (site.parent / "speed.py").write_text(text)
        return shell(
            "run", "net.py:make", *NIGHT, *LARGE, expect=expect, PYTHONPATH=python_path(site.parent, shell.root)
        ).stdout

    night("MS = 3", 0)
    assert re.search(
        r"slower \(paired\).*\+\d+\.\d+ ms in layer 2 \(Sleeper", night("MS = 3; THIRD_MS = 60", 3), re.DOTALL
    )
    shutil.rmtree(cache_folder / "packages")
    assert "not measured in pairs" in night("MS = 3; THIRD_MS = 120", 3)
    assert "no copy of the baseline's packages" in last(shell)["baseline"]["not_paired"]


def test_a_private_zoo_is_paired_and_its_counts_are_compared(shell):
    file = private_zoo(shell.folder) / "__init__.py"
    night = ("run", "mlp", "--models-dir", "mine", *NIGHT, *NEVER)
    shell(*night)
    file.write_text(file.read_text().replace("nn.Sequential(", "nn.Sequential(torch.nn.Tanh(), "))
    assert re.search(r"Operator calls: \d+ → \d+", shell(*night).stdout)
    assert (last(shell)["source"], last(shell)["baseline"]["verdict"]) == (None, "same")
    assert last(shell)["baseline"]["pairs"]


def test_a_changed_file_that_is_not_kept_makes_pairs_impossible(shell, repository):
    repository.commit({"net.py": NET, ".gitignore": "speed.py"})
    repository.write({"speed.py": "MS = 3"})
    night = ("run", repository.model, *NIGHT, *NEVER, "--no-profile")
    shell(*night)
    repository.commit({"speed.py": "MS = 3.0"})
    assert "speed.py has changed since the baseline" in shell(*night).stdout
