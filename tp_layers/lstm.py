"""nn.LSTM, sharded by hidden unit."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from tp_layers import functional
from tp_layers.autograd import Plan, autocast
from tp_layers.collectives import gather_rows, whole_length
from tp_layers.groups import Ranks, group_of
from tp_layers.guards import check_is_shard
from tp_layers.kernels.lstm.recurrence import padding_of
from tp_layers.kernels.validation import check_like
from tp_layers.lstm_autograd import Recurrence
from tp_layers.module import ShardedModule
from tp_layers.sharding import Sharding

State = tuple[Tensor, Tensor]

OPTIONS = (
    "input_size",
    "hidden_size",
    "num_layers",
    "bias",
    "batch_first",
    "dropout",
    "bidirectional",
    "proj_size",
)
# Where torch.lstm reaches a fused op for a whole layer: on Ascend, SingleLayerLstmGrad.
WHOLE_LAYER_DEVICES = ("npu",)


class SequenceParallelLSTM(ShardedModule):
    """Gives nn.LSTM's numbers with 1/W of its parameters on each rank, under the same names.

    The input and output are sequence shards, or whole with `sequence_parallel=False`. States are
    whole on every rank; each rank supplies the same gradient for them, which counts once.

    uneven             exchange the shards' lengths when a call has no `seq_len`
    backend, chunks    as in `coc_ops`
    compress           as in `coc_ops`, for the input and its gradient in the fused projection
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        sequence_parallel: bool = True,
        uneven: bool = False,
        group: Ranks = None,
        backend: str | None = None,
        chunks: int | None = None,
        compress: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(group_of(group, backend, chunks, compress))
        self.input_size, self.hidden_size, self.proj_size = input_size, hidden_size, proj_size
        self.num_layers, self.bias, self.bidirectional = num_layers, bias, bidirectional
        self.batch_first, self.dropout = batch_first, dropout
        self.sequence_parallel, self.uneven = sequence_parallel, uneven
        # torch's own module checks the options, and gives the names and their order.
        for name, whole in self._empty_lstm().named_parameters():
            dim, blocks = (1, 1) if name.startswith("weight_hr") else (0, 4)
            self._add_parameter(name, Sharding(tuple(whole.shape), dim, blocks), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for name in self.shardings:
            self._initialize(name, lambda whole: whole.uniform_(-bound, bound))

    def flatten_parameters(self) -> None:
        """Nothing to do; code written for nn.LSTM calls it."""

    @classmethod
    def from_lstm(cls, lstm: nn.LSTM, **options: Any) -> Self:
        """This rank's shard of an LSTM that is the same on every rank."""
        device = options.pop("device", None)
        options["dtype"] = options.get("dtype") or lstm.weight_ih_l0.dtype
        inherited = {name: getattr(lstm, name) for name in OPTIONS}
        return cls(**{**inherited, **options}, device="meta")._copy_from(lstm, device)

    def to_lstm(self) -> nn.LSTM:
        """The whole LSTM. All ranks call this together."""
        lstm = self._empty_lstm()
        self._copy_to(lstm)
        return lstm

    def extra_repr(self) -> str:
        options = f"{self._empty_lstm().extra_repr()}, sequence_parallel={self.sequence_parallel}"
        return f"{options}, rank {self.group.rank} of {self.group.size}"

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: State | None = None,
        lengths: Tensor | Sequence[int] | None = None,
        seq_len: int | None = None,
    ) -> tuple[Any, State]:
        """`lengths` [batch] are the sequences' own, in any order; the output is 0 past them.

        `seq_len` is the whole length of the padded batch, needed when shards are unequal.
        """
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx)
        if not isinstance(input, Tensor):
            raise self.group.refuse(
                TypeError(f"input must be a tensor, got {type(input).__name__}")
            )
        if input.dim() not in (2, 3) or input.shape[-1] != self.input_size:
            problem = f"input must be 2-D or 3-D with {self.input_size} features"
            raise self.group.refuse(ValueError(f"{problem}, got shape {list(input.shape)}"))
        if input.dim() == 2:  # no batch
            batched = None if hx is None else (hx[0].unsqueeze(1), hx[1].unsqueeze(1))
            y, (h_n, c_n) = self._forward(input.unsqueeze(1), batched, lengths, seq_len)
            return y.squeeze(1), (h_n.squeeze(1), c_n.squeeze(1))
        if self.batch_first:
            y, state = self._forward(input.transpose(0, 1), hx, lengths, seq_len)
            return y.transpose(0, 1), state
        return self._forward(input, hx, lengths, seq_len)

    def _forward_packed(self, input: PackedSequence, hx: State | None) -> tuple[Any, State]:
        if self.sequence_parallel and self.group.size > 1:
            problem = (
                "a PackedSequence is whole: pass lengths=, or build with sequence_parallel=False"
            )
            raise self.group.refuse(TypeError(problem))
        x, lengths = pad_packed_sequence(input)
        y, state = self._forward(x, hx, lengths, None)
        if input.sorted_indices is not None:
            y, lengths = y[:, input.sorted_indices], lengths[input.sorted_indices.cpu()]
        return input._replace(data=pack_padded_sequence(y, lengths).data), state

    def _forward(
        self, x: Tensor, hx: State | None, lengths: Any, seq_len: int | None
    ) -> tuple[Tensor, State]:
        x, group, sharded = autocast(x), self.group, self.sequence_parallel
        if sharded:
            check_is_shard(x, group)
        steps = whole_length(x, group, seq_len, self.uneven) if sharded else x.shape[0]
        own_steps = group.own(steps) if sharded else slice(None)
        try:
            if steps == 0:
                raise ValueError("input must have at least one step, got a sequence of length 0")
            h0, c0 = self._initial_state(x, hx)
            padded = None if lengths is None else padding_of(lengths, steps, x)
        except (TypeError, ValueError) as error:
            raise group.refuse(error) from None
        if padded is not None:
            x = x.masked_fill(padded[own_steps], 0)  # even 0 × NaN would reach the gradients

        h_n: list[Tensor] = []
        c_n: list[Tensor] = []
        for layer in range(self.num_layers):
            if layer and self.training and self.dropout:
                x = x * self._dropout_mask(x, steps)
            rows = slice(layer * (1 + self.bidirectional), (layer + 1) * (1 + self.bidirectional))
            y, h, c = zip(*self._layer(layer, x, h0[rows], c0[rows], padded, steps), strict=True)
            x = _joined(y, dim=2)
            h_n += h
            c_n += c
        return x, (torch.stack(h_n), torch.stack(c_n))

    def _layer(
        self, layer: int, x: Tensor, h0: Tensor, c0: Tensor, padded: Tensor | None, steps: int
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        """y, h_n and c_n of each direction."""
        suffixes = [f"l{layer}", f"l{layer}_reverse"][: 1 + self.bidirectional]

        def each(name: str) -> list[Tensor]:
            return [getattr(self, f"{name}_{suffix}") for suffix in suffixes]

        if padded is None and self._has_whole_layer_op(x):
            weights = [
                autocast(getattr(self, n)) for n in self.shardings if n.endswith(suffixes[0])
            ]
            y, h, c = torch.lstm(x, (h0, c0), weights, True, 1, 0.0, True, False, False)
            return [(y, h[0], c[0])]

        bias = _joined(each("bias_ih")) + _joined(each("bias_hh")) if self.bias else None
        plan = Plan(
            self.group, self.sequence_parallel, features=4 * self.hidden_size * len(suffixes)
        )
        projected = functional.column(x, _joined(each("weight_ih")), bias, plan, steps)
        parts = projected.tensor_split(2, dim=2) if self.bidirectional else [projected]
        return [
            Recurrence.apply(
                part,
                autocast(each("weight_hh")[direction]),
                autocast(each("weight_hr")[direction]) if self.proj_size else None,
                h0[direction],
                c0[direction],
                padded,
                direction == 1,
                self.group,
                self.sequence_parallel,
            )
            for direction, part in enumerate(parts)
        ]

    def _dropout_mask(self, x: Tensor, steps: int) -> Tensor:
        """Drawn for the whole sequence, so that one seed gives one mask at any TP size."""
        mask = nn.functional.dropout(x.new_ones(steps, *x.shape[1:]), self.dropout)
        own = mask[self.group.own(steps)]
        # Copies of one sequence need one mask, even if the ranks' seeds differ.
        return own if self.sequence_parallel else gather_rows(own, self.group, steps)

    def _has_whole_layer_op(self, x: Tensor) -> bool:
        plain = self.bias and not self.bidirectional and not self.proj_size
        on_device = x.device.type in WHOLE_LAYER_DEVICES and self.group.size == 1
        return plain and on_device and x.dtype in (torch.float32, torch.float16)

    def _initial_state(self, x: Tensor, hx: State | None) -> State:
        leading = (self.num_layers * (1 + self.bidirectional), x.shape[1])
        h_shape = (*leading, self.proj_size or self.hidden_size)
        c_shape = (*leading, self.hidden_size)
        if hx is None:
            return x.new_zeros(h_shape), x.new_zeros(c_shape)
        if not isinstance(hx, tuple | list) or len(hx) != 2:
            raise TypeError(f"hx must be a pair (h_0, c_0), got {type(hx).__name__}")
        h0, c0 = autocast(hx[0]), autocast(hx[1])
        check_like("hx[0]", h0, x, h_shape)
        check_like("hx[1]", c0, x, c_shape)
        return h0, c0

    def _empty_lstm(self) -> nn.LSTM:
        return nn.LSTM(**{name: getattr(self, name) for name in OPTIONS}, device="meta")


def _joined(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)
