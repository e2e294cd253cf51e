"""Runs a plan on this machine. Each device has a queue, and executes one run at a time."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Event

from benchsuite.results.masked import masked_result
from benchsuite.runner.launch.locks import cpu_key, device_lock
from benchsuite.runner.launch.pool import POLL_S, Pool, Stopped
from benchsuite.runner.messages import DeviceIdentity
from benchsuite.sweep.entry import Executor, Observer, SweepState, run_entry
from benchsuite.sweep.folder import SweepFolder

# Stands for the device of a run on several ranks.
ALL_GPUS = "all GPUs"
# A run and its pairs with the baseline are expected to end within this many times its timeout.
PAIRING_TIMEOUTS = 8


@dataclass
class DeviceQueue:
    """`keys` identify its hardware across processes. Other devices also take entries from `shared`."""

    device: str
    keys: list[str]
    own: list[int] = field(default_factory=list)
    shared: deque[int] = field(default_factory=deque)

    def __iter__(self) -> Iterator[int]:
        yield from self.own
        with suppress(IndexError):
            while True:
                yield self.shared.popleft()


def stages(devices: Mapping[int, str], gpus: Sequence[DeviceIdentity], cpu_key: str) -> list[list[DeviceQueue]]:
    """`devices` has each entry's device. Stages run one after another, and the queues of a stage run in parallel.

    A GPU run also needs the CPU, so only GPUs share a stage. `cuda` means any GPU with the same name as the first.
    """
    any_gpu: deque[int] = deque()
    on_gpus = {
        f"cuda:{number}": DeviceQueue(f"cuda:{number}", [str(gpu.device_uuid)]) for number, gpu in enumerate(gpus)
    }
    for queue, gpu in zip(on_gpus.values(), gpus, strict=True):
        if gpu.device_name == gpus[0].device_name:
            queue.shared = any_gpu
    others: dict[str, DeviceQueue] = {}
    for index, device in devices.items():
        if device == "cuda" and gpus:
            any_gpu.append(index)
        elif device in on_gpus:
            on_gpus[device].own.append(index)
        elif device == ALL_GPUS:
            others.setdefault(device, DeviceQueue("cuda", sorted(str(gpu.device_uuid) for gpu in gpus))).own.append(
                index
            )
        else:
            others.setdefault(device, DeviceQueue(device, [cpu_key if device == "cpu" else device])).own.append(index)
    sharing = [queue for queue in on_gpus.values() if queue.shared][: len(any_gpu)]
    parallel = [queue for queue in on_gpus.values() if queue.own or queue in sharing]
    return [[queue] for queue in others.values()] + ([parallel] if parallel else [])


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
            on_cuda = next((spec for spec in specs.values() if spec.device_type == "cuda"), None)
            gpus = pool.list_gpus(on_cuda.env, on_cuda.interpreter) if on_cuda else []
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
            spec, tune_s = folder.plan.entries[index].spec, folder.plan.entries[index].tune_s
            limit_s = spec.timeout_s * (PAIRING_TIMEOUTS if folder.plan.baseline else 1) + (
                spec.stress_s or tune_s or 0
            )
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
