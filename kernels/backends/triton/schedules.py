"""Each fused op as rounds of kernels. A call that fits a half of the workspace is one round."""

from torch import Tensor

from tp_layers.kernels.backends.pieces import Consumer, rows_like
from tp_layers.kernels.backends.triton.collect_rows import collect_rows
from tp_layers.kernels.backends.triton.gather_matmul import gather_matmul
from tp_layers.kernels.backends.triton.matmul_scatter import matmul_scatter
from tp_layers.kernels.backends.triton.sum_terms import sum_terms
from tp_layers.kernels.backends.triton.wait_for_rows import wait_for_rows
from tp_layers.kernels.backends.triton.workspace import Half, Workspace
from tp_layers.kernels.comm.call import Call
from tp_layers.kernels.comm.rounds import Round, plan_rounds
from tp_layers.kernels.compute.reduce import WeightGradient

# An all-reduce that sends at most this from each rank in one shot is bound by latency. A larger
# one sends `ranks` / 2 times less in two steps.
ONE_SHOT_BYTES = 2 << 20
# In an all-reduce, a round's sums travel behind the next round's GEMM.
_ROWS_PER_ROUND, _MOST_ROUNDS = 2048, 4


def _rounds(workspace: Workspace, call: Call, wanted: int = 1) -> tuple[Round, ...]:
    return plan_rounds(call.splits, call.chunks or wanted, workspace.room(call))


def _start_gather(workspace: Workspace, call: Call, spans: Round, shard: Tensor) -> Half:
    half = workspace.begin(call, spans)
    half.own_rows.copy_(spans[half.rank].in_shard(shard))
    workspace.send(half)
    return half


def _hand_over(half: Half, rounds: int, consume: Consumer) -> None:
    """The gathered rows, which have arrived. In a lone round they are one run of the matrix."""
    if rounds == 1:
        consume(half.gathered, 0)
        return
    for span in half.spans:
        if span.rows:
            consume(span.in_buffer(half.gathered), span.start)


def all_gather_matmul(
    workspace: Workspace,
    call: Call,
    shard: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None,
    on_gathered: Consumer | None,
) -> None:
    rounds = _rounds(workspace, call)
    for spans in rounds:
        half = _start_gather(workspace, call, spans, shard)
        gather_matmul(half, weight, out, bias)
        if on_gathered is not None:
            _hand_over(half, len(rounds), on_gathered)
        workspace.end(half)


def matmul_reduce_scatter(
    workspace: Workspace,
    call: Call,
    input: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None,
) -> None:
    for spans in _rounds(workspace, call):
        half = workspace.begin(call, spans)
        matmul_scatter(half, input, weight)
        sum_terms(half, spans[half.rank].in_shard(out), bias)
        workspace.end(half)


def matmul_all_reduce(
    workspace: Workspace,
    call: Call,
    input: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None,
) -> None:
    """All ranks get the same bits: they add the same terms in the same order, or copy one sum."""
    rows = sum(call.splits)
    small = rows * call.row_bytes * (len(call.splits) - 1) <= ONE_SHOT_BYTES
    if small and rows <= workspace.room(call) and call.chunks in (None, 1):
        half = workspace.begin(call, _rounds(workspace, call)[0])
        matmul_scatter(half, input, weight, to_all=True)
        sum_terms(half, out, bias, to_all=True)
        workspace.end(half)
        return
    sums = None
    for spans in _rounds(workspace, call, min(_MOST_ROUNDS, rows // _ROWS_PER_ROUND)):
        terms = workspace.begin(call, spans)
        matmul_scatter(terms, input, weight)
        if sums is not None:
            collect_rows(sums, out)
            workspace.end(sums)
        sums = workspace.begin(call, spans)
        sum_terms(terms, sums.own_rows, bias)
        workspace.end(terms)
        workspace.send(sums)
    assert sums is not None
    collect_rows(sums, out)
    workspace.end(sums)


def column_backward(
    workspace: Workspace,
    call: Call,
    grad_output: Tensor,
    weight: Tensor,
    shard: Tensor,
    grad_input: Tensor,
    gradient: WeightGradient,
) -> None:
    """grad_input = scatter(Σ grad_output weight), and gradient += grad_outputᵀ gather(shard).

    Both transfers hide behind δX. δW has nothing left to hide, and is cuBLAS's.

        link   [ gather X ][ scatter δX ]
        GEMM   [ δX                       ][ δW                       ]
    """

    def add(piece: Tensor, start: int) -> None:
        gradient.add(rows_like(grad_output, piece, start), piece)

    rounds = _rounds(workspace, call)
    for spans in rounds:
        inputs = _start_gather(workspace, call, spans, shard)
        terms = workspace.begin(call, spans)
        matmul_scatter(terms, grad_output, weight)
        wait_for_rows(inputs)
        _hand_over(inputs, len(rounds), add)
        sum_terms(terms, spans[terms.rank].in_shard(grad_input), None)
        workspace.end(inputs)
        workspace.end(terms)
