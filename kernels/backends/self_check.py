"""Before a backend of a vendor or another package serves a group, it must match the reference."""

import itertools

import torch
from torch import Tensor

from tp_layers.kernels.backends.base import Backend
from tp_layers.kernels.backends.pieces import CopyInto, copying_from
from tp_layers.kernels.backends.reference import ReferenceBackend
from tp_layers.kernels.backends.transport import Transport
from tp_layers.kernels.comm.call import GATHERING_MATMULS, MATMULS, Call, Op
from tp_layers.kernels.compute.gemm import LOW_PRECISION, Weight
from tp_layers.kernels.compute.quantized import QuantizedWeight
from tp_layers.kernels.compute.reduce import WeightGradient
from tp_layers.kernels.errors import SelfCheckError

_ROWS, _K, _N = 512, 256, 384  # inside every vendor's limits
_GATHERS = (Op.ALL_GATHER, Op.ALL_GATHER_WEIGHT_GRAD, Op.LSTM_ALL_GATHER_MATMUL)
_SCATTERS = (Op.REDUCE_SCATTER, Op.LSTM_MATMUL_REDUCE_SCATTER)
_MOVES = (*_GATHERS, *_SCATTERS, Op.ALL_REDUCE)
_BACKWARDS = {Op.ROW_BACKWARD: "row_backward", Op.COLUMN_BACKWARD: "column_backward"}


def self_check(backend: Backend) -> dict[str, str]:
    """{op: why it failed on some rank}, the same on all ranks. The other ops may serve.

    Raises SelfCheckError if none may. A Transport's ops are all made of the same three moves, so
    they fail together.
    """
    failed: dict[str, str] = {}
    checked: set[str] = set()
    wire = backend.wire
    reference = ReferenceBackend(wire, backend.device)
    # A backward pass needs a check of its own only if it is not made of the other ops.
    kind = type(backend)
    passes = [op for op, n in _BACKWARDS.items() if getattr(kind, n) is not getattr(Backend, n)]
    ops = [op for op in (*MATMULS, *_MOVES, *passes) if op in backend.ops]
    for op, dtype in itertools.product(ops, (*LOW_PRECISION, torch.float32)):
        call = Call(op, dtype, (_ROWS,) * wire.size, _K if op in GATHERING_MATMULS else _N)
        needs_16_bits = op == Op.MATMUL_ALL_REDUCE_W8A16
        declined = any(backend.why_declined(part) for part in call.parts if part.op in backend.ops)
        if declined or (needs_16_bits and dtype not in LOW_PRECISION):
            continue
        checked.add(op)
        if op in failed:
            continue
        expected = _run(reference, call)
        try:
            agrees = all(map(torch.equal, _run(backend, call), expected))
            problem = None if agrees else f"its {op} differs from the reference"
        except Exception as error:
            problem = f"its {op} raised {error!r}"
        if objection := wire.first_objection(f"checking {backend.name}", problem):
            if isinstance(backend, Transport):
                raise SelfCheckError(objection)
            # The two gathering ops are one kernel, and a backward pass may use either.
            failed |= dict.fromkeys(
                GATHERING_MATMULS if op in GATHERING_MATMULS else [op], objection
            )
    if failed and checked <= failed.keys():
        raise SelfCheckError(next(iter(failed.values())))
    return failed


def _run(backend: Backend, call: Call) -> list[Tensor]:
    rank, rows = backend.wire.rank, sum(call.splits)
    generator = torch.Generator().manual_seed(rank)

    def draw(*shape: int) -> Tensor:
        """−1, 1 and mostly 0, so that sums are exact even in bf16, in any order."""
        values = torch.randint(-8, 9, shape, generator=generator, device="cpu").div(8).trunc()
        return values.to(backend.device, call.dtype)

    if call.op in _BACKWARDS:
        whole, shard, matrix = draw(rows, _K), draw(_ROWS, _N), draw(_N, _K)
        operands = (shard, Weight(matrix, rows), whole)
        if call.op == Op.COLUMN_BACKWARD:
            operands, matrix = (whole, Weight(matrix.T, rows), shard), matrix.T
        gradient = WeightGradient(matrix.new_ones(matrix.shape, dtype=torch.float32), rows, True)
        grad_input = getattr(backend, _BACKWARDS[Op(call.op)])(call, *operands, gradient)
        gradient.finish()
        return [grad_input, gradient.out]

    input, matrix = draw(rows, _N if call.op in _MOVES else _K), draw(_N, _K).T
    bias = (torch.arange(_N, device=backend.device) % 5).to(call.dtype)
    weight = Weight(matrix, rows)
    out = input.new_zeros(_ROWS if call.op in (Op.MATMUL_REDUCE_SCATTER, *_SCATTERS) else rows, _N)
    gathered = torch.zeros_like(input)
    if call.op in _MOVES:
        assert isinstance(backend, Transport)
        if call.op in _GATHERS:
            backend.start_gather(call, input[:_ROWS], CopyInto(gathered)).wait()
        else:
            scatters = call.op in _SCATTERS
            start = backend.start_reduce_scatter if scatters else backend.start_all_reduce
            start(call, copying_from(input), out).wait()
    elif call.op in GATHERING_MATMULS:
        on_gathered = CopyInto(gathered) if call.op == Op.ALL_GATHER_MATMUL_V2 else None
        backend.all_gather_matmul(call, input[:_ROWS], weight, out, bias, on_gathered)
    elif call.op == Op.MATMUL_REDUCE_SCATTER:
        backend.matmul_reduce_scatter(call, input, weight, out, bias)
    else:
        if call.op == Op.MATMUL_ALL_REDUCE_W8A16:
            weight = QuantizedWeight(matrix.to(torch.int8), 1 + draw(_N), draw(_N), 0)
        backend.matmul_all_reduce(call, input, weight, out, bias)
    return [out, gathered]
