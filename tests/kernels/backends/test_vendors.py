"""The cuda and npu backends, against torch's real ops and torch_npu's wheel, on CPU ranks."""

import os
import re
import sys
import zipfile
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory

from tp_layers import stats
from tp_layers.kernels import BackendUnavailableError, FallbackWarning
from tp_layers.kernels.backends.vendor import npu
from tp_layers.kernels.lstm import vendor
from tp_layers.recipes.verify.layer_cases import check_lstm, check_mlp
from tp_layers.recipes.verify.op_cases import OPS, check_op, check_w8a16
from tp_layers.recipes.verify.setting import Setting

from mapped_memory import gpus
from ranks import on_ranks, run_ranks
from vendor_stand_ins import A2, A3, A950, NPU_OPS, ascend, calls, fused_lstm_cell

HALF = Setting(dtype=torch.float16)
WHEELS = Path(sys.prefix, "torch-npu")  # `make setup` downloads it; installed, it would break torch


def backend_of(check, *arguments, **options):
    before = Counter(stats())
    check(*arguments, **options)
    ((_, backend),) = Counter(stats()) - before
    return backend


@on_ranks(2, 3)
def test_cuda_ops_and_layers(tmp_path):
    size = dist.get_world_size()
    with gpus(tmp_path) as host:
        for op in OPS:
            for transposed in (False, True):
                sizes = [128] * size, 24, [0, 9, 5][:size], transposed
                assert backend_of(check_op, Setting(), op, *sizes) == "cuda"
        for op in host.ops.values():
            op.reset_mock()
        check_mlp(Setting("cuda"), (32 * size, 4, 16), 25)
        assert [op.call_count for op in host.ops.values()] == [2, 1]
        with pytest.warns(FallbackWarning, match="instead of cuda: .* equal shards"):
            assert (
                backend_of(check_op, Setting(), OPS[0], [128, 129, 130][:size], 8, [8] * size)
                == "shm"
            )


@on_ranks(2)
def test_cuda_allocates_once_and_stays_within_the_workspace(tmp_path):
    os.environ["TP_LAYERS_WORKSPACE_MB"] = "2"
    with gpus(tmp_path) as host:
        for op, most_rows in (("all_gather_matmul", 2048), ("matmul_reduce_scatter", 1024)):
            assert backend_of(check_op, Setting(), op, [most_rows] * 2, 256, [2, 2]) == "cuda"
            with pytest.raises(BackendUnavailableError, match="does not fit the workspace"):
                check_op(Setting("cuda"), op, [most_rows + 1] * 2, 256, [2, 2])
        assert host.allocator.sizes == [2 << 20]
        assert not any(_symmetric_memory._group_name_to_workspace_tensor.values())


@on_ranks(2)
def test_one_gpu_without_nvlink_moves_all_ranks(tmp_path):
    with gpus(tmp_path) as host, pytest.warns(FallbackWarning, match="rank 1: no NVLink"):
        host.nvlinks = 1 - dist.get_rank()
        assert backend_of(check_op, Setting(), OPS[0], [128, 128], 8, [8, 8]) == "shm"


@pytest.fixture(scope="module")
def wheel():
    if not WHEELS.is_dir():
        pytest.skip("`make setup` downloads torch_npu's wheel")
    with zipfile.ZipFile(max(WHEELS.glob("*.whl"))) as archive:
        yield archive


def record_npu_calls():
    at = HALF._replace(backend="npu")
    with ascend(A2) as torch_npu:
        for op in OPS:
            check_op(at, op, [2, 2], 256, [8, 8])
        check_w8a16(at, 5, 80, 24, "group", 32)
    calls = {name: getattr(torch_npu, name).call_args_list for name in NPU_OPS}
    return {name: [(call.args, call.kwargs) for call in made] for name, made in calls.items()}


def test_torch_npus_own_schemas_accept_our_calls(wheel):
    binary = wheel.read("torch_npu/lib/libtorch_npu.so")
    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        for name, made in run_ranks(2, record_npu_calls)[0].items():
            (schema,) = re.findall(rb"\0(%b\(Tensor[^\0]*)" % name.encode(), binary)
            library.define(schema.decode())
            library.impl(name, mock.Mock(side_effect=LookupError("accepted")), "CPU")
            assert made
            for arguments, keywords in made:
                with pytest.raises(LookupError, match="accepted"):
                    getattr(torch.ops.npu, name)(*arguments, **keywords)


def test_our_limits_are_in_torch_npus_own_docs(wheel):
    text = wheel.read("torch_npu/_op_plugin_docs.py").decode()
    gather, scatter, all_reduce = (
        re.search(rf'"{name}",\s*"""(.*?)"""', text, re.DOTALL)[1] for name in NPU_OPS
    )
    for chip in npu._CHIPS.values():
        for doc in (gather, scatter):
            ranks = re.search(rf"{chip.name}[^\n]*?支持(\d[\d、, ]*)卡", doc)[1]
            assert tuple(map(int, re.findall(r"\d+", ranks))) == chip.ranks
            assert f"[{npu._SMALLEST_K}, {npu._SIZE_LIMIT})" in doc
        assert (chip.name in all_reduce) == bool(chip.w8a16_ranks)


@pytest.mark.parametrize("chip", [A2, A3, A950])
@on_ranks(2, 3, 4)
def test_npu_takes_exactly_what_the_chip_can(chip):
    size = dist.get_world_size()
    able = size != 3 and chip != A950
    with ascend(chip):
        assert (backend_of(check_w8a16, HALF, 5, 80, 24, "channel") == "npu") == (
            able and chip == A2
        )
        for op in OPS:
            gathers = "gather" in op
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
                (HALF, [4, 7, 0, 2][:size], 256, [300] * size, False),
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
        assert calls == {"all_reduce": 4, "all_gather": 2, "reduce_scatter": 1}
        check_mlp(at, (4, 2, 256), 64, sequence_parallel=False)
        assert calls["all_reduce"] == 4  # that op is not for training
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
    with ascend(A2) as torch_npu:
        good = torch_npu.npu_mm_reduce_scatter_base
        wrong = lambda *args, **kwargs: good(*args, **kwargs) + dist.get_rank()  # noqa: E731
        broken = wrong if fault == "wrong" else RuntimeError
        torch_npu.npu_mm_reduce_scatter_base = mock.Mock(side_effect=broken)
        with pytest.warns(FallbackWarning, match=message) as seen:
            for op in OPS:
                backend = backend_of(check_op, HALF, op, [128, 128], 256, [256, 256])
                assert backend == ("npu" if "gather" in op else "shm")
            check_mlp(HALF, (64, 4, 256), 512)  # Column's backward has that op as a part
        assert len(seen) == 2  # the all-reduce is made of it too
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
        mock.patch.object(vendor, "ONE_DIRECTION_DEVICES", ("cpu",)),
        mock.patch.object(torch, "lstm", wraps=torch.lstm) as whole_layer,
    ):
        check_lstm(Setting(), 5, 3, 4, 7, num_layers=2)
        assert whole_layer.call_count == 2
        check_lstm(Setting(), 5, 3, 4, 7, [5, 1, 3])
        assert whole_layer.call_count == 2
        check_lstm(Setting(), 5, 3, 4, 7, num_layers=2, bidirectional=True)
        # With any other number of weights, torch_npu falls back to its legacy op.
        assert [len(call.args[2]) for call in whole_layer.call_args_list] == [4] * 6
