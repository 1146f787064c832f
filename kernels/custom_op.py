"""Makes a kernel a torch.library op without making eager calls pay for the dispatcher."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch.utils.flop_counter import register_flop_formula

_P = ParamSpec("_P")

# Both are private. Without them every call takes the dispatcher, which is merely slower.
_active_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_profiling = getattr(torch.autograd, "_profiler_enabled", lambda: True)


def custom_op(
    *writes: str, flops: Callable[..., int] | None = None
) -> Callable[[Callable[_P, None]], Callable[_P, None]]:
    """Registers `tp_layers::<name>` for a kernel that fills the arguments named in `writes`.

    `flops` takes the kernel's arguments, with shapes in place of tensors.
    """

    def register(kernel: Callable[_P, None]) -> Callable[_P, None]:
        name = kernel.__name__
        torch.library.custom_op(f"tp_layers::{name}", kernel, mutates_args=writes).register_fake(
            lambda *args, **kwargs: None  # outputs are allocated by the caller
        )
        op = getattr(torch.ops.tp_layers, name)
        if flops is not None:
            register_flop_formula(op)(lambda *args, out_shape=None: flops(*args))

        @functools.wraps(kernel)
        def call(*args: Any) -> None:
            watched = torch.compiler.is_compiling() or _active_modes() or _profiling()
            if watched or args[0].is_meta:
                op(*args)
            else:
                kernel(*args)  # type: ignore[call-arg]

        return call  # type: ignore[return-value]

    return register
