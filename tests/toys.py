"""Models for `FILE.py:FUNCTION`, well-behaved and otherwise. Tests copy this file to their own folder."""

import ctypes
import fcntl
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn

HERE = Path(__file__).parent


def simulate_time():
    """From now on in this worker, only time.sleep takes time. So each step and each layer has an exact time."""
    import os
    import sys
    import time

    now_ns = [0]

    def perf_counter_ns():
        now_ns[0] += 1
        return now_ns[0]

    def sleep(seconds):
        if seconds < 0:
            raise ValueError("sleep length must be non-negative")
        now_ns[0] += round(seconds * 1e9) + os.getpid() % 97  # No two processes are quite the same.

    clocks = {"perf_counter_ns": perf_counter_ns, "perf_counter": lambda: perf_counter_ns() / 1e9}
    # The machine's limits cannot be measured on this clock.
    import benchsuite.profiler.passes.roofline  # noqa: F401
    from benchsuite.results.profile import Limits

    clocks["limits_of"] = lambda *_, **__: Limits(dtype="float32", flops_per_s=1e11, bytes_per_s=1e10, operator_ms=1e-3)
    for name, module in list(sys.modules.items()):
        if name == "time" or name.startswith("benchsuite."):
            vars(module).update({key: clocks[key] for key in clocks.keys() & vars(module).keys()})
    time.sleep = sleep


class Doing(nn.Linear):
    def __init__(self, action):
        super().__init__(4, 4)
        self.action = action

    def forward(self, x):
        self.action()
        return super().forward(x)


def toy(action):
    return lambda batch_size: (Doing(action), torch.ones(batch_size, 4))


@toy
def fine():
    pass


@toy
def raises():
    raise ValueError("no such shape\nand a second line")


@toy
def exits():
    sys.exit(0)


@toy
def vanishes():
    os._exit(0)


@toy
def segfaults():
    ctypes.string_at(0)


@toy
def exhausts_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30, 4 * 2**30))
    hoard = []
    while True:
        hoard.append(torch.empty(2**27))


@toy
def holds_a_gigabyte():
    torch.ones(10**9 // 4)


@toy
def hangs():
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    time.sleep(600)


@toy
def waits():
    """Says that it has started, in a file, and goes on once there is a file called `go`."""
    if not (HERE / "go").exists():
        (HERE / "waiting").write_text(str(os.getpid()))
    while not (HERE / "go").exists():
        time.sleep(0.05)


@toy
def logs_its_steps():
    started = time.time()
    time.sleep(0.3)
    with (HERE / "steps").open("a") as log:
        print(started, time.time(), file=log)


@toy
def fails_under_the_profiler():
    assert not torch.autograd._profiler_enabled(), "allergic"


class Nap(torch.autograd.Function):
    @staticmethod
    def forward(context, x, forward_s, backward_s):
        context.backward_s = backward_s
        time.sleep(forward_s)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(context.backward_s)
        return gradient, None, None


class Sleeper(nn.Module):
    def __init__(self, *seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, x):
        return Nap.apply(x, *self.seconds)


def sleeps(batch_size):
    simulate_time()
    return nn.Sequential(nn.Linear(4, 4), Sleeper(0.03, 0), Sleeper(0, 0.05)), {"input": torch.ones(batch_size, 4)}


def returns_no_inputs(batch_size):
    return nn.Linear(4, 4)


def plain(batch_size):
    return nn.Sequential(nn.Linear(4, 4)), (torch.ones(batch_size, 4),)


def ignores_what_it_is_told(batch_size):
    return nn.Linear(4, 4).bfloat16(), torch.ones(32, 4).bfloat16()


def is_unfinished(batch_size):
    raise NotImplementedError


@toy
def leaves_a_daemon():
    daemon = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    (HERE / "daemon").write_text(str(daemon.pid))
    ctypes.string_at(0)


@toy
def stalls_under_the_profiler():
    time.sleep(600 * torch.autograd._profiler_enabled())


def naps(batch_size):
    """Five layers of 4 ms. NAP_MS in the environment, or in a file of that name, is added to the fourth."""
    simulate_time()
    file = HERE / "NAP_MS"
    extra_s = float(file.read_text() if file.exists() else os.environ.get("NAP_MS", "0")) / 1000
    layers = (Sleeper(0.004 + extra_s * (number == 3), 0) for number in range(5))
    return nn.Sequential(*layers), torch.ones(batch_size, 4)


def fits_only_once(batch_size):
    """Runs out of memory while another process has built it."""
    lock = Path(__file__).open()  # noqa: SIM115
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise MemoryError from None
    module, inputs = naps(batch_size)
    module.lock = lock
    return module, inputs


@toy
def tells_who_runs():
    """Notes its side, its process, and the state of the process that stepped before it."""
    log = HERE / "turns"
    before = log.read_text().split()[-2] if log.exists() else "0"
    stat = Path(f"/proc/{before}/stat")
    time.sleep(0.02)
    state = stat.read_text().split()[2] if stat.exists() else "-"
    with log.open("a") as output:
        print(os.environ["SIDE"], os.getpid(), state, file=output)


@toy
def lacks_benchsuite():
    from importlib.machinery import PathFinder

    assert not PathFinder.find_spec("msgspec")
    assert not PathFinder.find_spec("benchsuite")


class Wrong(nn.Linear):
    """Errs where `wrong` says so: by a fifth in its output, or with `backward` in its weight's gradient alone."""

    def __init__(self, wrong, backward=False):
        super().__init__(32, 32)
        self.wrong, self.backward = wrong, backward

    def forward(self, x):
        weight = self.weight
        if self.wrong(x):
            weight = 2 * weight - weight.detach() if self.backward else 1.2 * weight
        return nn.functional.linear(x, weight, self.bias)


def around(layer, batch_size):
    layers = nn.Linear(16, 32), nn.ReLU(), nn.Dropout(), layer, nn.GELU(), nn.Linear(32, 8, bias=False)
    return nn.Sequential(*layers), torch.randn(batch_size, 16)


def right(batch_size):
    return around(Wrong(lambda _: False), batch_size)


def wrong_in_bf16(batch_size):
    return around(Wrong(lambda x: x.dtype == torch.bfloat16), batch_size)


def wrong_when_compiled(batch_size):
    return around(Wrong(lambda _: torch.compiler.is_compiling()), batch_size)


class Broken(nn.Module):
    def forward(self, x):
        x = x.sin() + 1
        torch._dynamo.graph_break()
        return x.cos() * 2


def breaks_its_graph(batch_size):
    return Broken(), torch.ones(batch_size, 2**18)


class Hungry(nn.Module):
    def forward(self, x):
        return torch.empty(len(x), 100 * 2**20, dtype=torch.uint8)[:, 0] + x


def needs_100_mib_a_sample(batch_size):
    return Hungry(), torch.ones(batch_size)


HOARD = []


@toy
def leaks():
    HOARD.append(torch.ones(2**18))
    time.sleep(0.005)


class Steep(nn.Linear):
    """Its gradient overflows fp16 until the loss scale has fallen from 2**16 to 2**11."""

    def forward(self, x):
        return 24 * super().forward(x).float().sum()


def steep(batch_size):
    return Steep(1, 1), torch.ones(batch_size, 1)


def transforms(batch_size):
    """A CPU has no half-precision FFT."""
    module = nn.Linear(4, 4)
    module.register_forward_hook(lambda _module, _inputs, output: torch.fft.rfft(output).abs())
    return module, torch.ones(batch_size, 4)
