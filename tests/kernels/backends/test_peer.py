"""`peer`'s numbers and barriers, on CPU ranks that map each other's memory.

Its streams are checked in tests/test_simulator.py.
"""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tp_layers.kernels import BackendUnavailableError
from tp_layers.kernels.backends import peer
from tp_layers.recipes.verify.layer_cases import check_mlp
from tp_layers.recipes.verify.op_cases import OPS, check_op
from tp_layers.recipes.verify.setting import Setting

from mapped_memory import gpus
from ranks import on_ranks


@on_ranks(3, 4)
def test_ops_and_layers(tmp_path):
    size = dist.get_world_size()
    with gpus(tmp_path) as host:
        for chunks in (None, 2, 3):
            at = Setting("peer", torch.float64, chunks=chunks)
            for seed, op in enumerate(sorted(OPS[:3] * 3)):
                check_op(at, op, [5] * size, 6, [0, 3, 4, 2][:size], seed=seed)
            for keep_gathered in (False, True):
                check_mlp(at, (2 * size, 3, 4), 7, keep_gathered=keep_gathered)
        check_op(at, OPS[0], [4000] * size, 100, [1] * size)
        assert host.allocator.sizes == [16 << 20]
        with pytest.raises(BackendUnavailableError, match="equal shards"):
            check_op(at, OPS[0], [1, 2, 3, 4][:size], 6, [3] * size)


@on_ranks(2)
def test_a_timing_does_not_try_it(tmp_path):
    os.environ.update(TP_LAYERS_TUNE="1", TP_LAYERS_CACHE_DIR=str(tmp_path))
    with gpus(tmp_path), mock.patch.object(peer.PeerBackend, "__init__", autospec=True) as opening:
        check_op(Setting(), OPS[0], [128, 128], 8, [8, 8])
    assert list(tmp_path.glob("choice-*")) or dist.get_rank()
    opening.assert_not_called()


@pytest.mark.parametrize("size, together", [(2, 1), (8, 1), (8, 2), (8, 4), (6, 4), (6, 9)])
def test_no_gpu_serves_two_peers_at_once(size, together):
    batches = [peer._batches(rank, size, together) for rank in range(size)]
    orders = [[other for ranks in own for other in ranks] for own in batches]
    assert all(sorted([rank, *order]) == [*range(size)] for rank, order in enumerate(orders))
    assert all(len(set(position)) == size for position in zip(*orders, strict=True))
    assert all(max(ranks) - min(ranks) < len(ranks) for own in batches for ranks in own)


@on_ranks(2)
def test_a_wrong_backward_pass_is_caught_at_first_use(tmp_path):
    right = peer.PeerBackend.column_backward
    with (
        gpus(tmp_path),
        mock.patch.object(peer.PeerBackend, "column_backward", lambda *a: 2 * right(*a)),
        pytest.raises(BackendUnavailableError, match="its column_backward differs"),
    ):
        check_mlp(Setting("peer"), (4, 3, 4), 7)
