"""The ops beside the rest of torch: its lazy views, hooks, tracers and private names."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.autograd.graph import allow_mutation_on_saved_tensors, saved_tensors_hooks

from tp_layers import ColumnParallelLinear, SequenceParallelLSTM
from tp_layers.kernels import coc_ops, single_layer_lstm, single_layer_lstm_grad
from tp_layers.recipes.verify.layer_cases import check_lstm, check_mlp
from tp_layers.recipes.verify.setting import Setting

from ranks import on_ranks


def with_negative_bit(tensor):
    return torch._neg_view(-tensor)


def test_the_imaginary_part_of_a_conjugate_as_a_bias():
    bias = torch.tensor([1 + 100j]).conj().imag
    out = coc_ops.pure_matmul(torch.ones(16, 3), torch.ones(3, 1), torch.empty(16, 1), bias)
    assert (out == -97).all()


@pytest.mark.parametrize("backend", ["shm", "pipeline"])
@on_ranks(2)
def test_any_operand_may_have_the_negative_bit(backend):
    torch.manual_seed(dist.get_rank())
    for op, shapes in {
        coc_ops.all_gather_matmul: [(16, 4), (4, 5), (32, 5), (5,)],
        coc_ops.all_gather_matmul_v2: [(16, 4), (4, 5), (32, 5), (32, 4), (5,)],
        coc_ops.matmul_reduce_scatter: [(32, 4), (4, 5), (16, 5), (5,)],
        coc_ops.matmul_all_reduce: [(16, 4), (4, 5), (16, 5), (5,)],
    }.items():
        for at in range(len(shapes)):
            plain = [torch.randn(shape) for shape in shapes]
            lazy = [(with_negative_bit if i == at else torch.clone)(x) for i, x in enumerate(plain)]
            op(*plain, backend=backend), op(*lazy, backend=backend)
            torch.testing.assert_close([x.resolve_neg() for x in lazy], plain)


def test_so_may_any_operand_of_the_lstm_op():
    x, w, b, h0, c0 = map(torch.randn, [(3, 8, 2), (16, 6), (16,), (1, 8, 4), (1, 8, 4)])
    y, h, c, *gates = single_layer_lstm(x, w, b, h0, c0)
    for op, operands in {
        single_layer_lstm: [x, w, b, h0, c0],
        single_layer_lstm_grad: [x, w, b, y, h0, c0, h, c, y.cos(), h0, c0, *gates],
    }.items():
        for at, operand in enumerate(operands):
            got = op(*operands[:at], with_negative_bit(operand), *operands[at + 1 :])
            torch.testing.assert_close(got, op(*operands))


def reversed_strides(tensor):
    dims = list(range(tensor.dim()))[::-1]
    return tensor.permute(dims).contiguous().permute(dims)


def with_gaps(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


def negated(tensor):
    return with_negative_bit(tensor) if tensor.is_floating_point() else tensor


@on_ranks(1, 2)
def test_saved_tensors_may_come_back_in_another_layout():
    for unpack in (reversed_strides, with_gaps, negated):

        def hooked(model, *arguments, unpack=unpack):
            with saved_tensors_hooks(torch.Tensor.detach, unpack):
                return model(*arguments)

        check_mlp(Setting(), (16, 2, 4), 6, call=hooked)
        check_lstm(Setting(), 4, 9, 3, 6, call=hooked)
        check_lstm(Setting(), 4, 2, 3, 6, [4, 2], call=hooked, proj_size=4, bidirectional=True)


@on_ranks(2)
def test_saved_tensors_may_be_overwritten_where_torch_allows_it():
    def overwriting(model, x, *arguments):
        y = model(x := x.clone(), *arguments)
        x.zero_()
        return y

    with allow_mutation_on_saved_tensors():
        check_mlp(Setting(), (6, 2, 4), 6, call=overwriting)
        check_mlp(Setting(), (6, 2, 4), 6, frozen=["input"])
        check_lstm(Setting(), 4, 2, 3, 6, call=overwriting)
        weight, out = torch.ones(3, requires_grad=True), torch.full((16, 3), 2.0)
        loss = (out * weight).sum()
        coc_ops.all_gather_matmul(torch.ones(8, 5), torch.ones(5, 3), out)
        loss.backward()
    assert (out == 5).all() and (weight.grad == 32).all()


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused():
    def op(x):
        return coc_ops.all_gather_matmul(x, torch.ones(4, 5), torch.empty(2, 5))

    for traced in (op, ColumnParallelLinear(4, 5), SequenceParallelLSTM(4, 5)):
        with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
            torch.jit.trace(traced, torch.ones(2, 4))


@pytest.mark.stress
def test_without_torchs_private_names_only_compiling_fails():
    program = """
import pkgutil, pytest, torch
from unittest import mock

with mock.patch.object(pkgutil, "resolve_name", side_effect=AttributeError):
    from tp_layers import ColumnParallelLinear
layer, x = ColumnParallelLinear(4, 5), torch.ones(2, 4, requires_grad=True)
layer(x).sum().backward()
torch.testing.assert_close(x.grad[0], layer.weight.sum(0))
with pytest.raises(RuntimeError, match="needs torch._library.effects.EffectType.ORDERED, torch"):
    torch.compile(layer, backend="eager")(x)
"""
    subprocess.run([sys.executable, "-P", "-c", program], check=True)
