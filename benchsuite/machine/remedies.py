"""Suggests fixes for errors that come from a machine's setup. It needs only the standard library."""

import re
import sys
from collections.abc import Iterator

from benchsuite.errors import one_line

INSTALL_COMPILER = (
    "Install gcc and Python's headers (on Debian, the packages gcc and python3-dev), or set CC to a C compiler."
    " A model that is not compiled also runs with --env TORCH_DISABLE_NATIVE_JIT=1."
)
NEEDS_COMPILER = "On a GPU, torch builds some kernels with Triton, even in eager mode, and Triton needs a C compiler."
_NO_COMPILER = re.compile(r"Failed to find C compiler|Python\.h: No such file|cuda_utils.*returned non-zero exit")
# Matches a library's own version check, or the loader's error for a CUDA runtime that torch does not ship.
_OTHER_CUDA = re.compile(r"compiled with different CUDA|libcudart\.so\.\d+: cannot open")
_OTHER_TORCH = re.compile(r"/(torchaudio|torchvision)/\S+: undefined symbol|operator (torchvision)::\w+ does not exist")
_NO_RANK = re.compile(r"environment variable RANK expected|^'(LOCAL_RANK|RANK|WORLD_SIZE)'")
_LIBRARY = re.compile(r"torch(audio|vision)", re.IGNORECASE)


def is_device_taken(message: str) -> bool:
    """Whether it is the error of a GPU in exclusive-process mode that another process has."""
    return "busy or unavailable" in message


def remedy_for(message: str, torch_cuda: str | None) -> str | None:
    """`torch_cuda` is the version of CUDA that torch is built for."""
    if _NO_COMPILER.search(message):
        return f"{NEEDS_COMPILER} {INSTALL_COMPILER}"
    if is_device_taken(message):
        return "The GPU may be in exclusive-process mode, and another process has it. `nvidia-smi` shows both."
    if message == "No module named 'torch'":
        return f"Install torch for {sys.executable}, or choose another --python."
    if _NO_RANK.search(message):
        return "This code expects torchrun. Add --ranks N."
    if _OTHER_CUDA.search(message) and (library := _LIBRARY.search(message)):
        name = library[0].lower()
        build, index = (f"CUDA {torch_cuda}", f"cu{torch_cuda.replace('.', '')}") if torch_cuda else ("the CPU", "cpu")
        command = f"pip install --force-reinstall --no-deps {name} --index-url https://download.pytorch.org/whl/{index}"
        return f"torch is built for {build}, and {name} is not. Install the matching build: `{command}`."
    if found := _OTHER_TORCH.search(message):
        name = found[1] or found[2]
        example = " For torch 2.11, that is torchaudio==2.11.0." if name == "torchaudio" else ""
        return f"This {name} is built for another version of torch. Install the version that matches.{example}"
    return None


def _messages(error: BaseException | None) -> Iterator[str]:
    while error is not None:
        yield str(error)
        error = error.__cause__


def explained(error: BaseException) -> str:
    """The error in one line, and its remedy if one is known."""
    torch = sys.modules.get("torch")
    remedy = remedy_for(" ".join(_messages(error)), torch.version.cuda if torch else None)
    return f"{one_line(error).rstrip('.')}. {remedy}" if remedy else one_line(error)
