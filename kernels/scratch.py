"""Memory that is reused from call to call, because fresh pages cost more than a copy."""

import math

import torch


class Scratch:
    """One growing buffer for each device and stream. A `take` invalidates the one before."""

    def __init__(self) -> None:
        self._buffers: dict[object, torch.Tensor] = {}

    def take(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        # Only work on the same stream is ordered after the previous user's.
        stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)
        size = math.prod(shape) * dtype.itemsize
        buffer = self._buffers.get(stream)
        if buffer is None or buffer.numel() < size:
            with torch.inference_mode(False):  # it must stay writable afterwards
                buffer = self._buffers[stream] = torch.empty(size, dtype=torch.uint8, device=device)
        return buffer[:size].view(dtype).view(shape)
