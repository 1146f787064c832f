"""The whole collective, then the whole matmul: the oracle for the other backends."""

from torch import Tensor

from tp_layers.kernels.backends.pieces import Consumer, Producer, visit
from tp_layers.kernels.backends.transport import Transport
from tp_layers.kernels.comm import collectives
from tp_layers.kernels.comm.call import Call


class ReferenceBackend(Transport):
    """Also serves groups of one rank, where there is nothing to send."""

    name = "reference"
    trusted = True
    compresses = True
    in_one_piece = True

    def gather(self, call: Call, shard: Tensor, consume: Consumer) -> None:
        whole = shard
        if self.wire.size > 1:
            whole = shard.new_empty(sum(call.splits), call.width)
            collectives.all_gather(self.wire, call, shard, whole, at_once=True).wait()
        visit(call, whole, consume)

    def reduce_scatter(
        self, call: Call, produce: Producer, out: Tensor, bias: Tensor | None
    ) -> None:
        if self.wire.size == 1:
            produce(out, 0)
        else:
            terms = out.new_empty(sum(call.splits), call.width)
            visit(call, terms, produce)
            collectives.reduce_scatter(self.wire, call, terms, out, at_once=True).wait()
        if bias is not None:
            out += bias

    def all_reduce(self, call: Call, produce: Producer, out: Tensor, bias: Tensor | None) -> None:
        visit(call, out, produce)
        if self.wire.size > 1:
            collectives.all_reduce(self.wire, call, out, at_once=True).wait()
        if bias is not None:
            out += bias
