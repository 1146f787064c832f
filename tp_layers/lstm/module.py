"""nn.LSTM with its parameters sharded by hidden unit, and its work by one of three routes."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from tp_layers import copies, functional
from tp_layers.autograd import Plan, autocast
from tp_layers.collectives import gather_rows, whole_length
from tp_layers.gradients import serve_torchs_clipping
from tp_layers.groups import Ranks, group_of
from tp_layers.guards import check_is_shard
from tp_layers.kernels import torch_compat
from tp_layers.kernels.custom_op import NOT_TRACEABLE
from tp_layers.kernels.lstm import vendor
from tp_layers.kernels.lstm.gathered_ops import Options
from tp_layers.kernels.lstm.local import joined
from tp_layers.kernels.lstm.parts import own_part
from tp_layers.kernels.lstm.recurrence import padding_of
from tp_layers.kernels.validation import check_like
from tp_layers.lstm import routes
from tp_layers.lstm.by_unit import Recurrence, deferral
from tp_layers.lstm.gathered import GatheredLayers
from tp_layers.module import ShardedModule
from tp_layers.schedule.choice import why_not_eager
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


class SequenceParallelLSTM(ShardedModule):
    """Gives nn.LSTM's numbers with 1/W of its parameters on each rank, under the same names.

    The input and output are sequence shards, or whole with `sequence_parallel=False`. States are
    whole on every rank; each rank supplies the same gradient for them, which counts once.

    uneven             exchange the shards' lengths when a call has no `seq_len`
    backend, chunks    as in `coc_ops`
    compress           as in `coc_ops`. Only the route "units" has a fused matmul to use it in
    route              "units", "batch" or "sequence"; by default chosen from each call's sizes
    """

    route: str | None = None
    _is_native: bool | None = None  # in shared memory, as the first eager call on a CPU finds out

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
        route: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(group_of(group, backend, chunks, compress))
        serve_torchs_clipping()
        self.input_size, self.hidden_size, self.proj_size = input_size, hidden_size, proj_size
        self.num_layers, self.bias, self.bidirectional = num_layers, bias, bidirectional
        self.batch_first, self.dropout = batch_first, dropout
        self.sequence_parallel, self.uneven = sequence_parallel, uneven
        self.route = routes.checked(route)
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
        """This rank's shard of an LSTM that is the same on every rank.

        Shared weights stay shared, within an LSTM and between those that are converted in turn.
        Raises ValueError for an LSTM that does more than its weights say, as through a hook.
        """
        if reason := copies.why_not_plain(lstm):
            raise ValueError(f"from_lstm would change this LSTM, since {reason}")
        device = options.pop("device", None)
        options["dtype"] = options.get("dtype") or lstm.weight_ih_l0.dtype
        inherited = {name: getattr(lstm, name) for name in OPTIONS}
        ours = cls(**{**inherited, **options}, device="meta")._copy_from(lstm, device)
        copies.share_as(lstm, ours)
        return ours

    def to_lstm(self) -> nn.LSTM:
        """The whole LSTM. All ranks call this together."""
        lstm = self._empty_lstm()
        self._copy_to(lstm)
        copies.tie_as(self, lstm, {})
        return lstm

    def route_for(self, steps: int, batch: int, like: Tensor | None = None) -> str:
        """The route of a call with this whole length and batch, in `like`'s dtype and device.

        Before the module's first call, it takes CPU ranks to be on different hosts.
        """
        like = next(self.parameters()) if like is None else like
        return self._forced_route() or routes.fastest(
            self, steps, batch, like, bool(self._is_native)
        )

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
        order = input.sorted_indices
        y, state = self._forward(
            x, hx, lengths, None, torch.arange(len(lengths)) if order is None else order
        )
        if input.sorted_indices is not None:
            y, lengths = y[:, input.sorted_indices], lengths[input.sorted_indices.cpu()]
        return input._replace(data=pack_padded_sequence(y, lengths).data), state

    def _forward(
        self,
        x: Tensor,
        hx: State | None,
        lengths: Any,
        seq_len: int | None,
        order: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """`order` is that of the sequences in a packed input."""
        if torch.jit.is_tracing():  # on a vendor's kernel, no custom op would say so
            raise RuntimeError(NOT_TRACEABLE)
        x, group, sharded = autocast(x), self.group, self.sequence_parallel
        if sharded:
            check_is_shard(x, group)
        steps = whole_length(x, group, seq_len, self.uneven) if sharded else x.shape[0]
        # Compiled code may not branch on a length that the ranks have only just exchanged.
        exchanged = sharded and self.uneven and seq_len is None and group.size > 1
        if exchanged and torch.compiler.is_compiling():
            torch_compat.check(steps > 0)
        own_steps = group.own(steps) if sharded else slice(None)
        named = {name: autocast(getattr(self, name)) for name in self.shardings}
        try:
            if steps == 0:
                raise ValueError("input must have at least one step, got a sequence of length 0")
            h0, c0 = self._initial_state(x, hx)
            padded = None if lengths is None else padding_of(lengths, steps, x)
            for name, weight in named.items():
                check_like(name, weight, x)
            is_chosen = self._forced_route() is None
        except (TypeError, ValueError) as error:
            raise group.refuse(error) from None
        is_unknown = self._is_native is None and x.is_cpu and group.size > 1
        if is_chosen and is_unknown and why_not_eager([x]) is None:
            self._is_native = routes.runs_natively_in_shared_memory(group, x)
        route = self.route_for(routes.USUAL_STEPS if exchanged else steps, x.shape[1], x)
        if padded is not None:
            x = x.masked_fill(padded[own_steps], 0)  # even 0 × NaN would reach the gradients

        lengths = None if lengths is None else torch.as_tensor(lengths)
        dropping = self.num_layers - 1 if self.training and self.dropout else 0
        masks = [self._dropout_mask(x, steps, lengths, order, route) for _ in range(dropping)]
        if route == "units":
            return self._by_unit(named, x, (h0, c0), padded, steps, masks)

        weights = list(named.values())
        if torch.compiler.is_compiling():  # it takes no tensor twice, as shared weights would be
            weights = [weight.view_as(weight) for weight in weights]
        save = torch.is_grad_enabled() and any(t.requires_grad for t in (x, h0, c0, *weights))
        layer = self.bias, self.proj_size > 0, lengths is not None
        fused = vendor.is_fastest(x.device.type, x.dtype, *layer)
        options = Options(route, steps, 1 + self.bidirectional, sharded, fused, group.name)
        y, h_n, c_n = GatheredLayers.apply(options, save, lengths, masks, x, h0, c0, *weights)
        return y, (h_n, c_n)

    def _by_unit(
        self,
        weights: dict[str, Tensor],
        x: Tensor,
        state: State,
        padded: Tensor | None,
        steps: int,
        masks: list[Tensor],
    ) -> tuple[Tensor, State]:
        group, sharded, directions = self.group, self.sequence_parallel, 1 + self.bidirectional
        plan = Plan(group, sharded, features=4 * self.hidden_size * directions)
        finals: list[Sequence[Tensor]] = []  # h_n and c_n of each layer and direction
        for layer in range(self.num_layers):
            suffixes = [f"l{layer}", f"l{layer}_reverse"][:directions]
            w_ih, w_hh, b_ih, b_hh, w_hr = (
                [weights[f"{name}_{end}"] for end in suffixes if f"{name}_{end}" in weights]
                for name in vendor.NAMES
            )
            x = x * masks[layer - 1] if layer and masks else x
            bias = _summed_biases(b_ih, b_hh) if self.bias else None
            deferred = [deferral(weight, group) for weight in w_hh]
            projected = functional.column(x, joined(w_ih), bias, plan, steps)
            ys = []
            for d, part in enumerate(projected.tensor_split(2, 2) if w_ih[1:] else [projected]):
                h0, c0 = state[0][len(finals)], state[1][len(finals)]
                inputs = part, w_hh[d], w_hr[d] if w_hr else None, h0, c0, deferred[d]
                y, *final = Recurrence.apply(*inputs, padded, d == 1, group, sharded)
                ys.append(y)
                finals.append(final)
            x = joined(ys, dim=2)
        return x, (torch.stack([h for h, _ in finals]), torch.stack([c for _, c in finals]))

    def _dropout_mask(
        self, x: Tensor, steps: int, lengths: Tensor | None, order: Tensor | None, route: str
    ) -> Tensor:
        """This rank's part of the whole mask, so that one seed gives one mask at any TP size."""
        batch, width = x.shape[1], (self.proj_size or self.hidden_size) * (1 + self.bidirectional)
        part = own_part(route, self.group, steps, batch)
        rows = steps * batch
        if lengths is not None and not torch.compiler.is_compiling():
            rows = int(lengths.sum())  # nn.LSTM draws none for the padding
        whole = nn.functional.dropout(x.new_ones(rows, width), self.dropout)
        if lengths is None:
            mask = whole.view(steps, batch, width)[part].clone()
        else:
            mask = whole[_packed_rows(lengths, order, steps)[part].to(x.device)]
        if route == "units" and not self.sequence_parallel:
            # Copies of one sequence need one mask, even if the ranks' seeds differ.
            return gather_rows(mask, self.group, steps)
        return mask

    def _forced_route(self) -> str | None:
        return routes.checked(self.route) or routes.by_default()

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


def _summed_biases(b_ih: list[Tensor], b_hh: list[Tensor]) -> Tensor:
    """b_ih + b_hh, one direction after the other.

    Through `+`, the two would keep views of one buffer as their `.grad`, and Inductor removes a
    clone that would part them. Here each gets its own part of a buffer of twice the size.
    """
    both = torch.cat([*b_ih, *b_hh])
    return both.view(2, both.shape[0] // 2).sum(0)


def _packed_rows(lengths: Tensor, order: Tensor | None, steps: int) -> Tensor:
    """[steps, batch]: each step's row in a PackedSequence, and for padding any row."""
    lengths = lengths.cpu().long()
    order = lengths.sort(descending=True).indices if order is None else order.cpu()
    valid = torch.arange(steps, device="cpu")[:, None] < lengths[order]
    return (valid.flatten().cumsum(0) - 1).view(valid.shape)[:, order.argsort()]
