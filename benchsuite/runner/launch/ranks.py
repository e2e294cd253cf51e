"""The ranks of one job. They take the same calls as one worker."""

import ipaddress
import os
import re
import resource
import secrets
import socket
import struct
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait
from pathlib import Path
from typing import Any

import msgspec

from benchsuite.machine.commands import answer_of
from benchsuite.results.spec import RunSpec
from benchsuite.runner import messages
from benchsuite.runner.launch import logs
from benchsuite.runner.launch.pool import (
    POLL_S,
    Processes,
    Server,
    Stopped,
    WorkerProcess,
    exit_text,
    read_message,
    reply_in,
)
from benchsuite.runner.messages import (
    CONTROLLER_VARIABLE,
    Call,
    Death,
    Progress,
    RankCalls,
    Reply,
    RunError,
    ServerCalls,
    WorkerCalls,
    call_of,
)
from benchsuite.sandbox import Sandbox
from benchsuite.sandbox.leftovers import remove_abandoned, temporary_folder
from benchsuite.sandbox.overlay import Overlay

LOOPBACK = "127.0.0.1"
# Another program that connects can hold the controller up for this long.
HANDSHAKE_S = 10
# How long srun may take to end its tasks.
ENDING_S = 10
# What a rank sees when another one has gone.
_OF_A_PEER = re.compile(
    r"Connection (closed|reset) by|Broken pipe|remote process exited|ncclRemoteError|Failed to recv|Read error",
    re.IGNORECASE,
)
MAX_NAMED = 4
# After a sign that a rank has gone: how long to wait for the cause.
CAUSE_S = 5.0
# At the deadline: how long the ranks have to say where they are.
PROGRESS_S = 2.0
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}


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


@contextmanager
def srun(server: Server, nodes: int, port: Port, log: Path) -> Iterator["subprocess.Popen[bytes]"]:
    if int(os.environ.get("SLURM_JOB_NUM_NODES", "0")) < nodes:
        raise RunError("failed", f"--nodes {nodes} needs a Slurm job with that many nodes. Add --slurm.")
    options = [
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        "--ntasks-per-node=1",
        "--overlap",
        "--export=ALL",
        "--mpi=none",
    ]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # Some versions of srun do not inherit it.
        options.append(f"--cpus-per-task={cpus}")
    with log.open("ab") as output:
        process = subprocess.Popen(
            ["srun", *options, *server.command, "agent"],
            env=server.env | {CONTROLLER_VARIABLE: f"{port.address} {port.number} {port.key.hex()}"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        yield process
    finally:
        port.close()  # The ranks and their agents then end by themselves, unless they hang.
        if not _has_ended(process):
            process.terminate()
        if not _has_ended(process):
            process.kill()
            process.wait()


def _has_ended(process: "subprocess.Popen[bytes]") -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(ENDING_S)
    return process.returncode is not None


def rank_names(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    names = [f"rank {rank} on {hosts[rank]}" if hosts else f"rank {rank}" for rank in ranks[:MAX_NAMED]]
    return ", ".join(names) + f" and {len(ranks) - MAX_NAMED:,} more" * (len(ranks) > MAX_NAMED)


def is_caused_by_a_peer(error: RunError) -> bool:
    return bool(_OF_A_PEER.search(str(error)))


def error_of_rank(rank: int, hosts: Sequence[str], error: RunError) -> RunError:
    if error.status == "unsupported":
        return error
    return RunError(
        error.status,
        f"{rank_names([rank], hosts)}: {error}",
        script_steps=error.script_steps,
        main_call=error.main_call,
    )


def error_of_death(death: Death, hosts: Sequence[str]) -> RunError:
    who = rank_names([death.rank], hosts)
    if death.out_of_memory:
        return RunError("oom", f"{who} ran out of memory and the kernel killed it")
    return RunError("crashed", exit_text(who, death.exit_code))


def describe_hang(pending: Sequence[int], progress: Mapping[int, Progress], hosts: Sequence[str]) -> str:
    """`pending` has the ranks that are not done, and `progress` the answers of those that still answer."""
    if silent := [rank for rank in pending if rank not in progress]:
        return f"{rank_names(silent, hosts)} did not answer"
    order = {rank: (progress[rank].waits, progress[rank].collectives) for rank in pending}
    last = [rank for rank in pending if order[rank] == min(order.values())]
    first = progress[last[0]]
    if len(last) == len(hosts):
        return f"no rank was behind the others, and rank 0 was at {first.place}"
    text = f"{rank_names(last, hosts)} was at {first.place}"
    if ahead := [progress[rank] for rank in pending if rank not in last]:
        return f"{text}, and the others waited at {ahead[0].place}"
    return f"{text}, and the others were done"


class RankGroup(Processes):
    def __init__(self, server: Server, log: Path, deadline: float) -> None:
        self.deadline = deadline
        self._server, self._log = server, log
        self._local_agent: WorkerProcess | None = None
        # The connection of each agent that has launched its ranks, and its node.
        self._agents: dict[Connection, tuple[str, Call[messages.Death | None]]] = {}
        self._ranks: list[Connection] = []

    def start(self, spec: RunSpec, sandbox: Sandbox | None, stack: ExitStack) -> None:
        stack.callback(logs.mask, self._log)
        port = Port(LOOPBACK if spec.nodes == 1 else node_address())
        stack.callback(port.close)
        if spec.nodes == 1:
            self._local_agent = stack.enter_context(self._server.worker(self._log, self.deadline, sandbox))
            found = [(self._local_agent.connection, "this machine")]
        else:
            found = self._remote_agents(spec, port, sandbox, stack)
        store_port = self._ask_agents(found[:1], call_of(WorkerCalls.open_store, port.address))
        variables = ON_LOOPBACK if port.address.startswith("127.") else {}
        for node, (connection, name) in enumerate(found):
            launch = messages.Launch(
                node=node,
                nodes=spec.nodes,
                ranks_per_node=spec.ranks_per_node,
                address=port.address,
                store_port=store_port,
                controller_port=port.number,
                key=port.key,
                timeout_s=messages.rank_timeout_s(spec),
                variables={name: value for name, value in variables.items() if name not in spec.env},
            )
            connection.send(call := call_of(WorkerCalls.start_ranks, launch))
            self._agents[connection] = name, call
        ranks = port.accept(spec.ranks or 1, self._check)
        self._ranks, self.hosts = [connection for connection, _ in ranks], [host for _, host in ranks]
        port.stop_listening()
        if spec.kind == "script":
            stack.callback(self._stop)

    def _stop(self) -> None:
        """Let each rank's script clean up."""
        self.resume()
        ends_s = time.monotonic() + messages.GRACE_S
        for connection in self._ranks:
            with suppress(ConnectionError):
                connection.send(call_of(RankCalls.stop))
        for connection in self._ranks:
            with suppress(EOFError, OSError):
                while connection.poll(max(ends_s - time.monotonic(), 0)):
                    connection.recv_bytes()

    def _remote_agents(
        self, spec: RunSpec, port: Port, sandbox: Sandbox | None, stack: ExitStack
    ) -> list[tuple[Connection, str]]:
        if sandbox:  # All nodes see the results folder. One rank may read what another has written.
            remove_abandoned(results_dir := self._log.parents[2])
            sandbox = replace(sandbox, shared_folder=str(stack.enter_context(temporary_folder(results_dir))))
            Overlay.create(str(sandbox.shared_folder))
        process = stack.enter_context(srun(self._server, spec.nodes, port, self._log))

        def check() -> None:
            self._check()
            if process.poll() is not None:
                said = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise RunError("failed", f"srun could not start on each node: {said}")

        found = port.accept(spec.nodes, check)
        for connection, _ in found:
            connection.send(sandbox)
        self._ask_agents(found, call_of(ServerCalls.preload, self._server.preloaded, messages.server_imports(spec)))
        return found

    def _ask_agents(self, some: Sequence[tuple[Connection, str]], call: Call[Reply]) -> Reply:
        """Returns the last one's reply."""
        for connection, _ in some:
            connection.send(call)
        for connection, name in some:
            while not connection.poll(POLL_S):
                self._check()
            reply = self._reply_of_agent(connection, name, call)
        return reply

    @staticmethod
    def _reply_of_agent(connection: Connection, name: str, call: Call[Reply]) -> Reply:
        try:
            return reply_in(read_message(connection), call)
        except EOFError:
            raise RunError("crashed", f"the launcher on {name} was killed, or its node was lost") from None
        except RunError as error:
            raise RunError(error.status, f"the launcher on {name}: {error}") from None

    def _check(self) -> None:
        """Raises if the wait for a reply should end."""
        logs.limit(self._log)
        if self._server.stop.is_set():
            raise Stopped
        for connection, (name, launch) in self._agents.items():
            if connection.poll():
                death = self._reply_of_agent(connection, name, launch)
                if death:
                    raise error_of_death(death, self.hosts)
                raise RunError("crashed", f"the ranks on {name} exited with status 0 before they were done")
        if time.monotonic() > self.deadline:
            raise TimeoutError

    def send(self, call: Call[Any]) -> None:
        for connection in self._ranks:
            with suppress(ConnectionError):
                connection.send(call)

    def replies_to(self, call: Call[Reply]) -> list[Reply]:
        """Raises RunError for the first rank that fails, and TimeoutError at the deadline."""
        pending = {connection: rank for rank, connection in enumerate(self._ranks)}
        replies: dict[int, Reply] = {}
        # What may be only the effect of another rank's failure. A lost connection is the better guess, so it is first.
        signs: list[RunError] = []
        signs_end = float("inf")
        while pending or signs:
            for connection in sorted(wait(list(pending), POLL_S), key=pending.__getitem__):  # type: ignore[arg-type]
                assert isinstance(connection, Connection)
                rank = pending.pop(connection)
                try:
                    message = read_message(connection)
                    if rank == 0 or call.of_each_rank or "failure" in message:
                        replies[rank] = reply_in(message, call)
                except EOFError:
                    lost = RunError("crashed", f"{rank_names([rank], self.hosts)} ended before it was done")
                    signs.insert(sum(sign.status == "crashed" for sign in signs), lost)
                except RunError as error:
                    if not is_caused_by_a_peer(error):
                        raise error_of_rank(rank, self.hosts, error) from None
                    signs.append(error_of_rank(rank, self.hosts, error))
            if signs and time.monotonic() > (signs_end := min(signs_end, time.monotonic() + CAUSE_S)):
                raise signs[0]
            try:
                if pending or signs:
                    self._check()
            except TimeoutError:
                raise signs[0] if signs else TimeoutError(self._hang(pending)) from None
        return [replies[rank] for rank in range(len(replies))]

    def _hang(self, pending: Mapping[Connection, int]) -> str:
        progress: dict[int, messages.Progress] = {}
        for connection in pending:
            with suppress(ConnectionError):
                connection.send(call_of(RankCalls.find_progress))
        ends = time.monotonic() + PROGRESS_S
        for connection, rank in pending.items():
            with suppress(EOFError):
                while rank not in progress and connection.poll(max(ends - time.monotonic(), 0)):
                    if found := read_message(connection).get("progress"):
                        progress[rank] = msgspec.convert(found, messages.Progress)
        return describe_hang(sorted(pending.values()), progress, self.hosts)

    def pause(self) -> None:
        """Ranks on several nodes only sleep until their next call."""
        if self._local_agent:
            self._local_agent.pause()

    def resume(self) -> None:
        if self._local_agent:
            self._local_agent.resume()
