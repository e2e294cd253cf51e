"""Reading a checkpoint's files, without running any code in them."""

import argparse
import collections
import copy
import enum
import json
import os
import pickle
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as distributed
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save, save_file
from torch.utils.serialization import config as serialization_config
from zoo.loading.saving import Net, assert_has, load, saved

from benchsuite.errors import UsageError
from benchsuite.zoo.loading.checkpoints.formats import read_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")

WRITERS = {
    "zip": torch.save,
    "protocol 5": lambda content, path: torch.save(content, path, pickle_protocol=5),
    "legacy": lambda content, path: torch.save(content, path, _use_new_zipfile_serialization=False),
    "pickle": lambda content, path: path.write_bytes(pickle.dumps(content)),
}


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    def write(content):
        WRITERS[request.param](content, tmp_path / "last.ckpt")
        return tmp_path / "last.ckpt"

    return write


def test_objects_of_any_class_may_be_beside_or_around_the_weights(write):
    state = Net().state_dict()
    others = [np.float64(0.5), np.arange(3), np.random.default_rng(0), Path("a"), enum.EnumCheck.UNIQUE, {1}, b"\xff"]
    others += [collections.deque([1]), collections.defaultdict(list, a=[1]), torch.device("cpu")]
    content = {"args": argparse.Namespace(lr=0.1), "others": others, "run": argparse.Namespace(net=state)}
    assert_has(load(write(content)), state)
    assert_has(load(write(collections.defaultdict(list, state))), state)


def test_a_whole_pickled_module(write):
    net = Net()
    net.cache += 1
    for content in (net, {"model": torch.nn.DataParallel(net), "optimizer": torch.optim.SGD(net.parameters())}):
        assert_has(load(write(content)), net.state_dict())


@pytest.mark.parametrize(
    "convert", [torch.jit._script.script, lambda net: torch.jit._trace.trace(net, torch.ones(2, 3))]
)
def test_a_torchscript_archive(convert, tmp_path, monkeypatch):
    net = Net().eval()
    convert(net).save(tmp_path / "net.pt")
    monkeypatch.delattr(torch._C, "import_ir_module")  # It would run the archive's __setstate__.
    assert_has(load(tmp_path / "net.pt"), net.state_dict())


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def test_no_code_in_a_file_is_run(write, tmp_path, monkeypatch):
    marks = tmp_path / "marks"
    marks.mkdir()
    nested = pickle.dumps(Call(os.mkdir, str(marks / "nested")))
    calls = [
        Call(os.mkdir, str(marks / "mkdir")),
        Call(os.system, f"touch {marks}/system"),
        Call(exec, f"open('{marks}/exec', 'w')"),
        Call(torch.storage._load_from_bytes, nested),
        Call(torch._tensor._rebuild_from_type_v2, os.mkdir, torch.Tensor, (str(marks / "argument"),), {}),
    ]
    state = Net().state_dict()
    assert_has(load(write({"net": state, "calls": calls})), state)
    (tmp_path / "imported.py").write_text(f"open('{marks}/import', 'w')\nclass Config: ...")
    monkeypatch.syspath_prepend(tmp_path)
    for name, content in {"a.pt": b"\x80\2cimported\nConfig\n)R.", ".metadata": nested}.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(UsageError):
            load(tmp_path / name)
    assert list(marks.iterdir()) == []
    pickle.loads(nested)
    assert list(marks.iterdir()) == [marks / "nested"]


DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.complex128, torch.bool]
DTYPES += [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]


@given(dtype=st.sampled_from(DTYPES), shape=st.lists(st.integers(0, 4), min_size=2, max_size=4), step=st.integers(1, 2))
def test_tensors_are_read_exactly(write, dtype, shape, step):
    base = (100 * torch.rand(shape, dtype=dtype if dtype.is_complex else None)).to(dtype)
    tensors = [base, base.transpose(0, 1)[1::step], base.conj(), base.expand(2, *shape), base.sum()]
    tensors.append(torch.nn.Parameter(base.clone(), requires_grad=False))
    read = read_checkpoint(write({"tensors": tensors, "args": argparse.Namespace()}))
    torch.testing.assert_close(read["tensors"], tensors, rtol=0, atol=0)


def test_a_file_without_checksums(tmp_path):
    state = Net().state_dict()
    with serialization_config.patch({"save.compute_crc32": False}):
        path = saved(tmp_path, {"net": state, "args": argparse.Namespace()})
    assert_has(load(path), state)


@given(share=st.floats(0, 0.999), is_safetensors=st.booleans())
def test_a_file_that_is_cut_short_is_refused(write, share, is_safetensors):
    path = write({"net": Net().state_dict()})
    content = save(Net().state_dict()) if is_safetensors else path.read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(UsageError, match=r"last\.ckpt (cannot be read|is not from)"):
        load(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "starts with b'<!DOCTYPE html>'"),
        (b"", "is empty"),
        pytest.param(tarfile.TarInfo("storages").tobuf(), "is a tar archive", id="tar"),
    ],
)
def test_a_file_that_is_no_checkpoint_is_named(content, cause, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize("name", ["weights", "net.bin", "NET.SAFETENSORS", os.fsdecode(b"caf\xe9.safetensors")])
def test_the_content_decides_the_format(name, tmp_path):
    state = Net().state_dict()
    (tmp_path / name).write_bytes(save(state))
    assert_has(load(tmp_path / name), state)
    (tmp_path / name).write_bytes(saved(tmp_path, state).read_bytes())
    assert_has(load(tmp_path / name), state)


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize(("name", "writer"), [("model{}.safetensors", save_file), ("pytorch_model{}.bin", torch.save)])
def test_a_folder_of_shards(name, writer, indexed, tmp_path):
    state = Net().state_dict()
    shard_of = {key: name.format(f"-0000{index % 2 + 1}-of-00002") for index, key in enumerate(state)}
    for shard in set(shard_of.values()):
        writer({key: state[key] for key in state if shard_of[key] == shard}, tmp_path / shard)
    if indexed:
        (tmp_path / f"{name.format('')}.index.json").write_text(json.dumps({"weight_map": shard_of}))
    saved(tmp_path, argparse.Namespace(), "training_args.bin")
    assert_has(load(tmp_path), state)
    (tmp_path / shard).unlink()
    with pytest.raises(UsageError, match=shard if indexed else "missing"):
        load(tmp_path)


def test_a_folder_of_whole_checkpoints(tmp_path):
    with pytest.raises(UsageError, match=r"has no \.safetensors"):
        load(tmp_path)
    state = Net().state_dict()
    saved(tmp_path, state, "epoch1.pt")
    assert_has(load(tmp_path), state)
    saved(tmp_path, Net().state_dict(), "epoch2.pt")
    with pytest.raises(UsageError, match=r"several checkpoints: epoch1\.pt, epoch2\.pt"):
        load(tmp_path)
    saved(tmp_path, state, "pytorch_model.bin")
    assert_has(load(tmp_path), state)


def test_a_folder_of_torch_distributed_checkpoint(tmp_path):
    state = Net().state_dict()
    moments = {key: {"exp_avg": value + 1} for key, value in state.items()}
    distributed.save({"app": {"net": copy.copy(state), "optimizer": moments, "step": 3}}, checkpoint_id=tmp_path)
    assert_has(load(tmp_path), state)
    (shard,) = tmp_path.glob("*.distcp")
    shard.write_bytes(shard.read_bytes()[:1000])
    with pytest.raises(UsageError, match=r"distcp cannot be read"):
        load(tmp_path)


RANK = """
import os, sys, torch, torch.distributed.checkpoint
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
rank, folder = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
state = torch.load(f"{folder}/last.ckpt")
state = {key: distribute_tensor(one, mesh, [Shard(one.dim() - 1)]) if one.dim() else one for key, one in state.items()}
torch.distributed.checkpoint.save({"net": state}, checkpoint_id=f"{folder}/sharded")
torch.save(state, f"{folder}/rank{rank}.pt")
torch.distributed.barrier()
os._exit(0)  # A thread of gloo that frees a tensor while Python shuts down aborts the process.
"""


@pytest.mark.slow
def test_the_chunks_of_two_ranks_are_joined_and_one_rank_s_part_is_refused(tmp_path):
    state = Net().state_dict()
    saved(tmp_path, state)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, rank, tmp_path], env=environment) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert_has(load(tmp_path / "sharded"), state)
    import torch.distributed.tensor  # noqa: F401 (torch.load then makes real DTensors)

    with pytest.raises(UsageError, match="not a plain tensor"):
        load(tmp_path / "rank0.pt")
