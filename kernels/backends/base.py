"""The interface that every backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from tp_layers.kernels import settings
from tp_layers.kernels.backends.pieces import Consumer, copying_into, rows_like
from tp_layers.kernels.comm import collectives
from tp_layers.kernels.comm.call import LINEAR_OPS, Call, Op
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.kernels.compute.reduce import WeightGradient


class Backend(ABC):
    """The fused matmuls for one process group on one device.

    All ranks construct it together, and call its methods together. Outputs are contiguous, and a
    bias is [n]. When a method returns, its results are ready in the current stream's order.
    """

    name: ClassVar[str]
    device_types: ClassVar[tuple[str, ...] | None] = None  # None: any
    ops: ClassVar[Collection[str]] = LINEAR_OPS  # the rest go elsewhere, even if this one is forced
    automatic: ClassVar[bool] = True  # False: it serves only when it is forced
    by_rule: ClassVar[bool] = True  # False: only when it is forced, or has won a timing
    trusted: ClassVar[bool] = False  # False: it must pass the self-check before it serves a group
    compresses: ClassVar[bool] = False  # False: it takes no call with `compress`
    watched: ClassVar[bool] = True  # False: no other backend's `compare` sees its calls

    def __init__(self, wire: Wire, device: torch.device) -> None:
        """May raise BackendUnavailableError, provided that it does so on all ranks."""
        self.wire, self.device = wire, device
        self.failed_ops: dict[str, str] = {}  # those that failed the self-check, and how
        self.workspace_bytes = settings.workspace_bytes(device.type)

    # Which calls it takes. All ranks must give the same answers, except to `why_unavailable`.

    @classmethod
    def runs_on(cls, device: torch.device) -> bool:
        return cls.device_types is None or device.type in cls.device_types

    @classmethod
    def why_unavailable(cls) -> str | None:
        """What this process lacks. One rank's reason rules the backend out for all."""
        return None

    def why_declined(self, call: Call) -> str | None:
        """Why it cannot take this call. For a backward pass, it is asked about each part."""
        return None

    def suits(self, call: Call) -> bool:
        """False if a later backend is usually faster. That one then takes the call, silently."""
        return True

    def chunk_counts(self, call: Call) -> Sequence[int | None]:
        """The values of `call.chunks` that are worth timing. None is the backend's own choice."""
        return (None,)

    # The fused matmuls, into given memory.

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

    # The layers' passes. They return new tensors, so a kernel that allocates needs no copy.

    def column_forward(
        self, call: Call, shard: Tensor, weight: Weight, bias: Tensor | None, keep: bool
    ) -> list[Tensor]:
        """[gather(shard) weight + bias], and with `keep` the gathered rows after it."""
        rows = sum(call.splits)
        out = shard.new_empty(rows, weight.matrix.shape[1])
        kept = [shard.new_empty(rows, call.width)] if keep else []
        self.all_gather_matmul(
            call, shard, weight, out, bias, copying_into(*kept) if keep else None
        )
        return [out, *kept]

    def row_forward(self, call: Call, input: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        """`matmul_reduce_scatter` or `matmul_all_reduce`, as `call.op` says."""
        out = self._new_sum(call, input)
        if call.op == Op.MATMUL_REDUCE_SCATTER:
            self.matmul_reduce_scatter(call, input, weight, out, bias)
        else:
            self.matmul_all_reduce(call, input, weight, out, bias)
        return out

    def row_backward(
        self, call: Call, shard: Tensor, weight: Weight, input: Tensor, gradient: WeightGradient
    ) -> Tensor:
        """With δY = gather(shard): returns δY weight, and adds δYᵀ input to `gradient`."""
        (gathering,) = call.parts
        if self._can_hold(call):
            grad_input, whole = self.column_forward(gathering, shard, weight, None, keep=True)
            gradient.add(whole, input)
            return grad_input

        def add(piece: Tensor, start: int) -> None:
            gradient.add(piece, rows_like(input, piece, start))

        grad_input = input.new_empty(input.shape)
        self.all_gather_matmul(gathering, shard, weight, grad_input, None, add)
        return grad_input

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
        reducing, *gathering = call.parts
        whole = self._start_gather(gathering[0], input) if gathering else lambda: input
        grad_input = self.row_forward(reducing, grad_output, weight, None)
        gradient.add(grad_output, whole())
        return grad_input

    # Keeping the ranks in step. The communicator calls `compare` and `refuse` on the backend that
    # is the device's first choice, since peers may be waiting there, and `abandon` on all.

    def compare(self, op: str, description: str) -> None:  # noqa: B027
        """Another backend takes this call. Raises RankMismatchError unless the peers agree."""

    def refuse(self, reason: str) -> bool:
        """This rank drops the call that its peers are about to make. True if they will be told."""
        return False

    def abandon(self, reason: str) -> None:  # noqa: B027
        """This rank failed in the middle of a call, and will make no more."""

    def _can_hold(self, call: Call) -> bool:
        """Whether memory allows the whole gathered matrix, for a weight gradient in one GEMM."""
        return max(call.splits) * call.row_bytes <= self.workspace_bytes

    def _start_gather(self, call: Call, shard: Tensor) -> collectives.Pending:
        whole = shard.new_empty(sum(call.splits), call.width)
        return collectives.all_gather(self.wire, call, shard, whole)

    def _new_sum(self, call: Call, like: Tensor) -> Tensor:
        scatters = call.op == Op.MATMUL_REDUCE_SCATTER
        return like.new_empty(call.splits[self.wire.rank] if scatters else len(like), call.width)
