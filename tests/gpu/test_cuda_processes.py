"""What a GPU's driver does to forks, and what processes on one GPU do to each other."""

import json
import os
import subprocess
import sys

import pytest
from commands import QUICK, python_path
from parallel import write_files

pytestmark = pytest.mark.gpu
ON_GPU = ("-d", "cuda", *QUICK)
MIG = {"CUDA_VISIBLE_DEVICES": "MIG-00000000-0000-0000-0000-000000000001"}
STARTS = {
    "through torch": "import torch; torch.cuda.get_device_capability()",
    "unseen by torch": "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)",
}


def python(code, **env):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_a_library_whose_import_starts_the_driver_spoils_no_run(shell, start):
    (shell.folder / "site" / "diffusers").mkdir(parents=True)
    (shell.folder / "site" / "diffusers" / "__init__.py").write_text(start)
    env = {"PYTHONPATH": python_path(shell.root, shell.folder / "site")}
    shell("run", "stable_diffusion_vae", "dcgan", *ON_GPU, expect=1, **env)
    stand_in, later = shell.results()
    assert "no attribute 'AutoencoderKL'" in stand_in["error"] and later["status"] == "ok"


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_a_driver_that_starts_with_the_interpreter_spoils_no_worker_and_no_rank(shell, start):
    write_files(shell)
    (shell.folder / "site").mkdir()
    (shell.folder / "site" / "sitecustomize.py").write_text(start)
    flags = *ON_GPU, "--env", f"PYTHONPATH={shell.folder / 'site'}"
    shell("run", "dcgan", *flags)
    shell("run", "net.py:make", "--ranks", "1", *flags)


@pytest.mark.null_gpu
def test_where_asking_for_cuda_starts_the_driver(shell):
    write_files(shell)
    shell("run", "stable_diffusion_vae", "hf_MiniLM", *ON_GPU, **MIG)
    shell("run", "net.py:make", "--ranks", "2", *ON_GPU, NULLGPU_COUNT="2", NULLGPU_NO_NVML="1")


@pytest.mark.null_gpu
def test_the_null_gpu_is_spoiled_in_a_fork_and_shares_its_memory():
    fork = "\nimport os, torch\nif not os.fork(): torch.ones(1, device='cuda')\nelse: os.wait()"
    assert "initialization" in python(STARTS["unseen by torch"] + fork).stderr
    take = "import torch; held = torch.empty(600 * 2**20, dtype=torch.uint8, device='cuda')"
    twice = f"{take}; import subprocess, sys; subprocess.run([sys.executable, '-c', {take!r}])"
    assert python(twice, NULLGPU_MACHINE="memory", NULLGPU_MB="1000").stderr.count("CUDA out of memory") == 1


@pytest.mark.null_gpu
@pytest.mark.parametrize("gpu", [{"NULLGPU_EXCLUSIVE": "1"}, {"NULLGPU_MB": "1000"}], ids=["exclusive", "small"])
def test_the_sides_take_turns_on_a_gpu_that_has_no_room_for_both(shell, gpu):
    (shell.folder / "net.py").write_text(
        "import torch\nfrom toys import Doing\n"
        "held = torch.empty(150 * 2**20, device='cuda')\n"
        "make = lambda _: (Doing(lambda: torch.cuda._sleep(10**7)), torch.ones(1, 4))"
    )
    shell("ab", "net.py:make", "-d", "cuda", "--processes", 2, "--steps", 4, "--warmup", 1, "--json", "ab", **gpu)
    [found] = json.loads((shell.folder / "ab").read_text())
    assert found["ratio"] == pytest.approx(1, abs=0.5) and "took turns" in found["notes"][-1]


def test_a_library_that_cannot_allocate_is_out_of_memory(shell):
    (shell.folder / "net.py").write_text(
        "def make(_): raise RuntimeError('CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`')"
    )
    shell("run", "net.py:make", *ON_GPU, expect=1)
    assert shell.statuses() == ["oom"]


@pytest.mark.null_gpu
def test_the_host_s_limit_is_not_taken_for_the_gpu_s(shell):
    (shell.folder / "net.py").write_text(
        "import torch\nmake = lambda n: (torch.nn.Linear(4, 4), torch.ones(n, 4) if n < 6 else torch.empty(2**60))"
    )
    assert "The host ran out of memory" in shell("run", "net.py:make", "--bs", "auto", *ON_GPU).stdout
    assert shell.results()[0]["batch_search"]["limit"] == "host_memory"
