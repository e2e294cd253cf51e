"""JSON messages between processes, which may run different interpreters."""

import json
from multiprocessing.connection import Connection
from typing import Any

Message = dict[str, Any]


def send(connection: Connection, **message: Any) -> None:
    connection.send_bytes(json.dumps(message).encode())


def receive(connection: Connection) -> Message:
    """Raises EOFError if the other end has gone."""
    try:
        message: Message = json.loads(connection.recv_bytes())
    except OSError:
        raise EOFError from None
    return message
