"""CUDA's autocast for the fake GPU. The lists of operators are read from the header that comes with torch."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from benchsuite.profiler.capture.dispatch import tensors_in
from benchsuite.profiler.fake.storages import GPU_NAME, true_device
from benchsuite.pytree import map_leaves

_C: Any = torch._C
_KEY = "AutocastPrivateUse1"
_POLICIES = ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE")


def _operators(policy: str) -> Iterator[Any]:
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    listed = header.partition(f"#define AT_FORALL_{policy}(_)")[2].partition("\n\n")[0]
    for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed):
        yield getattr(getattr(torch.ops.aten, name), overload or "default")


def _is_eligible(tensor: Tensor) -> bool:
    return true_device(tensor).type == GPU_NAME and tensor.is_floating_point() and tensor.dtype != torch.float64


class Autocast:
    def __init__(self) -> None:
        # A weight is cast once, and its copy lives until the outermost autocast block ends.
        self._weights = WeakIdKeyDictionary()

    def install(self, library: torch.library.Library) -> None:
        self._fallback = torch.library.Library("_", "IMPL")
        self._fallback.fallback(torch.library.fallthrough_kernel, _KEY)
        for policy in _POLICIES:
            for operator in _operators(policy):
                library.impl(operator, partial(self._run, policy, operator), _KEY)
        set_enabled, clear = torch.set_autocast_enabled, torch.clear_autocast_cache
        vars(torch).update(
            set_autocast_enabled=partial(self._set_enabled, set_enabled),
            clear_autocast_cache=partial(self._clear_cache, clear),
        )

    def _clear_cache(self, run: Callable[[], None]) -> None:
        self._weights.clear()
        run()

    @staticmethod
    def _set_enabled(run: Callable[..., None], *args: Any) -> None:
        run(*args)
        run(GPU_NAME, torch.is_autocast_enabled("cuda"))

    def _cast(self, dtype: torch.dtype, tensor: Tensor) -> Any:
        if tensor.dtype == dtype or not _is_eligible(tensor):
            return tensor
        is_weight = tensor.dtype == torch.float32 and tensor.requires_grad and tensor.is_leaf and not tensor._is_view()
        if not (is_weight and torch.is_autocast_cache_enabled()) or torch.is_inference_mode_enabled():
            return tensor.to(dtype)
        if tensor not in self._weights:
            self._weights[tensor] = tensor.to(dtype)
        return self._weights[tensor]

    def _run(self, policy: str, operator: Any, *args: Any, **kwargs: Any) -> Any:
        lower = torch.get_autocast_dtype("cuda")
        with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(getattr(_C.DispatchKey, _KEY))):
            if policy == "FP32_SET_OPT_DTYPE":
                if _is_eligible(args[0]) and not any(
                    isinstance(each, torch.dtype) for each in (*args, *kwargs.values())
                ):
                    kwargs["dtype"] = torch.float32
                return operator(*args, **kwargs)
            is_wide = policy == "PROMOTE" and any(
                _is_eligible(each) and each.dtype != lower for each in tensors_in(args)
            )
            dtype = torch.float32 if is_wide or policy == "FP32" else lower
            # C++ evaluates the arguments of a call from the last to the first.
            return operator(*map_leaves(partial(self._cast, dtype), args[::-1], Tensor)[::-1], **kwargs)
