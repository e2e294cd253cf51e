"""Assigns local runs to devices. Each device has a queue, and executes one run at a time."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from benchsuite.runner.messages import DeviceIdentity

# Stands for the device of a run on several ranks.
ALL_GPUS = "all GPUs"


@dataclass
class DeviceQueue:
    """`keys` identify its hardware across processes. Other devices also take entries from `shared`."""

    device: str
    keys: list[str]
    own: list[int] = field(default_factory=list)
    shared: deque[int] = field(default_factory=deque)

    def __iter__(self) -> Iterator[int]:
        yield from self.own
        with suppress(IndexError):
            while True:
                yield self.shared.popleft()


def stages(devices: Mapping[int, str], gpus: Sequence[DeviceIdentity], cpu_key: str) -> list[list[DeviceQueue]]:
    """`devices` has each entry's device. Stages run one after another, and the queues of a stage run in parallel.

    A GPU run also needs the CPU, so only GPUs share a stage. `cuda` means any GPU with the same name as the first.
    """
    any_gpu: deque[int] = deque()
    on_gpus = {
        f"cuda:{number}": DeviceQueue(f"cuda:{number}", [str(gpu.device_uuid)]) for number, gpu in enumerate(gpus)
    }
    for queue, gpu in zip(on_gpus.values(), gpus, strict=True):
        if gpu.device_name == gpus[0].device_name:
            queue.shared = any_gpu
    others: dict[str, DeviceQueue] = {}
    for index, device in devices.items():
        if device == "cuda" and gpus:
            any_gpu.append(index)
        elif device in on_gpus:
            on_gpus[device].own.append(index)
        elif device == ALL_GPUS:
            others.setdefault(device, DeviceQueue("cuda", sorted(str(gpu.device_uuid) for gpu in gpus))).own.append(
                index
            )
        else:
            others.setdefault(device, DeviceQueue(device, [cpu_key if device == "cpu" else device])).own.append(index)
    sharing = [queue for queue in on_gpus.values() if queue.shared][: len(any_gpu)]
    parallel = [queue for queue in on_gpus.values() if queue.own or queue in sharing]
    return [[queue] for queue in others.values()] + ([parallel] if parallel else [])
