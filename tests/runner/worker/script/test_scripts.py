"""Real scripts in real workers."""

from dataclasses import replace

import pytest
from layers import slept
from repositories import SIMULATED_TIME
from training_scripts import BACKWARD_FLOPS, FORWARD_FLOPS, HEAD, training

from benchsuite.profiler.advice import advise
from benchsuite.report.text.run import run_text
from benchsuite.results.soundness import damage_in
from benchsuite.results.spec import RunSpec
from benchsuite.runner.launch.measure import RunContext, measure
from benchsuite.runner.messages import Setup


@pytest.fixture
def run(pool, tmp_path):
    def run(text, expect="ok", **settings):
        (file := tmp_path / "train.py").write_text(text)
        quick = {"processes": 1, "warmup": 1, "steps": 4, "auto_test": "test" not in settings, "batch_size": None}
        spec = RunSpec(model="train.py", kind="script", precision=None, **quick | settings)
        log = tmp_path / "log"
        result = measure(
            spec,
            RunContext(
                log=log, trace=tmp_path / "t.json", setup=Setup(model_file=str(file), working_folder=str(tmp_path))
            ),
            pool,
        )
        assert result.status == expect, log.read_text()
        if expect == "ok" and spec.profile != "none":
            assert "incomplete_profile" not in result.warning_codes or "backend=" in text or ".profile(" in text, (
                result.warnings
            )
            assert "contradiction" not in result.warning_codes and damage_in(profile := result.profile) is None
            assert sum(layer.self_ms or 0 for layer in profile.layers) + profile.outside_ms == pytest.approx(
                profile.step_ms
            )
        return result

    return run


def layers_of(result):
    return {layer.path: layer for layer in result.profile.layers}


def labels_of(result):
    return result.spec.test, result.spec.batch_size, result.spec.precision


@pytest.mark.reads_the_clock
def test_a_step_is_split_into_data_layers_regions_and_the_rest(run):
    region = "with benchsuite.region('augment'): time.sleep(0.03)"
    text = training("import benchsuite", region, ms=40, batches="DataLoader(Samples(5), 4)", after="time.sleep(0.025)")
    result = run(text, processes=2)
    profile, root = result.profile, result.profile.layers[0]
    assert labels_of(result) == ("train", 4, "fp32") and len(result.timing.samples_ms) == 2
    assert slept(result.timing.median_ms, 115) and slept(profile.data_ms, 20) and slept(profile.unattributed_ms, 25)
    assert [(region.name, region.calls, slept(region.ms, 30)) for region in profile.regions] == [("augment", 1, True)]
    assert slept(layers_of(result)["nap"].forward_ms, 40) and profile.optimizer_ms > 0
    assert (root.type, root.forward_flops, root.backward_flops) == ("Net", FORWARD_FLOPS, BACKWARD_FLOPS)
    line = profile.unattributed_lines[0]
    assert line.text == "time.sleep(0.025)" and slept(line.ms, 22) and line.where in run_text(result)
    assert {"(data)", "(region augment)"} < set(result.layer_samples.paths)


@pytest.mark.reads_the_clock
@pytest.mark.parametrize(("workers", "wait_ms"), [(0, 120), (2, 40)])
def test_a_slow_loader_is_named_with_its_time(run, workers, wait_ms):
    result = run(training(ms=20, batches=f"DataLoader(Samples(30), 4, num_workers={workers})"), steps=6, warmup=None)
    assert result.profile.data_ms == pytest.approx(wait_ms, rel=0.1)
    assert result.timing.mean_ms == pytest.approx(wait_ms + 20, rel=0.1)
    first = advise(result.profile, result).findings[0]
    assert first.kind == "slow_input" and f"{workers or 'no'} worker(s)" in first.evidence[0]
    assert workers or "'--b=--loader-workers " in first.command


ACCUMULATING = """
model = Net()
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.GradScaler("cpu")
for number, (x, y) in enumerate(DataLoader(Samples(), 4)):
    with torch.autocast("cpu", torch.bfloat16):
        loss = criterion(model(x), y)
    scaler.scale(loss).backward()
    if number % 3 == 2:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        with torch.profiler.record_function("update"):
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
"""


def test_accumulation_and_amp_with_every_pass(run):
    result = run(HEAD + ACCUMULATING, profile="operators", passes=["stacks", "flow", "call_graph"])
    root = result.profile.layers[0]
    assert labels_of(result) == ("train", 12, "amp_bf16")
    assert (root.calls, root.forward_flops) == (3, 3 * FORWARD_FLOPS)
    assert {frame.short_file for frame in result.profile.frames} >= {"train.py"}
    assert "aten::_foreach_norm" in {each.name for each in result.profile.outside_operators["optimizer"]}


GAN = """
generator, critic = nn.Linear(8, 8), Net()
for_generator, for_critic = (torch.optim.SGD(each.parameters(), lr=1e-4) for each in (generator, critic))
while True:
    for _ in range(CRITIC_STEPS):
        critic(generator(x).detach()).sum().backward()
        for_critic.step()
    critic(generator(x)).sum().backward()
    for_generator.step()
"""


@pytest.mark.parametrize("critic_steps", [1, 5])
def test_several_models_and_optimizers_each_get_a_tree_and_share_a_step(run, critic_steps):
    result = run(f"{HEAD}CRITIC_STEPS = {critic_steps}{GAN}")
    layers = layers_of(result)
    assert (layers["generator"].calls, layers["critic.last"].calls) == (critic_steps + 1, critic_steps + 1)
    assert "1 other optimizer" in result.script.ends_at


TEACHER = """
teacher, student = Net().eval(), Net()
optimizer = torch.optim.SGD(student.parameters(), lr=1e-4)
while True:
    with torch.no_grad():
        target = teacher.forward(x)
    nn.MSELoss()(student.forward(x), target).backward()
    optimizer.step()
"""


def test_a_teacher_and_a_student_whose_forward_is_called_directly(run):
    layers = layers_of(run(HEAD + TEACHER))
    assert [(layers[name].calls, layers[name].backward_flops) for name in ("teacher", "student")] == [
        (1, 0),
        (1, BACKWARD_FLOPS),
    ]


OTHER_STEPS = {
    "a closure": "optimizer = torch.optim.SGD(model.parameters())\n"
    "while True: optimizer.step(lambda: criterion(model(x), y).backward())",
    "no optimizer": "while True: criterion(model(x), y).backward()",
    "steps in backward": "for p in model.parameters():\n"
    "    p.register_post_accumulate_grad_hook(lambda p, o=torch.optim.SGD([p]): o.step())\n"
    "while True: criterion(model(x), y).backward()",
    "an optimizer in another": "class Outer(torch.optim.SGD):\n"
    "    def step(self): inner.step(); super().step()\n"
    "inner, outer = torch.optim.SGD(model.parameters()), Outer(model.parameters())\n"
    "while True: criterion(model(x), y).backward(); outer.step()",
    "checkpointing": "optimizer = torch.optim.SGD(model.parameters())\n"
    "while True: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum().backward(); optimizer.step()",
}


@pytest.mark.parametrize("name", OTHER_STEPS)
def test_other_ways_to_train(run, name):
    result = run(f"{HEAD}model = Net()\n{OTHER_STEPS[name]}")
    root = result.profile.layers[0]
    assert (*labels_of(result), root.calls, root.forward_flops) == ("train", 4, "fp32", 1, FORWARD_FLOPS)
    assert result.profile.loss_ms > 0


INFERENCE = {
    "no_grad": "with torch.no_grad():\n    while True: criterion(model(x), y)",
    "inference_mode in each step": "while True:\n    with torch.inference_mode(): model(x)\n    x = x + 0",
    "forward": "while True:\n    with torch.inference_mode(): model.forward(x)",
    "a model in the dataset": "class Embedded(Samples):\n"
    "    def __getitem__(self, index, inner=nn.Linear(8, 8)): return inner(torch.ones(8)).detach()\n"
    "for x in DataLoader(Embedded(), 4): model(x)",
    "an unused optimizer": "optimizer = torch.optim.SGD(model.parameters())\nwhile True: model(x)",
}


@pytest.mark.parametrize("name", INFERENCE)
def test_an_inference_step_ends_at_the_models_call(run, name):
    result = run(f"{HEAD}model = Net().eval()\n{INFERENCE[name]}", **({"test": "eval"} if "optimizer" in name else {}))
    root = result.profile.layers[0]
    assert (*labels_of(result), root.type, root.calls, root.forward_flops) == (
        "eval",
        4,
        "fp32",
        "Net",
        1,
        FORWARD_FLOPS,
    )


def test_autocast_around_the_whole_loop_lasts_from_step_to_step(run):
    loop = "with torch.autocast('cpu', torch.bfloat16):\n    while True: assert model(x).dtype == torch.bfloat16"
    assert labels_of(run(f"{HEAD}model = Net()\n{loop}")) == ("eval", 4, "amp_bf16")


STEP = """
def step():
    criterion(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
"""
COMPILED = {
    "the model": training("model = torch.compile(model, backend='aot_eager')"),
    "in place": training("model.compile(backend='aot_eager')"),
    "the step": f"{HEAD}model = Net()\noptimizer = torch.optim.Adam(model.parameters())\n{STEP}"
    "step = torch.compile(step, backend='aot_eager')\nwhile True: step()",
    "a model for inference": f"{HEAD}model = torch.compile(Net(), backend='aot_eager')\nwhile True: model(x)",
    "a function for inference": f"{HEAD}model = Net()\n@torch.compile(backend='aot_eager')\n"
    "def predict(x): return model(x).softmax(1)\nwhile True: predict(x)",
}


@pytest.mark.parametrize("name", COMPILED)
def test_compiled_code_is_measured_and_never_compiled_again(run, name):
    text = COMPILED[name].replace("        time.sleep(self.ms / 1000)\n        return x", "        return x")
    result = run(text, warmup=2)
    assert result.spec.test == ("eval" if "inference" in name else "train") and result.compilation.graphs
    assert "recompiled" not in result.warning_codes and result.profile.step_ms < 50


SLOW = {
    "checkpoint": "if number % 8 == 7: torch.save(Slowly(), 'model.pt')",
    "evaluation": "if number % 8 == 7: evaluate()",
    "logging": "if number % 8 == 7: logging.warning('%s', Slowly())",
    "garbage collection": "if number % 8 == 7: gc.collect()",
    "other": "if number == 20: time.sleep(0.2)",
    "compiling": "sine(x.double() if number == 20 else x)",
}
SLOW_PARTS = """import gc, logging
sine = torch.compile(lambda x: x.sin() + 1, backend="aot_eager")
class Slowly:
    def __reduce__(self): time.sleep(0.06); return int, ()
    def __str__(self): time.sleep(0.06); return ""
@torch.no_grad()
def evaluate():
    for _ in range(6): model(x)"""


@pytest.mark.reads_the_clock
@pytest.mark.parametrize("work", SLOW)
def test_slow_steps_are_in_the_mean_and_their_work_is_named(run, work):
    result = run(
        training(
            SLOW_PARTS + "\ngarbage = [[] for _ in range(1_000_000)]" * ("gc." in SLOW[work]), ms=10, after=SLOW[work]
        ),
        steps=24,
    )
    cause = result.script.slow_steps[0]
    assert slept(result.timing.median_ms, 10) and result.timing.mean_ms > 1.1 * result.timing.median_ms
    assert (cause.work, cause.text) == (work, "" if work == "garbage collection" else SLOW[work])
    assert cause.share == (1 / 24 if "== 20" in SLOW[work] else 1 / 8)
    assert work not in ("checkpoint", "evaluation", "logging") or slept(cause.ms, 57)
    name = work.replace("other", "other work")
    assert f"Slow steps:   {name} adds" in run_text(result) and "uneven_steps" in result.warning_codes
    assert result.timing.samples_per_s == pytest.approx(4000 / result.timing.mean_ms)
    assert result.profile.clean_step_ms == advise(result.profile, result).step_ms == result.timing.mean_ms
    unexplained = replace(result, script=replace(result.script, slow_steps=[replace(cause, ms=0.1)]))
    kinds = [[each.kind for each in advise(result.profile, one).findings] for one in (result, unexplained)]
    assert ("slow_steps" in kinds[0], "slow_steps" in kinds[1]) == (True, False)
    # The profile's layers are those of the usual step.
    assert (result.profile.layers[0].calls, result.profile.layers[0].forward_flops) == (1, FORWARD_FLOPS)


@pytest.mark.parametrize(("steps", "profile"), [(30, "layers"), (8, "none")])
def test_a_short_script_is_measured_with_the_steps_that_it_has(run, steps, profile):
    result = run(training(steps=steps), steps=None, warmup=None, processes=2, profile=profile)
    assert f"ended after {steps} step(s)" in " ".join(result.warnings) and result.spec.steps is None


def loop(model, inputs, before="", step="model(x).sum().backward(); optimizer.step()"):
    return f"""{HEAD}{before}
model = {model}
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for x in {inputs}:
    {step}
"""


TOKENS = "iter(lambda: torch.ones({}, dtype=torch.long), None)"
ONLY_OUTPUT = "class Last(nn.LSTM):\n    def forward(self, x): return super().forward(x)[0]\n"
LBFGS = "lbfgs.step(lambda: (loss := model(x).square().sum(), loss.backward())[0])"
# Each script, with its batch size and its mean number of samples in 20 steps.
SAMPLES = {
    "a sampler whose batches vary": (
        loop("Net()", "DataLoader(torch.ones(28, 8), batch_sampler=[range(size) for size in [4, 28] * 999])"),
        (16, 16),
    ),
    "the end of each epoch": (
        loop("Net()", "(x for _ in range(999) for x in DataLoader(torch.ones(33, 8), 8))"),
        (8, 6.6),
    ),
    "a batch that grows": (loop("Net()", "(torch.ones(8 if n < 4 else 256, 8) for n in range(999))"), (256, 256)),
    "a closure that repeats its batch": (
        loop("Net()", "iter(lambda: torch.randn(16, 8), None)", step=LBFGS).replace(
            "optimizer = torch.optim.SGD(model.parameters(), lr=0)",
            "lbfgs = torch.optim.LBFGS(model.parameters(), 1e-9, 4, 99, tolerance_grad=-1, tolerance_change=-1)",
        ),
        (16, 16),
    ),
    "one batch twice": (
        loop(
            "Net()",
            "iter(lambda: x, None)",
            step="model(x).sum().backward(); model(x).sum().backward(); optimizer.step()",
        ),
        (None, None),
    ),
    "sequence first": (
        loop("nn.Sequential(nn.Embedding(9, 8), Last(8, 8))", TOKENS.format("35, 4"), ONLY_OUTPUT),
        (4, 4),
    ),
    "no sign of the batch": (loop("nn.Sequential(nn.Embedding(9, 8), Net())", TOKENS.format("35, 4")), (None, None)),
    "a table of positions": (loop("nn.Sequential(nn.Embedding(35, 8), Net())", TOKENS.format("4, 35")), (4, 4)),
    "two crops of each sample": (
        loop("Net()", "(torch.cat([x, x]) for x, _ in DataLoader(Samples(), 4))"),
        (None, None),
    ),
    "validation without no_grad": (
        loop(
            "Net()",
            "range(999)",
            step="model.eval()(torch.ones(9, 8)); model.train()(torch.ones(3, 8)).sum().backward(); optimizer.step()",
        ),
        (3, 3),
    ),
    "a batch in pieces": (
        loop(
            "Net()",
            "DataLoader(Samples(), 6)",
            step="[model(part).sum().backward() for part in x[0].chunk(3)]; optimizer.step()",
        ),
        (6, 6),
    ),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_are_counted_in_the_measured_steps_or_are_null(run, name):
    text, (batch_size, samples) = SAMPLES[name]
    result = run(text, steps=20, profile="none")
    assert (result.spec.batch_size, result.timing.samples_per_step) == (batch_size, pytest.approx(samples))
    assert result.timing.samples_per_s == (samples and pytest.approx(1000 * samples / result.timing.mean_ms))


@pytest.mark.parametrize(
    ("calls", "forward_passes"),
    [
        ("model(x) + model(x.flip(1))", 2),
        ("[each(x) + each(-x) for each in (model, other)]", 4),
        ("[model(part) for part in x.chunk(2)]", 1),
        ("model(x + torch.autograd.grad(model(x.requires_grad_()).sum(), x)[0])", 2),
    ],
)
def test_the_calls_for_one_batch_are_one_step(run, calls, forward_passes):
    result = run(f"{HEAD}model, other = Net().eval(), Net().eval()\nfor x, _ in DataLoader(Samples(), 4): {calls}")
    assert (result.spec.test, result.timing.samples_per_step) == ("eval", 4)
    assert result.profile.layers[0].forward_flops == forward_passes * FORWARD_FLOPS


def test_very_many_calls_for_one_batch_are_no_samples(run):
    text = f"{HEAD}model = Net()\nfor x, _ in DataLoader(Samples(), 4): [model(x + 1) for _ in range(100)]"
    assert run(text, profile="none").timing.samples_per_s is None


def test_many_calls_before_the_first_backward_pass_are_training(run):
    result = run(f"{HEAD}model = Net()\nwhile True: sum(model(x).sum() for _ in range(3)).backward()", steps=12)
    assert (result.spec.test, result.profile.layers[0].forward_flops) == ("train", 3 * FORWARD_FLOPS)


def test_an_error_in_torch_s_c_code_reads_no_frame_from_before_the_script(run):
    check = "import ctypes; assert ctypes.CDLL(None).backtrace((ctypes.c_void_p * 100)(), 100) == 100; x == None"
    assert run(training(each=check)).profile


PHASES = """
def fit(model, parameters, steps, size):
    optimizer = torch.optim.SGD(parameters, lr=0)
    for _ in range(steps): model(torch.ones(size, 8)).sum().backward(); optimizer.step()
fit(model := Net(), model.last.parameters(), 30, 32)
"""


def test_a_second_phase_is_measured_or_named(run):
    result = run(f"{HEAD}{PHASES}fit(model, model.parameters(), 10**9, 8)", warmup=40, profile="none")
    assert result.timing.samples_per_step == 8 and "new optimizer after 30 step(s)" in str(result.warnings)
    result = run(f"{HEAD}{PHASES}fit(other := Net(), other.parameters(), 10**9, 8)", steps=None, profile="none")
    assert result.timing.samples_per_step == 32 and "train another model after 30 step(s)" in str(result.warnings)


def test_the_flops_of_one_step_are_not_taken_for_those_of_steps_that_differ(run):
    result = run(SAMPLES["a sampler whose batches vary"][0], steps=20)
    assert result.profile.layers[0].forward_flops is None and result.profile.layers[0].forward_ms > 0


def test_slow_steps_have_a_row_so_that_the_profile_has_the_run_s_step(run):
    result = run(SIMULATED_TIME + training(ms=19, after="time.sleep(0.1 * (number % 15 == 0))"), steps=30)
    profile, step_ms = result.profile, 19 + 100 / 15
    assert (result.timing.step_ms, profile.step_ms) == pytest.approx((step_ms, step_ms), rel=0.001)
    assert (profile.layers[0].total_ms, profile.slow_steps_ms) == pytest.approx((19, 100 / 15), rel=0.001)
    assert "(slow steps)" in run_text(result) and "slowdown" not in run_text(result)


HELPERS = {
    "called five times before the model": "model = Net()\nwhile True: [helper(x) for _ in range(5)]; model(x)",
    "called five times after it": "model = Net()\nwhile True: model(x); [helper(x) for _ in range(5)]",
    "called only at the start": "model = Net()\n[helper(x) for _ in range(4)]\nwhile True: model(x)",
    "called before the model is made": "[helper(x) for _ in range(9)]\nmodel = Net()\nwhile True: model(x)",
}


@pytest.mark.parametrize("name", HELPERS)
def test_a_helper_is_not_taken_for_the_model(run, name):
    result = run(f"{HEAD}helper = nn.Linear(8, 1)\ntorch.set_grad_enabled(False)\n{HELPERS[name]}", steps=20)
    helper_flops = 5 * 2 * 4 * 8 if "five" in name else 0
    assert (result.script.ends_at, result.profile.layers[0].forward_flops) == (
        "each call of Net",
        FORWARD_FLOPS + helper_flops,
    )


UNUSUAL_TRAINING = {
    "torch.func": "weights = dict(model.named_parameters())\n"
    "loss = lambda weights, x: torch.func.functional_call(model, weights, x).sum()\n"
    "while True: torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)",
    "autograd.grad": "while True: torch.autograd.grad(model(x).sum(), list(model.parameters()))",
    "a compiled optimizer": "optimizer = torch.optim.Adam(model.parameters())\n"
    "update = torch.compile(lambda: optimizer.step(), backend='eager')\n"
    "while True: model(torch.randn(4, 8)).sum().backward(); update()",
    "its own profiler": "optimizer = torch.optim.SGD(model.parameters())\n"
    "with torch.profiler.profile(schedule=torch.profiler.schedule(wait=2, warmup=1, active=3)) as profiler:\n"
    "    while True: model(x).sum().backward(); optimizer.step(); profiler.step()",
}


@pytest.mark.parametrize("name", UNUSUAL_TRAINING)
def test_unusual_training_has_all_its_flops(run, name):
    result = run(f"{HEAD}model = Net()\n{UNUSUAL_TRAINING[name]}")
    root = result.profile.layers[0]
    assert (result.spec.test, root.forward_flops, root.backward_flops) == ("train", FORWARD_FLOPS, BACKWARD_FLOPS)
    assert ("uses torch.profiler itself" in " ".join(result.warnings)) == (root.peak_bytes is None) == ("own" in name)


def test_a_script_imports_its_own_module_that_has_the_name_of_one_of_python_s(run, tmp_path):
    (tmp_path / "secrets.py").write_text("MS = 0")
    assert run(training("from secrets import MS"), profile="none").timing


FAILURES = {
    "does its work in another thread": f"{HEAD}import threading\nmodel = Net()\n"
    "optimizer = torch.optim.SGD(model.parameters())\n"
    "def train():\n    while True: model(x).sum().backward(); optimizer.step()\n"
    "thread = threading.Thread(target=train); thread.start(); thread.join()",
    "ended after 5 step(s), and this run needs about": training(steps=5),
    "ended without a step. No optimizer stepped": "print('hello')",
    "It called a model only 1 time(s)": f"{HEAD}Net()(x)",
    "add -t eval": f"{HEAD}model = Net()\nsgd = torch.optim.SGD(model.parameters())\nfor _ in range(9): model(x)",
    "Add -t train": training("[model(x) for _ in range(4)]"),
    "failed after 3 step(s), at train.py:": training(each="1 / (3 - number)"),
    "before its first step was done: SyntaxError": "def (",
    "exited with status 2 before its first step was done: train.py: error: the following arguments are required: lr": (
        "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('lr')\nparser.parse_args()"
    ),
    "exited with status 1 before its first step was done: no data": "raise SystemExit('no data')",
    "EOFError": "input()",
}


@pytest.mark.parametrize("message", FAILURES)
def test_a_script_that_gives_no_answer_says_why(run, message):
    result = run(FAILURES[message], "failed")
    assert message in result.error and result.timing is None


def test_a_script_that_runs_out_of_memory_or_hangs(run):
    run(training(each="torch.empty(2**50)"), "oom")
    run("import time\ntime.sleep(99)", "timeout", timeout_s=1)


def test_it_runs_as_python_would_run_it(run, tmp_path):
    (tmp_path / "helper.py").write_text("SIZE = 3")
    checks = (
        "import helper, pickle, signal; signal.signal(signal.SIGINT, print); pickle.dumps(Net());"
        "assert (__name__, sys.argv[1:], os.getcwd()) == ('__main__', ['--lr', 'a b'], os.path.dirname(__file__));"
        "assert 'HF_HUB_OFFLINE' not in os.environ and not torch.backends.cudnn.benchmark;"
        "os.environ['OMP_NUM_THREADS'] = '7'"
    )
    result = run(training(checks), script_args=["--lr", "a b"], profile="none")
    assert any("sets OMP_NUM_THREADS" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    "text",
    [
        f"{HEAD}model = Net()\nwhile True: model(torch.ones(7, 4, 8))",
        f"{HEAD}model = Net()\nwhile True: model(x[0])",
    ],
)
def test_a_batch_size_that_is_not_clear_is_null_unless_it_is_stated(run, text):
    result = run(text, profile="none")
    assert (result.spec.batch_size, result.timing.samples_per_s) == (None, None) and "steps/s" in run_text(result)
    assert run(text, profile="none", batch_size=4).timing.samples_per_s > 0
