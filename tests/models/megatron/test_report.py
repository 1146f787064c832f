"""What is said after a model's first run."""

import contextlib
import logging
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import RowParallelLinear
from megatron.core.transformer.module import MegatronModule
from torch import nn

from tp_layers.kernels import log
from tp_layers.models import patch_megatron, patch_model

from megatron_models import DEVICE, LENGTH, OLDEST, build, start, token_losses, train
from ranks import on_ranks

TOKENS = torch.arange(16).view(2, 8)


@contextlib.contextmanager
def heard():
    """Fills a list with what this rank logs, then with what it warns of."""
    messages, handler = [], mock.Mock(level=0)
    handler.handle.side_effect = lambda record: messages.append(record.getMessage())
    log._said.clear()
    with (
        mock.patch.object(logging.getLogger("tp_layers"), "handlers", [handler]),
        warnings.catch_warnings(record=True) as seen,
    ):
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in seen if "nothing was fused" in str(w.message)]


@pytest.mark.parametrize("way", ["built before", "built after", "patch_model"])
@on_ranks(2)
def test_rank_0_reports_once_after_the_first_run(way):
    class Special(RowParallelLinear):
        def forward(self, x):
            return super().forward(x)

    start()
    if way == "built after":
        patch_megatron()
    model = build()
    model.decoder.layers[1].mlp.linear_fc2.__class__ = Special
    patch_model(model) if way == "patch_model" else patch_megatron()
    with heard() as first:
        token_losses(model, TOKENS)
    with heard() as second:
        token_losses(model, TOKENS)
    assert len(first) == 1 - dist.get_rank() and second == [], (first, second)
    for message in first:
        assert ", 8 layers fused, 1 left" in message and "on backend None" not in message
        assert "mlp.linear_fc2: this Special has a forward of its own" in message
    # No hook is left, and none was ever on every module.
    assert "__call__" not in vars(MegatronModule) and not model._forward_hooks
    assert not nn.modules.module._global_forward_hooks


@on_ranks(2)
def test_a_layer_that_never_runs_is_not_counted():
    start()
    patch_megatron()
    model = build()
    model.spare = build().output_layer
    with heard() as messages:
        token_losses(model, TOKENS), token_losses(model, TOKENS)
    assert len(messages) == 1 - dist.get_rank()
    assert all("9 layers fused, 1 left" in m and "spare: its forward was" in m for m in messages)


@on_ranks(2)
def test_experts_that_are_left_to_stocks_dispatcher_do_not_count_as_fused():
    start()
    os.environ["TP_LAYERS_EXPERTS"] = "0"
    found = patch_model(build("moe"))
    assert sorted(found.not_overlapped) == sorted(n for n in found.swapped if "local_experts" in n)
    assert str(found).startswith("9 layers fused, 8 without overlap, 2 left")


@on_ranks(1)
def test_at_tp_1_it_warns_that_nothing_was_fused():
    start()
    patch_megatron()
    with heard() as messages:
        train(build(), steps=2)
    logged, warned = messages
    assert "0 layers fused, 9 without overlap" in logged and "size is 1" in logged
    assert "nothing was fused" in warned


@pytest.mark.skipif(OLDEST, reason="0.12's models take no vp_stage")
@on_ranks(4)
def test_every_pipeline_chunk_is_reported():
    start(pp=2, chunks=2)
    patch_megatron()
    stage = parallel_state.get_pipeline_model_parallel_rank()
    with heard() as messages:
        for chunk in range(2):
            model = build(chunk=chunk, num_layers=4, virtual_pipeline_model_parallel_size=2)
            model.set_input_tensor(torch.ones(LENGTH // 2, 2, 32, device=DEVICE))
            token_losses(model, TOKENS.repeat(1, 2))
    assert len(messages) == (0 if parallel_state.get_tensor_model_parallel_rank() else 2)
    for chunk, message in enumerate(messages):
        assert f"pipeline stage {stage}, chunk {chunk}: on backend" in message
        assert f" {4 + (stage == chunk == 1)} layers fused" in message
