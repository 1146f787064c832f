"""The cuda and npu backends, against their ops' schemas and limits. No device is involved."""

import os
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tp_layers import stats
from tp_layers.kernels import BackendUnavailableError, FallbackWarning
from tp_layers.kernels.backends.vendor import cuda
from tp_layers.kernels.lstm import vendor
from tp_layers.recipes.verify.layer_cases import check_lstm, check_mlp
from tp_layers.recipes.verify.op_cases import OPS, check_op, check_w8a16
from tp_layers.recipes.verify.setting import Setting

from ranks import on_ranks
from vendor_stand_ins import A2, A3, A950, ascend, calls, fused_lstm_cell, gpus

HALF = Setting(dtype=torch.float16)


def backend_of(check, *arguments, **options):
    before = Counter(stats())
    check(*arguments, **options)
    ((_, backend),) = Counter(stats()) - before
    return backend


@on_ranks(2, 3)
def test_cuda_ops_and_layers():
    size = dist.get_world_size()
    with gpus():
        for op in OPS:
            for transposed in (False, True):
                sizes = [128] * size, 24, [0, 9, 5][:size], transposed
                assert backend_of(check_op, Setting(), op, *sizes) == "cuda"
        calls.clear()
        check_mlp(Setting("cuda"), (32 * size, 4, 16), 25)
        assert calls == {"fused_all_gather_matmul": 2, "fused_matmul_reduce_scatter": 1}
        with pytest.warns(FallbackWarning, match="instead of cuda: .* equal shards"):
            assert (
                backend_of(check_op, Setting(), OPS[0], [128, 129, 130][:size], 8, [8] * size)
                == "shm"
            )


@on_ranks(2)
def test_ranks_share_a_gpu_only_where_torch_allows_it():
    with gpus(), mock.patch.object(cuda.torch.cuda, "current_device", lambda: 0):
        sizes = OPS[0], [128, 128], 8, [8, 8]
        with pytest.raises(BackendUnavailableError, match=f"same GPU.* {cuda.ALLOW_SHARED_GPU}=1"):
            check_op(Setting("cuda"), *sizes)
        os.environ[cuda.ALLOW_SHARED_GPU] = "1"
        assert backend_of(check_op, Setting("cuda", group=dist.new_group()), *sizes) == "cuda"


@on_ranks(2)
def test_one_gpu_without_peer_access_moves_all_ranks():
    with (
        gpus(peer_access=dist.get_rank() == 0),
        pytest.warns(FallbackWarning, match="rank 1: no peer"),
    ):
        assert backend_of(check_op, Setting(), OPS[0], [128, 128], 8, [8, 8]) == "shm"


@pytest.mark.parametrize("chip", [A2, A3, A950])
@on_ranks(2, 3, 4)
def test_npu_takes_exactly_what_the_chip_can(chip):
    size = dist.get_world_size()
    with ascend(chip):
        for op in OPS:
            gathers, all_reduces = "gather" in op, op == "matmul_all_reduce"
            able = size != 3 and not (chip == A3 and all_reduces)
            for at, splits, shared, local, within_limits in [
                (HALF, [4] * size, 256, [300] * size, True),
                (
                    HALF,
                    [4] * size,
                    256,
                    [0, 7, 300, 256][:size],
                    True,
                ),  # local sizes decide nothing
                (HALF, [4] * size, 255, [300] * size, not gathers),
                (HALF, [1] * size, 65535, [2] * size, False),
                (HALF, [4, 5, 0, 1][:size], 256, [300] * size, all_reduces),
                (HALF, [0] * size, 256, [300] * size, False),
                (Setting(), [4] * size, 256, [300] * size, False),
            ]:
                backend = backend_of(check_op, at, op, splits, shared, local)
                assert (backend == "npu") == (able and within_limits), (
                    op,
                    at,
                    splits,
                    shared,
                    local,
                )


@on_ranks(2)
def test_npu_w8a16_layers_and_a_local_k_past_the_limit():
    at = HALF._replace(backend="npu")
    with ascend(A2):
        check_op(at, "matmul_reduce_scatter", [2, 2], 8, [70000, 300])
        check_op(at, "matmul_all_reduce", [2, 2], 8, [300, 70000])
        calls.clear()
        for per, group_size in (("tensor", 0), ("channel", 0), ("group", 32), ("group", 96)):
            check_w8a16(at, 5, 80, 24, per, group_size)
        check_mlp(at, (4, 2, 256), 64)
        assert calls == {"all_reduce": 4, "w8a16": 4, "all_gather": 2, "reduce_scatter": 1}
        with pytest.raises(BackendUnavailableError, match="fp16 and bf16 only"):
            check_op(Setting("npu"), OPS[0], [2, 2], 256, [8, 8])


@on_ranks(2)
def test_atlas_a2_fuses_on_one_group_only():
    with ascend(A2):
        assert backend_of(check_op, HALF, OPS[0], [2, 2], 256, [8, 8]) == "npu"
        with pytest.warns(FallbackWarning, match="one group only"):
            other = HALF._replace(group=dist.new_group())
            assert backend_of(check_op, other, OPS[0], [2, 2], 256, [8, 8]) == "shm"


@pytest.mark.parametrize("fault, message", [("wrong", "rank 1: .* differs"), ("raises", "raised")])
@on_ranks(2)
def test_an_op_that_fails_the_self_check_leaves_the_others_serving(fault, message):
    with ascend(A950) as torch_npu:
        good = torch_npu.npu_mm_reduce_scatter_base
        wrong = lambda *args, **kwargs: good(*args, **kwargs) + dist.get_rank()  # noqa: E731
        torch_npu.npu_mm_reduce_scatter_base = (
            wrong if fault == "wrong" else mock.Mock(side_effect=RuntimeError)
        )
        with pytest.warns(FallbackWarning, match=message) as seen:
            for op in OPS:
                backend = backend_of(check_op, HALF, op, [128, 128], 256, [256, 256])
                assert backend == ("shm" if op == "matmul_reduce_scatter" else "npu")
            check_mlp(HALF, (64, 4, 256), 512)  # Column's backward has that op as a part
        assert len(seen) == 1
        with pytest.raises(BackendUnavailableError, match=message):
            check_op(HALF._replace(backend="npu"), "matmul_reduce_scatter", [2, 2], 256, [8, 8])


@on_ranks(2)
def test_npu_takes_no_group_that_spans_hosts():
    calls.clear()
    with (
        ascend(A3),
        mock.patch("socket.gethostname", return_value=f"host-{dist.get_rank()}"),
        pytest.warns(FallbackWarning, match="instead of npu: .*spans hosts"),
    ):
        assert backend_of(check_op, HALF, OPS[0], [128, 128], 256, [8, 8]) != "npu"
    assert not calls


@on_ranks(1, 2)
def test_lstm_on_the_devices_fused_cell():
    with fused_lstm_cell():
        for dtype in (torch.float64, torch.bfloat16):
            calls.clear()
            check_lstm(
                Setting(dtype=dtype), 5, 3, 4, 7, [5, 1, 3], bidirectional=True, route="units"
            )
            assert calls == {"cell": 10, "cell_backward": 10}


@on_ranks(1)
def test_lstm_on_one_ascend_device_calls_what_nn_lstm_calls():
    is_fastest = vendor.is_fastest
    with (
        mock.patch.object(vendor, "is_fastest", lambda _, *layer: is_fastest("npu", *layer)),
        mock.patch.object(torch, "lstm", wraps=torch.lstm) as whole_layer,
    ):
        check_lstm(Setting(), 5, 3, 4, 7, num_layers=2)
        assert whole_layer.call_count == 2
        check_lstm(Setting(), 5, 3, 4, 7, [5, 1, 3])
        assert whole_layer.call_count == 2
