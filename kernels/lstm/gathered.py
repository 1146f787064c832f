"""All layers of an LSTM on gathered weights, forward and backward.

A layer's weights travel in two halves: those of the input (ih) and those of the recurrence (hh).
A half is let go before the next layer's is fetched, so there is one layer's worth at a time.

    forward    link  [ ih 0, x ][ hh 0   ][ ih 1   ][ hh 1   ]         [ y ]
               work             [ project ][ recur ][ project ][ recur ]

    backward   link  [ hh 1, δy ][ ih 1 ][ hh 0, δhh 1, δih 1, ih 0 ]    [ δhh 0, δih 0, δx ]
               work              [ recur ][ δhh, δih, δx ][ recur    ][ δhh, δih, δx ]
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tp_layers.kernels import torch_compat
from tp_layers.kernels.comm.pending import DONE, Pending
from tp_layers.kernels.lstm import transfers
from tp_layers.kernels.lstm.local import Kernel, Key, Weights, joined
from tp_layers.kernels.lstm.parts import Part, State
from tp_layers.kernels.lstm.vendor import NAMES

_HALVES = {"ih": ("weight_ih", "bias_ih", "bias_hh"), "hh": ("weight_hh", "weight_hr")}

# (layer, x, directions, lengths, tape) -> the kernel that runs them
MakeKernel = Callable[[int, Tensor, range, Tensor | None, list[Tensor] | None], Kernel]


def by_layer(values: Sequence, layers: int, directions: int) -> list[dict]:
    """One value for each parameter, in nn.LSTM's order -> for each layer, {key: value}."""
    each = len(values) // (layers * directions)
    absent = [*([] if each >= 4 else NAMES[2:4]), *([] if each % 2 else NAMES[4:])]
    keys = [(d, name) for d in range(directions) for name in NAMES if name not in absent]
    starts = range(0, len(values), len(keys))
    return [dict(zip(keys, values[at : at + len(keys)], strict=True)) for at in starts]


def whole_shape(name: str, shard: Sequence[int], hidden: int) -> tuple[int, ...]:
    return (shard[0], hidden) if name == "weight_hr" else (4 * hidden, *shard[1:])


def _by_unit(weights: Weights) -> list[Tensor]:
    """As [blocks, units, columns], where the blocks are the four gates, or weight_hr's rows."""
    return [
        weight[..., None]
        if name == "weight_hr"
        else weight.view(4, len(weight) // 4, weight.shape[1:].numel())
        for (_, name), weight in weights.items()
    ]


class Stack(NamedTuple):
    """What both passes need. It lives inside one call of the communicator."""

    part: Part
    layers: list[Weights]  # this rank's shards
    hidden: int
    lengths: Tensor | None  # of this rank's part
    masks: Sequence[Tensor]  # dropout's, on this rank's part of each layer's input but the first
    make_kernel: MakeKernel

    def forward(
        self, x: Tensor, h0: Tensor, c0: Tensor, tape: list[Tensor] | None, keep: bool
    ) -> list[Tensor]:
        """Returns y, h_n and c_n, and with `keep` the last layer's whole weights after them."""
        part, last = self.part, len(self.layers) - 1
        # `ih` and `hh` hold the weights that have come or are coming. Taking them out frees them.
        ih, entering = [self._gather(0, "ih")], [part.enter(x)]
        states, kept = [], {}
        for layer, state in enumerate(self._by_layer(h0, c0)):
            hh = [self._gather(layer, "hh")]
            # An op returns no input, and no two views of one tensor.
            if entering:
                given, x = x, entering.pop().wait()
                is_shared = x.untyped_storage() is given.untyped_storage()
            else:
                x = x * self.masks[layer - 1] if self.masks else x
                is_shared = torch_compat.is_view(x)
            if is_shared and tape is not None:
                x = x.clone(memory_format=torch.contiguous_format)
            kernels = self._kernels(layer, x, tape)
            for kernel in kernels:
                kernel.project(ih[0].wait())
            if keep and layer == last:
                kept = ih[0].wait() | hh[0].wait()
            ih.clear()
            hh[0].wait()
            if layer < last:
                ih.append(self._gather(layer + 1, "ih"))
            y, state = self._recur(kernels, hh.pop().wait(), state)
            states.append(state)
            if tape is not None:
                tape.append(x)
            x = y
        leaving = part.leave(x)
        final = part.whole_states([torch.cat(s).to(x.dtype) for s in zip(*states, strict=True)])
        return [leaving.wait(), *final.wait(), *(kept[key] for key in self.layers[-1] if kept)]

    def backward(
        self, grads: list[Tensor], tape: list[Tensor], kept: list[Tensor], needs: Sequence[bool]
    ) -> list[Tensor]:
        """From δy, δh_n and δc_n, the gradients that x, h0, c0 and each parameter `needs`.

        It empties `kept`, so that those weights go when their layer is done.
        """
        part, count, dtype = self.part, len(self.layers), grads[0].dtype
        wanted = by_layer(needs[3:], count, self._directions)
        present = dict(zip(self.layers[-1], kept, strict=False))
        kept.clear()
        # What is computed last travels with nothing to hide it, so that is the smaller.
        x_is_larger = part.steps * part.batch > 4 * self.hidden * self._directions * part.group.size
        stages = ("x", "hh", "ih") if x_is_larger else ("hh", "ih", "x")
        hh, incoming = [self._gather(count - 1, "hh", present)], [part.enter(grads[0])]
        sums: list[Weights] = [{} for _ in self.layers]
        reducing: list[Pending[None]] = []

        def through(layer: int, state: State) -> State:
            """Takes δy from `incoming`, and leaves δx there."""
            ih = self._gather(layer, "ih", present)
            kernels = self._kernels(layer, tape.pop(), tape)
            state = self._recur_grad(kernels, hh.pop().wait(), ih, incoming.pop().wait(), state)
            ih.wait()
            while reducing:  # the layer above's, which have travelled meanwhile
                reducing.pop().wait()
            if layer:
                hh.append(self._gather(layer - 1, "hh"))
            for stage in stages:
                if stage != "x":
                    keys = [key for key in self._half(layer, stage) if wanted[layer][key]]
                    reducing.append(self._reduce(layer, kernels, keys, sums[layer]))
                elif layer or needs[0]:
                    dx = functools.reduce(torch.add, (k.input_grad(ih.wait()) for k in kernels))
                    dx = dx * self.masks[layer - 1] if layer and self.masks else dx
                    incoming.append(Pending.done(dx) if layer else part.leave(dx))
            return state

        finals = self._by_layer(*grads[1:])
        states = [through(layer, finals[layer]) for layer in reversed(range(count))][::-1]
        pairs = zip(zip(*states, strict=True), needs[1:3], strict=True)
        initial = part.whole_states([torch.cat(s).to(dtype) for s, need in pairs if need])
        for pending in reducing:
            pending.wait()
        by_name = [sums[at][key] for at in range(count) for key in wanted[at] if wanted[at][key]]
        return [*(dx.wait() for dx in incoming), *initial.wait(), *by_name]

    @property
    def _directions(self) -> int:
        return 1 + ((1, "weight_ih") in self.layers[0])

    def _by_layer(self, h: Tensor, c: Tensor) -> list[State]:
        own = (state[:, self.part.rows].split(self._directions) for state in (h, c))
        return list(zip(*own, strict=True))

    def _kernels(self, layer: int, x: Tensor, tape: list[Tensor] | None) -> list[Kernel]:
        groups = self.part.kernels(self._directions)
        return [self.make_kernel(layer, x, group, self.lengths, tape) for group in groups]

    def _recur(self, kernels: list[Kernel], weights: Weights, state: State) -> tuple[Tensor, State]:
        ys = {}

        def advance(at: int, state: State) -> State:
            ys[at], h, c = kernels[at].recur(weights, *state)
            return h, c

        state = self.part.carry(state, advance, backward=False)
        return joined([ys[at] for at in sorted(ys)], 2), state

    def _recur_grad(
        self,
        kernels: list[Kernel],
        weights: Weights,
        others: Pending[Weights],
        dy: Tensor,
        state: State,
    ) -> State:
        dys = dy.tensor_split(len(kernels), 2)

        def advance(at: int, state: State) -> State:
            return kernels[at].recur_grad(weights, others.wait, dys[at], *state)

        return self.part.carry(state, advance, backward=True)

    def _half(self, layer: int, half: str) -> Weights:
        shards = self.layers[layer].items()
        return {key: shard for key, shard in shards if key[1] in _HALVES[half]}

    def _gather(self, layer: int, half: str, kept: Weights | None = None) -> Pending[Weights]:
        """Takes them out of `kept`, if they are there."""
        shards = {key: shard.contiguous() for key, shard in self._half(layer, half).items()}
        if kept or self.part.group.size == 1:
            present = {key: kept.pop(key) for key in shards} if kept else shards
            return Pending.done(present)
        wholes = {
            k: s.new_empty(whole_shape(k[1], s.shape, self.hidden)) for k, s in shards.items()
        }
        arriving = transfers.gather_middle(self.part.transport, _by_unit(shards), _by_unit(wholes))
        return arriving.then(lambda _: wholes)

    def _reduce(
        self, layer: int, kernels: list[Kernel], keys: list[Key], sums: Weights
    ) -> Pending[None]:
        """Computes this rank's terms of those gradients, and puts the shards of the sums in."""
        terms = {key: kernels[key[0] % len(kernels)].weight_grad(key).contiguous() for key in keys}
        if self.part.group.size == 1 or not keys:
            # The two biases' gradients may be one tensor, and a vendor's views of one.
            sums |= {
                k: t.clone() if torch_compat.is_view(t) or "bias" in k[1] else t
                for k, t in terms.items()
            }
            return DONE
        shards = {key: term.new_empty(self.layers[layer][key].shape) for key, term in terms.items()}
        sums |= shards
        return transfers.reduce_middle(self.part.transport, _by_unit(terms), _by_unit(shards))
