"""Megatron's own transformer layers, whole: stock, with overlap in each op, and across layers."""

import contextlib
import os
import warnings
from unittest import mock

import torch
from torch import nn

from tp_layers.models import patch_megatron, unpatch_megatron
from tp_layers.schedule import vote

from simulator import engine, timeline
from simulator.cases import BF16, megatron_on
from simulator.fake_gpu import DEVICE, Gpu
from simulator.trace import Gemm, MemoryPass

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about Transformer Engine and apex
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_block import TransformerBlock

    from tp_layers.models.megatron.patch.stretch import recognition

TOKENS, HEAD, LAYERS = 8192, 128, 4


class _Kernel(torch.autograd.Function):
    """One fused kernel each way, as Transformer Engine would launch. Its output is like x."""

    gpu: Gpu

    @staticmethod
    def forward(ctx, works, shape, *inputs):
        ctx.work = works[1]
        ctx.save_for_backward(*inputs)
        out = inputs[0].new_empty(shape)
        _Kernel.gpu.launch("fused", works[0], inputs, [out])
        return out

    @staticmethod
    def backward(ctx, grad):
        grads = [x.new_empty(x.shape) for x in ctx.saved_tensors]
        _Kernel.gpu.launch("fused backward", ctx.work, [grad, *ctx.saved_tensors], grads)
        return None, None, *grads


class Attention(nn.Module):
    """Causal: two GEMMs on half of the scores, and five in backward, at the rate of any GEMM."""

    def __init__(self, **_):
        super().__init__()

    def forward(self, query, key, value, *_, **__):
        length, batch, heads, _ = query.shape
        works = [Gemm(length, HEAD, n * length // 2, heads, 4 * query.nbytes) for n in (2, 5)]
        return _Kernel.apply(works, (length, batch, heads * HEAD), query, key, value)


class FusedRMSNorm(nn.Module):
    def __init__(self, config, hidden_size, **_):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(hidden_size, **BF16))

    def forward(self, x):
        return _Kernel.apply([MemoryPass(n * x.nbytes) for n in (2, 3)], x.shape, x, self.weight)


def _swiglu(x, *_):
    works = [MemoryPass(n * x.nbytes // 2) for n in (3, 5)]
    return _Kernel.apply(works, (*x.shape[:-1], x.shape[-1] // 2), x)


@contextlib.contextmanager
def _blocks_on(machine, ranks, **environment):
    generator = mock.Mock(fork=contextlib.nullcontext)
    with (
        megatron_on(machine, ranks, **environment) as gpu,
        engine.on_fake_devices(),
        mock.patch.object(_Kernel, "gpu", gpu, create=True),
        mock.patch.object(tensor_parallel, "get_cuda_rng_tracker", lambda: generator),
        mock.patch("megatron.core.transformer.mlp.bias_swiglu_impl", _swiglu),
        mock.patch.object(recognition, "_adds_two_branches", lambda *_: True),  # it needs values
        mock.patch.object(vote, "ranks_agree", lambda *_: True),  # so does this
        contextlib.ExitStack() as stack,
    ):
        parallel_state._GLOBAL_MEMORY_BUFFER = None
        parallel_state.initialize_model_parallel(ranks, create_gloo_process_groups=False)
        stack.callback(parallel_state.destroy_model_parallel)
        stack.callback(unpatch_megatron)
        yield gpu


def _step(model, ranks, sequence_parallel):
    config = TransformerConfig(
        num_layers=LAYERS,
        hidden_size=model.width,
        ffn_hidden_size=model.ffn,
        num_attention_heads=model.width // HEAD,
        num_query_groups=max(ranks, (model.qkv - model.width) // (2 * HEAD)),
        tensor_model_parallel_size=ranks,
        sequence_parallel=sequence_parallel,
        params_dtype=torch.bfloat16,
        gated_linear_unit=True,
        activation_func=nn.functional.silu,
        bias_activation_fusion=True,
        add_bias_linear=False,
        hidden_dropout=0.0,
        perform_initialization=False,
        gradient_accumulation_fusion=True,
    )
    spec = get_gpt_layer_local_spec()
    parts = spec.submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = FusedRMSNorm
    parts.self_attention.submodules.core_attention = Attention
    block = TransformerBlock(config, spec, post_layer_norm=False)
    for weight in block.parameters():
        weight.main_grad = torch.empty(weight.shape, device=DEVICE)
    rows = TOKENS // ranks if sequence_parallel else TOKENS
    x = torch.empty(rows, 1, model.width, **BF16, requires_grad=True)

    def step():
        output = block(x, None)
        torch.autograd.grad(output, [x, *block.parameters()], output.detach())

    return step


def traces(machine, ranks, model, schedules, sequence_parallel=True, **environment):
    """Stock's, and then ours for each value of TP_LAYERS_SCHEDULE. None has a race."""
    queues = "1" if machine.one_queue else "32"
    with _blocks_on(machine, ranks, CUDA_DEVICE_MAX_CONNECTIONS=queues, **environment) as gpu:
        step = _step(model, ranks, sequence_parallel)
        found = [gpu.record(step)]
        patch_megatron()
        for schedule in schedules:
            os.environ["TP_LAYERS_SCHEDULE"] = schedule
            step()  # makes its choices
            found.append(gpu.record(step))
    return found


def speed_ups(machines, ranks, model, **options):
    """Over stock on each machine: with overlap in each op, and by default. The first chooses."""
    stock, *ours = traces(machines[0], ranks, model, ("off", ""), **options)
    return [[timeline.seconds(stock, m) / timeline.seconds(t, m) for m in machines] for t in ours]
