import re
import sys

import pytest
import torch
from layers import Sleeper, slept, torch_state
from torch import nn

from benchsuite.compat import decorate as profiler

LINE = r"(.*) (\d+\.\d\d)s \[(\d+\.\d\d)%\] \((\d+\.\d)mus/sample\)"


@pytest.fixture
def decorated():
    models, before = [], torch_state()
    yield lambda model: (profiler.decorate(model), models.append(model))[0] or model
    for model in models:
        profiler.undecorate(model)
    assert torch_state() == before


def printed(capsys, model, n_samples):
    profiler.print(model, n_samples)
    rows = (re.fullmatch(LINE, line).groups() for line in capsys.readouterr().out.splitlines())
    return [(label, *map(float, values)) for label, *values in rows]


def test_linear_relu_linear_forward_and_backward(decorated, capsys):
    model = decorated(nn.Sequential(nn.Linear(500, 500), nn.ReLU(), nn.Linear(500, 10)))
    for _ in range(40):
        model(torch.randn(25, 500)).sum().backward()
    rows = printed(capsys, model, 1000)
    assert [row[0] for row in rows] == [
        *["nn.Sequential", "  :backward", "  :forward"],
        *(
            line
            for name in ("Linear", "ReLU", "Linear")
            for line in (f"  * nn.{name}", "    :backward", "    :forward")
        ),
    ]
    shares = [row[2] for row in rows]
    assert shares[0] == 100 >= sum(shares[3::3]) - 0.02 and min(shares) > 0
    for start in range(0, 12, 3):
        assert shares[start] == pytest.approx(shares[start + 1] + shares[start + 2], abs=0.02)
    assert rows[0][1] == pytest.approx(rows[0][3] / 1000, abs=0.006)


def test_times_go_on_adding_up_until_it_is_decorated_again(fake_clock, decorated, capsys):
    model = decorated(nn.Sequential(nn.Sequential(Sleeper(20, 40))))
    for rounds in (1, 2):
        model(torch.ones(1, requires_grad=True)).backward()
        _, backward, forward = printed(capsys, model[0][0], 1000)
        assert slept(forward[3], 20 * rounds) and slept(backward[3], 40 * rounds)
    decorated(model)(torch.ones(1))
    rows = printed(capsys, model, 1000)
    assert [row[0] for row in rows[-2:]] == ["    * Sleeper", "      :forward"] and slept(rows[0][3], 20)


def test_colour(decorated, capsys, monkeypatch):
    model = decorated(nn.ReLU())
    model(torch.ones(1))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    profiler.print(model)
    assert profiler.color and "\x1b[" in capsys.readouterr().out
    monkeypatch.setattr(profiler, "color", False)
    profiler.print(model)
    assert capsys.readouterr().out == "nn.ReLU 0.00s [100.00%]\n  :forward 0.00s [100.00%]\n"


def test_nothing_to_print(decorated):
    with pytest.raises(ValueError, match="not decorated"):
        profiler.print(nn.ReLU())
    with pytest.raises(ValueError, match="No time was measured"):
        profiler.print(decorated(nn.ReLU()))


def test_a_shared_module_counts_under_the_parent_that_called_it(fake_clock, decorated, capsys):
    shared = Sleeper(20)
    model = decorated(nn.Sequential(nn.Sequential(shared, shared), nn.Sequential(shared)))
    model(torch.ones(1))
    first, second = (row[3] for row in printed(capsys, model, 1000) if row[0].endswith("Sleeper"))
    assert slept(first, 40) and slept(second, 20) and printed(capsys, model[1], 1)[2][2] <= 100
