"""What every implementation of the 8-bit format must do, against a decoder written out in fp64."""

import functools

import torch

from tp_layers.kernels.compute.int8 import packed_width

DTYPES = torch.bfloat16, torch.float16, torch.float32


@functools.cache
def _rotation():
    hadamard = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 6)
    flips = hadamard[:8, :8].reshape(64, 1)
    return (flips * hadamard).view(64, 4, 16).transpose(1, 2).reshape(64, 64).double()


def decoded(packed, width):
    packed, blocks = packed.cpu(), packed.shape[1] // 66
    codes = packed[:, : 64 * blocks].double().view(-1, blocks, 64)
    scales = packed[:, 64 * blocks :].flatten().clone().view(torch.bfloat16).double()
    return (codes @ _rotation().T * scales.view(-1, blocks, 1)).flatten(1)[:, :width]


def check_kernels(kernels, dtype, device="cpu", widths=(1, 37, 64, 130, 512)):
    def pack(values):
        memory = torch.full((len(values) + 2, packed_width(values.shape[1])), 7, device=device)
        memory = memory.to(torch.int8)
        kernels.pack(values.to(device), memory[1:-1])
        assert (memory[[0, -1]] == 7).all(), "it wrote outside its rows"
        return memory[1:-1]

    def round_trip(values):
        kernels.unpack(pack(values)[None], out := values.to(device, copy=True), None, None)
        return out.cpu().double()

    def error(got, values):
        return (got - values).norm() / values.double().norm()

    torch.manual_seed(0)
    for width in widths:
        values = (torch.randn(3, 9, width) * torch.logspace(-2, 2, 9)[:, None]).to(dtype)
        terms = torch.stack([pack(term) for term in values])
        for term, packed in zip(values, terms, strict=True):
            assert max(map(error, decoded(packed, width), term)) < 0.012
        # Unpacking is exact, and so is the order of the sum.
        own, bias = values[0, :7].to(device, copy=True), values[1, 0].to(device)
        wanted = values[0, :7].float()
        for packed in terms:
            wanted = wanted + decoded(packed[:7], width).float()
        kernels.unpack(terms[:, :7], own, own, bias)
        assert torch.equal(own.cpu(), (wanted + values[1, 0]).to(dtype))

    values = torch.randn(64, 128).to(dtype)
    drift = (round_trip(values) - values) * values.sign()
    assert drift.mean().abs() < 3e-4, "the rounding is biased"
    with_outlier = values.index_fill(1, torch.tensor(3), 500)
    errors = round_trip(with_outlier) - with_outlier
    assert errors[:, 4:64].std() < 0.2 and errors[:, 64:].std() < 0.01  # unrotated: 1 and 0.006
    assert (round_trip(values + 20) - (values + 20)).std() < 0.1  # without the flips: 0.37

    largest = torch.finfo(dtype).max
    extremes = (values[:5] * torch.tensor([0, 1, 1, 1, 1])[:, None]).to(dtype)
    extremes[1], extremes[2, 0], extremes[3, 9] = largest * values[1].sign(), torch.inf, torch.nan
    extremes[4, 127] = -torch.inf
    got = round_trip(extremes)
    assert not got[0].any() and error(got[1], extremes[1]) < 0.012
    finite = extremes.isfinite().view(5, 2, 64).all(2, keepdim=True)
    assert (got.isfinite().view(5, 2, 64) == finite).all()
    tiny = values * (1e-30 if dtype != torch.float16 else 1e-4)
    assert error(round_trip(tiny), tiny) < 0.012
