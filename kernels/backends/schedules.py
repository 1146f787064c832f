"""Each pass of a linear layer, written once on a backend's fused matmuls and transfers.

With sequence parallelism, and X and δY gathered where a rank holds only its rows of them:

    Column's forward    link  [ gather X     ]
                        GEMM  [ Y = X Wᵀ, piece by piece ]

    Row's forward       GEMM  [ Y = X Wᵀ, piece by piece ]
                        link        [ reduce Y       ]

    Column's backward   link  [ gather X   ]   [ reduce δX    ]
                        GEMM  [ δX = δY W          ][ δW = δYᵀ X    ]

    Row's backward      link  [ gather δY    ]
                        GEMM  [ δX = δY W, piece by piece ][ δW = δYᵀ X    ]

The passes return new tensors. Only a backend with fused kernels of its own overrides one.
"""

from abc import ABC, abstractmethod

from torch import Tensor

from tp_layers.kernels.backends.pieces import Consumer, CopyInto, adding_wgrad, memory_for, visit
from tp_layers.kernels.comm import collectives
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.kernels.compute.reduce import WeightGradient


class Schedules(ABC):
    """Outputs are contiguous, and a bias is [n]. Results are ready in the current stream's order
    when a method returns, or when its Pending has been waited for."""

    wire: Wire

    # What the passes are made of.

    @abstractmethod
    def all_gather_matmul(
        self,
        call: Call,
        shard: Tensor,
        weight: Weight,
        out: Tensor,
        bias: Tensor | None,
        on_gathered: Consumer | None,
    ) -> None:
        """out = gather(shard) weight + bias. `on_gathered` sees every gathered row once."""

    @abstractmethod
    def matmul_reduce_scatter(
        self, call: Call, input: Tensor, weight: Weight, out: Tensor, bias: Tensor | None
    ) -> None:
        """out = this rank's rows of sum(input weight) + bias."""

    @abstractmethod
    def matmul_all_reduce(
        self, call: Call, input: Tensor, weight: Weight, out: Tensor, bias: Tensor | None
    ) -> None:
        """out = sum(input weight) + bias, with the same bits on every rank."""

    def start_gather(
        self,
        call: Call,
        shard: Tensor,
        on_piece: Consumer | None = None,
        on_whole: Consumer | None = None,
        at_once: bool = False,
    ) -> Pending[None]:
        """Both callbacks see every row once, in an order that is the same each time.

        `on_piece` gets the rows as they arrive, and `on_whole` in as few pieces as memory allows.
        `at_once` says that the caller has nothing to do before it waits.
        """
        return gather_in_one_collective(self.wire, call, shard, on_piece, on_whole, at_once)

    def start_row_forward(self, call: Call, input: Tensor, weight: Weight) -> Pending[Tensor]:
        """`row_forward`, which may return while its last terms travel."""
        return Pending.done(self.row_forward(call, input, weight, None))

    # The passes.

    def column_forward(
        self, call: Call, shard: Tensor, weight: Weight, bias: Tensor | None, keep: bool
    ) -> list[Tensor]:
        """[gather(shard) weight + bias], and with `keep` the gathered rows after it."""
        rows = sum(call.splits)
        out = shard.new_empty(rows, weight.matrix.shape[1])
        if not keep:
            self.all_gather_matmul(call, shard, weight, out, bias, None)
            return [out]
        gathered = shard.new_empty(rows, call.width)
        self.all_gather_matmul(call, shard, weight, out, bias, CopyInto(gathered))
        return [out, gathered]

    def row_forward(self, call: Call, input: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        """`matmul_reduce_scatter` or `matmul_all_reduce`, as `call.op` says."""
        out = self._new_sum(call, input)
        if call.op == Op.MATMUL_REDUCE_SCATTER:
            self.matmul_reduce_scatter(call, input, weight, out, bias)
        else:
            self.matmul_all_reduce(call, input, weight, out, bias)
        return out

    def column_backward(
        self,
        call: Call,
        grad_output: Tensor,
        weight: Weight,
        input: Tensor,
        gradient: WeightGradient,
    ) -> Tensor:
        """Returns the reduced grad_output weight, and adds grad_outputᵀ X to `gradient`.

        X is gather(input) for Op.COLUMN_BACKWARD, and `input` itself for the other two.
        """
        reduction, *gathers = call.parts
        add_wgrad = adding_wgrad(self.wire, gradient, grad_output, gathers_input=True)
        if gathers:
            wgrad = self.start_gather(gathers[0], input, on_whole=add_wgrad)
        else:
            wgrad = Pending(lambda: add_wgrad(input, 0))
        dgrad = self.start_row_forward(reduction, grad_output, weight)
        wgrad.wait()
        return dgrad.wait()

    def row_backward(
        self, call: Call, shard: Tensor, weight: Weight, input: Tensor, gradient: WeightGradient
    ) -> Tensor:
        """With δY = gather(shard): returns δY weight, and adds δYᵀ input to `gradient`."""
        (gather,) = call.parts
        grad_input = input.new_empty(input.shape)
        add_wgrad = adding_wgrad(self.wire, gradient, input, gathers_input=False)
        self.all_gather_matmul(gather, shard, weight, grad_input, None, add_wgrad)
        return grad_input

    def _new_sum(self, call: Call, like: Tensor) -> Tensor:
        if call.op == Op.MATMUL_REDUCE_SCATTER:
            return like.new_empty(call.splits[self.wire.rank], call.width)
        return like.new_empty(len(like), call.width)


def gather_in_one_collective(
    wire: Wire,
    call: Call,
    shard: Tensor,
    on_piece: Consumer | None,
    on_whole: Consumer | None,
    at_once: bool,
) -> Pending[None]:
    def hand_over(whole: Tensor) -> None:
        if on_piece is not None:
            visit(call, whole, on_piece)
        if on_whole is not None:
            on_whole(whole, 0)

    whole = memory_for(on_whole, call, shard)
    return collectives.all_gather(wire, call, shard, whole, at_once).then(hand_over)
