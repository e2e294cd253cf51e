import hashlib
import json
import os
import platform
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import asdict, replace

import pytest
import torch
from layers import eval_step
from torch import nn

import benchsuite
from benchsuite.profiler.passes import limits

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(limits, "_disturbed", {})
    monkeypatch.setattr(limits, "COPY_BYTES", 2**25)
    return tmp_path / "benchsuite"


def as_if_quiet(monkeypatch):
    """Other tests may be running, so a quiet machine cannot be arranged."""
    monkeypatch.setattr(limits, "MIN_CPU_SHARE", 0)


def measured():
    return limits.limits_of(CPU, torch.float32)


@contextmanager
def load():
    """Two busy programs share one core with this thread."""
    allowed, threads = os.sched_getaffinity(0), torch.get_num_threads()
    os.sched_setaffinity(0, {min(allowed)})
    torch.set_num_threads(1)
    command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    spinners = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    try:
        for spinner in spinners:
            spinner.stdout.readline()
        yield spinners
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.communicate()
        os.sched_setaffinity(0, allowed)
        torch.set_num_threads(threads)


def test_a_measurement_under_load_is_marked_and_not_kept(cache, monkeypatch):
    model = nn.Linear(64, 64)
    with load():
        profile = benchsuite.profile(model, eval_step(model, torch.ones(64, 64)), 1)
        assert profile.to_dict()["limits"]["disturbed"] and "while the machine was busy" in str(profile)
        assert asdict(measured()) == profile.to_dict()["limits"]
        assert not list(cache.glob("*"))
        as_if_quiet(monkeypatch)
        assert not measured().disturbed and len(list(cache.glob("*"))) == 1


def test_load_that_the_probes_before_and_after_miss_is_found_too(cache, monkeypatch):
    monkeypatch.setattr(limits, "_cores_are_busy", lambda _: False)
    with load():
        assert measured().disturbed and not list(cache.glob("*"))


@pytest.mark.parametrize("fault", ["old", "from the future", "cut", "zero", "text"])
def test_limits_are_kept_until_they_expire_or_are_damaged(cache, monkeypatch, fault):
    as_if_quiet(monkeypatch)
    first = measured()
    assert measured() == first
    (path,) = cache.rglob("*.json")
    if fault in ("old", "from the future"):
        os.utime(path, (0, time.time() + (-2 if fault == "old" else 2) * limits.KEPT_S))
    else:
        stored = json.dumps(asdict(replace(first, flops_per_s=0 if fault == "zero" else "fast")))
        path.write_text("{" if fault == "cut" else stored)
    second = measured()
    assert second.flops_per_s > 0 and second.bytes_per_s != first.bytes_per_s
    assert measured() == second


def test_what_the_first_release_cached_is_not_trusted(cache):
    key = [platform.node(), torch.__version__, CPU, torch.float32, torch.get_num_threads()]
    cache.mkdir()
    path = cache / f"limits-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"
    path.write_text(json.dumps({"dtype": "float32", "flops_per_s": 17.0, "bytes_per_s": 1.0, "operator_ms": 1.0}))
    assert measured().flops_per_s != 17.0
