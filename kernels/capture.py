"""While a graph is captured nothing runs, so the host cannot wait for a peer or a timing."""

import torch


def is_capturing(device: torch.device) -> bool:
    if device.type == "cpu":
        return False
    ask = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())
