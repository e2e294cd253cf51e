"""The dtypes and torch settings of each `--precision`."""

from typing import get_args

import torch

from benchsuite.results.spec import Precision

CAST_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# TF32 in matmuls, which some containers switch on with a variable; TF32 in cuDNN; and cuDNN's autotuning.
_TORCH_DEFAULTS = torch.backends.cuda.matmul.fp32_precision == "tf32", True, False


def check_supported(precision: Precision, device: torch.device) -> None:
    if precision not in get_args(Precision):
        raise ValueError(f"precision must be one of {', '.join(get_args(Precision))}, not {precision!r}")
    if precision == "tf32" and device.type != "cuda":
        raise NotImplementedError(f"tf32 exists only on CUDA, not on {device.type}.")


def autocast_dtype(precision: Precision, device: torch.device) -> torch.dtype | None:
    if precision == "amp":
        return torch.bfloat16 if device.type == "cpu" else torch.float16
    return CAST_DTYPES[precision.removeprefix("amp_")] if precision.startswith("amp_") else None


def set_switches(precision: Precision) -> None:
    """Set the process-wide switches that choose the kernels. Each precision but torch_default lets cuDNN autotune."""
    tf32 = precision == "tf32"
    matmul, cudnn, benchmark = _TORCH_DEFAULTS if precision == "torch_default" else (tf32, tf32, True)
    # These setters update both torch's old and new flags. If only a new flag is set, reading the old one raises.
    torch.backends.cuda.matmul.allow_tf32 = matmul
    if precision == "torch_default" and not matmul:  # It then follows torch.backends.fp32_precision, as at the start.
        torch.backends.cuda.matmul.fp32_precision = "none"
    torch.backends.cudnn.allow_tf32 = cudnn
    torch.backends.cudnn.benchmark = benchmark


def read_switches() -> dict[str, str | bool]:
    return {
        "matmul_tf32": torch.backends.cuda.matmul.fp32_precision == "tf32",
        "cudnn_tf32": torch.backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
    }
