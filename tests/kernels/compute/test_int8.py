"""The 8-bit format, in the native code and in torch."""

from unittest import mock

import pytest
import torch

from tp_layers.kernels.comm import codec
from tp_layers.kernels.compute import int8, native

from int8_checks import DTYPES, check_kernels


@pytest.fixture(params=["torch", "portable", "avx2", "avx512"])
def kernels(request):
    best = native.lib.instruction_set()
    if request.param == "torch":
        with mock.patch.object(native, "lib", None):
            yield int8
    elif native.lib.instruction_set(request.param) == request.param:
        yield int8
    else:
        pytest.skip(f"this CPU has no {request.param}")
    native.lib.instruction_set(best)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_format(kernels, dtype):
    with torch.autocast("cpu"):
        check_kernels(kernels, dtype)


def test_threads_share_the_rows():
    values, before = torch.randn(999, 700), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(codec.unpack(codec.pack(values), torch.empty_like(values)))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


def test_faulty_gpu_kernels_are_refused():
    def swap_halves(values, packed):
        int8.pack(values.roll(32, 1), packed)

    for kernels, error in [
        (int8, None),
        (mock.Mock(pack=swap_halves, unpack=int8.unpack), "wrong"),
    ]:
        with mock.patch("importlib.import_module", return_value=kernels):
            if error is None:
                assert codec._checked_triton_kernels("cpu", torch.bfloat16) is kernels
            else:
                with pytest.raises(ArithmeticError, match=error):
                    codec._checked_triton_kernels("cpu", torch.bfloat16)
