"""The backward pass of a linear layer, with its weight gradient left for later.

    weight ── WeightNode ──┐
    input ─────────────────┴── a matmul's node, or one for each chunk ── output

A matmul's node computes δX, and queues its part of δW. The WeightNode is made to run about one
block later: it finishes what is still queued, and only then hands δW to autograd. So hooks, DDP
and `autograd.grad` get an ordinary, complete gradient, and nothing outlasts the backward pass.

A matmul's node has a `use`, its `rows` and their `splits`. Its first input is the WeightNode's
output, and it saves X and then the weights.
"""

from typing import Any

import torch
from torch import Tensor

from tp_layers.autograd import as_rows, first_order_only, gradient_buffer
from tp_layers.kernels import open_ops, torch_compat
from tp_layers.kernels.comm.call import Op
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.comm.rounds import split_sizes
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.kernels.compute.reduce import WeightGradient
from tp_layers.schedule.backlog import (
    HELD_MATRICES,
    Backlog,
    Job,
    Transfer,
    backlog_of,
    running_backlog,
)
from tp_layers.schedule.layer import Deferral, Linear, Use, product, stacked
from tp_layers.schedule.lookahead import Node

# On a CPU, of one weight gradient, so that it delays the next transfer by little. An accelerator
# would lose more by adding to the whole gradient once for each.
_JOBS = 4


class WeightNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, use: Use, *weights: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.layer = use
        ctx.sizes = [len(weight) for weight in weights]
        ctx.like = weights[0].new_empty(()).expand(use.shape)
        return weights[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        backlog = backlog_of(ctx.layer.group)
        backlog.complete(ctx)
        gradient: Any = backlog.kept.pop(ctx)
        gradient.finish()
        if ctx.layer.plan.sink is not None:
            return None, ctx.layer.plan.sink.close(ctx.like)
        return None, *(gradient.out.split(ctx.sizes) if len(ctx.sizes) > 1 else [gradient.out])


def begin(linear: Linear, deferral: Deferral, chunks: int) -> tuple[Use, Tensor]:
    """In forward: the call's Use, and the first input of its matmuls' nodes."""
    shape = sum(map(len, linear.weights)), linear.weights[0].shape[1]
    # Behind such hooks, reading a saved tensor early would recompute or fetch its block early.
    is_early = deferral.regathers_early and not torch_compat.has_saved_tensors_hooks()
    use = Use(linear.plan, linear.is_column, deferral, shape, chunks, is_early)
    return use, WeightNode.apply(use, *linear.weights)


def remember(
    ctx: Any, use: Use, x: Tensor, weights: tuple[Tensor, ...], rows: int, splits: list[int] | None
) -> None:
    ctx.use = use
    ctx.rows = rows
    ctx.splits = splits
    ctx.save_for_backward(x if ctx.needs_input_grad[0] else None, *weights)


def enter(node: Node) -> Backlog:
    first_order_only()
    backlog = backlog_of(node.use.group)
    backlog.enter(node)
    return backlog


def column_backward(node: Node, backlog: Backlog, dy: Tensor) -> Transfer | None:
    """Starts δX = Σ δY W, and queues δW = δYᵀ gather(X)."""
    use = node.use
    x, *weights = node.saved_tensors
    gathered = dgrad = None
    if _needs_wgrad(node):
        gathered = _regather(node, backlog, x) if use.regathers else _at_hand(x)
        backlog.kept.pop(node, None)
    if node.needs_input_grad[1]:
        weight = _weight(node, backlog, weights)
        work = use.work(node.rows)
        backlog.before_start(dy, work)
        pending = open_ops.start_matmul_reduce(
            use.group, dy, weight, node.splits, use.deferral.pieces
        )
        backlog.worked(work)
        elements = node.rows * use.width * (1 if use.plan.sequence_parallel else 2)
        # Its first piece left while the later ones were multiplied.
        dgrad = backlog.started(pending, elements, work * 3 // 4 if use.chunks == 1 else work // 2)
    if gathered is not None:
        _defer(node, backlog, _at_hand(dy), gathered, dy)
    return dgrad


def start_row_backward(use: Use, backlog: Backlog, dy: Tensor, splits: Any) -> Transfer:
    """Starts to gather a chunk's δY."""
    if splits is None:
        # The residual stream has the same gradient, and a fused norm's backward may overwrite it.
        return _at_hand(dy.clone())
    backlog.before_start(dy)
    pending = open_ops.start_gather(use.group, dy, splits, Op.OPEN_ALL_GATHER_MATMUL)
    return backlog.started(pending, sum(splits) * use.width)


def row_backward(node: Node, backlog: Backlog, dy: Tensor | Transfer) -> Tensor | None:
    """Returns δX = gather(δY) W, and queues δW = gather(δY)ᵀ X. δY may be on its way already."""
    use = node.use
    x, *weights = node.saved_tensors
    weight = _weight(node, backlog, weights) if node.needs_input_grad[1] else None
    if isinstance(dy, Tensor) and weight is not None and node.splits is not None:
        pieces = use.deferral.pieces
        backlog.before_start(dy)
        pending = open_ops.start_gather_matmul(use.group, dy, weight, None, node.splits, pieces)
        arriving = backlog.started(pending, node.rows * use.width)
        is_ahead = dy.is_cpu  # an accelerator has yet to launch the gather's later pieces
        if is_ahead:
            _regather_next(backlog)
        backlog.worked(use.work(node.rows) if is_ahead or pieces else 0)
        dx, whole = backlog.wait(arriving)
        if not is_ahead:
            backlog.worked(0 if pieces else use.work(node.rows))
            _regather_next(backlog)
    else:
        if isinstance(dy, Tensor):
            dy = start_row_backward(use, backlog, dy, node.splits)
        whole = backlog.wait(dy)
        _regather_next(backlog)
        dx = None if weight is None else product(whole, weight, None)
        backlog.worked(0 if weight is None else use.work(node.rows))
    if _needs_wgrad(node):
        _defer(node, backlog, _at_hand(whole), Transfer(Pending(lambda: as_rows(x))), whole)
    return dx


def _weight_node(node: Node) -> Node:
    return node.next_functions[0][0]


def _needs_wgrad(node: Node) -> bool:
    """`autograd.grad` may not want it, though the weight requires one."""
    return node.needs_input_grad[0] and torch_compat.will_execute(_weight_node(node))


def _at_hand(tensor: Tensor) -> Transfer:
    return Transfer(Pending.done(as_rows(tensor)))


def _weight(node: Node, backlog: Backlog, weights: list[Tensor]) -> Weight:
    """A layer's chunks share one, which is stacked and packed once."""
    use = node.use
    kept: Any = backlog.kept.pop(use, None)
    weight, left = kept or (Weight(stacked(weights), node.rows * use.chunks), use.chunks)
    if left > 1:
        backlog.kept[use] = weight, left - 1
    return weight


def _most_bytes(node: Node, like: Tensor) -> int:
    use = node.use
    matrix = node.rows * use.chunks * use.width * like.itemsize
    return use.deferral.most_bytes or HELD_MATRICES * matrix


def _regather(node: Node, backlog: Backlog, shard: Tensor) -> Any:
    if node not in backlog.kept:
        use = node.use
        op = Op.ALL_GATHER_WEIGHT_GRAD
        backlog.before_start(shard)
        pending = open_ops.start_gather(use.group, as_rows(shard), node.splits, op)
        backlog.kept[node] = backlog.started(pending, node.rows * use.width)
    return backlog.kept[node]


def _regather_next(backlog: Backlog) -> None:
    """After a Row's gather, the link has nothing to carry until the next Column has its δX."""
    for node in backlog.ahead.upcoming:
        use = node.use
        if use.regathers and node not in backlog.kept and _needs_wgrad(node):
            if not use.may_regather_early or running_backlog(use.group) is not backlog:
                return
            shard = node.saved_tensors[0]
            # Megatron frees a norm's output that it will recompute, and later fills it in place.
            is_there = open_ops.has_memory(shard)
            nbytes = node.rows * use.chunks * use.width * shard.itemsize
            if is_there and nbytes <= _most_bytes(node, shard):
                _regather(node, backlog, shard)
            return


def _defer(node: Node, backlog: Backlog, dy: Transfer, x: Transfer, like: Tensor) -> None:
    """Queues δW += δYᵀ X, in runs of rows."""
    use = node.use
    owner = _weight_node(node)
    all_rows = node.rows * use.chunks
    kept = backlog.kept
    version = torch_compat.version(like)

    def job(first: int, rows: int, nbytes: int) -> Job:
        def run() -> None:
            if torch_compat.version(like) != version:
                raise RuntimeError(
                    "a gradient was changed in place before a deferred weight gradient had read "
                    "it. Change a copy, or set TP_LAYERS_SCHEDULE=off"
                )
            if owner not in kept:
                out, accumulate = gradient_buffer(use.plan, owner.like)
                kept[owner] = WeightGradient(out, all_rows, accumulate)
            gradient: Any = kept[owner]
            gradient.add(*(t.pending.wait().narrow(0, first, rows) for t in (dy, x)))

        return Job(owner, run, use.work(rows), nbytes, x.due)

    sizes = split_sizes(node.rows, max(1, _JOBS // use.chunks) if like.is_cpu else 1)
    jobs = [job(sum(sizes[:index]), rows, 0) for index, rows in enumerate(sizes)]
    jobs[-1].nbytes = node.rows * sum(use.shape) * like.itemsize
    torch_compat.set_sequence_nr(owner, backlog.ahead.deadline(torch_compat.sequence_nr(node)))
    backlog.defer(jobs, _most_bytes(node, like))
