"""`compress="int8"`: close to the exact product, the same on all ranks, and open to NaN and Inf."""

import torch
import torch.distributed as dist
from torch import Tensor

from tp_layers.kernels import coc_ops
from tp_layers.kernels.comm.call import GATHERING_MATMULS, Op
from tp_layers.recipes.verify.setting import Setting

# A row's error over its norm. One rounding gives about 0.006, and a sum gets up to three.
_MOST_ERROR = 0.02


def check_compressed_op(at: Setting, op: str, splits: list[int], width: int) -> float:
    """Rows differ greatly in size, and have outliers. Returns the mean error of a row."""
    generator, m = torch.Generator().manual_seed(0), sum(splits)
    terms = torch.randn(at.size, m, width, generator=generator)
    terms[..., 5::150] *= 30
    terms = (terms * torch.logspace(-2, 1, m)[:, None]).to(at.dtype).double()
    # In the first rows: torch's bf16 GEMM on AMX reads past a row's end, spoiling the one before.
    terms[0, :1, 3] = torch.inf
    terms[-1, 1:2, -1] = torch.nan
    bias = torch.linspace(0, 0.01, width).to(at.dtype).double()
    if op in GATHERING_MATMULS:
        terms = terms[:1]
    input = terms[0].split(splits)[at.rank] if op in GATHERING_MATMULS else terms[at.rank]
    wanted, norms = terms.sum(0) + bias, terms.square().sum((0, 2)).sqrt() + bias.norm()
    if op == Op.MATMUL_REDUCE_SCATTER:
        wanted, norms = wanted.split(splits)[at.rank], norms.split(splits)[at.rank]

    # The weight is the identity, so that the output is what has travelled.
    outputs = [
        at.here(torch.zeros_like(wanted)) for _ in range(1 + (op == Op.ALL_GATHER_MATMUL_V2))
    ]
    options = at.options | ({} if op == Op.MATMUL_ALL_REDUCE else {"splits": splits})
    weight = at.here(torch.eye(width))
    getattr(coc_ops, op)(at.here(input), weight, *outputs, at.here(bias), **options)
    if op != Op.MATMUL_REDUCE_SCATTER and not _same_on_all_ranks(outputs[-1], at):
        raise AssertionError(f"{op}: the ranks got different bits")
    finite, errors = wanted.isfinite().all(1), []
    for output, offset in zip(outputs, (0 * bias, bias), strict=False):
        got = output.cpu().double() + offset
        if not torch.equal(got.isfinite().all(1), finite):
            raise AssertionError(f"{op}: a NaN or an Inf was lost, or reached another row")
        errors = ((got - wanted).norm(dim=1) / norms)[finite].tolist()
        if (worst := max(errors, default=0)) > _MOST_ERROR:
            raise AssertionError(f"{op}: a row is off by {worst:.3f} of its norm")
    return sum(errors) / max(1, len(errors))


def _same_on_all_ranks(tensor: Tensor, at: Setting) -> bool:
    own = tensor.nan_to_num()
    copies = [torch.empty_like(own) for _ in range(at.size)]
    dist.all_gather(copies, own, group=at.group)
    return all(torch.equal(copy, own) for copy in copies)
