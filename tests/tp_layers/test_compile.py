import warnings
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tp_layers import (
    ColumnParallelLinear,
    RowParallelLinear,
    SequenceParallelLSTM,
    gather_sequence,
    stats,
)
from tp_layers.dtensor import batches
from tp_layers.kernels import coc_ops, ops
from tp_layers.kernels.lstm import vendor
from tp_layers.kernels.runtime.group import group_of
from tp_layers.lstm.routes import ROUTES
from tp_layers.recipes.verify.layer_cases import check_lstm, check_mlp
from tp_layers.recipes.verify.op_cases import OPS, check_op
from tp_layers.recipes.verify.setting import Setting

from ranks import on_ranks

EXACT = Setting(dtype=torch.float64)


def mlp(**options):
    return nn.Sequential(
        ColumnParallelLinear(4, 6, **options), nn.Tanh(), RowParallelLinear(6, 4, **options)
    )


def results(call, model, x, *arguments):
    x, before = x.detach().requires_grad_(), Counter(stats())
    y = call(x, *arguments)
    return (
        y,
        torch.autograd.grad(y.square().sum(), [x, *model.parameters()]),
        Counter(stats()) - before,
    )


@pytest.mark.parametrize(
    "kind, checkpointed",
    [
        *((kind, True) for kind in ("units", "batch")),
        pytest.param("uneven mlp", True, marks=pytest.mark.stress),
        pytest.param("mlp", True, marks=pytest.mark.stress),
        ("sequence", False),
        pytest.param("mlp", False, marks=pytest.mark.stress),
        pytest.param("mlp without sp", False, marks=pytest.mark.stress),
        pytest.param("mlp without sp", True, marks=pytest.mark.stress),
        ("uneven mlp", False),
        pytest.param("units", False, marks=pytest.mark.stress),
    ],
)
@on_ranks(2)
def test_changing_lengths_compile_at_most_twice_and_stay_fused(kind, checkpointed):
    torch.compiler.reset()
    torch.manual_seed(0)
    if kind in ROUTES:
        layers = 1 if kind == "units" else 2  # by unit, a layer takes long to trace
        model = SequenceParallelLSTM(4, 5, layers, bidirectional=True, proj_size=3, route=kind)
        forward = lambda x, length: model(x, seq_len=length)[0]  # noqa: E731
    else:
        model = mlp(sequence_parallel=kind != "mlp without sp", uneven=kind == "uneven mlp")
        forward = lambda x, length: model[2](model[1](model[0](x, seq_len=length)))  # noqa: E731

    def call(x, length):
        return (
            checkpoint(forward, x, length, use_reentrant=False)
            if checkpointed
            else forward(x, length)
        )

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call, fullgraph=True, backend=counter)
    for length in (6, 8, 14, 40) if kind == "mlp" else (6, 9, 14, 41):
        x = torch.randn(length, 3, 4)
        x = x if kind == "mlp without sp" else EXACT.share(x).clone()
        *got, calls = results(compiled, model, x, length)
        *wanted, eager_calls = results(call, model, x, length)
        torch.testing.assert_close(got, wanted)
        assert len({grad.data_ptr() for grad in got[1]}) == len(got[1])
        assert calls == eager_calls or (checkpointed and calls.keys() == eager_calls.keys())
    assert counter.frame_count == 2


@on_ranks(2)
def test_inductor(stress):
    torch.compiler.reset()

    def compiled(model, *arguments):
        return torch.compile(model, fullgraph=True)(*arguments)

    check_mlp(EXACT, (6, 2, 4), 5, call=compiled, keep_gathered=True)
    check_mlp(EXACT, (7, 2, 4), 5, call=compiled)  # the ranks exchange their lengths
    for route in ROUTES if stress else ["batch"]:
        check_lstm(EXACT, 5, 2, 3, 4, [5, 2], call=compiled, route=route)


@on_ranks(2)
def test_an_lstm_compiles_on_torchs_kernel_with_dropout_and_exchanged_lengths():
    torch.compiler.reset()
    lstm = SequenceParallelLSTM(4, 5, 2, dropout=1.0, bidirectional=True, uneven=True)
    x, call = EXACT.share(torch.randn(5, 2, 4)), lambda x: lstm(x, lengths=[3, 5])[0]
    wanted = results(call, lstm, x)
    with mock.patch.object(vendor, "_onednn_is_fastest", lambda dtype: True):
        compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(results(compiled, lstm, x)[:2], wanted[:2])
        compiled = torch.compile(lambda x: lstm(x)[0], fullgraph=True, backend="aot_eager")
        with mock.patch.object(torch, "lstm", wraps=torch.lstm) as fused:
            got = results(compiled, lstm, x)
        assert fused.call_count == 4  # backward runs each layer again
    torch.testing.assert_close(got[:2], results(lambda x: lstm(x)[0], lstm, x)[:2])


@on_ranks(2)
def test_the_plain_ops_compile():
    def both(x, w, group):
        whole = coc_ops.all_gather_matmul(x, w, x.new_empty(2 * len(x), 5), group=group)
        return coc_ops.matmul_reduce_scatter(whole, w, torch.empty_like(x), group=group)

    x, w = torch.randn(3, 4), torch.randn(4, 5)
    for group in (None, dist.new_group()):
        got = torch.compile(both, fullgraph=True, backend="aot_eager")(x, w, group)
        torch.testing.assert_close(got, both(x, w, group))


@on_ranks(2)
def test_every_op_passes_opcheck():
    seen = {}

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if op.namespace == "tp_layers":
                overloads = [getattr(op.overloadpacket, n) for n in op.overloadpacket.overloads()]
                copies = tree_map_only(torch.Tensor, lambda a: a.detach().clone(), list(args))
                seen.update(dict.fromkeys(overloads, copies))
            return result

    with Recorder():
        check_mlp(Setting(), (6, 2, 4), 5, sequence_parallel=False)
        check_mlp(Setting(), (6, 2, 4), 5)
        check_mlp(Setting(), (6, 2, 4), 5, frozen=["input"])
        for op in OPS:
            check_op(Setting(), op, [2, 3], 4, [5, 5])
        for route in ("units", "batch"):
            check_lstm(Setting(), 4, 2, 3, 5, [4, 2], proj_size=3, route=route)
        gather_sequence(torch.ones(2, 2, requires_grad=True), sum_grad=True).sum().backward()
        name = group_of(None).name
        ops.all_to_all(torch.ones(3, 2), torch.empty(3, 2), [1, 2, 2, 1], name)
        batches.check({"x": torch.ones(2)}, (), torch.device("cpu"), group_of(None), True)
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("tp_layers::")}
    assert {op.name() for op in seen} == registered
    for op, arguments in seen.items():
        torch.library.opcheck(op, arguments)


@on_ranks(2)
def test_ops_show_in_the_profiler_and_count_their_flops():
    model, x = mlp(), torch.randn(5, 4, 4, requires_grad=True)
    with torch.profiler.profile() as profile:
        model(x).sum().backward()
    names = {event.name for event in profile.events()}
    assert {f"tp_layers::{a}_{b}ward" for a in ("column", "row") for b in ("for", "back")} <= names
    lstms = [SequenceParallelLSTM(4, 6, route=route) for route in ROUTES]
    for layer, weights in ((model, 2 * 4 * 6), *((lstm, 24 * (4 + 6)) for lstm in lstms)):
        our_kernel = mock.patch.object(vendor, "is_fastest", return_value=False)
        with our_kernel, FlopCounterMode(display=False) as counter:
            (layer(x) if layer is model else layer(x)[0]).sum().backward()
        assert counter.get_total_flops() == 3 * 2 * 40 * weights // 2


@on_ranks(2)
def test_nothing_deprecated_is_used():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for backend in ("shm", "pipeline", "reference"):
            check_mlp(Setting(backend), (6, 2, 4), 5)
            check_lstm(Setting(backend), 4, 2, 3, 5)
