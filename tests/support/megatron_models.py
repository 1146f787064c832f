"""Small stock Megatron models, and a loop on Megatron's own DDP, schedule and optimizer."""

import contextlib
from collections import Counter
from importlib.metadata import version
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.T5 import T5Model, t5_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from tp_layers import stats
from tp_layers.models.device import DISTRIBUTED_BACKENDS
from tp_layers.models.megatron.compat import repairs

from preload import DEVICE

VOCABULARY, LENGTH = 64, 16
on_cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="it needs Megatron to run on the CPU")
OLDEST = version("megatron-core").startswith("0.12.")
needs_checkpoints = pytest.mark.skipif(OLDEST, reason="0.12 cannot write them with this torch")
KINDS = {
    "llama": {
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "num_query_groups": 4,
    },
    "mla": {
        "multi_latent_attention": True,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_head_dim": 8,
        "qk_pos_emb_head_dim": 4,
        "v_head_dim": 6,
        "rope_type": "rope",
        "add_bias_linear": False,
    },
    "moe": {
        "num_moe_experts": 2,
        "moe_router_topk": 2,
        "moe_shared_expert_intermediate_size": 32,
        "moe_token_dispatcher_type": "alltoall",
        "add_bias_linear": False,
    },
}


def start(pp=1, dp=1, chunks=None, ep=1, expert_tp=None):
    if DEVICE != "cpu":
        torch.accelerator.set_device_index(dist.get_rank() % torch.accelerator.device_count())
        repairs.install("tests")  # as `tp-layers run` does, so that stock runs without apex
    moe_utils.MoEAuxLossAutoScaler.main_loss_backward_scale = None  # an earlier test's
    vars(moe_utils).get("_MOE_LAYER_WISE_LOGGING_TRACKER", {}).clear()
    new_group = dist.new_group

    def on_the_device(*args, backend=None, **options):  # the pool's own group is gloo's
        return new_group(*args, backend=backend or DISTRIBUTED_BACKENDS[DEVICE], **options)

    with mock.patch.object(dist, "new_group", on_the_device):
        parallel_state.initialize_model_parallel(
            dist.get_world_size() // (pp * dp),
            pp,
            chunks,
            expert_model_parallel_size=ep,
            expert_tensor_parallel_size=expert_tp,
        )
    tensor_parallel.model_parallel_cuda_manual_seed(1)


@contextlib.contextmanager
def unrepaired():
    """Megatron as NVIDIA wrote it, apart from its "cuda" meaning this device."""
    users = set(repairs._users)
    for user in users:
        repairs.remove(user)
    try:
        yield
    finally:
        for user in users:
            repairs.install(user)


def fused_calls(run):
    """How many fused matmuls `run()` makes."""
    before = Counter(stats())
    run()
    return sum(count for (op, _), count in (Counter(stats()) - before).items() if "matmul" in op)


def make_config(dtype=torch.float32, **options):
    tp = parallel_state.get_tensor_model_parallel_world_size()
    defaults = {
        "num_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 8,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.1,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
        "sequence_parallel": tp > 1,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
    }
    kind = MLATransformerConfig if options.get("multi_latent_attention") else TransformerConfig
    return kind(**defaults | options)


def build(kind="gpt", tied=False, parallel_output=True, chunk=None, spec=None, **options):
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    if options.get("use_cpu_initialization"):  # which draws the whole weights on every rank
        torch.manual_seed(1)
    config = make_config(**KINDS.get(kind, {}) | options)
    common = {
        "vocab_size": VOCABULARY,
        "max_sequence_length": LENGTH,
        "share_embeddings_and_output_weights": tied,
        "parallel_output": parallel_output,
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    if chunk is not None:  # of an interleaved pipeline
        common["vp_stage"] = chunk
        common["pre_process"] &= chunk == 0
        common["post_process"] &= chunk == config.virtual_pipeline_model_parallel_size - 1
    if kind == "bert":
        model = BertModel(config, 0, bert_layer_local_spec, add_binary_head=False, **common)
    elif kind == "t5":
        specs = t5_spec.encoder_model_with_local_spec(), t5_spec.decoder_model_with_local_spec()
        model = T5Model(config, config, *specs, **common)
    else:
        spec = spec or get_gpt_layer_local_spec(
            config.num_moe_experts,
            normalization=config.normalization,
            multi_latent_attention=kind == "mla",
        )
        positions = "rope" if kind in ("llama", "mla") else "learned_absolute"
        model = GPTModel(config, spec, position_embedding_type=positions, **common)
    return model.to(DEVICE, config.params_dtype)


def token_losses(model, tokens):
    tokens = tokens.to(DEVICE)
    inner, labels = getattr(model, "module", model), tokens.roll(-1, 1)
    batch, length = tokens.shape
    future = torch.ones(batch, 1, length, length, dtype=torch.bool, device=DEVICE).triu(1)
    if isinstance(inner, BertModel):
        return model(tokens, torch.ones_like(tokens), lm_labels=labels)[0]
    if isinstance(inner, T5Model):
        nothing = torch.zeros_like(future)
        return model(tokens, tokens.flip(1), nothing, future, nothing, lm_labels=labels)
    if not isinstance(inner, GPTModel):
        return model(tokens)
    positions = torch.arange(length, device=DEVICE).expand_as(tokens)
    if inner.parallel_output:
        return model(tokens, positions, future, labels=labels)
    return F.cross_entropy(
        model(tokens, positions, future).transpose(1, 2), labels, reduction="none"
    )


def prepare_training(model, distributed_optimizer=False, overlap=False, **optimizer_options):
    """The optimizer, and a function that makes one step and returns (loss, gradient norm)."""
    config, sharding = model.config, {"use_distributed_optimizer": distributed_optimizer}
    layout = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, overlap_grad_reduce=overlap, **sharding
    )
    ddp = DistributedDataParallel(config, layout, model)
    precision = {"bf16": config.bf16, "fp16": config.fp16, "params_dtype": config.params_dtype}
    settings = OptimizerConfig(
        lr=3e-3, initial_loss_scale=1024, **sharding, **precision, **optimizer_options
    )
    optimizer = get_megatron_optimizer(settings, [ddp])
    config.finalize_model_grads_func = finalize_model_grads
    config.grad_scale_func = optimizer.scale_loss
    config.no_sync_func = ddp.no_sync if overlap else None

    def mean(losses):
        return losses.float().mean(), {"loss": losses.float().mean().item()}

    def step(generator, lengths=(LENGTH, LENGTH)):
        ddp.zero_grad_buffer()
        optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=lambda data, model: (token_losses(model, next(data)), mean),
            data_iterator=(torch.randint(VOCABULARY, (2, n), generator=generator) for n in lengths),
            model=ddp,
            num_microbatches=len(lengths),
            seq_length=LENGTH,
            micro_batch_size=2,
            forward_only=False,
        )
        return sum(report["loss"] for report in reports), float(optimizer.step()[1])

    return optimizer, step


def train(model, steps=3, lengths=(LENGTH, LENGTH), overlap=False, **optimizer_options):
    """[(loss, gradient norm)], with one micro-batch for each of `lengths`."""
    _, step = prepare_training(model, overlap, overlap, **optimizer_options)
    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    return torch.tensor([step(generator, lengths) for _ in range(steps)])
