"""The loop of a new process. Its requests make it a worker, or the agent that starts a node's ranks."""

import faulthandler
import os
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from benchsuite.runner import messages
from benchsuite.runner.worker.main import Worker
from benchsuite.runner.worker.replies import reply_to


def _answer(worker: Worker, request: object) -> Any:
    if not isinstance(request, messages.OpenStore | messages.Launch):
        return worker.answer(request)
    from benchsuite.runner.worker.ranks import agent

    if isinstance(request, messages.OpenStore):
        return agent.open_store(request.bind_address)
    return agent.start_ranks(request)


def work(descriptor: int) -> None:
    connection = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    faulthandler.enable()
    faulthandler.register(messages.SHOW_STACK)
    answer = partial(_answer, Worker())
    with suppress(EOFError, ConnectionError):
        while True:
            messages.send_reply(connection, reply_to(connection.recv(), answer))
    os.kill(os.getpid(), messages.STOP)
