"""A transformer layer's four linears as Megatron's own modules, stock or patched."""

import contextlib
import functools
import logging
import warnings
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from tp_layers.models import patch_model

from simulator import timeline
from simulator.fake_gpu import DEVICE, fake_gpu
from simulator.triton_kernels import triton_kernels

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about Transformer Engine and apex
    from megatron.core import ModelParallelConfig, parallel_state
    from megatron.core.tensor_parallel import layers


class Model(NamedTuple):
    name: str
    width: int
    qkv: int
    ffn: int


LLAMA_8B = Model("Llama-3 8B", 4096, 6144, 14336)
LLAMA_70B = Model("Llama-3 70B", 8192, 10240, 28672)
BF16 = {"dtype": torch.bfloat16, "device": DEVICE}


def _apex_accumulate(input, grad_output, main_grad):
    """apex's kernel is this one cuBLAS call."""
    torch.addmm(main_grad, grad_output.T, input, out_dtype=main_grad.dtype, out=main_grad)


@contextlib.contextmanager
def megatron_on(machine, ranks, **environment):
    apex = SimpleNamespace(wgrad_gemm_accum_fp32=_apex_accumulate)
    logging.disable(logging.INFO)  # the patch's report, and each timed choice
    with (
        fake_gpu(machine, ranks, **environment) as gpu,
        triton_kernels(gpu),
        mock.patch.object(layers, "_grad_accum_fusion_available", True),
        mock.patch.object(layers, "fused_weight_gradient_mlp_cuda", apex, create=True),
        mock.patch.object(
            parallel_state, "_GLOBAL_MEMORY_BUFFER", parallel_state.GlobalMemoryBuffer()
        ),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield gpu


class Linear:
    """One layer with its input. `options` are the patch's, or None for stock."""

    def __init__(self, column, features, tokens, sequence_parallel=True, options=None):
        ranks = dist.get_world_size()
        config = ModelParallelConfig(
            tensor_model_parallel_size=ranks,
            sequence_parallel=sequence_parallel,
            params_dtype=torch.bfloat16,
            perform_initialization=False,
            gradient_accumulation_fusion=True,
        )
        common = {
            "config": config,
            "init_method": None,
            "bias": False,
            "tp_group": dist.group.WORLD,
        }
        if column:
            self.layer = layers.ColumnParallelLinear(*features, **common)
            shape = tokens // (ranks if sequence_parallel else 1), 1, features[0]
        else:
            own = {"input_is_parallel": True, "skip_bias_add": True}
            self.layer = layers.RowParallelLinear(*features, **own, **common)
            shape = tokens, 1, features[0] // ranks
        weight = self.layer.weight
        weight.main_grad = torch.empty(weight.shape, device=DEVICE)
        weight.grad_added_to_main_grad = False
        self.input = torch.empty(shape, **BF16, requires_grad=True)
        if options is not None:
            patch_model(self.layer, **options)

    def forward(self):
        self.output = self.layer(self.input)[0]

    @torch.no_grad()
    def backward(self):
        """autograd's engine wants a real device, so this calls the chain of nodes itself."""
        node, grad = self.output.grad_fn, torch.empty_like(self.output)
        while not hasattr(node, "variable"):
            grad = node.apply(grad)
            grad, node = grad[0] if isinstance(grad, tuple) else grad, node.next_functions[0][0]


def four_linears(model, tokens, sequence_parallel=True, options=None):
    return [
        Linear(column, features, tokens, sequence_parallel, options)
        for column, features in (
            (True, (model.width, model.qkv)),
            (False, (model.width, model.width)),
            (True, (model.width, 2 * model.ffn)),
            (False, (model.ffn, model.width)),
        )
    ]


def train(linears):
    for linear in linears:
        linear.forward()
    for linear in reversed(linears):
        linear.backward()


@torch.no_grad()
def decode(linears):
    for linear in linears:
        linear.forward()


def settled(gpu, run, repeats=2):
    """The trace of later runs, once the first has set everything up and made its choices.

    There are two, so that the host gets ahead as it does in a model.
    """
    run()
    return gpu.record(lambda: [run() for _ in range(repeats)])


def _over_stock(machines, ranks, run, make_linears, options, **environment):
    """The speed-up on each machine, with the backends that the first of them chose."""
    with megatron_on(machines[0], ranks, **environment) as gpu:
        stock, ours = (
            settled(gpu, functools.partial(run, make_linears(patch))) for patch in (None, options)
        )
    return [timeline.seconds(stock, m) / timeline.seconds(ours, m) for m in machines]


def speed_ups(machines, ranks, model, sequence_parallel=True, options=(), **environment):
    """In training. `options` are the patch's."""
    linears = functools.partial(four_linears, model, 8192, sequence_parallel)
    return _over_stock(machines, ranks, train, linears, dict(options), **environment)


def decoding(machines, model):
    """The speed-ups for 8 tokens at TP 8."""
    return _over_stock(machines, 8, decode, functools.partial(four_linears, model, 8, False), {})


def async_tp_gain():
    """torch's async TP over its plain TP. torchtitan's benchmark of June 2025 has 1.09.

    That is Llama-3 70B at TP 8, with 16 sequences of 8,192 tokens and full recomputation, on 500 W
    H100s with HBM2e. The plain step's time is the published one; the saving is predicted.
    """
    tokens, (_, width, qkv, ffn) = 16 * 8192, LLAMA_70B
    plain_layer = tokens / (8 * 597.3) / 80
    # (gathers, features, times): in forward, in the recomputation, and Row's input gradient.
    fused = [(True, qkv, 2), (False, width, 2), (True, 2 * ffn, 2), (False, ffn, 1)]
    fused += [(True, ffn, 1), (True, width, 1)]
    machine = timeline.AT_500_W._replace(one_queue=False)
    saved = 0.0
    with megatron_on(machine, 8, TP_LAYERS_WORKSPACE_MB="512") as gpu:
        for gathers, features, times in fused:
            shape = (width, features) if gathers else (features, width)
            for sign, options in ((1, None), (-1, {"backend": "cuda"})):
                linear = Linear(gathers, shape, tokens, options=options)
                twice = settled(gpu, functools.partial(decode, [linear]))
                saved += sign * times * timeline.seconds(twice, machine) / 2
    return plain_layer / (plain_layer - saved)
