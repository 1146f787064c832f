"""A whole recurrence in the kernel that nn.LSTM calls: cuDNN, MIOpen, Ascend's op or oneDNN.

`torch.lstm` is the one entrance to them all, and its gradient exists only as an autograd graph. So
that graph is kept, but without its tensors: activations go onto the tape like any kernel's, and
the weights are let go and handed in again for backward.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from tp_layers.kernels import torch_compat
from tp_layers.kernels.compute import gemm, native
from tp_layers.kernels.lstm.local import Kernel, Key, Weights

NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")  # in torch's order
_CUDNN_LSTM = 2  # its number among cuDNN's kinds of RNN
# Given both directions at once, torch_npu falls back to its legacy DynamicRNN op.
ONE_DIRECTION_DEVICES = ("npu",)


@torch_compat.constant_when_compiled
def is_fastest(device: str, dtype: torch.dtype, bias: bool, projects: bool, ragged: bool) -> bool:
    """Whether `torch.lstm` reaches a fused kernel for such a layer, and ours is no better."""
    if device == "cuda":
        return _cudnn_serves(dtype, projects)
    if projects or ragged:
        return False
    if device == "npu":
        return bias and dtype in (torch.float32, torch.float16)
    return device == "cpu" and bool(torch.backends.mkldnn.enabled) and _onednn_is_fastest(dtype)


def _cudnn_serves(dtype: torch.dtype, projects: bool) -> bool:
    """Or MIOpen. Otherwise torch.lstm loops over the steps, with more to save than ours."""
    cudnn = torch.backends.cudnn
    if not (cudnn.is_available() and cudnn.enabled):
        return False
    if torch.version.hip:
        return not projects and dtype in (torch.float32, torch.float16)
    if dtype != torch.bfloat16:
        return True
    return (cudnn.version() or 0) >= 91300 and torch.cuda.get_device_capability()[0] >= 8


def _onednn_is_fastest(dtype: torch.dtype) -> bool:
    """Wherever torch's GEMM is as good as ours."""
    if dtype not in (torch.float32, torch.bfloat16) or not torch.backends.mkldnn.is_available():
        return False
    if not torch.cpu.get_capabilities().get("avx2") or gemm.cpu_must_widen(dtype):
        return False
    return native.lib is None or bool(native.lib.INTEL)


class Graph:
    """The backward pass of `function(*inputs, *weights)`. It holds no tensor's memory."""

    def record(
        self, function: Callable[..., Sequence[Tensor]], inputs: list[Tensor], weights: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the outputs, and what the function saved besides the weights."""
        saved: list[Tensor] = []
        # The graph keeps these hooks, so they must hold no tensor afterwards, and not `self`.
        self._saved, self._weights = saved, (present := list(weights))

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            for at, weight in enumerate(present):
                if tensor.untyped_storage() is weight.untyped_storage():
                    layout = tensor.shape, tensor.stride()
                    shift = tensor.storage_offset() - weight.storage_offset()
                    return lambda: present[at].as_strided(
                        *layout, present[at].storage_offset() + shift
                    )
            saved.append(tensor.detach())
            return functools.partial(saved.__getitem__, len(saved) - 1)

        with torch.enable_grad(), saved_tensors_hooks(pack, lambda unpack: unpack()):
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            arguments = _Source.apply(anchor, [*inputs, *weights])
            outputs = function(*arguments)
            self._inputs = [get_gradient_edge(tensor) for tensor in arguments]
            self._outputs = [get_gradient_edge(tensor) for tensor in outputs]
        self.count, tensors = len(saved), saved.copy()
        saved.clear()
        present.clear()
        return [output.detach() for output in outputs], tensors

    def backward(
        self, saved: list[Tensor], weights: list[Tensor], grads: list[Tensor], wanted: list[bool]
    ) -> list[Tensor]:
        """The gradients of the `wanted` ones among the inputs and the weights."""
        self._saved[:], self._weights[:] = (tensor.contiguous() for tensor in saved), weights
        edges = [edge for edge, wants in zip(self._inputs, wanted, strict=True) if wants]
        try:
            return list(torch.autograd.grad(self._outputs, edges, grads, retain_graph=True))
        finally:
            self._saved.clear()
            self._weights.clear()


class _Source(torch.autograd.Function):
    """Makes tensors differentiable. A leaf would do too, but its graph keeps it alive."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors)


class VendorKernel(Kernel):
    """`graphs` is a second tape. Without one, as in an op, backward runs the forward pass again."""

    def __init__(self, *arguments: Any, graphs: list[Graph] | None, frozen: set[Key]) -> None:
        super().__init__(*arguments)
        self._graphs, self._frozen = graphs, frozen
        has_steps = self.lengths is None or bool(self.lengths.any())
        self._is_idle = not (self.x.numel() and has_steps)

    def project(self, weights: Weights) -> None:
        self._input_weights = weights

    def recur(self, weights: Weights, h0: Tensor, c0: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs = [self.x, h0.to(self.x.dtype), c0.to(self.x.dtype)]
        weights, self._input_weights = weights | self._input_weights, {}
        if self.tape is not None and self._graphs is None:
            self.tape += [s.clone(memory_format=torch.contiguous_format) for s in inputs[1:]]
        if self._is_idle:
            return self.x.new_zeros(*self.x.shape[:2], len(h0) * h0.shape[2]), h0, c0
        if self.tape is None or self._graphs is None:
            y, h, c = self._layer(*inputs, *self._laid_out(weights), train=False)
        else:
            self._graphs.append(graph := Graph())
            (y, h, c), saved = graph.record(self._layer, inputs, self._laid_out(weights))
            self.tape += saved
        return y, h, c

    def recur_grad(
        self, weights: Weights, others: Callable[[], Weights], dy: Tensor, dh: Tensor, dc: Tensor
    ) -> tuple[Tensor, Tensor]:
        assert self.tape is not None
        weights = weights | others()
        keys = [key for key in self._keys(weights) if key not in self._frozen]
        states = self._pop(2) if self._graphs is None else []
        if self._is_idle:
            self._dx = self.x.new_zeros(self.x.shape)
            self._grads = {key: weights[key].new_zeros(weights[key].shape) for key in keys}
            return dh, dc
        laid_out, grads = self._laid_out(weights), [g.to(dy.dtype) for g in (dy, dh, dc)]
        wanted = [True] * 3 + [key in keys for key in self._keys(weights)]
        # Below torch's dispatcher, as in an op, autograd is switched off in a way of its own.
        with torch_compat.SetExcludeDispatchKeyGuard(torch_compat.AUTOGRAD_KEY, False):
            if self._graphs is None:
                saved = (graph := Graph()).record(self._layer, [self.x, *states], laid_out)[1]
            else:
                saved = self._pop((graph := self._graphs.pop()).count)
            self._dx, dh, dc, *rest = graph.backward(saved, laid_out, grads, wanted)
        self._grads = dict(zip(keys, rest, strict=True))
        return dh, dc

    def weight_grad(self, key: Key) -> Tensor:
        return self._grads.pop(key)

    def input_grad(self, weights: Weights) -> Tensor:
        return self._dx

    def _pop(self, count: int) -> list[Tensor]:
        assert self.tape is not None
        return [self.tape.pop() for _ in range(count)][::-1]

    def _keys(self, weights: Weights) -> list[Key]:
        return [(d, name) for d in self.directions for name in NAMES if (d, name) in weights]

    def _laid_out(self, weights: Weights) -> list[Tensor]:
        """cuDNN wants them in one buffer, and otherwise warns and makes a copy that it keeps."""
        listed = [weights[key].contiguous() for key in self._keys(weights)]
        if self.x.device.type != "cuda" or torch.version.hip:
            return listed
        shapes, like = tuple(weight.shape for weight in listed), listed[0]
        size, offsets = _cudnn_layout(shapes, len(self.directions), like.dtype, like.device)
        buffer = like.new_zeros(size)  # it has room for biases even if there are none
        places = zip(offsets, shapes, strict=True)
        views = [buffer[at : at + shape.numel()].view(shape) for at, shape in places]
        torch_compat.foreach_copy_(views, listed)
        return views

    def _layer(
        self, x: Tensor, h0: Tensor, c0: Tensor, *weights: Tensor, train: bool = True
    ) -> Sequence[Tensor]:
        if len(self.directions) == 1 or x.device.type not in ONE_DIRECTION_DEVICES:
            return self._call_torch(self.directions, x, h0, c0, weights, train)
        half = len(weights) // 2
        forwards = self._call_torch(range(1), x, h0[:1], c0[:1], weights[:half], train)
        backwards = self._call_torch(range(1, 2), x, h0[1:], c0[1:], weights[half:], train)
        ys, hs, cs = zip(forwards, backwards, strict=True)
        return torch.cat(ys, 2), torch.cat(hs), torch.cat(cs)

    def _call_torch(
        self,
        directions: range,
        x: Tensor,
        h0: Tensor,
        c0: Tensor,
        weights: tuple[Tensor, ...],
        train: bool,
    ) -> Sequence[Tensor]:
        both = len(directions) == 2
        backwards = directions[0] == 1
        has_biases = len(weights) >= 4 * len(directions)
        options = weights, has_biases, 1, 0.0, train, both
        with torch.autocast(x.device.type, enabled=False):
            if self.lengths is None:
                states = h0.contiguous(), c0.contiguous()
                y, h, c = torch.lstm(x.flip(0) if backwards else x, states, *options, False)
                return y.flip(0) if backwards else y, h, c
            order, rows, batch_sizes = _packing(self.lengths.cpu(), backwards)
            order, rows = order.to(x.device), rows.to(x.device)
            states = h0.index_select(1, order), c0.index_select(1, order)
            packed = x.flatten(0, 1).index_select(0, rows)
            packed, h, c = torch.lstm(packed, batch_sizes, states, *options)
            y = packed.new_zeros(x.shape[0] * x.shape[1], packed.shape[1])
            y = y.index_copy(0, rows, packed).unflatten(0, x.shape[:2])
            return y, h0.index_copy(1, order, h), c0.index_copy(1, order, c)


def _packing(lengths: Tensor, backwards: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The sequences with any step, longest first; their rows of [T × B]; and each step's count.

    torch's own packing refuses empty sequences, and launches a copy for each step in backward.
    """
    batch, (lengths, order) = len(lengths), lengths.sort(descending=True)
    times = torch.arange(int(lengths[0]), device="cpu")[:, None]
    valid = times < lengths
    rows = (lengths - 1 - times if backwards else times) * batch + order
    return order[lengths > 0], rows[valid], valid.sum(1)


@functools.lru_cache(64)
def _cudnn_layout(
    shapes: tuple[torch.Size, ...], directions: int, dtype: torch.dtype, device: torch.device
) -> tuple[int, list[int]]:
    """The buffer's size and each weight's place in it, as `flatten_parameters` finds them."""
    each, (gates, features), outputs = len(shapes) // directions, shapes[0], shapes[1][1]
    options = gates // 4, outputs if each % 2 else 0, 1, False, directions == 2
    weights = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
    buffer = torch_compat.cudnn_rnn_flatten_weight(weights, each, features, _CUDNN_LSTM, *options)
    return buffer.numel(), [int(weight.storage_offset()) for weight in weights]
