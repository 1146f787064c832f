"""Makes the choices of `--recompute-modules` work with the local spec."""

from collections.abc import Callable
from typing import Any

from megatron.core.tensor_parallel import random
from torch import nn

from tp_layers.models.replacements import Replacements


def repair(replaced: Replacements) -> None:
    _copy_returned_parameters(replaced)
    if not getattr(random, "HAVE_TE", True) and hasattr(random, "CheckpointWithoutOutput"):
        _assume_no_fp8(replaced)


def _copy_returned_parameters(replaced: Replacements) -> None:
    """An MLP returns its bias, and autograd makes that a result of the recomputed function.

    For a parameter this is a cycle, so backward never ends. A copy of it does no harm.
    """
    stock = random.CheckpointFunction.forward

    def forward(ctx: Any, run_function: Callable[..., Any], *args: Any) -> Any:
        outputs = stock(ctx, run_function, *args)
        if not isinstance(outputs, tuple):
            return outputs
        return tuple(x.clone() if isinstance(x, nn.Parameter) else x for x in outputs)

    replaced.set(random.CheckpointFunction, "forward", staticmethod(forward))


def _assume_no_fp8(replaced: Replacements) -> None:
    """Recomputing a norm or an activation asks Transformer Engine about FP8, installed or not."""
    stock = random.CheckpointWithoutOutput.__init__

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        self.fp8 = False

    replaced.set(random.CheckpointWithoutOutput, "__init__", __init__)
