"""What an accelerator's current stream is."""

import torch


def is_capturing(device: torch.device) -> bool:
    """While a graph is captured nothing runs, so the host cannot wait for a peer or a timing."""
    if device.type == "cpu":
        return False
    ask = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


def is_on_side_stream(device: torch.device) -> bool:
    if device.type == "cpu":
        return False
    module = torch.get_device_module(device)
    return module.current_stream(device) != module.default_stream(device)
