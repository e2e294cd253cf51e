"""Which local runs may go side by side: a lane is one device, and its runs take turns."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from benchsuite.runner.messages import DeviceIdentity


@dataclass
class Lane:
    """`key` names the hardware, the same in every process. `shared` is a queue that other lanes draw from too."""

    device: str
    key: str
    own: list[int] = field(default_factory=list)
    shared: deque[int] = field(default_factory=deque)

    def __iter__(self) -> Iterator[int]:
        yield from self.own
        with suppress(IndexError):
            while True:
                yield self.shared.popleft()


def stages(devices: Mapping[int, str], gpus: Sequence[DeviceIdentity], cpu_key: str) -> list[list[Lane]]:
    """`devices` has each entry's device. The stages run one after another, and a stage's lanes at once.

    A GPU's run needs the CPU too, so only GPUs share a stage. Plain `cuda` goes to any GPU of the first one's kind.
    """
    anywhere: deque[int] = deque()
    gpu_lanes = {f"cuda:{number}": Lane(f"cuda:{number}", str(gpu.device_uuid)) for number, gpu in enumerate(gpus)}
    for lane, gpu in zip(gpu_lanes.values(), gpus, strict=True):
        if gpu.device_name == gpus[0].device_name:
            lane.shared = anywhere
    others: dict[str, Lane] = {}
    for index, device in devices.items():
        if device == "cuda" and gpus:
            anywhere.append(index)
        elif device in gpu_lanes:
            gpu_lanes[device].own.append(index)
        else:
            others.setdefault(device, Lane(device, cpu_key if device == "cpu" else device)).own.append(index)
    helping = [lane for lane in gpu_lanes.values() if lane.shared][: len(anywhere)]
    together = [lane for lane in gpu_lanes.values() if lane.own or lane in helping]
    return [[lane] for lane in others.values()] + ([together] if together else [])
