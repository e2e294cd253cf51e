"""A night has one verdict, wherever it is shown."""

import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from reported import save_sweep
from simulated import Network

from benchsuite.results.result import BaselineCheck
from benchsuite.sweep.baselines import store_verdicts
from benchsuite.sweep.folder import SweepFolder

VERDICT = "slower|faster|same|inconclusive"


class Nights:
    """Each call stores a sweep as its jobs leave it, with a verdict that only its end can know."""

    def __init__(self, folder):
        self.folder, self.network, self.results = folder, Network(), []

    def __call__(self, factor=1.0, *, pairs=None, noisy=False, **check):
        result = self.network.result(change={"*": factor}, night=len(self.results))
        if noisy:
            ms = result.timing.median_ms
            result = replace(result, timing=replace(result.timing, samples_ms=[[0.5 * ms], [ms], [2 * ms]]))
        if self.results:
            check |= {"id": self.results[0].id, "verdict": "same" if pairs else "inconclusive"}
            check["pairs"] = [self.network.pair({"*": pairs}, sd=0.001) for _ in range(6)] if pairs else []
            result = replace(result, baseline=BaselineCheck(threshold=0.02, benchmarks=1, **check))
        self.results.append(result)
        return SweepFolder(save_sweep(self.folder, f"{len(self.results):02}-a", [result], baseline="latest"))


@pytest.fixture
def night(tmp_path):
    return Nights(tmp_path / "results")


def everywhere(cli, folder, expect):
    printed = cli("status", folder.path, expect=expect).partition("Compared with")[2]
    case = ElementTree.fromstring(cli("report", folder.path, "--format", "junit").encode()).find(".//testcase")
    return {
        "printed": re.search(rf"1 ({VERDICT})", printed)[1],
        "stored": folder.result(0).baseline.verdict,
        "comparison.md": re.search(rf"1 ({VERDICT})", folder.comparison.read_text())[1],
        "JUnit": case[0].text.partition("\n")[0],
        "page": re.search(rf">({VERDICT})<", folder.report.read_text())[1],
    }


# In all but the first, the two runs alone would give another verdict than their history does.
CASES = {
    "two runs": ([{}, {"factor": 0.7}], "faster"),
    "only the history is steady": ([{}] * 6 + [{"factor": 1.2, "noisy": True, "not_paired": "Gone."}], "slower"),
    "the same code is slower once": ([{}] * 6 + [{"factor": 1.2}], "inconclusive"),
    "the same code is slower again": ([{}] * 6 + [{"factor": 1.2}] * 2, "slower"),
    "the history varies that much": (
        [{"factor": f, "noisy": f != 1} for f in (1, 1.2, 0.8, 1.15, 0.85)] + [{"factor": 1.1}],
        "inconclusive",
    ),
    "a slowdown is open": ([{}, {"factor": 1.3}, {"factor": 1.3, "noisy": True}], "slower"),
    "the machine is slow again": ([{}] + [{"factor": 1.5, "pairs": 1}] * 2, "slower"),
}


@pytest.mark.parametrize(("nights", "verdict"), CASES.values(), ids=CASES)
def test_the_printed_stored_junit_and_page_verdicts_agree(cli, night, nights, verdict):
    for flags in nights[:-1]:
        folder = night(**flags)
        store_verdicts(folder, [folder.result(0)])
    found = everywhere(cli, night(**nights[-1]), expect=3 if verdict == "slower" else 0)
    assert found == dict.fromkeys(found, verdict)


def verdicts_of(*folders):
    return [store_verdicts(folder, [folder.result(0)]).comparisons[0] for folder in folders]


def test_a_night_that_was_reported_as_slower_never_becomes_the_baseline(night):
    first = night()
    verdicts_of(night(1.3, not_paired="Gone."), night(1.3, noisy=True, not_paired="Gone."))
    [found] = verdicts_of(night(1.3, not_paired="Gone."))
    assert (found.verdict, found.old_id, found.since.runs) == ("slower", first.result(0).id, 3)


def test_a_noisy_night_does_not_move_the_level_of_an_open_slowdown(night):
    night()
    found = verdicts_of(night(1.2, not_paired="Gone."), night(2, noisy=True), night(1.2, noisy=True))
    assert [one.verdict for one in found] == ["slower"] * 3


def test_storing_a_verdict_changes_nothing_else_and_happens_once(night):
    night()
    folder = night(1.3)
    path = folder.result_path(0)
    before = json.loads(path.read_text()) | {"of_a_newer_release": [0.1, 2]}
    path.write_text(json.dumps(before))
    path.chmod(0o600)
    assert store_verdicts(folder, [folder.result(0)]).results == [folder.result(0)]
    assert json.loads(path.read_text()) == before | {"baseline": before["baseline"] | {"verdict": "slower"}}
    written = path.stat()
    verdicts_of(folder)
    assert (path.stat().st_ino, written.st_mode & 0o777) == (written.st_ino, 0o600)


def test_a_packed_sweep_gets_no_loose_file(cli, night):
    night()
    folder = night(1.3)
    cli("prune", "--older-than", "0d", "--pack-only")
    assert "1 slower" in cli("status", folder.path, expect=3)
    assert not folder.result_path(0).exists()
