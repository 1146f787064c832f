"""Memory for the pieces in flight."""

import math

import torch

_ALIGNMENT = 64


class Scratch:
    """On a CPU, transfers lease parts of one buffer, because fresh pages cost more than a copy.

    What does not fit is a new tensor. So it is on accelerators, whose allocator caches, and knows
    about streams and captured graphs.
    """

    def __init__(self, device: torch.device, most_bytes: int) -> None:
        self._device = device
        with torch.inference_mode(False):  # it must stay writable afterwards
            # Its pages count only once they are used.
            size = most_bytes if device.type == "cpu" else 0
            self._buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
        self._leases: dict[int, int] = {}  # start: end

    def lease(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        start = 0
        for taken in sorted(self._leases):
            if start + size <= taken:
                break
            start = self._leases[taken]
        if not 0 < size <= len(self._buffer) - start:
            return torch.empty(shape, dtype=dtype, device=self._device)
        self._leases[start] = start + size + -size % _ALIGNMENT
        return self._buffer[start : start + size].view(dtype).view(shape)

    def release(self, tensor: torch.Tensor) -> None:
        if self._leases and tensor.numel():
            self._leases.pop(tensor.data_ptr() - self._buffer.data_ptr(), None)

    def release_all(self) -> None:
        self._leases.clear()
