"""The passes of gathered.py as calls of a communicator, and as custom ops.

    x, y              [steps, batch, features], or this rank's steps if `sharded`
    h0, c0, h_n, c_n  [layers × directions, batch, width], whole
    weights           this rank's shards, in nn.LSTM's order
    masks             dropout's, on this rank's part of each layer's input but the first; or none
    route             "batch" or "sequence"
    vendor            whether torch.lstm runs the recurrence

The `graphs` of `forward` and `backward` cannot pass through an op. vendor.py says what they save.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Size, Tensor

from tp_layers.kernels.backends.transport import Transport
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.custom_op import custom_op
from tp_layers.kernels.lstm.gathered import Stack, by_layer, whole_shape
from tp_layers.kernels.lstm.local import Kernel, OwnKernel
from tp_layers.kernels.lstm.parts import BatchPart, SequencePart
from tp_layers.kernels.lstm.time_loop import Trace
from tp_layers.kernels.lstm.vendor import Graph, VendorKernel
from tp_layers.kernels.runtime.group import group_named

_ROUTES = {
    "batch": (BatchPart, Op.LSTM_BATCH_FORWARD, Op.LSTM_BATCH_BACKWARD),
    "sequence": (SequencePart, Op.LSTM_SEQUENCE_FORWARD, Op.LSTM_SEQUENCE_BACKWARD),
}


class Options(NamedTuple):
    """The last arguments of both ops."""

    route: str
    steps: int
    directions: int
    sharded: bool
    vendor: bool
    group: str


def forward(
    x: Tensor,
    h0: Tensor,
    c0: Tensor,
    weights: Sequence[Tensor],
    masks: Sequence[Tensor],
    lengths: Tensor | None,
    save: bool,
    keep: bool,
    *options: Any,
    graphs: list[Graph] | None = None,
) -> list[Tensor]:
    """y, h_n and c_n; with `keep`, the last layer's whole weights; with `save`, the tape."""
    tape: list[Tensor] = []

    def work(stack: Stack) -> list[Tensor]:
        return stack.forward(x, h0, c0, tape if save else None, keep)

    return _call(work, c0, weights, masks, lengths, Options(*options), graphs, None) + tape


def backward(
    dy: Tensor,
    dh_n: Tensor,
    dc_n: Tensor,
    weights: Sequence[Tensor],
    masks: Sequence[Tensor],
    lengths: Tensor | None,
    tape: Sequence[Tensor],
    kept: list[Tensor],
    needs: Sequence[bool],
    *options: Any,
    graphs: list[Graph] | None = None,
) -> list[Tensor]:
    """The gradients of those of x, h0, c0 and the weights that `needs` names."""

    def work(stack: Stack) -> list[Tensor]:
        return stack.backward([dy, dh_n, dc_n], list(tape), kept, needs)

    return _call(work, dc_n, weights, masks, lengths, Options(*options), graphs, needs)


def _call(
    work: Callable[[Stack], list[Tensor]],
    c: Tensor,
    weights: Sequence[Tensor],
    masks: Sequence[Tensor],
    lengths: Tensor | None,
    options: Options,
    graphs: list[Graph] | None,
    needs: Sequence[bool] | None,  # None in forward
) -> list[Tensor]:
    (route, steps, directions, sharded, vendor, name), (_, batch, hidden) = options, c.shape
    (kind, *ops), group, count = _ROUTES[route], group_named(name), len(c) // directions
    wanted = by_layer(needs[3:] if needs else [True] * len(weights), count, directions)

    def make_kernel(layer: int, *arguments: Any) -> Kernel:
        if not vendor:
            return OwnKernel(*arguments)
        frozen = {key for key, wants in wanted[layer].items() if not wants}
        return VendorKernel(*arguments, graphs=graphs, frozen=frozen)

    def on_transport(transport: Transport, call: Call) -> list[Tensor]:
        part = kind(transport, group, steps, batch, sharded)
        own = None if lengths is None else part.own_lengths(lengths)
        return work(
            Stack(part, by_layer(weights, count, directions), hidden, own, masks, make_kernel)
        )

    details = f"{steps} steps of {batch} sequences, {count} layers of {len(weights)} parameters"
    if needs is not None:
        details += ", gradients " + "".join(str(int(need)) for need in needs)
    splits, op = [share * batch for share in group.shares(steps)], ops[needs is not None]
    return group.run(op, c, splits, 4 * hidden * directions, on_transport, details=details)


def _forward_results(
    x: Tensor, h0: Tensor, c0: Tensor, weights: Sequence[Tensor], *rest: Any
) -> list[Tensor]:
    (save, keep), options = rest[2:4], Options(*rest[4:])
    (_, batch, outputs), hidden, directions = h0.shape, c0.shape[2], options.directions
    layers = by_layer(weights, len(h0) // directions, directions)
    results = [x.new_empty(*x.shape[:2], directions * outputs)]
    results += [state.new_empty(state.shape) for state in (h0, c0)]
    if keep:
        results += [x.new_empty(whole_shape(k[1], w.shape, hidden)) for k, w in layers[-1].items()]
    steps, rows = _own_sizes(options, batch)
    together = directions if options.route == "batch" else 1  # in one kernel
    for layer in layers if save else ():
        for _ in range(directions // together if options.vendor else 0):
            results += [x.new_empty(together, rows, width) for width in (outputs, hidden)]
        for _ in range(0 if options.vendor else directions):
            results += Trace.around(x.new_empty(steps, rows, 4 * hidden), outputs)
        results.append(x.new_empty(steps, rows, layer[0, "weight_ih"].shape[1]))
    return results


def _backward_results(
    dy: Tensor, dh_n: Tensor, dc_n: Tensor, weights: Sequence[Tensor], *rest: Any
) -> list[Tensor]:
    shapes = [(*dy.shape[:2], weights[0].shape[1]), *(t.shape for t in (dh_n, dc_n, *weights))]
    return [dy.new_empty(shape) for shape, need in zip(shapes, rest[4], strict=True) if need]


def _own_sizes(options: Options, batch: int) -> tuple[int, int]:
    group = group_named(options.group)
    if options.route == "batch":
        return options.steps, group.shares(batch)[group.rank]
    return group.shares(options.steps)[group.rank], batch


def _flops(x: Size, h: Size, c: Size, weights: Sequence[Size], *rest: Any) -> int:
    options = Options(*rest[-len(Options._fields) :])
    layers = by_layer(weights, h[0] // options.directions, options.directions)
    shapes = [whole_shape(k[1], shape, c[2]) for layer in layers for k, shape in layer.items()]
    matrices = sum(math.prod(shape) for shape in shapes if len(shape) == 2)
    return 2 * math.prod(_own_sizes(options, h[1])) * matrices


@custom_op(returns=_forward_results, flops=_flops)
def lstm_gathered(
    x: Tensor,
    h0: Tensor,
    c0: Tensor,
    weights: Sequence[Tensor],
    masks: Sequence[Tensor],
    lengths: Tensor | None,
    save: bool,
    keep: bool,
    route: str,
    steps: int,
    directions: int,
    sharded: bool,
    vendor: bool,
    group: str,
) -> list[Tensor]:
    options = route, steps, directions, sharded, vendor, group
    return forward(x, h0, c0, weights, masks, lengths, save, keep, *options)


@custom_op(returns=_backward_results, flops=lambda *arguments: 2 * _flops(*arguments))
def lstm_gathered_grad(
    dy: Tensor,
    dh_n: Tensor,
    dc_n: Tensor,
    weights: Sequence[Tensor],
    masks: Sequence[Tensor],
    lengths: Tensor | None,
    tape: Sequence[Tensor],
    kept: list[Tensor],
    needs: Sequence[bool],
    route: str,
    steps: int,
    directions: int,
    sharded: bool,
    vendor: bool,
    group: str,
) -> list[Tensor]:
    options = route, steps, directions, sharded, vendor, group
    return backward(dy, dh_n, dc_n, weights, masks, lengths, tape, kept, needs, *options)
