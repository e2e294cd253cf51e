"""The port at which agents and ranks connect to the controller, and prove that they know the job's key."""

import ipaddress
import os
import re
import resource
import secrets
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait

from benchsuite.machine.commands import answer_of
from benchsuite.runner.launch.pool import POLL_S, read_message
from benchsuite.runner.messages import RunError

LOOPBACK = "127.0.0.1"
# Another program that connects can hold the controller up for this long.
HANDSHAKE_S = 10


def _address_of(node: str) -> str:
    found = re.search(r"\bNodeAddr=(\S+)", answer_of("scontrol", "show", "node", node) or "")
    name = found[1] if found else node
    try:
        return socket.gethostbyname(name)
    except OSError as error:
        raise RunError("failed", f"the address of {name} is not known: {error.strerror}") from None


def node_address() -> str:
    """The address at which the job's other nodes reach this one."""
    name = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    others = [node for node in (answer_of("scontrol", "show", "hostnames") or "").split() if node != name]
    if not (ipaddress.IPv4Address(own := _address_of(name)).is_loopback and others):
        return own
    # On a node, its own name may stand for loopback. The route to another node then shows the address.
    with socket.socket(type=socket.SOCK_DGRAM) as unused:
        unused.connect((_address_of(others[0]), 1))  # This sends nothing.
        return str(unused.getsockname()[0])


class Port:
    def __init__(self, address: str) -> None:
        self.address, self.key = address, secrets.token_bytes(32)
        self._listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
        self.number: int = self._listener.getsockname()[1]
        self._accepted: list[Connection] = []
        with suppress(ValueError, OSError):  # Each rank needs a file descriptor.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def accept(self, count: int, check: Callable[[], None]) -> list[tuple[Connection, str]]:
        """The connection and the host of each, in the order of their numbers. `check` raises to end the wait."""
        found: dict[int, tuple[Connection, str]] = {}
        while len(found) < count:
            check()
            if wait([self._listener], POLL_S):
                with suppress(AuthenticationError, AssertionError, EOFError, OSError):
                    connection, (number, host) = self._accept_one()
                    found[number] = connection, host
        return [found[number] for number in range(count)]

    def _accept_one(self) -> tuple[Connection, tuple[int, str]]:
        with self._listener.accept()[0] as peer:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", HANDSHAKE_S, 0))
            self._accepted.append(connection := Connection(peer.detach()))
        deliver_challenge(connection, self.key)
        answer_challenge(connection, self.key)
        number, host = read_message(connection)["reply"]  # The first message, which it sends unasked.
        return connection, (number, host)

    def stop_listening(self) -> None:
        self._listener.close()

    def close(self) -> None:
        self.stop_listening()
        for connection in self._accepted:
            connection.close()
