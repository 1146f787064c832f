"""`compress="int8"` on real ranks."""

import os
import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from tp_layers import ColumnParallelLinear, RowParallelLinear, gather_sequence
from tp_layers.kernels import BackendUnavailableError, FallbackWarning, RankMismatchError, coc_ops
from tp_layers.kernels.backends.plain import PlainBackend
from tp_layers.kernels.comm.wire import Wire
from tp_layers.recipes.verify.int8_cases import check_compressed_op
from tp_layers.recipes.verify.layer_cases import check_mlp
from tp_layers.recipes.verify.op_cases import OPS, check_op
from tp_layers.recipes.verify.setting import Setting

from ranks import on_ranks

INT8 = Setting(compress="int8")


@on_ranks(2, 3)
def test_ops_and_layers_are_close_to_exact():
    os.environ["TP_LAYERS_WORKSPACE_MB"] = "0.07"
    size = dist.get_world_size()
    for backend, chunks, dtype in [
        ("pipeline", None, torch.float32),
        ("pipeline", 3, torch.bfloat16),
        ("plain", None, torch.float16),
        ("plain", 2, torch.float32),
        ("reference", None, torch.float64),
    ]:
        at = INT8._replace(backend=backend, chunks=chunks, dtype=dtype)
        for op in OPS:
            assert check_compressed_op(at, op, [200] * size, 130) > 0.002, "nothing was rounded"
            for splits in ([150, 0, 7], [1, 2, 1], [0] * 3):
                check_compressed_op(at, op, splits[:size], 64)
        for options in ({}, {"keep_gathered": True}, {"sequence_parallel": False}):
            check_mlp(at, (24, 3, 128), 33, tolerance=0.04, **options)
        check_mlp(at, (299, 2, 128), 33, tolerance=0.04)  # too large to hold
        check_mlp(at, (7, 3, 128), 33, tolerance=0.04, frozen=["input"])


@pytest.mark.parametrize("hosts", ["aaaa", "aabb", "abaa"])
@on_ranks(4)
def test_more_ranks_and_relays_do_not_round_a_term_again_and_again(hosts):
    with mock.patch.object(socket, "gethostname", lambda: hosts[dist.get_rank()]):
        for backend in ("pipeline", "plain"):
            at = INT8._replace(backend=backend, chunks=2)
            once = check_compressed_op(at, "all_gather_matmul", [128] * 4, 128)
            for op, roundings in (("matmul_reduce_scatter", 1), ("matmul_all_reduce", 2)):
                most = 1.05 * once * (roundings + (hosts != "aaaa")) ** 0.5
                assert check_compressed_op(at, op, [128] * 4, 128) < most
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        check_compressed_op(at, "matmul_reduce_scatter", [128] * 4, 128)
    sends = [call.kwargs["input_split_sizes"] for call in exchange.call_args_list]
    far = sum(
        n for row in sends for host, n in zip(hosts, row, strict=True) if host != hosts[at.rank]
    )
    assert hosts != "aabb" or far == 128  # one sum, not a term for each rank over there


@on_ranks(2)
def test_a_layer_sends_33_bytes_for_64_and_recomputes_the_same():
    def step(compress, recompute=False):
        torch.manual_seed(0)
        options = {"backend": "pipeline", "compress": compress, "dtype": torch.bfloat16}
        column = ColumnParallelLinear(128, 8, **options)
        mlp = torch.nn.Sequential(column, RowParallelLinear(8, 128, False, **options))
        x = torch.randn(40, 128, dtype=torch.bfloat16, requires_grad=True)
        mlp(x)
        with mock.patch.object(Wire, "post", autospec=True, side_effect=post) as spy:
            (
                checkpoint(mlp, x, use_reentrant=False) if recompute else mlp(x)
            ).square().sum().backward()
        sent = sum(tensor.nbytes for call in spy.call_args_list for _, tensor in call.args[2])
        return sent, [x.grad, *(parameter.grad for parameter in mlp.parameters())]

    post = Wire.post
    sent, grads = step("int8")
    assert sent / step(None)[0] == 33 / 64
    assert all(map(torch.equal, grads, step("int8", recompute=True)[1]))


@on_ranks(2)
def test_what_stays_exact():
    with pytest.warns(FallbackWarning, match="shm ignores compress"):
        for op in OPS:
            check_op(INT8, op, [9, 9], 128, [8, 8])
    for op in OPS:  # packing would make such narrow rows longer
        check_op(INT8._replace(backend="pipeline"), op, [9, 9], 16, [8, 8])
    os.environ.update(TP_LAYERS_COMPRESS="int8", TP_LAYERS_BACKEND="pipeline")
    assert check_compressed_op(Setting(), OPS[0], [9, 9], 128) > 0.002
    whole = torch.arange(4 * 128.0).view(4, 128).sin()
    assert torch.equal(gather_sequence(INT8.share(whole)), whole)


@pytest.mark.parametrize("one_host", [True, False])
@on_ranks(2)
def test_ranks_that_come_to_disagree_all_get_an_error_and_go_on(one_host):
    if not one_host:
        os.environ["TP_LAYERS_SHM_DIR"] = "/missing"
    own = "int8" if dist.get_rank() else None
    for backend in ["pipeline", "plain", "reference"] + ["shm"] * one_host:
        at = Setting(backend)
        for op in OPS:
            check_op(at, op, [9, 9], 128, [8, 8])
            check_compressed_op(at._replace(compress="int8"), op, [9, 9], 128)
            with pytest.raises(RankMismatchError, match="compress=int8"):
                check_compressed_op(at._replace(compress=own), op, [9, 9], 128)
        check_mlp(at, (24, 3, 128), 33)


@on_ranks(2)
def test_bad_settings_are_named():
    x, weight, out = torch.ones(2, 64), torch.ones(64, 64), torch.ones(2, 64)
    with pytest.raises(ValueError, match="compress must be \"int8\" if it is set, got 'fp8'"):
        coc_ops.matmul_all_reduce(x, weight, out, compress="fp8")
    with (
        mock.patch.object(PlainBackend, "compresses", False),
        pytest.raises(BackendUnavailableError, match="it cannot compress"),
    ):
        coc_ops.matmul_all_reduce(x, weight, out, compress="int8", backend="plain")


@on_ranks(2)
def test_a_timing_keeps_compressed_and_exact_calls_apart(tmp_path):
    missing = str(tmp_path / "missing")
    os.environ.update(
        TP_LAYERS_TUNE="1", TP_LAYERS_CACHE_DIR=str(tmp_path), TP_LAYERS_SHM_DIR=missing
    )
    assert check_compressed_op(INT8, OPS[2], [128, 128], 64) > 0.002
    check_op(Setting(), OPS[2], [128, 128], 64, [8, 8])
    assert len(list(tmp_path.glob("choice-*.json"))) == 2
