"""Runs a plan on this machine."""

import hashlib
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Event

from filelock import FileLock, Timeout

from benchsuite.machine.host import affinity
from benchsuite.runner.channel import Message
from benchsuite.runner.pool import IMPORT_TIMEOUT_S, POLL_S, Pool, RunError, Stopped
from benchsuite.sweep.entry import Observer, run_entry
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.lanes import Lane, stages


def run_locally(folder: SweepFolder, observer: Observer) -> None:
    """Run what has no result yet. If this is interrupted or cancelled, what was running is left without one."""
    devices = {index: folder.plan.entries[index].spec.device for index in folder.unfinished()}
    for index in devices:
        folder.start_note_path(index).unlink(missing_ok=True)
    stop = Event()
    with Pool(stop, Path(folder.plan.assets)) as pool:
        gpus = _gpus(folder, pool) if any(device.startswith("cuda") for device in devices.values()) else []
        for lanes in stages(devices, gpus, cpu_key=f"cpu{affinity()}"):
            _run_stage(folder, lanes, pool, observer)


def _gpus(folder: SweepFolder, pool: Pool) -> list[Message]:
    """If torch cannot say, each run will meet the same trouble and report it."""
    with suppress(RunError, TimeoutError):
        server = pool.server(folder.plan.entries[0].spec.env)
        server.preload(None, Path(os.devnull), lambda: None)
        with server.worker(Path(os.devnull), time.monotonic() + IMPORT_TIMEOUT_S) as worker:
            return list(worker.ask("gpus")["gpus"])
    return []


def _run_stage(folder: SweepFolder, lanes: Sequence[Lane], first_pool: Pool, observer: Observer) -> None:
    stop = first_pool.stop
    pools = [first_pool, *(Pool(stop, Path(folder.plan.assets)) for _ in lanes[1:])]
    try:
        with ThreadPoolExecutor(len(lanes)) as threads:
            try:
                futures = [
                    threads.submit(_run_lane, folder, *pair, observer) for pair in zip(lanes, pools, strict=True)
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


def _run_lane(folder: SweepFolder, lane: Lane, pool: Pool, observer: Observer) -> None:
    with suppress(Stopped):
        for index in lane:
            with _turn(lane, pool.stop, observer):
                folder.start_note_path(index).touch()
                result = run_entry(folder, index, pool, partial(observer.activity, index), device=lane.device)
            try:
                folder.store(index, result)
            finally:  # Even on a full disk, the figures are shown.
                observer.finished(index, result)


@contextmanager
def _turn(lane: Lane, stop: Event, observer: Observer) -> Iterator[None]:
    """Wait until none of this user's other sweeps is using the device."""
    name = f"benchsuite-{os.getuid()}-{hashlib.sha256(lane.key.encode()).hexdigest()[:16]}.lock"
    lock = FileLock(Path(tempfile.gettempdir(), name))
    told = False
    while not lock.is_locked:
        if stop.is_set():
            raise Stopped
        try:
            lock.acquire(timeout=POLL_S)
        except Timeout:
            if not told:
                observer.note(f"Waiting for another benchsuite run to finish with {lane.device}.")
                told = True
    try:
        yield
    finally:
        lock.release()
