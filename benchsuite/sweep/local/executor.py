"""Runs a plan on this machine."""

from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from threading import Event

from benchsuite.results.masked import masked_result
from benchsuite.runner.launch.locks import cpu_key, device_lock
from benchsuite.runner.launch.pool import POLL_S, Pool, Stopped
from benchsuite.sweep.entry import Observer, run_entry
from benchsuite.sweep.executor import Executor, SweepState
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.local.queues import ALL_GPUS, DeviceQueue, stages

# A run and its pairs with the baseline are expected to end within this many times its timeout.
PAIRING_TIMEOUTS = 8


class LocalExecutor(Executor):
    def run(self, observer: Observer, redo: set[int], *, wait: bool) -> None:
        """If this is interrupted or cancelled, the entries that were running get no result."""
        folder, stop = self.folder, Event()
        for index in redo:
            folder.set_aside(index)
        specs = {index: folder.plan.entries[index].spec for index in folder.unfinished()}
        devices = {at: ALL_GPUS if spec.ranks and spec.device == "cuda" else spec.device for at, spec in specs.items()}
        for index in devices:
            folder.start_note_path(index).unlink(missing_ok=True)
        with Pool(stop, Path(folder.plan.assets)) as pool:
            uses_cuda = any(spec.device_type == "cuda" for spec in specs.values())
            gpus = pool.list_gpus(folder.plan.entries[0].spec.env) if uses_cuda else []
            for queues in stages(devices, gpus, cpu_key=cpu_key()):
                _run_stage(folder, queues, pool, observer)

    def state(self, *, locked: bool, busy: bool) -> SweepState:
        states = dict.fromkeys(self.folder.unfinished(), "pending" if busy else "no result")
        running = (index for index in states if busy and self.folder.start_note_path(index).exists())
        return SweepState(states | dict.fromkeys(running, "running"), live=busy)

    def cancel(self) -> None:
        """The process that held the lock has already ended its workers."""


def _run_stage(folder: SweepFolder, queues: Sequence[DeviceQueue], first_pool: Pool, observer: Observer) -> None:
    stop = first_pool.stop
    pools = [first_pool, *(Pool(stop, Path(folder.plan.assets)) for _ in queues[1:])]
    try:
        with ThreadPoolExecutor(len(queues)) as threads:
            try:
                futures = [
                    threads.submit(_run_queue, folder, *pair, observer) for pair in zip(queues, pools, strict=True)
                ]
                while True:
                    done, running = wait(futures, POLL_S, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    if not running:
                        break
                    if folder.cancel_request.exists():
                        stop.set()
            except BaseException:
                stop.set()
                raise
    finally:
        for pool in pools[1:]:
            pool.close()


def _run_queue(folder: SweepFolder, queue: DeviceQueue, pool: Pool, observer: Observer) -> None:
    with suppress(Stopped):
        for index in queue:
            spec = folder.plan.entries[index].spec
            limit_s = spec.timeout_s * (PAIRING_TIMEOUTS if folder.plan.baseline else 1) + (spec.stress_s or 0)
            lock = partial(device_lock, device=queue.device, stop=pool.stop, note=observer.note, work=spec.label)
            with ExitStack() as locks:
                for key in queue.keys:
                    locks.enter_context(lock(key, limit_s=limit_s))
                folder.start_note_path(index).touch()
                result = run_entry(folder, index, pool, partial(observer.activity, index), device=queue.device)
            try:
                folder.store(index, result)
            finally:  # Show the result even if the disk is full.
                observer.finished(index, masked_result(result))
