"""The ranks of one job. They take the same calls as one worker."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import msgspec

from benchsuite.results.spec import RunSpec
from benchsuite.runner import messages
from benchsuite.runner.launch import logs
from benchsuite.runner.launch.pool import POLL_S, Processes, Server, Stopped, WorkerProcess, read_message, reply_in
from benchsuite.runner.launch.ranks import agents, failures
from benchsuite.runner.launch.ranks.connections import LOOPBACK, Port, node_address
from benchsuite.runner.messages import Call, RankCalls, Reply, RunError, ServerCalls, WorkerCalls, call_of
from benchsuite.sandbox import Sandbox
from benchsuite.sandbox.leftovers import remove_abandoned, temporary_folder
from benchsuite.sandbox.overlay import Overlay

# After a sign that a rank has gone: how long to wait for the cause.
CAUSE_S = 5.0
# At the deadline: how long the ranks have to say where they are.
PROGRESS_S = 2.0
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}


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
            found = self._remote_agents(spec.nodes, port, sandbox, stack)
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
        for connection, _ in found:
            connection.send(sandbox)
        self._ask_agents(found, call_of(ServerCalls.preload, self._server.preloaded))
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
                    raise failures.of_death(death, self.hosts)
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
                    lost = RunError("crashed", f"{failures.named([rank], self.hosts)} ended before it was done")
                    signs.insert(sum(sign.status == "crashed" for sign in signs), lost)
                except RunError as error:
                    if not failures.is_of_a_peer(error):
                        raise failures.of_rank(rank, self.hosts, error) from None
                    signs.append(failures.of_rank(rank, self.hosts, error))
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
        return failures.hang(sorted(pending.values()), progress, self.hosts)

    def pause(self) -> None:
        """Ranks on several nodes only sleep until their next call."""
        if self._local_agent:
            self._local_agent.pause()

    def resume(self) -> None:
        if self._local_agent:
            self._local_agent.resume()
