"""Replacing a piece of Megatron or Transformer Engine, as a quantisation library would."""

import functools
import inspect
import warnings
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from tp_layers.models import patch_megatron, patch_model, unpatch_megatron
from tp_layers.models.megatron.patch.report import survey

from megatron_models import DEVICE, fused_calls


def doubling(owner, name):
    """A patcher that doubles what the function returns. It looks like the original, by `wraps`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def double(*args, **kwargs):
        return tree_map_only(torch.Tensor, lambda x: 2 * x, original(*args, **kwargs))

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
    return mock.patch.object(owner, name, staticmethod(double) if is_static else double)


def output_and_gradient(layer):
    x = torch.arange(16.0, device=DEVICE).view(4, 1, 4).sin().requires_grad_()
    y = layer(x)[0]
    return torch.cat([y.flatten(), torch.autograd.grad(y.square().sum(), x)[0].flatten()])


def check_replacement_runs(layer, owner, name):
    """Replaced before or after either kind of patch, it gives stock's numbers, and is reported."""
    untouched = output_and_gradient(layer)
    with doubling(owner, name):
        wanted = output_and_gradient(layer)
    assert not torch.allclose(wanted, untouched), f"stock does not call {name}"

    def check():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.testing.assert_close(output_and_gradient(layer), wanted, msg=name)

    for patch in (patch_megatron, lambda: patch_model(layer)):
        patch()
        assert fused_calls(lambda: output_and_gradient(layer))
        with doubling(owner, name):
            check()
            assert name in survey(layer).left[""]
        assert fused_calls(lambda: output_and_gradient(layer)), f"not fused again after {name}"
        unpatch_megatron()
        with doubling(owner, name):
            patch()
            check()
            unpatch_megatron()
            check()
