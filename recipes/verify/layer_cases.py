"""The modules against torch's unsharded ones in fp64: outputs and every gradient."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tp_layers import ColumnParallelLinear, RowParallelLinear, SequenceParallelLSTM
from tp_layers.recipes.verify.setting import Setting, expect

TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def check_mlp(
    at: Setting,
    shape: tuple[int, ...],
    hidden: int,
    sequence_parallel: bool = True,
    frozen: Collection[str] = (),
    call: Callable[[nn.Module, Tensor], Tensor] = nn.Module.__call__,
    tolerance: float | None = None,
    **column_options: Any,
) -> None:
    """Column, tanh, Row on an input of `shape`. `frozen` names parameters, or "input"."""
    torch.manual_seed(0)
    width = shape[-1]
    whole = nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, width)).double()
    for name, parameter in whole.named_parameters():
        parameter.requires_grad_(name not in frozen)
    x, dy = torch.randn(2, *shape, dtype=torch.float64)
    y = whole(x.requires_grad_("input" not in frozen))
    y.backward(dy)

    options: dict[str, Any] = {
        "sequence_parallel": sequence_parallel,
        "uneven": shape[0] % at.size > 0,
    }
    options |= {"device": at.device, "dtype": at.dtype, **at.options}
    stock: Any = whole
    model = nn.Sequential(
        ColumnParallelLinear.from_linear(stock[0], **options, **column_options),
        nn.Tanh(),
        RowParallelLinear.from_linear(stock[2], **options),
    )
    own = at.share if sequence_parallel else lambda whole: whole
    own_x = at.here(own(x)).requires_grad_(x.requires_grad)
    own_y = call(model, own_x)
    own_y.backward(own(dy).to(own_y))

    tolerance = tolerance or TOLERANCES[at.dtype]
    expect("output", own_y, own(y), tolerance)
    expect("input gradient", own_x.grad, None if x.grad is None else own(x.grad), tolerance)
    for name, dim in {"0.weight": 0, "0.bias": 0, "2.weight": 1, "2.bias": None}.items():
        wanted = whole.get_parameter(name).grad
        wanted = wanted if wanted is None or dim is None else at.share(wanted, dim)
        expect(f"{name} gradient", model.get_parameter(name).grad, wanted, tolerance)


def check_lstm(
    at: Setting,
    steps: int,
    batch: int,
    features: int,
    hidden: int,
    lengths: list[int] | None = None,
    sequence_parallel: bool = True,
    frozen: Collection[str] = (),
    call: Callable[..., Any] = nn.Module.__call__,
    tolerance: float | None = None,
    route: str | None = None,
    **options: Any,
) -> None:
    """`options` are nn.LSTM's. Padding holds NaN, which must reach nothing."""
    torch.manual_seed(0)
    whole = nn.LSTM(features, hidden, **options, dtype=torch.float64)
    for name, parameter in whole.named_parameters():
        parameter.requires_grad_(name not in frozen)
    layers, time = whole.num_layers * (1 + whole.bidirectional), int(whole.batch_first)
    shapes = (
        (steps, batch, features),
        (layers, batch, whole.proj_size or hidden),
        (layers, batch, hidden),
    )
    x, h0, c0 = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    for index, length in enumerate(lengths or []):
        x[length:, index] = torch.nan
    inputs = [tensor.requires_grad_() for tensor in (x.movedim(0, time).contiguous(), h0, c0)]
    if lengths is None:
        y, state = whole(inputs[0], (h0, c0))
    else:
        packed = pack_padded_sequence(inputs[0], lengths, whole.batch_first, enforce_sorted=False)
        y, state = whole(packed, (h0, c0))
        y = pad_packed_sequence(y, whole.batch_first, total_length=steps)[0]
    outputs = [y, *state]
    grads = [torch.randn_like(output) for output in outputs]
    torch.autograd.backward(outputs, grads)

    def own(tensors: list[Any]) -> list[Tensor]:
        return [at.share(tensors[0], time) if sequence_parallel else tensors[0], *tensors[1:]]

    place = {"device": at.device, "dtype": at.dtype, "route": route, **at.options}
    model = SequenceParallelLSTM.from_lstm(whole, sequence_parallel=sequence_parallel, **place)
    own_inputs = [at.here(tensor).requires_grad_() for tensor in own(inputs)]
    y, state = call(model, own_inputs[0], (own_inputs[1], own_inputs[2]), lengths, steps)
    torch.autograd.backward([y, *state], [grad.to(y) for grad in own(grads)])

    tolerance = tolerance or TOLERANCES[at.dtype]
    got = [y, *state, *(tensor.grad for tensor in own_inputs)]
    wanted = [*own(outputs), *own([tensor.grad for tensor in inputs])]
    for name, ours, theirs in zip(
        ("y", "h_n", "c_n", "dx", "dh0", "dc0"), got, wanted, strict=True
    ):
        expect(name, ours, theirs, tolerance)
    for name, parameter in whole.named_parameters():
        if (grad := parameter.grad) is not None:
            projection = name.startswith("weight_hr")
            grad = (
                at.share(grad, 1) if projection else torch.cat([at.share(g) for g in grad.chunk(4)])
            )
        expect(f"{name} gradient", model.get_parameter(name).grad, grad, tolerance)
