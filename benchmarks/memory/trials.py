"""Targets: a planted hog or leak is named first in 19 of 20 trials. A remedy that is then applied fits its limit in 19
of 20, with the same gradients where it promises that. A prediction takes at most 5 s after imports, at any batch size.

The remedies need a GPU, and sharding needs several. The null GPU will do. The printed lines are run as they are.
"""

import argparse
import gc
import os
import random
import subprocess
import sys
from math import prod
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import networks
import torch
from helpers.memory import answers
from helpers.pairs import conclude, seconds, verdict

FILE = Path(networks.__file__)
MODEL = f"{FILE}:make"
QUICK = ("-t", "train", "--bs", 4, "--processes", 1, "--warmup", 1, "--steps", 2)
STEP = """optimizer.zero_grad()
{}
loss.backward()
optimizer.step()"""
WIDER = 6
TIMED = ("resnet50", "densenet121", "hf_Bert", "hf_T5", "hf_GPT2", "timm_vision_transformer", "word_lstm")


def planted(seed, kind, floats, *flags):
    position = random.Random(seed).randrange(1, 5)
    variables = "--env", f"SEED={seed}", "--env", f"PLANT={kind} {position} {floats}"
    return answers("run", MODEL, *QUICK, *variables, *flags)[0], str(position)


def hog_is_named(seed):
    """It has half to twice the bytes of the network's whole peak. Scratch space must lift the peak, so it has more."""
    kind = networks.HOGS[seed % 4]
    [plain] = answers("memory", MODEL, *QUICK, "--env", f"SEED={seed}")
    share = random.Random(seed).uniform(0.5, 2) + (kind == "scratch")
    result, layer = planted(seed, kind, round(share * plain["allocated_bytes"] / 4))
    return result["peak"]["parts"][0]["layer"] == layer


def leak_is_named(seed):
    """Its line must be right, and its bytes within 5%."""
    kind, floats = networks.LEAKS[seed % 4], round(2 ** random.Random(seed).uniform(10, 18))
    growth = planted(seed, kind, floats, "--stress", 2, "--no-profile")[0]["stress"]["growth"]
    size = 4 * (4 * prod(networks.network(seed)[1]) if kind == "output" else floats)
    [line] = (number for number, text in enumerate(FILE.read_text().splitlines(), 1) if text.endswith(f"# {kind}"))
    return bool(growth) and growth["where"] == f"{FILE}:{line}" and abs(growth["bytes_per_step"] / size - 1) <= 0.05


def trained(seed, size, device, how, steps):
    """Apply the lines, run some steps, and return the gradients."""
    model, shape = networks.network(seed)
    names = {"torch": torch, "model": model.to(device)}
    if "checkpoint" in how or "fully_shard" in how:
        exec(how, names)
    names["optimizer"] = torch.optim.Adam(model.parameters(), lr=1e-6)
    names |= {"loss_fn": lambda output, _: output.float().square().mean(), "targets": torch.empty(size), "y": None}
    names["inputs"] = names["x"] = torch.randn(size, *shape).to(device)
    step = how if "backward" in how else STEP.format(how if "loss =" in how else "loss = loss_fn(model(x), y)")
    for _ in range(steps):
        exec(step, names)
    return [parameter.grad for parameter in model.parameters()]


def room_and_remedies(seed, size, choose, wider=1):
    """The limit leaves 65% to 90% of what the allocator would reserve."""
    flags = MODEL, "-d", "cuda", "-t", "train", "--bs", size, "--env", f"SEED={seed}", "--env", f"WIDER={wider}"
    [plain] = answers("memory", *flags)
    room = round(choose.uniform(0.65, 0.9) * plain["reserved_bytes"])
    [found] = answers("memory", *flags, "--limit", f"{room + plain['total_bytes'] - plain['reserved_bytes']}B")
    return room, found["remedies"]


def remedy_fits(seed):
    """Each seed takes another of the remedies for one GPU."""
    choose = random.Random(seed)
    size = choose.randrange(300, 600)
    room, remedies = room_and_remedies(seed, size, choose)
    if not (remedies := [each for each in remedies if "FSDP" not in each["name"]]):
        return False
    remedy = remedies[seed % len(remedies)]
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        trained(seed, size, "cuda", remedy["how"], 3)
    except torch.OutOfMemoryError:
        print(f"seed {seed}: {remedy['name']} ran out of memory")
        return False
    if not remedy["same_gradients"]:
        return True
    old, new = (trained(seed, size, "cpu", how, 1) for how in ("", remedy["how"]))
    old, new = (torch.cat([each.flatten() for each in gradients]) for gradients in (old, new))
    return bool((old - new).norm() <= 1e-3 * old.norm())


def sharding_fits(seed):
    """The network is wide and its batch is small, so the weights and the optimizer fill the GPU."""
    room, remedies = room_and_remedies(seed, 2, random.Random(seed), WIDER)
    remedy = next((each for each in remedies if each["name"].startswith("shard over")), None)
    if remedy is None:
        return False
    ranks = remedy["name"].split()[2]
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"
    env = os.environ | {"WIDER": str(WIDER), "NULLGPU_COUNT": ranks}
    done = subprocess.run([*launcher, __file__, str(seed), str(room), remedy["how"]], env=env, check=False)
    return done.returncode == 0


def train_as_a_rank(seed, room, how):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    torch.cuda.set_per_process_memory_fraction(int(room) / torch.cuda.mem_get_info()[1])
    trained(int(seed), 2, "cuda", how, 3)
    torch.distributed.destroy_process_group()


def prediction_seconds():
    """Each further batch size of one command is one more prediction, without the imports."""
    longest = 0
    for name in TIMED:
        one, small, large = (
            seconds(lambda sizes=sizes, name=name: answers("memory", name, "-d", "cuda", "-t", "train", "--bs", sizes))
            for sizes in ("2", "2,3,4,5", "2,512,513,514")
        )
        print(f"{name}: {one:.1f} s with imports; then {(small - one) / 3:.1f} s, and {(large - one) / 3:.1f} s at 512")
        longest = max(longest, (small - one) / 3, (large - one) / 3)
    return longest


def main():
    kinds = {"hogs": hog_is_named, "leaks": leak_is_named, "remedies": remedy_fits, "sharding": sharding_fits}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*kinds, "speed"])
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=20)
    options = parser.parse_args()
    for name in (name for name in kinds if options.only in (None, name)):
        wrong = [
            seed for seed in range(options.first_seed, options.first_seed + options.trials) if not kinds[name](seed)
        ]
        right = options.trials - len(wrong)
        print(f"{name}: {right} of {options.trials}: {verdict(name, right >= 0.95 * options.trials)}. Wrong: {wrong}")
    if options.only in (None, "speed"):
        print(f"speed: {verdict('speed', prediction_seconds() <= 5)}")
    conclude()


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        train_as_a_rank(*sys.argv[1:])
    else:
        main()
