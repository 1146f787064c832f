"""The whole collective, then the whole matmul: the oracle for the other backends."""

from torch import Tensor

from tp_layers.kernels.backends.pieces import Consumer, Producer, visit
from tp_layers.kernels.backends.transport import Transport
from tp_layers.kernels.comm import collectives
from tp_layers.kernels.comm.call import Call
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.kernels.compute.reduce import WeightGradient


class ReferenceBackend(Transport):
    """Also serves groups of one rank, where there is nothing to send."""

    name = "reference"
    trusted = True
    compresses = True

    def gather(self, call: Call, shard: Tensor, consume: Consumer) -> None:
        visit(call, self._gathered(call, shard), consume)

    def reduce_scatter(
        self, call: Call, produce: Producer, out: Tensor, bias: Tensor | None
    ) -> None:
        if self.wire.size == 1:
            produce(out, 0)
        else:
            visit(call, terms := out.new_empty(sum(call.splits), call.width), produce)
            collectives.reduce_scatter(self.wire, call, terms, out, at_once=True)()
        if bias is not None:
            out += bias

    def all_reduce(self, call: Call, produce: Producer, out: Tensor, bias: Tensor | None) -> None:
        visit(call, out, produce)
        if self.wire.size > 1:
            collectives.all_reduce(self.wire, call, out, at_once=True)()
        if bias is not None:
            out += bias

    def row_backward(
        self, call: Call, shard: Tensor, weight: Weight, input: Tensor, gradient: WeightGradient
    ) -> Tensor:
        whole = self._gathered(call, shard)
        weight.multiply(whole, grad_input := input.new_empty(input.shape))
        gradient.add(whole, input)
        return grad_input

    def _gathered(self, call: Call, shard: Tensor) -> Tensor:
        if self.wire.size == 1:
            return shard
        whole = shard.new_empty(sum(call.splits), call.width)
        return collectives.all_gather(self.wire, call, shard, whole, at_once=True)()
