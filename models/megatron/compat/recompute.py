"""Makes the choices of `--recompute-modules` work with the local spec."""

from collections.abc import Callable
from typing import Any

from torch import nn


def copy_returned_parameters(stock: Callable[..., Any]) -> Any:
    """An MLP returns its bias, and autograd makes that a result of the recomputed function.

    For a parameter this is a cycle, so backward never ends. A copy of it does no harm.
    """

    def forward(ctx: Any, run_function: Callable[..., Any], *args: Any) -> Any:
        outputs = stock(ctx, run_function, *args)
        if not isinstance(outputs, tuple):
            return outputs
        return tuple(x.clone() if isinstance(x, nn.Parameter) else x for x in outputs)

    return staticmethod(forward)


def assume_no_fp8(stock: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        self.fp8 = False

    return __init__
