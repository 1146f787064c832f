"""Reading and writing the parameters of a model from `parallelize`, as those of the whole one."""

import math
import operator

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from tp_layers.kernels import RankMismatchError

from ranks import on_ranks
from unsharded import twins, weights

READS = [
    lambda g: g.norm().item(),
    lambda g: torch.inference_mode()(lambda: g.norm().item())(),
    lambda g: float(g.sum()),
    lambda g: int((g > 0).sum()),
    lambda g: bool((g == g.max()).any()) + bool((g == g.min()).any()),
    lambda g: math.sqrt(g.data.double().pow(2).mean()),
    lambda g: g.abs().max().item(),
    lambda g: float(f"{g.norm(1):.2f}"),
    lambda g: g.sum(0).tolist(),
    lambda g: g.numpy(),
    lambda g: torch.stack([g.norm(), g.abs().norm(1)]).sum().item(),
    lambda g: torch.stack(torch._foreach_norm([g, 2 * g])).mean().item(),
    lambda g: torch.allclose(g, g.clamp(max=g.max().item() - 0.01)),
    lambda g: g[4, 1:5].full_tensor().tolist() if hasattr(g, "placements") else g[4, 1:5].tolist(),
]
WRITES = [
    nn.init.normal_,
    nn.init.xavier_uniform_,
    nn.init.kaiming_normal_,
    nn.init.orthogonal_,
    nn.init.eye_,
    lambda p: nn.init.trunc_normal_(p, std=2.0),
    lambda p: nn.init.sparse_(p, 0.3),
    lambda p: p.data.normal_(generator=torch.Generator().manual_seed(4)),
    lambda p: p.T.exponential_(),
    lambda p: p.add_(torch.randn_like(p)),
    lambda p: p.copy_(torch.bernoulli(p.sigmoid())),
    lambda p: nn.init.zeros_(p[5]),
    lambda p: p.data[1:5, 2:5].uniform_(),
    lambda p: [part.fill_(n) for n, part in enumerate((*p.chunk(3), torch.chunk(p, 2, 1)[1]))],
    lambda p: p.diagonal().add_(1),
    lambda p: operator.setitem(p.data, -1, p[:-1].mean(0)),
    lambda p: operator.setitem(p, (slice(None), 3), 1.0),
    lambda p: setattr(p, "data", p.data * 2),
    lambda p: nn.utils.vector_to_parameters(torch.arange(p.numel()).sin(), [p]),
]


def pair():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 11), nn.Linear(11, 6))
    whole, ours = twins(model, plan={"0": "colwise", "1": "rowwise"})
    for model in (whole, ours):
        model(torch.arange(18.0).view(3, 6).sin()).sin().sum().backward()
    return whole, ours


@on_ranks(2, 3)
def test_a_number_is_the_whole_tensors():
    whole, ours = pair()
    for number, read in enumerate(READS):
        got, wanted = ([read(layer.weight.grad) for layer in model] for model in (ours, whole))
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5, msg=f"read {number}")


@on_ranks(2, 3)
def test_a_write_reaches_the_whole_tensor():
    whole, ours = pair()
    for number, write in enumerate(WRITES):
        for model in (whole, ours):
            torch.manual_seed(number)
            with torch.no_grad():
                for layer in model:
                    write(layer.weight)
        torch.testing.assert_close(weights(ours), weights(whole), msg=f"write {number}")
    torch.testing.assert_close(ours(torch.ones(6)), whole(torch.ones(6)))


@on_ranks(2)
def test_other_dtensors_stay_as_torch_has_them_and_one_rank_cannot_read_alone():
    _, ours = pair()
    other = distribute_tensor(torch.tensor([3.0, 4.0]), init_device_mesh("cpu", (2,)), [Shard(0)])
    with pytest.raises(RuntimeError, match="not supported for tensor subclasses"):
        other.tolist()
    if dist.get_rank() == 0:
        assert other.norm().item() == 3  # at once, without the other rank
        assert ours[1].bias.grad.norm().item() > 0  # a replica
        with pytest.raises(RankMismatchError, match=r"call `.item\(\)` on every rank"):
            ours[0].weight.grad.norm().item()
    else:
        with pytest.raises(RankMismatchError):
            ours(torch.ones(6))
