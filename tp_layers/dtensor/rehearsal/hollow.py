"""A copy of a model that holds none of its large tensors, and runs on a CPU in fp32.

Its values are noise that depends on a name and a shape alone. So every rank, at any size of the
weights and even on the meta device, sees the same run.
"""

import contextlib
import copy
import functools
import itertools
import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from tp_layers.dtensor import dense, randomness
from tp_layers.dtensor.lazy_sum import READS_NO_VALUE
from tp_layers.dtensor.plan import child_of
from tp_layers.kernels import torch_compat

_LARGEST_PARAMETER = 1 << 18  # elements. Beyond that it is hollow
_POOL = 524_287  # a prime
_NEEDS_AN_ACCELERATOR = ("flash", "flex", "paged", "/")  # in the name of an attention


def noise(name: str, shape: Sequence[int]) -> Tensor:
    """From 0.01 to 1, so that neither a ReLU nor a clamp cuts a feature off. It grows with the
    last index, so that one rank's mean is not the whole's."""
    count = math.prod(shape)
    start = zlib.crc32(name.encode()) % _POOL
    pool = _pool() if count <= _POOL else _pool().repeat(count // _POOL + 1)
    values = pool[start : start + count].view(tuple(shape))
    return values * torch.linspace(0.5, 1, shape[-1] if shape else 1, dtype=torch.float32).squeeze()


@functools.cache
def _pool() -> Tensor:
    """Twice, so that a run may start anywhere. Drawing for each layer would take seconds."""
    generator = torch.Generator().manual_seed(0)
    return (50 ** -torch.rand(_POOL, generator=generator, dtype=torch.float32)).repeat(2)


class Hollow(Tensor):
    """A weight without values. What is computed from it and from real tensors is noise."""

    token: Tensor  # a scalar, which stands for it in autograd's graph
    on_use: Callable[[], None]

    @staticmethod
    def of(meta: Tensor, token: Tensor, on_use: Callable[[], None]) -> "Hollow":
        hollow = meta.as_subclass(Hollow)
        hollow.token = token
        hollow.on_use = on_use
        return hollow

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function == Tensor.device.__get__:
            return torch.device("cpu")
        kwargs = kwargs or {}
        with torch_compat.DisableTorchFunction():
            if function in READS_NO_VALUE:
                return function(*args, **kwargs)
            tensors = [x for x in torch_compat.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            hollows = [x for x in tensors if isinstance(x, Hollow)]
            real = [x for x in tensors if not isinstance(x, Hollow)]
            args, kwargs = torch_compat.tree_map_only(Tensor, _on_meta, (args, kwargs))
            token: Any = sum(hollow.token for hollow in hollows)

            def result(meta: Tensor) -> Tensor:
                if not real:
                    return Hollow.of(_on_meta(meta), token, hollows[0].on_use)
                for hollow in hollows:
                    hollow.on_use()
                means = sum(x.float().sum() / max(1, x.numel()) for x in real)
                return (noise("", meta.shape) + token + means).to(meta.dtype)

            return torch_compat.tree_map_only(Tensor, result, function(*args, **kwargs))


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def hollow_copy(model: nn.Module, on_use: Callable[[str], None]) -> nn.Module:
    """Without hooks or adapters. `on_use` is told the name of each hollow weight that is used."""
    configs: dict[int, Any] = {}

    def twin_of(module: Any, name: str) -> nn.Module:
        module = dense.base_of(module)
        twin = object.__new__(type(module))
        for key, value in vars(module).items():
            if isinstance(value, MethodType) and value.__self__ is module:
                value = MethodType(value.__func__, twin)
            elif key == "config":
                value = _on_cpu(copy.deepcopy(value, configs))
            elif key == "chunk_size" and isinstance(value, int):
                value = min(value, 8)  # Mamba pads to a whole chunk, at a cost of gigabytes
            vars(twin)[key] = value
        _without_dropout(twin)
        vars(twin).pop("forward", None)
        nn.Module.__init__(twin)  # new tables of parameters, children and hooks
        torch_compat.forget_compiled(twin)
        vars(twin).update(gradient_checkpointing=False, activation_checkpointing=False)
        for short, parameter in torch_compat.parameters(module).items():
            full = child_of(name, short)
            torch_compat.parameters(twin)[short] = _parameter(full, module, parameter, on_use)
        for short, buffer in torch_compat.buffers(module).items():
            torch_compat.buffers(twin)[short] = _buffer(short, buffer)
        for short, child in torch_compat.children(module).items():
            made = None if child is None else twin_of(child, child_of(name, short))
            torch_compat.children(twin)[short] = made
        return twin

    return twin_of(model, "")


def _without_dropout(owner: Any) -> None:
    for name in randomness.rates_of(owner):
        vars(owner)[name] = 0.0


def _on_cpu(config: Any) -> Any:
    if hasattr(config, "__dict__"):
        _without_dropout(config)
    attention = getattr(config, "_attn_implementation", None) or ""
    if any(word in attention for word in _NEEDS_AN_ACCELERATOR):
        config._attn_implementation = "eager"
    return config


def _parameter(
    name: str, module: nn.Module, like: Tensor | None, on_use: Callable[[str], None]
) -> Tensor | None:
    if like is None:
        return None
    is_matrix = like.dim() > 1 and (dense.is_linear(module) or isinstance(module, nn.Embedding))
    is_table_of_heads = isinstance(module, nn.Embedding) and "bias" in name  # as in T5
    if like.numel() > _LARGEST_PARAMETER or (is_matrix and not is_table_of_heads):
        meta = torch.empty(like.shape, dtype=torch.float32, device="meta")
        token = torch.zeros((), dtype=torch.float32, requires_grad=True)
        return Hollow.of(meta, token, lambda: on_use(name))
    return nn.Parameter(0.5 + noise(name, like.shape))


def _buffer(name: str, like: Tensor | None) -> Tensor | None:
    if like is None:
        return None
    if like.is_meta and like.is_floating_point():
        return noise(name, like.shape)
    if like.is_meta:
        return torch.full(like.shape, like.dtype == torch.bool, dtype=like.dtype)
    return like.to("cpu", torch.float32 if like.is_floating_point() else None, copy=True)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Whatever the caller has set is put aside, and its random state is kept."""
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        torch.compiler.set_stance("force_eager"),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def sizes_unlike(taken: set[int]) -> tuple[int, int]:
    """A batch size and a length that cannot be mistaken for a number of heads."""
    batch = next(size for size in itertools.count(2) if size not in taken)
    length = next(size for size in itertools.count(5, 2) if size not in {batch, *taken})
    return batch, length
