"""A rank: a worker that connects to the controller. A thread reads the requests, so that a hanging rank can answer."""

import faulthandler
import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Client, Connection
from pathlib import Path
from queue import SimpleQueue

from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from benchsuite import lockstep
from benchsuite.runner import messages
from benchsuite.runner.worker import server
from benchsuite.runner.worker.ranks.worker import RankWorker
from benchsuite.runner.worker.replies import reply_to

# In these modules, a rank waits for others.
_WAITING = ("/torch/distributed/", "/benchsuite/lockstep.py")


def _progress() -> messages.Progress:
    from benchsuite.profiler.capture.torch_private.collectives import started
    from benchsuite.runner.worker.script.process import is_users_file

    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    frame = next((each for each in reversed(stack) if is_users_file(each.filename)), stack[-1])
    place = f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}"
    faulthandler.dump_traceback()
    return messages.Progress(started(), any(part in stack[-1].filename for part in _WAITING), place)


def _read(connection: Connection, requests: "SimpleQueue[object]", sending: threading.Lock) -> None:
    with suppress(EOFError, OSError):
        while True:
            if isinstance(request := connection.recv(), messages.Stop):
                break
            if isinstance(request, messages.FindProgress):
                with suppress(Exception), sending:
                    messages.send_reply(connection, _progress(), key="progress")
            else:
                requests.put(request)
    signal.pthread_kill(threading.main_thread().ident or 0, messages.STOP)
    time.sleep(messages.GRACE_S)
    os._exit(0)


def serve_rank(launch: messages.Launch) -> None:
    server.end_with_parent()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):  # The launcher's handlers are for the agent.
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rank, timeout = int(os.environ["RANK"]), timedelta(seconds=launch.timeout_s)
    store = TCPStore(launch.address, launch.store_port, timeout=timeout)
    lockstep.join(PrefixStore("benchsuite", store), rank, launch.nodes * launch.ranks_per_node)
    connection = Client((launch.address, launch.controller_port), authkey=launch.key)
    requests: SimpleQueue[object] = SimpleQueue()
    hostname = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    sending, worker = threading.Lock(), RankWorker(rank, hostname, timeout)
    threading.Thread(target=_read, args=(connection, requests, sending), daemon=True).start()
    while True:
        request = requests.get()
        reply = reply_to(request.request if isinstance(request, messages.Silently) else request, worker.answer)
        if isinstance(request, messages.Silently) and not isinstance(reply, messages.Failure):
            reply = None
        with sending:
            messages.send_reply(connection, reply)
