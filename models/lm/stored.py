"""Tensors in files, of which a rank reads only the slices that it asks for."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor


class Stored(Protocol):
    """A Tensor is one. safetensors maps its files, so a view of one reads nothing until used."""

    @property
    def shape(self) -> torch.Size: ...

    def narrow(self, dim: int, start: int, length: int) -> Tensor: ...


Source = Callable[[str], Stored]  # an unsharded tensor by name


class Joined:
    """`torch.cat(pieces, dim)`, put off until the slice is known."""

    def __init__(self, pieces: Sequence[Tensor], dim: int = 0) -> None:
        self._pieces, self._dim = pieces, dim
        shape = list(pieces[0].shape)
        shape[dim] = sum(piece.shape[dim] for piece in pieces)
        self.shape = torch.Size(shape)

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        parts = []
        for piece in self._pieces:
            size = piece.shape[dim]
            first, end = (min(max(index, 0), size) for index in (start, start + length))
            parts.append(piece.narrow(dim, first, end - first))
            if dim == self._dim:
                start -= size
        return torch.cat(parts, self._dim)
