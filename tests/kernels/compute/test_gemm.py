import random
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tp_layers.kernels.compute import gemm, native
from tp_layers.kernels.compute.reduce import sum_parts

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=["portable", "avx2", "avx512", "avx512_bf16"])
def instruction_set(request):
    best = native.lib.instruction_set()
    if native.lib.instruction_set(request.param) != request.param:
        pytest.skip(f"this CPU has no {request.param}")
    with mock.patch.object(gemm, "takes_native_route", lambda operand, rows: True):
        yield
    native.lib.instruction_set(best)


def laid_out(rng, rows, cols, dtype):
    values = torch.randint(-1, 2, (rows, cols)).to(dtype)
    layouts = [
        lambda: values,
        lambda: values.T.contiguous().T,
        lambda: values.new_empty(rows, cols + 3)[:, 1:-2].copy_(values),
        lambda: values.new_empty(rows, 2 * cols)[:, ::2].copy_(values),
    ]
    return rng.choice(layouts)()


def check_products(dtype, count=40):
    rng = random.Random(0)
    torch.manual_seed(0)
    sizes = [
        [rng.choice([1, 2, rng.randint(0, 40), rng.randint(1, 320)]) for _ in "mkn"]
        for _ in range(count)
    ]
    for m, k, n in [*sizes, (150, 300, 1100), (150, 4200, 300), (146, 8300, 20)]:
        a, b = laid_out(rng, m, k, dtype), laid_out(rng, k, n, dtype)
        out = laid_out(rng, m, n, rng.choice([dtype, torch.float32]))
        accumulate = rng.random() < 0.3
        bias = None if rng.random() < 0.5 else laid_out(rng, 1, n, dtype)[0]
        wanted = (
            a.double() @ b.double() + (out if accumulate else 0) + (0 if bias is None else bias)
        )
        weight = gemm.Weight(b, rng.choice([m, 99 * m]), own_memory=rng.random() < 0.5)
        weight.multiply(a, out, bias, accumulate)
        assert torch.equal(out, wanted.to(out.dtype)), (m, k, n, a.stride(), b.stride())


@pytest.mark.parametrize("threads", [1, 3, 4])
@pytest.mark.parametrize("dtype", DTYPES)
def test_native_products_are_exact(instruction_set, dtype, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check_products(dtype)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("has_instructions", [False, True])
def test_torch_routes_are_exact(dtype, has_instructions):
    def must_widen(dtype):
        return dtype != torch.float32 and not has_instructions

    with (
        mock.patch.object(native, "lib", None),
        mock.patch.object(gemm, "cpu_must_widen", must_widen),
    ):
        check_products(dtype, count=20)


@pytest.mark.parametrize("k", [1, 31, 63, 513, 4099])
@pytest.mark.parametrize("by_column", [False, True])
def test_an_odd_sum_takes_nothing_from_beyond_its_operands(instruction_set, k, by_column):
    def ones_among_nans(rows, cols):
        memory = torch.full((cols + 2, rows + 2) if by_column else (rows + 2, cols + 2), torch.nan)
        memory = memory.bfloat16()
        return (memory.T if by_column else memory)[1:-1, 1:-1].fill_(1)

    out = torch.empty(19, 35)
    gemm.matmul(ones_among_nans(19, k), ones_among_nans(k, 35), out)
    assert (out == k).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_bits_do_not_depend_on_how_rows_are_cut(instruction_set, dtype):
    a, b = torch.randn(200, 701, dtype=dtype), torch.randn(701, 90, dtype=dtype)
    whole, pieces = torch.empty(2, 200, 90)
    gemm.matmul(a, b, whole)
    weight = gemm.Weight(b, 200)
    for rows, out in zip(a.split(37), pieces.split(37), strict=True):
        weight.multiply(rows, out)
    assert torch.equal(whole, pieces)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_widens_and_rounds_as_in_torch(instruction_set, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)
    for shift in (1, 77, 3000, 33000):
        others, total = values.flatten().roll(shift).view(256, 256), torch.empty_like(values)
        sum_parts(total, [values, others], None)
        wanted = (values.float() + others.float()).to(dtype)
        torch.testing.assert_close(total, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("bias", [None, torch.arange(5.0)])
def test_the_accelerators_batched_product_fills_blocks_that_lie_apart(bias):
    a, b, out = torch.randn(3, 2, 7, 4), torch.randn(5, 4).T, torch.zeros(3, 2, 7, 5)
    gemm.batched_matmul(a[:, 1], b, out[:, 1], bias)
    torch.testing.assert_close(out[:, 1], a[:, 1] @ b + (0 if bias is None else bias))
    assert not out[:, 0].any()


def test_weights_used_in_turn_keep_their_own_values(instruction_set):
    a, out = torch.ones(16, 8), torch.empty(16, 8)
    weights = {value: gemm.Weight(torch.full((8, 8), value), 64) for value in (1.0, 2.0, 3.0)}
    for value in (1.0, 2.0, 1.0, 3.0, 2.0, 1.0):
        weights[value].multiply(a, out)
        assert (out == 8 * value).all()
        gemm.Weight(torch.zeros(8, 8), 64).multiply(a, out)  # borrows a buffer, and returns it


@pytest.mark.parametrize("own_memory", [False, True])
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("rows", [1, 16])
def test_a_bias_is_added_when_accumulating_too(rows, dtype, own_memory):
    ones, out = torch.ones(16, 3, dtype=dtype), torch.full((rows, 3), 100, dtype=dtype)
    gemm.Weight(ones[:3], 64, own_memory=own_memory).multiply(ones[:rows], out, 10 * ones[0], True)
    assert (out == 113).all()


@pytest.mark.parametrize("negated", range(4))
def test_a_weight_sees_the_negative_bit(instruction_set, negated):
    b, a, out, bias = operands = [torch.randn(16, 16) for _ in "123"] + [torch.randn(16)]
    wanted = out + a @ b + bias
    operands[negated] = torch._neg_view(-operands[negated])
    gemm.Weight(operands[0], 64).multiply(*operands[1:], True)
    torch.testing.assert_close(operands[2].resolve_neg(), wanted)


@pytest.mark.parametrize("device_type", ["cuda", "npu"])
@pytest.mark.parametrize("accumulate, bias", [(False, 0), (True, 0), (True, 2)])
def test_16_bit_products_go_into_fp32_unrounded_on_an_accelerator(device_type, accumulate, bias):
    class OnDevice(torch.Tensor):
        device, is_cpu = mock.Mock(type=device_type), False

    class Overloads(TorchDispatchMode):
        """The CPU lacks these two. The dispatcher has checked the call against its schema."""

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op in (torch.ops.aten.addmm.dtype_out, torch.ops.aten.mm.dtype_out):
                *factors, out_dtype = args
                return op.overloadpacket.out(*(f.to(out_dtype) for f in factors), **kwargs)
            return op(*args, **kwargs or {})

    a, b = torch.ones(2, 257, 257, dtype=torch.bfloat16)  # in bf16, 257 is 256
    out = torch.full((257, 257), 1000.0)
    with Overloads():
        gemm.matmul(a.as_subclass(OnDevice), b, out, b[0] * bias if bias else None, accumulate)
    assert (out == 257 + 1000 * accumulate + bias).all()
