"""Starts the ranks of one node with torch's launcher."""

import os
import signal
import socket
import tempfile

from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from benchsuite.machine import cgroup
from benchsuite.runner import messages
from benchsuite.runner.worker import forking
from benchsuite.runner.worker.ranks.rank import serve_rank

_stores: list[TCPStore] = []


def open_store(bind_address: str) -> int:
    """torch's own would listen on every address. The launcher finds this store by its port, and shares it."""
    listener = socket.create_server((bind_address, 0), backlog=socket.SOMAXCONN)
    port: int = listener.getsockname()[1]
    _stores.append(TCPStore(bind_address, port, None, True, multi_tenant=True, master_listen_fd=listener.detach()))
    return port


def start_ranks(launch: messages.Launch) -> messages.Death | None:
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
        if forking.fork_works():  # On MIG and without NVML, making the config has started the driver.
            elastic_launch(config, serve_rank)(launch)
        else:
            python, *arguments = forking.command_for(f"{serve_rank.__module__}:serve_rank", launch)
            elastic_launch(config, python)(*arguments)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        out_of_memory = failure.exitcode == -signal.SIGKILL and cgroup.oom_kills() > oom_kills
        return messages.Death(rank, failure.exitcode, out_of_memory)
    return None
