"""What stands in for an NPU: its ops on CPU ranks, with their limits enforced."""

import contextlib
import sys
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from tp_layers.kernels.backends.vendor import npu

calls = Counter()

NPU_OPS = ("npu_all_gather_base_mm", "npu_mm_reduce_scatter_base", "npu_mm_all_reduce_base")
A2, A3, A950 = "Ascend910B3", "Ascend910_9391", "Ascend950PR_9599"
_RANKS = {A2: (2, 4, 8), A3: (2, 4, 8, 16)}
_ALL_REDUCE_RANKS = {A2: (1, 2, 4, 8), A3: ()}


class _Ascend:
    def __init__(self, chip):
        self.chip, self.communicators = chip, set()

    def _enter(self, op, left, right, hcom, ranks, sizes_of_k):
        calls[op] += 1
        group = dist.distributed_c10d._resolve_process_group(hcom)
        self.communicators.add(hcom)
        assert self.chip != A2 or len(self.communicators) == 1
        assert group.size() in ranks[self.chip]
        assert left.dtype in (torch.float16, torch.bfloat16) and left.dim() == right.dim() == 2
        assert left.is_contiguous() and (right.is_contiguous() or right.T.is_contiguous())
        assert left.shape[1] in sizes_of_k and left.numel() and right.numel()
        return group

    def npu_all_gather_base_mm(self, input, x2, hcom, world_size, *, gather_output=True):
        group = self._enter("all_gather", input, x2, hcom, _RANKS, range(256, 65535))
        shards = [torch.empty_like(input) for _ in range(world_size)]
        dist.all_gather(shards, input, group)
        whole = torch.cat(shards)
        return (whole.float() @ x2.float()).to(input.dtype), whole if gather_output else whole[:0]

    def npu_mm_reduce_scatter_base(self, input, x2, hcom, world_size, *, reduce_op="sum"):
        group = self._enter("reduce_scatter", input, x2, hcom, _RANKS, range(256, 65535))
        assert world_size == group.size() and len(input) % world_size == 0 and reduce_op == "sum"
        total = input.float() @ x2.float()
        dist.all_reduce(total, group=group)
        return total.chunk(world_size)[group.rank()].to(input.dtype)

    def npu_mm_all_reduce_base(
        self, x1, x2, hcom, *, antiquant_scale, antiquant_offset=None, antiquant_group_size=0
    ):
        group = self._enter("all_reduce", x1, x2, hcom, _ALL_REDUCE_RANKS, range(1, 65536))
        (k, n), size, weight = x2.shape, antiquant_group_size, x2.float()
        assert n <= 65535 and x2.dtype == torch.int8
        assert size % 32 == 0 and size < k
        assert antiquant_scale.shape in ([(-(-k // size), n)] if size else [(1,), (n,), (1, n)])
        offset = 0 * antiquant_scale if antiquant_offset is None else antiquant_offset
        scale, offset = (
            v.repeat_interleave(size, 0)[:k] if size else v for v in (antiquant_scale, offset)
        )
        weight = (weight + offset) * scale
        total = x1.float() @ weight
        dist.all_reduce(total, group=group)
        return total.to(x1.dtype)


@contextlib.contextmanager
def ascend(chip):
    """The stand-ins take no bias, so passing one fails. The all-reduce is for inference only."""
    device = _Ascend(chip)
    module = SimpleNamespace(npu=SimpleNamespace(get_device_name=lambda index: chip))
    for name in NPU_OPS:
        op = getattr(device, name)
        setattr(module, name, mock.create_autospec(op, side_effect=op))
    with (
        mock.patch.dict(sys.modules, torch_npu=module),
        mock.patch.object(npu.NpuBackend, "device_types", ("cpu",)),
        mock.patch("tp_layers.kernels.comm.call.SMALL_ROWS", 0),  # so that small cases reach it
        mock.patch.object(npu, "_communicator_name", lambda group: group.group_name),
    ):
        yield module


@contextlib.contextmanager
def fused_lstm_cell():
    """aten's two cell ops, which the CPU lacks."""

    def forward(input_gates, hidden_gates, cx, *biases):
        calls["cell"] += 1
        assert input_gates.dtype == hidden_gates.dtype == cx.dtype
        i, f, g, o = (input_gates + hidden_gates).chunk(4, 1)
        gates = i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        cy = f * cx + i * g
        return o * cy.tanh(), cy, torch.cat(gates, 1)

    def backward(grad_hy, grad_cy, cx, cy, workspace, has_bias):
        calls["cell_backward"] += 1
        assert len({t.dtype for t in (grad_hy, grad_cy, cx, cy, workspace)}) == 1
        i, f, g, o = workspace.chunk(4, 1)
        dc = grad_cy + torch.ops.aten.tanh_backward(grad_hy * o, cy.tanh())
        sigmoid, tanh = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward
        grads = (
            sigmoid(dc * g, i),
            sigmoid(dc * cx, f),
            tanh(dc * i, g),
            sigmoid(grad_hy * cy.tanh(), o),
        )
        return torch.cat(grads, 1), dc * f, cx.new_empty(0)

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch("tp_layers.kernels.compute.native.handles", lambda tensor: False),
        mock.patch("tp_layers.kernels.lstm.native_loop.serves", lambda *_: False),
        mock.patch("tp_layers.kernels.lstm.cell.FUSED_CELL_DEVICES", ("cpu",)),
    ):
        library.impl("_thnn_fused_lstm_cell", forward, "CPU")
        library.impl("_thnn_fused_lstm_cell_backward_impl", backward, "CPU")
        yield
