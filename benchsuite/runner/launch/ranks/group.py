"""The ranks of one job. They take the requests of a worker, and give one reply."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import msgspec

from benchsuite.results.spec import RunSpec
from benchsuite.runner import messages
from benchsuite.runner.launch import logs
from benchsuite.runner.launch.pool import POLL_S, RunError, Server, Stopped, Worker, read_message, reply_in
from benchsuite.runner.launch.ranks import agents, combining, failures
from benchsuite.runner.launch.ranks.connections import LOOPBACK, Port, node_address
from benchsuite.runner.messages import Reply, Request
from benchsuite.sandbox import Sandbox
from benchsuite.sandbox.leftovers import remove_abandoned, temporary_folder
from benchsuite.sandbox.overlay import Overlay

# After a sign that a rank has gone: how long to wait for the cause.
CAUSE_S = 5.0
# At the deadline: how long the ranks have to say where they are.
PROGRESS_S = 2.0
# torch's own time limits are this much longer than the run's, so that the controller can name the rank that hangs.
LATER_S = 600
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
# The requests for which each rank's reply counts.
_OF_EACH = (messages.Open, messages.Build, messages.Time, messages.WarmUp, messages.RunSteps, messages.SampleRank)


class RankGroup:
    """Made by `worker_for`."""

    def __init__(self, server: Server, log: Path, deadline: float) -> None:
        self.deadline = deadline
        self._server, self._log = server, log
        self._local_agent: Worker | None = None
        # The connection of each agent that has launched its ranks, and its node.
        self._agents: dict[Connection, tuple[str, messages.Launch]] = {}
        self._ranks: list[Connection] = []
        self._hosts: list[str] = []
        self._devices: list[messages.DeviceIdentity] = []

    def start(self, spec: RunSpec, sandbox: Sandbox | None, stack: ExitStack) -> None:
        stack.callback(logs.mask, self._log)
        port = Port(LOOPBACK if spec.nodes == 1 else node_address())
        stack.callback(port.close)
        if spec.nodes == 1:
            self._local_agent = stack.enter_context(self._server.worker(self._log, self.deadline, sandbox))
            found = [(self._local_agent.connection, "this machine")]
        else:
            found = self._remote_agents(spec.nodes, port, sandbox, stack)
        store_port = self._ask_agents(found[:1], messages.OpenStore(port.address))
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
                timeout_s=spec.timeout_s + (spec.stress_s or 0) + LATER_S,
                variables={name: value for name, value in variables.items() if name not in spec.env},
            )
            connection.send(launch)
            self._agents[connection] = name, launch
        ranks = port.accept(spec.ranks or 1, self._check)
        self._ranks, self._hosts = [connection for connection, _ in ranks], [host for _, host in ranks]
        port.stop_listening()
        if spec.kind == "script":
            stack.callback(self._stop)

    def _stop(self) -> None:
        """Let each rank's script clean up."""
        self.resume()
        ends_s = time.monotonic() + messages.GRACE_S
        for connection in self._ranks:
            with suppress(ConnectionError):
                connection.send(messages.Stop())
        for connection in self._ranks:
            with suppress(EOFError, OSError):
                while connection.poll(max(ends_s - time.monotonic(), 0)):
                    connection.recv_bytes()

    def _remote_agents(
        self, nodes: int, port: Port, sandbox: Sandbox | None, stack: ExitStack
    ) -> list[tuple[Connection, str]]:
        if sandbox:  # All nodes see the results folder. One rank may read what another has written.
            remove_abandoned(results_dir := self._log.parents[2])
            sandbox = replace(sandbox, shared_folder=str(stack.enter_context(temporary_folder(results_dir))))
            Overlay.create(str(sandbox.shared_folder))
        process = stack.enter_context(agents.srun(self._server, nodes, port, self._log))

        def check() -> None:
            self._check()
            if process.poll() is not None:
                said = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise RunError("failed", f"srun could not start on each node: {said}")

        found = port.accept(nodes, check)
        self._ask_agents(found, messages.EnterSandbox(sandbox))
        self._ask_agents(found, self._server.preloaded)
        return found

    def _ask_agents(self, some: Sequence[tuple[Connection, str]], request: Request[Reply]) -> Reply:
        """Returns the last one's reply."""
        for connection, _ in some:
            connection.send(request)
        for connection, name in some:
            while not connection.poll(POLL_S):
                self._check()
            reply = self._reply_of_agent(connection, name, request)
        return reply

    @staticmethod
    def _reply_of_agent(connection: Connection, name: str, request: Request[Reply]) -> Reply:
        try:
            return reply_in(read_message(connection), request)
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
                    raise failures.of_death(death, self._hosts)
                raise RunError("crashed", f"the ranks on {name} exited with status 0 before they were done")
        if time.monotonic() > self.deadline:
            raise TimeoutError

    def _request_of(self, rank: int, request: Request[Any]) -> Request[Any]:
        return request if rank == 0 or isinstance(request, _OF_EACH) else messages.Silently(request)

    def send(self, request: Request[Any]) -> None:
        for rank, connection in enumerate(self._ranks):
            with suppress(ConnectionError):  # `replies_to` finds out how it died.
                connection.send(self._request_of(rank, request))

    def replies_to(self, request: Request[Reply]) -> list[Reply]:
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
                    replies[rank] = reply_in(read_message(connection), self._request_of(rank, request))
                except EOFError:
                    lost = RunError("crashed", f"{failures.named([rank], self._hosts)} ended before it was done")
                    signs.insert(sum(sign.status == "crashed" for sign in signs), lost)
                except RunError as error:
                    if not failures.is_of_a_peer(error):
                        raise failures.of_rank(rank, self._hosts, error) from None
                    signs.append(failures.of_rank(rank, self._hosts, error))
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
                connection.send(messages.FindProgress())
        ends = time.monotonic() + PROGRESS_S
        for connection, rank in pending.items():
            with suppress(EOFError):
                while rank not in progress and connection.poll(max(ends - time.monotonic(), 0)):
                    if found := read_message(connection).get("progress"):
                        progress[rank] = msgspec.convert(found, messages.Progress)
        return failures.hang(sorted(pending.values()), progress, self._hosts)

    def reply_to(self, request: Request[Reply]) -> Reply:
        replies: list[Any] = self.replies_to(request)
        reply: Any = replies[0]
        if isinstance(request, messages.Open):
            self._devices = replies
        elif isinstance(request, messages.Build):
            self._devices = [each.identity or device for each, device in zip(replies, self._devices, strict=True)]
            reply = combining.built(replies)
        elif isinstance(request, messages.Time):
            reply = combining.timed(replies, self._hosts, self._devices)
        elif isinstance(request, messages.WarmUp | messages.RunSteps):
            reply = combining.steps_ms(replies)
        return reply  # type: ignore[no-any-return]

    def ask(self, request: Request[Reply]) -> Reply:
        self.send(request)
        return self.reply_to(request)

    def pause(self) -> None:
        """Ranks on several nodes only sleep until their next request."""
        if self._local_agent:
            self._local_agent.pause()

    def resume(self) -> None:
        if self._local_agent:
            self._local_agent.resume()


AnyWorker = Worker | RankGroup


def sandbox_for(spec: RunSpec, log: Path, *own_files: Path) -> Sandbox:
    """For a worker that runs the user's code. That may print anything, so only its owner can read the log."""
    for file, mode in ((log, 0o600), *((file, 0o666) for file in own_files)):
        with suppress(OSError):
            file.touch(mode)
    return Sandbox(allowed=spec.allow_writes, own=list(map(str, (log, *own_files))), variables=list(spec.env))


@contextmanager
def worker_for(
    spec: RunSpec, server: Server, log: Path, deadline: float, sandbox: Sandbox | None = None
) -> Iterator[AnyWorker]:
    with ExitStack() as stack:
        if spec.ranks:
            group = RankGroup(server, log, deadline)
            group.start(spec, sandbox, stack)
            yield group
        else:
            yield stack.enter_context(server.worker(log, deadline, sandbox))
