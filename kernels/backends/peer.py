"""GPUs on NVLink: cuBLAS multiplies while the copy engines move rows between the GPUs.

Copies take no SM from a GEMM, where NCCL's kernels do. They run on a side stream, through a
workspace in torch's symmetric memory that has an outbox, and an inbox for each rank:

    gathering   copy the shard into the outbox, barrier, pull each peer's outbox, barrier
    reducing    barrier, push each term into its owner's inbox, barrier, sum the inboxes

So a barrier stands between writing and reading, and another before the next overwriting. No
position is carried from call to call, which lets a captured graph be replayed at any time.

With one hardware queue, a launch that waits holds back all later ones. So each GEMM is launched
before the copies that are to run beside it, and they wait for an earlier event. But a barrier
is a kernel, and finds no SM while cuBLAS runs. So one that copies wait for goes before that GEMM.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_layers.kernels.backends.base import Backend
from tp_layers.kernels.backends.pieces import Consumer
from tp_layers.kernels.backends.vendor.base import why_not_even
from tp_layers.kernels.comm.call import GATHERING_MATMULS, Call, Op
from tp_layers.kernels.comm.symmetric_memory import TOO_LARGE, SymmetricMemory, why_no_cuda
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.kernels.compute.reduce import WeightGradient, sum_terms
from tp_layers.kernels.errors import BackendUnavailableError

_MAIN_CHANNEL, _SIDE_CHANNEL = 0, 1  # barriers on two streams must not share their flags


class _Boxes(NamedTuple):
    """Views of the workspaces, each [a shard's rows, width]."""

    outboxes: list[Tensor]  # every rank's
    inboxes: list[Tensor]  # the one at every rank that is for this rank's term
    terms: Tensor  # [ranks, ...]: all of this rank's own inboxes


class PeerBackend(Backend):
    name = "peer"
    device_types = ("cuda",)
    automatic = False  # it has yet to run on a GPU
    ops = (
        *GATHERING_MATMULS,
        Op.MATMUL_REDUCE_SCATTER,
        Op.ROW_BACKWARD,
        Op.COLUMN_BACKWARD,
        Op.COLUMN_BACKWARD_KEPT,
    )

    def __init__(self, wire: Wire, device: torch.device) -> None:
        super().__init__(wire, device)
        self._memory = SymmetricMemory(wire, device, self.workspace_bytes, barriers=True)
        self._side = torch.cuda.Stream(device)
        self._boxes: dict[tuple[int, int, torch.dtype], _Boxes] = {}

    @classmethod
    def why_unavailable(cls) -> str | None:
        return why_no_cuda()

    def why_declined(self, call: Call) -> str | None:
        if (1 + self.wire.size) * max(call.splits) * call.row_bytes > self.workspace_bytes:
            return TOO_LARGE
        return why_not_even(call)

    def all_gather_matmul(
        self,
        call: Call,
        shard: Tensor,
        weight: Weight,
        out: Tensor,
        bias: Tensor | None,
        on_gathered: Consumer | None,
    ) -> None:
        whole = self._gather_matmul(call, shard, weight, out, bias, on_gathered is not None)
        if on_gathered is not None:
            on_gathered(whole, 0)

    def column_forward(
        self, call: Call, shard: Tensor, weight: Weight, bias: Tensor | None, keep: bool
    ) -> list[Tensor]:
        out = shard.new_empty(sum(call.splits), weight.matrix.shape[1])
        whole = self._gather_matmul(call, shard, weight, out, bias, keep)
        return [out, whole] if keep else [out]

    def matmul_reduce_scatter(
        self, call: Call, input: Tensor, weight: Weight, out: Tensor, bias: Tensor | None
    ) -> None:
        self._matmul_scatter(call, input, weight, out, bias, lambda: None)

    def matmul_all_reduce(self, *_: Any) -> None:
        raise BackendUnavailableError("backend peer has no all-reduce")

    def column_backward(
        self,
        call: Call,
        grad_output: Tensor,
        weight: Weight,
        input: Tensor,
        gradient: WeightGradient,
    ) -> Tensor:
        grad_input = grad_output.new_empty(call.splits[0], call.width)
        if call.op == Op.COLUMN_BACKWARD_KEPT:
            add = functools.partial(gradient.add, grad_output, input)
            self._matmul_scatter(call, grad_output, weight, grad_input, None, add)
            return grad_input
        main, boxes, everyone = torch.cuda.current_stream(), self._boxes_for(call), self._everyone
        whole, terms = (input.new_empty(len(grad_output), call.width) for _ in range(2))
        published = self._publish(boxes, input)
        weight.multiply(grad_output, terms)
        multiplied = main.record_event()
        with self._side:
            self._side.wait_event(published)
            self._pull(boxes, whole, everyone)
            main.wait_stream(self._side)
            self._memory.barrier(_SIDE_CHANNEL)  # it ends the gather, and begins the reduction
        gradient.add(grad_output, whole)
        with self._side:
            self._side.wait_event(multiplied)
            self._push(boxes, terms, everyone)
            self._memory.barrier(_SIDE_CHANNEL)
        main.wait_stream(self._side)
        sum_terms(grad_input, boxes.terms, None)
        return grad_input

    def _gather_matmul(
        self,
        call: Call,
        shard: Tensor,
        weight: Weight,
        out: Tensor,
        bias: Tensor | None,
        keep: bool,
    ) -> Tensor:
        """Returns the gathered rows, which include this rank's own only with `keep`.

        Here and when reducing, `call.chunks` is how many ranks' rows go into one GEMM.
        """
        main, boxes, rows = torch.cuda.current_stream(), self._boxes_for(call), len(shard)
        whole, own = shard.new_empty(len(out), call.width), self.wire.rank
        self._side.wait_event(self._publish(boxes, shard))
        weight.multiply(shard, out[own * rows : (own + 1) * rows], bias)
        for ranks in _batches(own, self.wire.size, call.chunks or 1):
            with self._side:
                self._pull(boxes, whole, ranks)
            main.wait_stream(self._side)
            span = slice(min(ranks) * rows, (max(ranks) + 1) * rows)
            weight.multiply(whole[span], out[span], bias)
        with self._side:
            if keep:
                self._pull(boxes, whole, [own])
            self._memory.barrier(_SIDE_CHANNEL)
        main.wait_stream(self._side)
        return whole

    def _matmul_scatter(
        self,
        call: Call,
        input: Tensor,
        weight: Weight,
        out: Tensor,
        bias: Tensor | None,
        meanwhile: Callable[[], None],
    ) -> None:
        main, boxes, rows = torch.cuda.current_stream(), self._boxes_for(call), len(out)
        terms, own = out.new_empty(len(input), call.width), self.wire.rank
        self._memory.follow()
        self._side.wait_stream(main)
        with self._side:
            self._memory.barrier(_SIDE_CHANNEL)

        def push(ranks: Sequence[int], multiplied: Any) -> None:
            with self._side:
                self._side.wait_event(multiplied)
                self._push(boxes, terms, ranks)

        previous = None
        for ranks in _batches(own, self.wire.size, call.chunks or 1)[::-1]:
            span = slice(min(ranks) * rows, (max(ranks) + 1) * rows)
            weight.multiply(input[span], terms[span])
            if previous is not None:
                push(*previous)
            previous = ranks, main.record_event()
        weight.multiply(input[own * rows : (own + 1) * rows], boxes.inboxes[own])
        assert previous is not None
        push(*previous)
        meanwhile()
        with self._side:
            self._memory.barrier(_SIDE_CHANNEL)
        main.wait_stream(self._side)
        sum_terms(out, boxes.terms, bias)

    @property
    def _everyone(self) -> list[int]:
        return [*self.wire.peers, self.wire.rank]

    def _publish(self, boxes: _Boxes, shard: Tensor) -> Any:
        """Returns the event after which every rank's outbox can be read."""
        self._memory.follow()
        boxes.outboxes[self.wire.rank].copy_(shard)
        self._memory.barrier(_MAIN_CHANNEL)
        return torch.cuda.current_stream().record_event()

    def _pull(self, boxes: _Boxes, whole: Tensor, ranks: Sequence[int]) -> None:
        rows = boxes.terms.shape[1]
        for rank in ranks:
            whole[rank * rows : (rank + 1) * rows].copy_(boxes.outboxes[rank])

    def _push(self, boxes: _Boxes, terms: Tensor, ranks: Sequence[int]) -> None:
        rows = boxes.terms.shape[1]
        for rank in ranks:
            boxes.inboxes[rank].copy_(terms[rank * rows : (rank + 1) * rows])

    def _boxes_for(self, call: Call) -> _Boxes:
        key = call.splits[0], call.width, call.dtype
        if key in self._boxes:
            return self._boxes[key]
        if len(self._boxes) > 64:  # lengths that change at every call
            self._boxes.clear()
        own = self.wire.rank
        shape = (1 + self.wire.size, call.splits[0], call.width)
        spaces = [self._memory.of_rank(rank, shape, call.dtype) for rank in range(self.wire.size)]
        with torch.inference_mode(False):  # they are cached, and must stay writable
            boxes = _Boxes([s[0] for s in spaces], [s[1 + own] for s in spaces], spaces[own][1:])
        self._boxes[key] = boxes
        return boxes


@functools.cache
def _batches(rank: int, size: int, together: int) -> list[list[int]]:
    """The peers in the order of their copies, as runs of adjacent ranks: one GEMM each.

    At every position in this order each rank has another peer, so no GPU serves two at once. Those
    beside this rank come last, one by one, since the last GEMM has no transfer to hide.
    """
    together = next(n for n in range(min(together, size), 0, -1) if size % n == 0)
    first = rank - rank % together

    def run(start: int) -> list[int]:
        return [start % size + (rank + step) % together for step in range(together)]

    others = [run(start) for start in range(first + together, first + size, together)]
    return others + [[peer] for peer in run(first)[1:]]
