import cProfile
import json
import time
from pathlib import Path
from pstats import SortKey, Stats

import pytest
from stopwatch import Stopwatch

from benchsuite.compat.callgraph import ProfileNode, profile, profile2df, profile2graph


def f0(seconds):
    time.sleep(seconds)


def f1(seconds):
    time.sleep(seconds)


def f2():
    f1(0.01)
    f1(0.01)


def f3():
    f0(0.04)
    f1(0.03)


def f4():
    f2()
    f3()
    return "done"


def short(name):
    return "sleep" if "sleep" in name else name


def outline(rows):
    return [" " * row["indent"] + short(row["fct"]) + row.get("more", "") for row in rows]


@pytest.fixture(scope="module")
def stats():
    return profile(f4)[0]


def test_six_nodes_and_ten_rows(stats):
    root, nodes = profile2graph(stats, clean_text=lambda path: Path(path).name)
    assert (len(nodes), isinstance(root, ProfileNode), "(" in str(root)) == (6, True, True)
    assert nodes[f"test_callgraph.py:{f4.__code__.co_firstlineno}:f4"] is root
    rows = root.as_dict()
    assert outline(rows) == ["f1", " sleep+", "f4", " f2", "  f1+", " f3", "  f0", "   sleep+", "  f1+", "sleep"]
    assert [row["nc2"] for row in rows] == [3, 3, 1, 1, 2, 1, 1, 1, 1, 4]
    assert set(rows[0]) == {"fct", "where", "nc1", "nc2", "tin", "tall", "indent", "ncalls"}
    assert rows[4]["tall"] + rows[8]["tall"] == pytest.approx(rows[0]["tall"])


def test_three_nodes_with_recursion():
    def f0(seconds):
        return time.sleep(seconds) if seconds < 0.03 else f0(seconds / 2)

    def f4():
        f0(0.08)

    watch = Stopwatch()
    root, nodes = profile2graph(watch(profile, f4)[0])
    rows = root.as_dict()
    assert (len(nodes), outline(rows)) == (3, ["f0", " f0+", " sleep", "f4", " f0+"])
    assert [(row["nc1"], row["nc2"]) for row in rows] == [(1, 3), (1, 2), (1, 1), (1, 1), (1, 1)]
    assert watch.allows(1000 * rows[0]["tall"], 20)


def test_text(stats):
    lines = profile2graph(stats)[0].to_text(fct_width=24).splitlines()
    name, counts, times, location = lines[3].split(" -- ")
    assert (name, counts, len(times.split()), location[-8:]) == ("    f2".ljust(24), " 1  1", 2, ":f2 (f2)")
    assert lines[-1].startswith("<built-in m...ime.sleep> -- ")
    assert [line.endswith(" +++") for line in lines].count(True) == 4


def test_json(stats):
    root, _ = profile2graph(stats)
    content = json.loads(root.to_json(indent=2))
    assert content == root.to_json(as_str=False) and list(content) == ["profile"]
    assert [list(entry) for entry in content["profile"].values()] == [["details", "calls"]] * 2 + [["details"]]
    assert [entry["details"]["fct"] for entry in content["profile"][root.key]["calls"].values()] == ["f2", "f3"]


def test_orders_filters_and_parts(stats):
    root, nodes = profile2graph(stats)
    assert outline(root.as_dict(sort_key=SortKey.CUMULATIVE))[:2] == ["f4", " f3"]
    assert outline(root.as_dict(sort_key=SortKey.TIME))[0] == "sleep"
    for form in (root.as_dict, root.to_text, root.to_json):
        with pytest.raises(NotImplementedError):
            form(sort_key=SortKey.NAME)
    assert outline(root.as_dict(lambda node: node.func_name in ("f4", "f2", "f0"))) == ["f4", " f2"]
    assert len(root.as_dict(lambda _, info=None: info is None or info["nc1"] > 1)) == 8
    (part,) = (node for node in nodes.values() if node.func_name == "f2")
    assert (outline(part.as_dict()), part.get_root()) == (["f1", " sleep+", "f2", " f1+", "sleep"], root)


def test_statistics_with_several_entries_lose_none():
    with cProfile.Profile() as profiler:
        f0(0.02), f1(0)
    root, nodes = profile2graph(Stats(profiler))
    assert (root.func_name, {row["where"] for row in root.as_dict()}) == ("f0", set(nodes))


def test_dataframes_and_text(stats):
    frame = profile2df(stats).set_index("fct")
    assert set(frame) == {"file", "ncalls1", "ncalls2", "tin", "tall", "cum_tin", "cum_tall"}
    assert (len(frame), frame.loc["f1", "ncalls2"]) == (6, 3) and frame["cum_tall"].max() == frame.loc["f4", "tall"]
    assert profile2df(stats, as_df=False) == profile2df(stats).to_dict("records")

    value, _, frame = profile(f4, as_df=True, return_results=True, rootrem=[(str(Path(__file__).parent), "here")])
    line = f"test_callgraph.py:{f4.__code__.co_firstlineno}"
    assert (value, frame.loc[0, "namefct"], frame.loc[0, "file"]) == ("done", f"{line}-f4", f"here/{line}")
    assert f" {line}(f4)" in profile(f4, rootrem=f"{Path(__file__).parent}/")[1]
    with pytest.raises(ValueError, match=r"choices are.*cumulative"):
        profile(f4, sort="slowest")


@pytest.mark.parametrize("convert", [profile2df, profile2graph])
def test_flog_gets_the_lines_of_verbose(convert, capsys):
    stats, lines = profile(f2)[0], []
    convert(stats, fLOG=lines.append)
    assert lines == []
    convert(stats, *[True] * (convert is profile2df), None, True, lines.append)
    assert (len(lines), capsys.readouterr().out) == (3, "")
    convert(stats, verbose=True, fLOG=print)
    assert capsys.readouterr().out.splitlines() == lines


def test_profile_takes_pyquickhelper_s_arguments_by_name_and_by_position():
    assert profile(lambda: 7, "cumulative", None, False, None, True)[0] == 7
    assert profile(lambda: 7, "cumulative", None, False, True)[0] == 7
    assert len(profile(lambda: 7, "cumulative", None, False, None, False)) == 2
    assert len(profile(lambda: 7, pyinst_format=None)) == 2
    for arguments, named in [(("time", None, False, "html"), {}), ((), {"pyinst_format": "text"})]:
        with pytest.raises(NotImplementedError, match="call pyinstrument"):
            profile(lambda: 7, *arguments, **named)


def test_other_arguments_go_to_cprofile_and_the_slowest_row_is_first():
    ticks = [0]

    def inner():
        ticks[0] += 3

    def outer():
        ticks[0] += 2
        inner()
        inner()

    stats = profile(outer, timer=lambda: ticks[0], timeunit=1.0)[0]
    assert profile2df(stats)[["fct", "tin", "tall"]].to_numpy().tolist() == [["outer", 2, 8], ["inner", 6, 6]]
    root = profile2graph(stats)[0]
    assert root.calls_to_elements == [(2, 2, 6, 6)]
    assert root.as_dict(sort_key="time") == root.as_dict(sort_key=SortKey.TIME)


@pytest.mark.parametrize(("calls", "shown"), [(10, ["work"]), (11, ["work", "<built-in method builtins.abs>"])])
def test_the_default_filter_of_pyquickhelper_can_be_passed(calls, shown):
    def work():
        for number in range(calls):
            abs(number)

    root = profile2graph(profile(work, timer=lambda: 0, timeunit=1.0)[0])[0]
    assert [row["fct"] for row in root.as_dict(ProfileNode.filter_node_)] == shown
