"""Starts the ranks of one node with torch's launcher.

A rank is a worker that connects to the controller. A thread reads its calls, so that a rank that hangs can answer.
"""

import faulthandler
import os
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Client, Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from benchsuite import lockstep
from benchsuite.machine import cgroup
from benchsuite.runner import messages
from benchsuite.runner.worker import server

# In these modules, a rank waits for others.
_WAITING = ("/torch/distributed/", "/benchsuite/lockstep.py")
_stores: list[TCPStore] = []


def _progress() -> messages.Progress:
    from benchsuite.profiler.capture.lines import is_users_file
    from benchsuite.profiler.capture.torch_private.collectives import started

    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    frame = next((each for each in reversed(stack) if is_users_file(each.filename)), stack[-1])
    place = f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}"
    faulthandler.dump_traceback()
    return messages.Progress(started(), any(part in stack[-1].filename for part in _WAITING), place)


def _read(connection: Connection, calls: "SimpleQueue[messages.Call[Any]]", sending: threading.Lock) -> None:
    with suppress(EOFError, OSError):
        while True:
            call = connection.recv()
            if call.method is messages.RankCalls.stop:
                break
            if call.method is messages.RankCalls.find_progress:
                with suppress(Exception), sending:
                    messages.send_reply(connection, _progress(), key="progress")
            else:
                calls.put(call)
    signal.pthread_kill(threading.main_thread().ident or 0, messages.STOP)
    time.sleep(messages.GRACE_S)
    os._exit(0)


def serve_rank(launch: messages.Launch, answer: Callable[[messages.Call[Any]], object]) -> None:
    server.end_with_parent()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):  # The launcher's handlers are for the agent.
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rank, timeout = int(os.environ["RANK"]), timedelta(seconds=launch.timeout_s)
    store = TCPStore(launch.address, launch.store_port, timeout=timeout)
    lockstep.join(PrefixStore("benchsuite", store), rank, launch.nodes * launch.ranks_per_node)
    connection = Client((launch.address, launch.controller_port), authkey=launch.key)
    messages.send_reply(connection, (rank, os.environ.get("SLURMD_NODENAME") or socket.gethostname()))
    calls: SimpleQueue[messages.Call[Any]] = SimpleQueue()
    sending = threading.Lock()
    threading.Thread(target=_read, args=(connection, calls, sending), daemon=True).start()
    while True:
        reply = answer(calls.get())
        with sending:
            messages.send_reply(connection, reply)


def open_store(bind_address: str) -> int:
    """torch's own would listen on every address. The launcher finds this store by its port, and shares it."""
    listener = socket.create_server((bind_address, 0), backlog=socket.SOMAXCONN)
    port: int = listener.getsockname()[1]
    _stores.append(TCPStore(bind_address, port, None, True, multi_tenant=True, master_listen_fd=listener.detach()))
    return port


def start_ranks(launch: messages.Launch, answer: Callable[[messages.Call[Any]], object]) -> messages.Death | None:
    os.environ.update(launch.variables)
    oom_kills = cgroup.oom_kills()
    config = LaunchConfig(
        min_nodes=launch.nodes,
        max_nodes=launch.nodes,
        nproc_per_node=launch.ranks_per_node,
        run_id=f"benchsuite-{launch.store_port}",
        rdzv_backend="static",
        rdzv_endpoint=f"{launch.address}:{launch.store_port}",
        rdzv_configs={"rank": launch.node, "timeout": int(launch.timeout_s)},
        local_addr=launch.address if launch.nodes == 1 else socket.gethostname(),
        max_restarts=0,
        start_method="fork",
        # The fork server removes this folder, because an agent is killed at its end.
        logs_specs=DefaultLogsSpecs(log_dir=tempfile.mkdtemp(dir=os.environ.get(messages.EXPORTS_VARIABLE))),
    )
    try:
        # On MIG and without NVML, making the config has started the driver. That does no harm if there is no GPU.
        if not torch.accelerator.is_available() or server.fork_works():
            elastic_launch(config, serve_rank)(launch, answer)
        else:
            python, *arguments = server.command_for(f"{serve_rank.__module__}:serve_rank", launch, answer)
            elastic_launch(config, python)(*arguments)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        out_of_memory = failure.exitcode == -signal.SIGKILL and cgroup.oom_kills() > oom_kills
        return messages.Death(rank, failure.exitcode, out_of_memory)
    return None
