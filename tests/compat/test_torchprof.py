from time import perf_counter

import pytest
import torch
import torchvision
from layers import Fn, dawdle, torch_state
from torch import nn

from benchsuite.compat import torchprof


def cells(text):
    header, rule, *lines = text.splitlines()
    assert set(rule) == {"-", "|"} and rule.index("|") == header.index("|")
    rows = ([cell.rstrip() for cell in f"{line} ".split(" | ")] for line in lines)
    return header.replace("  ", "").replace(" |", "|").split("| "), list(rows)


def ms(cell):
    return float(cell.rstrip("mus")) * (0.001 if cell.endswith("us") else 1 if cell.endswith("ms") else 1000)


@pytest.fixture(scope="module")
def alexnet():
    model = torchvision.models.alexnet()
    with torchprof.Profile(model, profile_memory=True) as prof:
        assert str(prof) == prof.display() == "<unfinished torchprof.profile>"
        assert prof(torch.rand(1, 3, 224, 224)).shape == (1, 1000)
    return prof


def test_alexnet_with_memory(alexnet):
    header, rows = cells(str(alexnet))
    assert header == ["Module", "Self CPU total", "CPU total", "Self CPU Mem", "CPU Mem", "Number of Calls"]
    assert [row[0] for row in rows] == [
        *["AlexNet", "├── features", *(f"│├── {n}" for n in range(12)), "│└── 12", "├── avgpool"],
        *["└── classifier", *(f" ├── {n}" for n in range(6)), " └── 6"],
    ]
    assert (rows[1][1:], rows[2][3:], rows[3][3:]) == ([""] * 5, ["756.25 Kb"] * 2 + ["1"], ["0 b", "0 b", "1"])
    assert all(0 < ms(row[1]) <= ms(row[2]) for row in rows if row[1])


def test_alexnet_with_events(alexnet):
    _, rows = cells(alexnet.display(show_events=True))
    first = rows[3 : [row[0] for row in rows].index("│├── 1")]
    assert [row[0] for row in first[:3]] == [
        f"││├── aten::{name}" for name in ("conv2d", "convolution", "_convolution")
    ]
    assert (first[0][3:], first[-1][0][:6]) == (["0 b", "756.25 Kb", "1"], "││└── ")
    whole_ms = ms(cells(str(alexnet))[1][2][1])
    assert sum(ms(row[1]) for row in first) == pytest.approx(whole_ms, rel=0.002) == ms(first[0][2])


def test_raw(alexnet):
    traces, events = alexnet.raw()
    assert traces[2] == (("AlexNet", "features", "0"), True, traces[0].module.features[0])
    assert (events[traces[1].path], len(events[traces[2].path])) == ([], 1)
    (call,) = events[traces[2].path]
    assert call[0].name == "aten::conv2d"
    assert call[0].cpu_time_total == pytest.approx(sum(event.self_cpu_time_total for event in call))
    assert "aten::conv2d" in str(call) and "756.25 K" in call.key_averages().table()


def test_listed_paths_sum_over_calls_and_leave_backward_out():
    model = nn.Sequential(nn.Sequential(*(Fn(lambda _, x: dawdle(x, 10, 30)) for _ in "ab")), nn.ReLU())
    forward_ms = 0
    with torchprof.Profile(model, paths=[("Sequential", "0"), ("Sequential", "0", "1")]) as prof:
        for _ in range(2):
            started_s = perf_counter()
            output = model(torch.ones(1, requires_grad=True))
            forward_ms += 1000 * (perf_counter() - started_s)
            output.backward()
    _, rows = cells(str(prof))
    assert [row[3] for row in rows] == ["", "2", "", "2", ""]
    # A stall lengthens both sides of each limit. Kineto's clock may differ a little from Python's.
    assert 39.5 <= ms(rows[1][1]) <= ms(rows[1][2]) <= 1.01 * forward_ms
    assert 19.5 <= ms(rows[3][2]) <= ms(rows[1][2]) - 19.5


def test_a_shared_module_s_calls_go_to_the_path_that_made_them():
    shared = nn.ReLU()
    model = Fn(lambda m, x: m.a(m.b(m.b(x))), a=nn.Sequential(shared), b=nn.Sequential(shared), idle=nn.ReLU())
    with torchprof.Profile(model) as prof:
        model(torch.ones(1))
    assert [row[3] for row in cells(str(prof))[1]] == ["", "", "1", "", "2", "0"]


def test_misuse():
    model, before = nn.Sequential(nn.Linear(2, 2)), torch_state()
    with pytest.raises(RuntimeError, match="only once"), torchprof.Profile(model) as prof:
        model(torch.ones(2))
        prof.__enter__()
    assert (cells(str(prof))[1][1][3], torch_state()) == ("1", before)
    with pytest.raises(ValueError, match=r"no path.*\('Sequential', '0'\)"):
        torchprof.Profile(model, paths=[("0",)]).__enter__()
    with torchprof.Profile(model, enabled=False) as prof:
        assert torch_state() == before
    assert prof.raw() is None


def test_cuda_columns_are_never_zero_for_want_of_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(match="CUDA is not available"), torchprof.Profile(nn.ReLU(), True, True, True) as prof:
        prof(torch.ones(2))
    header, (row,) = cells(str(prof))
    assert [cell for name, cell in zip(header, row, strict=True) if "CUDA" in name] == ["-"] * 4


def test_memory_is_net_and_a_container_sums_its_children():
    leaf = Fn(lambda _, x: (x + 1) * 2 + 3)
    model = Fn(lambda m, x: m.held[0](x), held=nn.ModuleList([leaf]))
    with torchprof.Profile(model, profile_memory=True, paths=[("Fn", "held"), ("Fn", "held", "0")]) as prof:
        model(torch.ones(256))
    assert [row[3:] for row in cells(str(prof))[1][1:]] == [["1.00 Kb", "1.00 Kb", calls] for calls in "01"]
