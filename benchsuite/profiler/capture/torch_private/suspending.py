"""Stops a script in the middle of its own code, so that other code can use torch in the same thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from benchsuite.profiler.capture.torch_private import hooks
from benchsuite.profiler.capture.torch_private.hooks import Function, Patch, hidden_from_dynamo

_C: Any = torch._C
_AUTOCAST_DEVICES = ("cpu", "cuda")
_PYTHON_KEYS = (_C.DispatchKey.Python, _C.DispatchKey.PythonTLSSnapshot)
LEAVE_INFERENCE_MODE = Patch(torch.inference_mode, "__exit__")
NEW_OPTIMIZER = Patch(torch.optim.Optimizer, "__init__")


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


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
        for key in _PYTHON_KEYS:
            _C._dispatch_tls_set_dispatch_key_included(key, _C._len_torch_dispatch_stack() > 0)

    return leave


class ThreadState:
    """torch's state for the thread, as far as it would harm the other code."""

    def __init__(self) -> None:
        self._open_ranges: dict[int, Any] = {}

    @property
    def optimizers_stepping(self) -> int:
        """More than one if an optimizer's step calls that of another."""
        return sum(str(each.name).startswith(hooks.OPTIMIZER_RANGES[0]) for each in list(self._open_ranges.values()))

    @contextmanager
    def followed(self) -> Iterator[None]:
        with (
            hooks.ENTER_RANGE.wrapped(self._wrap_enter),
            hooks.LEAVE_RANGE.wrapped(self._wrap_leave),
            LEAVE_INFERENCE_MODE.wrapped(_restore_python_keys),
        ):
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
        if torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
            # A range that ends after its trace would write to freed memory. Ending it twice does no harm.
            for named_range in list(self._open_ranges.values()):
                with _C.DisableTorchFunctionSubclass(), _C._DisableTorchDispatch():
                    torch.ops.profiler._record_function_exit._RecordFunction(named_range.record)
        compiler = _C._dynamo.eval_frame.set_eval_frame(None)
        autocast = [device for device in _AUTOCAST_DEVICES if torch.is_autocast_enabled(device)]
        for device in autocast:
            torch.set_autocast_enabled(device, False)
        meanwhile()
        for device in autocast:
            torch.set_autocast_enabled(device, True)
        _C._dynamo.eval_frame.set_eval_frame(compiler)
