import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tp_layers import (
    ColumnParallelLinear,
    RowParallelLinear,
    clip_grad_norm_,
    gather_sequence,
    split_sequence,
    sum_replicated_grads,
)

from ranks import on_ranks


@pytest.mark.parametrize("norm_type", [2.0, math.inf])
@on_ranks(1, 3)
def test_training_follows_the_unsharded_model(norm_type):
    def layers():
        torch.manual_seed(0)
        return nn.LayerNorm(4), nn.Linear(4, 7), nn.GELU(), nn.Linear(7, 4)

    whole = nn.Sequential(*layers()).double()
    norm, up, gelu, down = layers()
    column = ColumnParallelLinear.from_linear(up, uneven=True)
    model = nn.Sequential(
        norm, column, gelu, RowParallelLinear.from_linear(down, uneven=True)
    ).double()
    optimizer = torch.optim.SGD([*whole.parameters(), *model.parameters()], lr=0.5)
    for length, clip in ((8, clip_grad_norm_), (2, clip_grad_norm_), (6, nn.utils.clip_grad_norm_)):
        x = torch.randn(length, 2, 4, dtype=torch.float64, requires_grad=True)
        twin = x.detach().requires_grad_()
        optimizer.zero_grad()
        whole(x).square().sum().backward()
        gather_sequence(model(split_sequence(twin)), seq_len=length).square().sum().backward()
        sum_replicated_grads(model)
        wanted = nn.utils.clip_grad_norm_(whole.parameters(), 0.1, norm_type)
        torch.testing.assert_close(clip(model.parameters(), 0.1, norm_type), wanted)
        torch.testing.assert_close(twin.grad, x.grad)
        optimizer.step()
    torch.testing.assert_close(norm.state_dict(), whole[0].state_dict())
    torch.testing.assert_close(model[3].to_linear().state_dict(), whole[3].state_dict())


@on_ranks(2)
def test_a_parameter_that_only_some_ranks_used():
    used, unused = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    if dist.get_rank() == 0:
        (3 * used).sum().backward()
    sum_replicated_grads([used, unused])
    assert used.grad.tolist() == [3, 3] and unused.grad is None


@on_ranks(2)
def test_gather_sequence_can_sum_partial_gradients():
    shard = torch.ones(2, 3, requires_grad=True)
    (gather_sequence(shard, sum_grad=True) * (1 + dist.get_rank())).sum().backward()
    assert (shard.grad == 3).all()


@on_ranks(3)
def test_token_ids_split_and_gather():
    tokens = torch.arange(14).view(7, 2)
    for dtype in (torch.int64, torch.bool):
        assert torch.equal(
            gather_sequence(split_sequence(tokens.to(dtype)), seq_len=7), tokens.to(dtype)
        )
