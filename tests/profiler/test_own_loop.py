"""Warm-up, pauses, regions, loaders and saving, in the caller's own loop."""

import json

import pytest
import torch
from fake_clock import spend
from hypothesis import given
from hypothesis import strategies as st
from layers import Sleeper, indexed, profiled, slept, timed, torch_state
from torch import nn
from torch.utils.data import DataLoader

import benchsuite

X = torch.ones(2, 4)


@pytest.mark.usefixtures("fake_clock")
def test_warm_up_steps_have_nothing_attached_and_do_not_count():
    model, before = Sleeper(forward_ms=20), torch_state()
    with benchsuite.Profiler(model, warmup=2) as profiler:
        for number in range(5):
            with torch.autograd.set_multithreading_enabled(True):  # The warm-up runs backward as the profile will.
                assert (torch_state() == before) == (number < 2)
            spend(100 * (number < 2))
            model(X)
            profiler.step()
    profile = indexed(profiler.profile)
    assert profile["steps"] == 3 and slept(profile["step_ms"], 20)


def test_a_loop_that_ends_in_its_warm_up_has_no_profile():
    with benchsuite.Profiler(nn.ReLU(), warmup=2) as profiler:
        profiler.step()
    with pytest.raises(RuntimeError, match="after the 2 of warm-up"):
        _ = profiler.profile


@pytest.mark.usefixtures("fake_clock")
def test_a_pause_inside_a_step_leaves_out_its_time_and_its_calls():
    model, before = Sleeper(forward_ms=20, backward_ms=30), torch_state()
    with benchsuite.Profiler(model) as profiler:
        for _ in range(2):
            output = model(X.clone().requires_grad_())
            with profiler.paused():
                assert torch_state() == before
                model(X)
            output.sum().backward()
            profiler.step()
    profile = indexed(profiler.profile)
    assert (profile["steps"], profile[""]["calls"]) == (2, 1)
    assert slept(profile["step_ms"], 50) and slept(profile[""]["backward_ms"], 30)


@given(st.lists(st.sampled_from(["call", "step", "pause", "resume"]), max_size=12))
def test_any_order_counts_exactly_the_calls_outside_pauses(actions):
    model, before, calls, is_paused = nn.ReLU(), torch_state(), 1, False
    with benchsuite.Profiler(model) as profiler:
        model(X)
        for action in actions:
            model(X) if action == "call" else getattr(profiler, action)()
            is_paused = {"pause": True, "resume": False}.get(action, is_paused)
            calls += action == "call" and not is_paused
    profile = indexed(profiler.profile)
    assert profile[""]["calls"] * profile["steps"] == pytest.approx(calls) and torch_state() == before


@pytest.mark.usefixtures("fake_clock")
@pytest.mark.parametrize("measure", [profiled, timed])
def test_a_region_has_all_its_time_and_owns_only_what_is_left(measure):
    model = Sleeper(forward_ms=30)

    @benchsuite.region("inner")
    def inner():
        spend(20)

    def step():
        with torch.no_grad(), torch.profiler.record_function("outer"):
            spend(40)
            inner()
            inner()
            model(X)

    profile = measure(model, step, 2)
    outer, within = profile["regions"]
    assert [(each["name"], each["calls"]) for each in (outer, within)] == [("outer", 1), ("inner", 2)]
    assert slept(outer["ms"], 110) and slept(outer["self_ms"], 40) and slept(within["ms"], 40)
    assert slept(profile[""]["forward_ms"], 30) and slept(profile["unattributed_ms"], 0)


@pytest.mark.usefixtures("fake_clock")
def test_a_region_may_stay_open_across_steps_and_one_step_can_be_shown():
    model = nn.ReLU()
    with benchsuite.Profiler(model) as profiler, benchsuite.region("epoch"):
        for _ in range(2):
            spend(20)
            model(X)
            profiler.step()
    assert slept(indexed(profiler.profile)["regions"][0]["ms"], 20)
    napping = benchsuite.region("nap")(lambda: spend(20))
    assert "(region nap)" in str(benchsuite.profile(model, lambda: (napping(), model(X)), 2).query(step=2))


def test_names_with_a_number_do_not_use_up_memory_and_torchs_own_ranges_are_no_regions():
    model = nn.DataParallel(nn.ReLU())
    with benchsuite.Profiler(model) as profiler:
        for number in range(300):
            with benchsuite.region(f"step {number}"):
                model(X)
    profile = indexed(profiler.profile)
    assert [each["name"] for each in profile["regions"]] == [f"step {number}" for number in range(200)]
    assert "first 200" in profile["notes"][0]
    with pytest.raises(TypeError, match="needs a name"):
        benchsuite.region(print)


def test_a_region_and_the_optimizers_helpers_make_nothing_compile_again():
    model, graphs = nn.Linear(4, 4), []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def update():
        with benchsuite.region("clip"), torch.enable_grad():
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    def step():
        model(X).sum().backward()
        update()

    step()
    count = len(graphs)
    timed(model, step, 2)
    assert len(graphs) == count > 0


@pytest.mark.usefixtures("fake_clock")
def test_a_closure_is_not_the_optimizer_and_a_scheduler_is():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: spend(20) or 1)

    def step():
        optimizer.step(lambda: (spend(40), model(X).sum().backward()))
        scheduler.step()

    profile = timed(model, step, 2)
    assert slept(profile["optimizer_ms"], 20) and slept(profile["unattributed_ms"], 40)


def test_both_ways_to_clip_are_the_optimizer():
    model = nn.Linear(4, 4)

    def step():
        model(X).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        norm = nn.utils.get_total_norm([each.grad for each in model.parameters()])
        nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, norm)

    operators = profiled(model, step, operators=True)["outside_operators"]["optimizer"]
    assert [each["calls"] for each in operators if each["name"].startswith("aten::_foreach")] == [2, 2]


@pytest.mark.usefixtures("fake_clock")
def test_starting_a_loader_is_data_too_and_without_one_data_is_null():
    model = nn.ReLU()

    class Slow(torch.utils.data.IterableDataset):
        def __iter__(self):
            spend(30)
            return iter([X])

    assert slept(timed(model, lambda: [model(x) for x in DataLoader(Slow())])["data_ms"], 30)
    assert timed(model, lambda: model(X))["data_ms"] is None


@pytest.mark.usefixtures("fake_clock")
def test_a_saved_profile_is_read_by_every_command(cli, tmp_path):
    def saved(ms, *path):
        model = nn.Sequential(Sleeper(forward_ms=10), Sleeper(forward_ms=ms))
        with benchsuite.Profiler(model) as profiler:
            for _ in range(4):
                model(X)
                profiler.step()
        return profiler.profile.save(*path, name="net", batch_size=2)

    old, new = saved(10, "old.json"), saved(30)
    assert "The profile of net: eval on cpu, batch size 2." in cli("show", "latest")
    assert "under the profiler" in cli("show", old) and "net" in cli("status", "latest")
    cli("compare", old, new, "--json", "compared", expect=3)
    [found] = json.loads((tmp_path / "compared").read_text())
    assert (found["verdict"], [layer["path"] for layer in found["layers"]]) == ("slower", ["1"])
    cli("report", "results", "-o", "page.html")
    cli("history")
    assert benchsuite.load_profile(new).to_dict()["steps"] == 4
    with pytest.raises(ValueError, match="saved already"):
        benchsuite.load_profile(new).save()
    model = nn.Linear(4, 4)
    assert "under the profiler" not in cli("show", benchsuite.profile(model, lambda: model(X)).save("clean.json"))
