"""Where a case runs, and the small integers that make most cases exact."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Setting(NamedTuple):
    backend: str | None = None
    dtype: torch.dtype = torch.float32
    device: torch.device = torch.device("cpu")
    group: dist.ProcessGroup | None = None
    chunks: int | None = None
    compress: str | None = None

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group)

    @property
    def size(self) -> int:
        return dist.get_world_size(self.group)

    @property
    def options(self) -> dict[str, Any]:
        names = "group", "backend", "chunks", "compress"
        return {name: getattr(self, name) for name in names}

    def here(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device, self.dtype, copy=True)

    def share(self, whole: Tensor, dim: int = 0) -> Tensor:
        return whole.tensor_split(self.size, dim)[self.rank]


def integers(generator: torch.Generator, *shape: int) -> Tensor:
    """−1, 0 or 1 in fp64. Sums of their products are exact in bf16 while they stay within ±256."""
    return torch.randint(-1, 2, shape, generator=generator).double()


def thinned(parts: list[Tensor], terms: int) -> list[Tensor]:
    """The ranks' inputs [m, k], with at most `terms` values left in each row of them all.

    That bounds every partial sum, in any order and at any number of ranks. Each row keeps other
    columns, so every rank's every column still counts.
    """
    widths = [part.shape[1] for part in parts]
    stride = max(1, -(-sum(widths) // terms))
    rows, columns = (
        torch.arange(len(parts[0]))[:, None] % stride,
        torch.arange(sum(widths)) % stride,
    )
    return [part * (rows == own) for part, own in zip(parts, columns.split(widths), strict=True)]


def expect(what: str, got: Tensor | None, wanted: Tensor | None, tolerance: float = 0) -> None:
    """`tolerance` is relative to the largest wanted value, however small that is."""
    if got is None or wanted is None:
        if got is not wanted:
            raise AssertionError(f"{what}: got {got}, expected {wanted}")
        return
    limit = tolerance * wanted.abs().max().item() if wanted.numel() else 0
    torch.testing.assert_close(
        got.detach().cpu().double(),
        wanted.detach().double(),
        rtol=0,
        atol=limit,
        msg=lambda text: f"{what}: {text}",
    )
