"""Stops a script in the middle of its own code, so that other code can use torch in the same thread."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch.utils.module_tracker import ModuleTracker

from benchsuite.profiler.capture.torch_private import hooks, kernel_labels, kineto, table
from benchsuite.profiler.capture.torch_private.hooks import Function, hidden_from_dynamo, patch_of

_C: Any = torch._C
_AUTOCAST_DEVICES = ("cpu", "cuda")
# It is never entered, and so follows no module.
_MODULE_TRACKER = ModuleTracker()
_LEAVE_INFERENCE_MODE = patch_of(table.DISPATCH, "__exit__")
_CAN_SEE_TRANSFORMS = table.TRANSFORMS.is_available
LEAVE_TRANSFORM = [patch_of(table.TRANSFORMS, name) for name in table.TRANSFORMS.patches]
COUNT_UNJOINED = patch_of(table.JOIN, "_get_num_nonjoined_procs")
NEW_OPTIMIZER = patch_of(table.SCRIPTS, "__init__")


def in_backward() -> bool:
    return bool(_MODULE_TRACKER.is_bw)


def in_transform() -> bool:
    """Whether a function of torch.func, such as vmap or grad, is running."""
    return _CAN_SEE_TRANSFORMS and bool(_C._are_functorch_transforms_active())


def loader_facts(batches: Any) -> tuple[int, int | None, int]:
    """For a DataLoader's iterator: its workers, its batch size, and how many batches come early after a pause.

    Each worker loads `prefetch_factor` batches during the pause, and starts the next one early.
    """
    workers = hooks.workers_of(batches)
    size = getattr(batches._index_sampler, "batch_size", None) if batches._auto_collation else None
    return workers, size if isinstance(size, int) else None, workers * (getattr(batches, "_prefetch_factor", 0) + 1)


def _restore_python_keys(run: Function) -> Function:
    """The end of inference mode restores the dispatch keys of its start. A dispatch mode may have come or gone."""

    @hidden_from_dynamo(callees=True)
    def leave(*args: Any) -> Any:
        run(*args)
        for key in (_C.DispatchKey.Python, _C.DispatchKey.PythonTLSSnapshot):
            _C._dispatch_tls_set_dispatch_key_included(key, _C._len_torch_dispatch_stack() > 0)

    return leave


def _prepare_to_compile(run: Function) -> Function:
    @wraps(run)
    def compile_(*args: Any, **kwargs: Any) -> Any:
        table.COMPILED_CODE.require()  # Dynamo would trace the functions that follow the script, and change its graphs.
        kernel_labels.keep_labelling()
        return run(*args, **kwargs)

    return compile_


class ThreadState:
    """torch's state for the thread, as far as it would harm the other code."""

    def __init__(self) -> None:
        self._open_ranges: dict[int, Any] = {}
        # Asked only once, because `set_aside` runs in every measured step.
        self._can_trace, self._can_compile = table.TRACING.is_available, table.COMPILED_CODE.is_available

    @property
    def optimizers_stepping(self) -> int:
        """More than one if an optimizer's step calls that of another."""
        return sum(str(each.name).startswith(hooks.OPTIMIZER_RANGES[0]) for each in list(self._open_ranges.values()))

    @contextmanager
    def followed(self) -> Iterator[None]:
        for row in (table.MODULE_TREE, table.MODULE_CALLS, table.SCRIPTS):
            row.require()
        with ExitStack() as stack:
            stack.enter_context(hooks.ENTER_RANGE.wrapped(self._wrap_enter))
            stack.enter_context(hooks.LEAVE_RANGE.wrapped(self._wrap_leave))
            if table.DISPATCH.is_available:  # Otherwise no dispatch mode will come or go.
                stack.enter_context(_LEAVE_INFERENCE_MODE.wrapped(_restore_python_keys))
            stack.enter_context(hooks.COMPILE.wrapped(_prepare_to_compile))
            yield

    def _wrap_enter(self, run: Function) -> Function:
        @hidden_from_dynamo(callees=True)
        def enter(named_range: Any) -> Any:
            entered = run(named_range)
            self._open_ranges[id(named_range)] = named_range
            return entered

        return enter

    def _wrap_leave(self, run: Function) -> Function:
        @hidden_from_dynamo(callees=True)
        def leave(named_range: Any, *args: Any) -> Any:
            self._open_ranges.pop(id(named_range), None)
            return run(named_range, *args)

        return leave

    @hidden_from_dynamo(callees=True)
    def set_aside(self, meanwhile: Callable[[], object]) -> None:
        """Call `meanwhile` without the script's autocast and torch.compile."""
        if self._can_trace and kineto.tracer_is_busy():
            # A range that ends after its trace would write to freed memory. Ending it twice does no harm.
            for named_range in list(self._open_ranges.values()):
                with _C.DisableTorchFunctionSubclass(), _C._DisableTorchDispatch():
                    torch.ops.profiler._record_function_exit._RecordFunction(named_range.record)
        compiler = _C._dynamo.eval_frame.set_eval_frame(None) if self._can_compile else None
        autocast = [device for device in _AUTOCAST_DEVICES if torch.is_autocast_enabled(device)]
        for device in autocast:
            torch.set_autocast_enabled(device, False)
        meanwhile()
        for device in autocast:
            torch.set_autocast_enabled(device, True)
        if self._can_compile:
            _C._dynamo.eval_frame.set_eval_frame(compiler)
