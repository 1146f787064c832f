"""Which steps and sequences a rank runs when it has the whole weights, and how they reach it."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from tp_layers.kernels.backends.transport import Transport
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.comm.rounds import split_sizes
from tp_layers.kernels.compute.gemm import accumulation_dtype
from tp_layers.kernels.lstm import transfers
from tp_layers.kernels.runtime.group import Group

State = tuple[Tensor, Tensor]  # h and c, or their gradients: [directions, batch, width]
Advance = Callable[[int, State], State]  # takes a state through one of the kernels, by its index


def own_part(route: str, group: Group, steps: int, batch: int) -> tuple[slice, slice]:
    """This rank's steps and sequences."""
    if route == "batch":
        return slice(0, steps), group.own(batch)
    return group.own(steps), slice(0, batch)


class Part(ABC):
    """The caller's tensors are [steps, batch, features], and sequence shards if `sharded`."""

    route: str

    def __init__(
        self, transport: Transport, group: Group, steps: int, batch: int, sharded: bool
    ) -> None:
        self.transport = transport
        self.group = group
        self.steps = steps
        self.batch = batch
        self.sharded = sharded
        self.times, self.rows = own_part(self.route, group, steps, batch)

    def own_lengths(self, lengths: Tensor) -> Tensor:
        first, end = self.times.start, self.times.stop
        return lengths[self.rows].long().clamp(first, end) - first

    @abstractmethod
    def enter(self, x: Tensor) -> Pending[Tensor]:
        """This rank's part of a caller's tensor, which may be a view of it."""

    @abstractmethod
    def leave(self, y: Tensor) -> Pending[Tensor]:
        """The way back."""

    @abstractmethod
    def kernels(self, directions: int) -> list[range]:
        """The directions that each kernel of a layer runs."""

    @abstractmethod
    def carry(self, state: State, advance: Advance, backward: bool) -> State:
        """Takes the state of this rank's sequences through all steps of a layer."""

    @abstractmethod
    def whole_states(self, states: list[Tensor]) -> Pending[list[Tensor]]:
        """[layers, own sequences, width] -> [layers, batch, width]"""


class BatchPart(Part):
    """All steps of some sequences. Layers pass their outputs on without any exchange."""

    route = "batch"

    def enter(self, x: Tensor) -> Pending[Tensor]:
        if self.sharded and self.group.size > 1:
            return transfers.to_batch_shard(self.transport, x, self.steps)
        return Pending.done(x[:, self.rows])

    def leave(self, y: Tensor) -> Pending[Tensor]:
        if self.group.size == 1:
            return Pending.done(y.clone(memory_format=torch.contiguous_format))
        if self.sharded:
            return transfers.to_sequence_shard(self.transport, y, self.batch)
        splits = [share * self.steps for share in self.group.shares(self.batch)]
        rows = transfers.gather_rows(self.transport, y.transpose(0, 1).flatten(0, 1), splits)
        shape = self.batch, self.steps
        return rows.then(lambda whole: whole.unflatten(0, shape).transpose(0, 1).contiguous())

    def kernels(self, directions: int) -> list[range]:
        return [range(directions)]

    def carry(self, state: State, advance: Advance, backward: bool) -> State:
        return advance(0, state)

    def whole_states(self, states: list[Tensor]) -> Pending[list[Tensor]]:
        if self.group.size == 1 or not states:
            return Pending.done(states)
        wholes = [state.new_empty(len(state), self.batch, state.shape[2]) for state in states]
        return transfers.gather_middle(self.transport, states, wholes).then(lambda _: wholes)


class SequencePart(Part):
    """Some steps of all sequences. The ranks recur in turn, and do all the rest side by side."""

    route = "sequence"

    def enter(self, x: Tensor) -> Pending[Tensor]:
        return Pending.done(x if self.sharded else x[self.times])

    def leave(self, y: Tensor) -> Pending[Tensor]:
        if self.sharded:
            return Pending.done(y.clone(memory_format=torch.contiguous_format))
        splits = [share * self.batch for share in self.group.shares(self.steps)]
        rows = transfers.gather_rows(self.transport, y.flatten(0, 1), splits)
        return rows.then(lambda whole: whole.unflatten(0, (self.steps, self.batch)))

    def kernels(self, directions: int) -> list[range]:
        return [range(d, d + 1) for d in range(directions)]

    def carry(self, state: State, advance: Advance, backward: bool) -> State:
        """The two directions start from opposite ends. After each turn, all ranks get the state."""
        (rank, size), (h, c) = (self.group.rank, self.group.size), state
        widths, wide = [h.shape[2], c.shape[2]], accumulation_dtype(h.dtype)
        states = list(torch.cat(state, 2).to(wide))  # for each direction, h beside c
        for turn in reversed(range(size)) if backward else range(size):
            owners = [turn, size - 1 - turn][: len(states)]
            own = [d for d, owner in enumerate(owners) if owner == rank]
            for d in reversed(own) if backward else own:
                h, c = advance(d, tuple(states[d][None].split(widths, 2)))
                states[d] = torch.cat((h[0].to(wide), c[0].to(wide)), 1)
            sent = torch.cat([states[d] for d in own]) if own else states[0][:0]
            splits = [self.batch * owners.count(peer) for peer in range(size)]
            arrived = transfers.gather_rows(self.transport, sent, splits).wait()
            by_rank = sorted(range(len(states)), key=owners.__getitem__)
            parts = arrived.split(split_sizes(len(arrived), len(states)))
            for d, part in zip(by_rank, parts, strict=True):
                states[d] = part
        h, c = torch.stack(states).split(widths, 2)
        return h, c

    def whole_states(self, states: list[Tensor]) -> Pending[list[Tensor]]:
        return Pending.done(states)
