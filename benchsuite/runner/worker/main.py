"""A worker: one process that opens one workload, and answers the controller's calls."""

import faulthandler
import os
import resource
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchsuite.results.masked import remember_secrets
from benchsuite.results.spec import RunSpec
from benchsuite.runner import messages
from benchsuite.runner.messages import Call, Changes, Death, DeviceIdentity, Launch, Predicted, Setup
from benchsuite.runner.worker import applying, devices, heap, imports, resident
from benchsuite.runner.worker.errors import as_run_error
from benchsuite.runner.worker.workloads import Workload
from benchsuite.zoo.model import check_device
from benchsuite.zoo.registry import workload_of

# The share of free GPU memory that the batch size search may use. The rest is for libraries and fragmentation.
DEVICE_SHARE = 0.95
# In these calls, NotImplementedError means that a setting is unsupported.
BUILDING_CALLS = ("identify_device", "open", "build", "check_accuracy", "record", "predict_memory")


def work(descriptor: int) -> None:
    connection, worker = Connection(descriptor), Worker()
    os.set_inheritable(descriptor, False)
    faulthandler.enable()
    faulthandler.register(messages.SHOW_STACK)
    with suppress(EOFError, ConnectionError):
        while True:
            messages.send_reply(connection, worker.answer(connection.recv()))
    os.kill(os.getpid(), messages.STOP)


class Worker(messages.WorkerCalls):
    workload: Workload

    def answer(self, call: Call[Any]) -> Any:
        """Return the reply, or a RunError."""
        try:
            return call.on(self if hasattr(self, call.name) else self.workload)
        except BaseException as error:  # A model that calls sys.exit() has failed too.
            return as_run_error(error, while_building=call.name in BUILDING_CALLS)

    def open(self, spec: RunSpec, device: str, setup: Setup) -> DeviceIdentity:
        remember_secrets(spec)
        if spec.ranks:  # As under torchrun.
            device = "cpu" if spec.device_type == "cpu" else f"cuda:{os.environ['LOCAL_RANK']}"
            if "OMP_NUM_THREADS" not in os.environ:
                torch.set_num_threads(1)
        if setup.working_folder:
            os.chdir(setup.working_folder)
        if setup.code != messages.Imports():
            imports.apply(setup.code)
        if setup.model_file and setup.model_copy:
            imports.use_snapshot(setup.model_file, setup.model_copy)
        check_device(chosen := torch.device(device))
        if chosen.index is not None:
            torch.accelerator.set_device_index(chosen)
        if spec.threads:
            torch.set_num_threads(spec.threads)
        if setup.keeps_threads:
            applying.keep_threads()
        module = import_module(f"benchsuite.runner.worker.workloads.{workload_of(spec)}")
        self.workload = module.WORKLOAD(spec, chosen, setup)
        return devices.identity(chosen)

    def list_gpus(self) -> list[DeviceIdentity]:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return [devices.identity(torch.device("cuda", index)) for index in range(count)]

    def identify_device(self, device: str) -> DeviceIdentity:
        check_device(torch.device(device))
        return devices.identity(torch.device(device))

    def limit_memory(self, host_bytes: int) -> int | None:
        if self.workload.device.type == "cpu":
            return resident.limit_growth(host_bytes)
        if self.workload.device.type != "cuda":
            return None
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(DEVICE_SHARE * free_bytes / total_bytes)
        return int(DEVICE_SHARE * free_bytes)

    def predict_memory(self, spec: RunSpec, setup: Setup, changes: Changes) -> Predicted:
        from benchsuite.runner.worker.predicting import predict  # It needs private interfaces of torch.

        def opened() -> Workload:
            self.open(spec, spec.device, setup)
            return self.workload

        return predict(spec, changes, opened)

    def list_imports(self) -> list[str]:
        return imports.imported_files()

    def shuffle_heap(self, seed: int) -> None:
        heap.shuffle(seed)

    def count_page_faults(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    def hold_heap(self) -> None:
        heap.hold()

    def move_to_core(self, core: int) -> None:
        allowed = os.sched_getaffinity(0)
        if core in allowed:
            os.sched_setaffinity(0, {core})
            os.sched_setaffinity(0, allowed)

    def open_store(self, bind_address: str) -> int:
        from benchsuite.runner.worker import ranks  # It imports torch's launcher.

        return ranks.open_store(bind_address)

    def start_ranks(self, launch: Launch) -> Death | None:
        from benchsuite.runner.worker import ranks

        return ranks.start_ranks(launch, Worker().answer)
