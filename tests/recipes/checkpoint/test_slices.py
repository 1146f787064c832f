"""Reading part of a checkpoint: the right elements, and no more bytes than hold them."""

import itertools
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tp_layers.kernels.runtime.group import Group
from tp_layers.models.lm.config import ModelConfig
from tp_layers.models.lm.weights import Shard
from tp_layers.recipes.checkpoint import stored_tensor
from tp_layers.recipes.checkpoint.saving import Part, save_checkpoint
from tp_layers.recipes.checkpoint.shards import Checkpoint
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.train.state import _own_elements
from tp_layers.sharding import Sharding

from ranks import run_ranks

CUTS = {
    "columns": Sharding((5, 14), 1),
    "gates": Sharding((28, 3), 0, blocks=4),
    "bias": Sharding((28,), 0, blocks=4),
    "norm": Sharding((6,), None),
    "embedding.weight": Sharding((16, 2), 0),
    "large": Sharding((2048, 1024), 0),  # 8 MiB
}


def whole(name):
    shape = CUTS[name].whole_shape
    return torch.arange(1.0, math.prod(shape) + 1).view(shape)


def rank_of(size, rank):
    return Group("", rank, size)


def save(folder):
    """Two tensor-parallel ranks, each of whose shards two copies cut in mid-row."""
    copy, rank = divmod(dist.get_rank(), 2)
    parts = {}
    for name, cut in CUTS.items():
        shard = cut.shard(whole(name), rank_of(2, rank))
        start, stop = [0, shard.numel() // 2 - 1, None][copy : copy + 2]
        if cut.dim is not None or rank == 0:
            place = rank, cut.dim or 0, cut.blocks, shard.shape, start
            parts[name] = Part(shard.flatten()[start:stop].clone(), *place)
    state = {"step": 1, "updates": 1, "model": vars(ModelConfig()), "corpus": ""}
    state |= {"recipe": {}, "layout": {}, "loss_scaler": None}
    save_checkpoint(folder / "step-1", parts, state, folder / "tokenizer")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("slices")).joinpath("tokenizer").mkdir()
    run_ranks(4, save, folder=folder)
    return folder / "step-1"


def test_any_layout_gets_its_own_elements(folder):
    checkpoint, vocabulary = Checkpoint(folder), 11
    for name in CUTS.keys() - {"large"}:
        wanted, cut = whole(name), CUTS[name]
        assert torch.equal(checkpoint.read(name), wanted)
        if name == "embedding.weight":  # with more padding than was saved
            wanted = torch.cat([wanted[:vocabulary], torch.zeros(24 - vocabulary, 2)])
            cut = cut._replace(whole_shape=wanted.shape)
        if name == "columns":  # as for padded heads
            wanted = torch.cat([wanted[:, :vocabulary], torch.zeros(5, 18 - vocabulary)], 1)
            cut = cut._replace(whole_shape=wanted.shape)
        real = vocabulary if name in ("embedding.weight", "columns") else None
        for group in (rank_of(size, rank) for size in (1, 2, 3) for rank in range(size)):
            own, stored = cut.shard(wanted, group), checkpoint.stored(name)
            ends = sorted({0, 1, own.numel() // 3, own.numel() - 1, own.numel()})
            for start, stop in itertools.combinations(ends, 2):
                shard, elements = Shard(name, own, cut, group, real), range(start, stop)
                got = _own_elements(stored, shard, elements)
                assert torch.equal(got, own.flatten()[start:stop]), (name, group, elements)


def test_a_slice_is_checked_without_reading_the_rest(folder, tmp_path):
    for file in folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    file, wanted = Path(tmp_path, "rank-00000.safetensors"), whole("large")
    data = bytearray(file.read_bytes())
    data[data.index(wanted[300].numpy().tobytes())] ^= 1  # in the piece's second MiB
    file.write_bytes(data)
    stored = Checkpoint(tmp_path).stored("large")
    with mock.patch.object(stored_tensor, "checksums", wraps=stored_tensor.checksums) as read:
        assert torch.equal(stored.narrow(0, 10, 200), wanted[10:210])
    assert [call.args[0].nbytes for call in read.call_args_list] == [1 << 20]
    with pytest.raises(UserError, match=r"rank-00000\.safetensors is damaged"):
        stored.narrow(0, 255, 2)
