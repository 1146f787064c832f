"""Results own their memory, so accumulating, unscaling and clipping touch each gradient once."""

import copy
import functools
import itertools
import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

import tp_layers
from tp_layers import ColumnParallelLinear, RowParallelLinear, SequenceParallelLSTM
from tp_layers.kernels.lstm import vendor
from tp_layers.lstm.routes import ROUTES
from tp_layers.models import patch_megatron
from tp_layers.recipes.verify.setting import Setting

import megatron_models
from ranks import on_ranks
from unsharded import CLOSE, decoder, full, twins

BACKENDS = ("shm", "pipeline", "plain", "reference")
# With one step and one sequence, a transposing or contiguous copy is no copy.
SIZES = ((5, 3), (1, 1))


def on_each_backend():
    for backend in BACKENDS if dist.get_world_size() > 1 else BACKENDS[:1]:
        os.environ["TP_LAYERS_BACKEND"] = backend
        yield backend


def cut(tensors, dim):
    """With this rank's share of the first."""
    if dim is None:
        return tensors
    return [Setting().share(tensors[0], dim).contiguous(), *tensors[1:]]


def assert_apart(**named):
    """No two of the tensors in these lists have a byte in common."""
    spans = []
    for name, tensors in named.items():
        for at, tensor in enumerate(tensors):
            tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
            if tensor.numel():
                last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
                end = tensor.data_ptr() + (last + 1) * tensor.itemsize
                spans.append((tensor.data_ptr(), end, f"{name} {at}"))
    for (_, end, first), (start, _, second) in itertools.pairwise(sorted(spans)):
        assert end <= start, f"{first} and {second} share memory"


def whole_parameters(model):
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            value = full(parameter.detach())
            if name in getattr(module, "shardings", ()):
                value = module.shardings[name].gather(value, module.group)
            yield f"{prefix}.{name}", value


def train(model, call, batches, clip):
    """A scaled and clipped step. Returns the tensors of each micro-batch by kind, and the norm."""
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, lr=1, foreach=False)
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    passes = []
    for inputs, output_grads in batches:
        inputs = [tensor.clone().requires_grad_() for tensor in inputs]
        given = scaler.scale(output_grads)
        outputs = tree_leaves(call(model, *inputs))
        # These come as backward made them, whereas a `.grad` may be a copy.
        returned = torch.autograd.grad(outputs, [*inputs, *parameters], given, retain_graph=True)
        torch.autograd.backward(outputs, given)
        tensors = {"inputs": inputs, "outputs": outputs, "given": given, "returned": returned}
        passes.append(tensors | {"input_grads": [tensor.grad for tensor in inputs]})
    scaler.unscale_(optimizer)
    norm = clip(parameters, 0.1)
    scaler.step(optimizer)
    return passes, norm


def check(whole, ours, shapes, call=nn.Module.__call__, input_dim=None, output_dim=None):
    """The first input and output are sharded along those dimensions."""

    def stock_call(model, *inputs):
        return model(inputs[0], inputs[1:]) if inputs[1:] else model(*inputs)

    torch.manual_seed(1)
    batches = []
    for _ in range(2):
        inputs = [torch.randn(shape) for shape in shapes]
        outputs = tree_leaves(stock_call(whole, *inputs))
        batches.append((inputs, [torch.randn(output.shape) for output in outputs]))
    wanted, wanted_norm = train(whole, stock_call, batches, nn.utils.clip_grad_norm_)
    batches = [(cut(xs, input_dim), cut(dys, output_dim)) for xs, dys in batches]
    passes, norm = train(ours, call, batches, tp_layers.clip_grad_norm_)

    # The first pass is compared only now, when the second has reused every workspace.
    parameters = list(ours.parameters())
    both = {kind: [*passes[0][kind], *passes[1][kind]] for kind in passes[0]}
    assert_apart(**both, parameters=parameters, grads=[p.grad for p in parameters])
    for got, stock in zip(passes, wanted, strict=True):
        for kind, dim in {
            "inputs": input_dim,
            "input_grads": input_dim,
            "outputs": output_dim,
            "given": output_dim,
        }.items():
            torch.testing.assert_close(got[kind], cut(stock[kind], dim), **CLOSE)
    torch.testing.assert_close(norm, wanted_norm, **CLOSE)
    torch.testing.assert_close(dict(whole_parameters(ours)), dict(whole_parameters(whole)))


def linear():
    torch.manual_seed(0)
    return nn.Linear(4, 7)


def check_linears(steps, batch, sequence_parallel):
    shapes, tokens = [(steps, batch, 4)], 0 if sequence_parallel else None
    options = {"sequence_parallel": sequence_parallel, "uneven": True}

    def column_function(layer, x):
        mode = {"sequence_parallel": sequence_parallel, "seq_len": steps}
        return tp_layers.column_parallel_linear(x, layer.weight, layer.bias, **mode)

    def row_function(layer, x):
        return tp_layers.row_parallel_linear(x, layer.weight, layer.bias, **options)

    def adding_the_bias(layer, x):
        return torch.add(*layer(x))

    def resharding(layer, x):
        whole = tp_layers.gather_sequence(x, seq_len=steps)
        return tp_layers.split_sequence(layer(tp_layers.split_sequence(whole)))

    plain = nn.Module.__call__
    for kind, extra, call, dims in (
        (ColumnParallelLinear, {}, plain, (tokens, -1)),
        (ColumnParallelLinear, {}, column_function, (tokens, -1)),
        (ColumnParallelLinear, {"keep_gathered": True}, plain, (tokens, -1)),
        (ColumnParallelLinear, {"gather_output": True}, plain, (tokens, None)),
        (ColumnParallelLinear, {"skip_bias_add": True}, adding_the_bias, (tokens, -1)),
        (RowParallelLinear, {}, plain, (-1, tokens)),
        (RowParallelLinear, {}, row_function, (-1, tokens)),
        (RowParallelLinear, {"input_is_parallel": False}, plain, (None, tokens)),
        (RowParallelLinear, {"skip_bias_add": True}, adding_the_bias, (-1, tokens)),
    ):
        whole = linear()
        check(whole, kind.from_linear(whole, **options, **extra), shapes, call, *dims)
    if sequence_parallel:
        whole = linear()
        ours = ColumnParallelLinear.from_linear(whole, **options, gather_output=True)
        check(whole, ours, shapes, resharding, 0, 0)


@on_ranks(1, 2)
def test_the_linear_layers_their_functions_and_the_helpers():
    for _ in on_each_backend():
        for size, sequence_parallel in itertools.product(SIZES, (True, False)):
            check_linears(*size, sequence_parallel)


def check_lstm(convert, steps, batch, tokens=None, **options):
    torch.manual_seed(0)
    whole = nn.LSTM(4, 5, **options)
    states = whole.num_layers * (1 + whole.bidirectional), batch
    shapes = (steps, batch, 4), (*states, whole.proj_size or 5), (*states, 5)
    length = {} if tokens is None else {"seq_len": steps}
    ours = convert(copy.deepcopy(whole))
    check(whole, ours, shapes, lambda lstm, x, *state: lstm(x, state, **length), tokens, tokens)


@pytest.mark.parametrize("route", ROUTES)
@on_ranks(1, 2)
def test_the_lstm(route):
    kernels = [False] if route == "units" else [False, True]  # ours, and that of nn.LSTM
    for _ in on_each_backend():
        for tokens, fused in itertools.product((0, None), kernels):
            options = {"route": route, "sequence_parallel": tokens == 0}
            convert = functools.partial(SequenceParallelLSTM.from_lstm, **options)
            with mock.patch.object(vendor, "is_fastest", return_value=fused):
                check_lstm(convert, *SIZES[0], tokens, num_layers=2, bidirectional=True)
                check_lstm(convert, *SIZES[1], tokens, proj_size=0 if fused else 3)


@pytest.mark.stress
@on_ranks(2)
def test_an_lstm_compiled_by_inductor_keeps_its_bias_gradients_apart():
    torch.compiler.reset()
    lstm = SequenceParallelLSTM(4, 5, bidirectional=True, route="units")
    torch.compile(lstm, fullgraph=True)(torch.ones(2, 2, 4))[0].sum().backward()
    assert_apart(grads=[parameter.grad for parameter in lstm.parameters()])


class Decoder(nn.Module):
    """From activations to activations, through every parameter of a transformers model."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        embedded = self.model.get_input_embeddings()(torch.arange(10).view(2, 5))
        return full(self.model(inputs_embeds=x + embedded).logits)


@on_ranks(2)
def test_parallelize():
    for _ in on_each_backend():
        whole = decoder(num_hidden_layers=1, attention_bias=True, mlp_bias=True)
        whole, ours = twins(whole)
        check(Decoder(whole), Decoder(ours), [(2, 5, 24)])
        for route in ROUTES:
            os.environ["TP_LAYERS_LSTM_ROUTE"] = route
            check_lstm(tp_layers.parallelize, *SIZES[0], bidirectional=True)


@megatron_models.on_cpu_only
@on_ranks(2)
def test_patched_megatron():
    def accumulated():
        model = megatron_models.build()
        for seed in range(2):
            tokens = torch.randint(64, (2, 16), generator=torch.Generator().manual_seed(seed))
            megatron_models.token_losses(model, tokens).mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    megatron_models.start()
    wanted = accumulated()
    patch_megatron()
    for backend in on_each_backend():
        grads = accumulated()
        assert tp_layers.stats()["all_gather_matmul", backend]
        assert_apart(grads=grads)
        torch.testing.assert_close(grads, wanted, **CLOSE)


@pytest.mark.parametrize("fused", [False, True])
@on_ranks(2)
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks(fused):
    def losses(model, overflows):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        for step in range(4):
            optimizer.zero_grad()
            loss = tree_leaves(model(torch.ones(3, 2, 4)))[0].square().sum()
            scaler.scale(loss).backward()
            if step == 1 and overflows:
                next(model.parameters()).grad[-1, -1] = math.inf
            scaler.step(optimizer)
            scaler.update()
            yield loss.item(), scaler.get_scale()

    options = {"sequence_parallel": False}
    for whole, convert in (
        (linear(), functools.partial(ColumnParallelLinear.from_linear, gather_output=True)),
        (linear(), functools.partial(RowParallelLinear.from_linear, input_is_parallel=False)),
        (nn.LSTM(4, 5), SequenceParallelLSTM.from_lstm),
    ):
        got = list(losses(convert(whole, **options), overflows=dist.get_rank() == 1))
        torch.testing.assert_close(got, list(losses(whole, overflows=True)), **CLOSE)
        assert got[-1][1] == 32
