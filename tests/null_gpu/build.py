"""Builds the null GPU for this interpreter's torch, and runs a command on it.

python tests/null_gpu/build.py python run.py resnet50 -d cuda
"""

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILDS = HERE.parents[1] / ".null_gpu_cache"
PACKAGES = Path(find_spec("torch").origin).parents[1]
HEADERS = [PACKAGES / name / "include" for name in ("nvidia/cu13", "nvidia/cudnn", "triton/backends/nvidia")]
TORCH = [PACKAGES / "torch/lib" / f"lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_cpu", "torch_python")]

REPLACED = re.compile(r"__cuda|nccl|cu(da|blas|dnn|fft|sparse|pti)")
# These need no device, so the real libraries answer them.
LEFT_REAL = re.compile(
    r"Get(Cudart)?Version$|GetProperty|Error(String|Name)"
    r"|cudnn(Create|Destroy|Set|Get)(Tensor|Filter)"
)
# Each of these takes its library's handle first.
COMPUTING = re.compile(
    r"cublas(Gemm|.(gemm|gemv|dot))|cusparseSp(MM|MV)$"
    r"|cudnn(BackendExecute|BatchNormalization|RNN(Forward|Backward)|CTCLoss|SpatialTf)"
)
# Triton links to these, and torch looks them up. They have nothing to do.
DRIVER = """
    cuGetErrorString cuCtxSetCurrent cuCtxGetLimit cuCtxSetLimit cuFuncSetAttribute cuFuncSetCacheConfig
    cuModuleUnload cuOccupancyMaxActiveClusters cuTensorMapEncodeTiled cuTensorMapEncodeIm2col
"""


def why_not():
    if missing := [tool for tool in ("g++", "nm") if not shutil.which(tool)]:
        return f"the null GPU needs {' and '.join(missing)}"
    return None if all(map(Path.exists, HEADERS + TORCH)) else "the null GPU needs a torch that is built for CUDA 13"


def names_by_number(function, header, prefix):
    """C++ for a function that gives the name of each constant in one of CUPTI's headers, without `prefix`."""
    text = next(folder / header for folder in HEADERS if (folder / header).exists()).read_text()
    names = {number: name for name, number in re.findall(rf"^\s+{prefix}(\w+)\s*=\s*(\d+),", text, re.MULTILINE)}
    cases = "".join(f'case {number}: return "{name}"; ' for number, name in names.items())
    return f"const char* {function}(unsigned number) {{ switch (number) {{ {cases}}} return nullptr; }}"


def stubs():
    """C++ for each function that torch calls. They are weak, so a function in the sources replaces its stub."""
    undefined = subprocess.run(["nm", "-D", "-u", *TORCH], capture_output=True, text=True, check=True).stdout
    names = {name for name in re.findall(r" U (\w+)", undefined) if REPLACED.match(name) and not LEFT_REAL.search(name)}
    lines = ["int null_gpu_compute(const char*, void*);"]
    lines += [
        names_by_number("null_gpu_runtime_call", "cupti_runtime_cbid.h", "CUPTI_RUNTIME_TRACE_CBID_"),
        names_by_number("null_gpu_driver_call", "cupti_driver_cbid.h", "CUPTI_DRIVER_TRACE_CBID_"),
        names_by_number("null_gpu_result", "cupti_result.h", ""),
    ]
    for name in sorted(names.union(DRIVER.split())):
        value = "null_gpu_compute(__func__, handle)" if COMPUTING.match(name) else "0"
        lines.append(f"__attribute__((weak)) int {name}([[maybe_unused]] void* handle) {{ return {value}; }}")
    return "\n".join(['extern "C" {', *lines, "}"])


def built():
    """The folder that holds the library, under the names of the driver and of NVML, and nvidia-smi."""
    inputs = [path.read_bytes() for path in sorted(HERE.iterdir()) if path.is_file() and path.suffix != ".md"]
    inputs += [f"{path} {path.stat().st_mtime}".encode() for path in TORCH]
    folder = BUILDS / hashlib.sha256(b"".join(inputs)).hexdigest()[:16]
    if not folder.exists():
        BUILDS.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILDS) as scratch:
            draft = Path(scratch, "build")
            draft.mkdir()
            (draft / "stubs.cpp").write_text(stubs())
            flags = ["-std=c++17", "-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
            flags += [f"-isystem{path}" for path in HEADERS]
            sources = [*HERE.glob("*.cpp"), draft / "stubs.cpp"]
            subprocess.run(["g++", *flags, *sources, "-o", draft / "libcuda.so.1"], check=True)
            (draft / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
            shutil.copy(HERE / "nvidia-smi", draft)
            (draft / "locks").touch()
            draft.chmod(0o755)
            draft.rename(folder)
    return folder


def environment():
    folder = built()
    return {
        "NULLGPU": "1",
        "NULLGPU_MACHINE": os.environ.get("NULLGPU_MACHINE", str(os.getpid())),
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
        # What is compiled or tuned here must never reach a run on a real GPU.
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "USE_PYTORCH_KERNEL_CACHE": "0",
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--if-possible", action="store_true", help="if it cannot be built, run the command without it")
    parser.add_argument("command", nargs=argparse.PARSER)
    given = parser.parse_args()
    if obstacle := why_not():
        print(obstacle, file=sys.stderr)
        if not given.if_possible:
            sys.exit(1)
    os.execvpe(given.command[0], given.command, os.environ | ({} if obstacle else environment()))


if __name__ == "__main__":
    main()
