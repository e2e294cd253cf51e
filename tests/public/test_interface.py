"""A program that was written against a release keeps working. The recorded lists are never edited."""

from pathlib import Path

import pytest
from public import interface

from benchsuite.cli.flags.files import read_settings
from benchsuite.errors import UsageError

RELEASES = sorted(Path(__file__).parent.glob("*.txt"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_name_signature_and_flag_of_a_release_is_still_there(release):
    recorded = release.read_text().splitlines()
    assert len(recorded) > 1000
    assert sorted(set(recorded) - set(interface.facts())) == []


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_flag_of_run_is_still_a_key_of_a_settings_file(release, tmp_path):
    flags = {line.split()[1] for line in release.read_text().splitlines() if line.startswith("run --")}
    unknown = set()
    for flag in (flag for flag in flags if not flag.startswith("--no-")):
        (tmp_path / "file.toml").write_text(f"{flag[2:]} = true")
        try:
            read_settings(tmp_path / "file.toml")
        except UsageError as error:
            unknown |= {flag} if "unknown key" in str(error) else set()
    assert unknown == {"--help", "--sweep", "--list", "--dry-run"}


def test_a_change_that_breaks_a_call_loses_a_line():
    def released(model, steps=5, *, device=None): ...
    def extended(model, steps=5, more=1, *, device=None, flow=False): ...
    def reordered(steps=5, model=None, *, device=None): ...
    def renamed(model, steps=5, *, where=None): ...
    def demanding(model, steps=5, *, device=None, flow): ...
    def other_default(model, steps=6, *, device=None): ...

    recorded = set(interface.facts_of("f", released))
    later = extended, reordered, renamed, demanding, other_default
    assert [recorded <= set(interface.facts_of("f", function)) for function in later] == [True, *[False] * 4]
