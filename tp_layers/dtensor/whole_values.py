"""Making our DTensors behave as the whole tensors, where torch's silently act as one shard.

    p.grad.norm().item()    is this rank's norm
    nn.init.normal_(p)      draws the same shard on every CPU rank
    p[0].zero_()            writes to a gathered copy
    p.data = x              leaves the shard as it was

or refuse a whole tensor, as in `p.copy_(x)` and `F.linear(x, p)`.

Other DTensors keep torch's behaviour; `meshes.py` says which are ours. A model's forward and
backward passes compute on plain tensors, and never come here.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from tp_layers.collectives import all_reduce
from tp_layers.dtensor import loading, meshes
from tp_layers.dtensor.window import Window
from tp_layers.kernels import torch_compat
from tp_layers.kernels.errors import CommunicationError
from tp_layers.kernels.torch_compat import local_tensor

aten = torch.ops.aten

_NUMBERS = f"item is_nonzero {torch_compat.local_scalar_op.__name__}"
# These read nothing but the layout of their first argument.
_DRAWS = (
    "normal_ uniform_ bernoulli_ random_ exponential_ cauchy_ log_normal_ geometric_ "
    "rand_like randn_like randint_like"
)
# These draw from values, or are parts of nn.init's functions that DTensor cannot run.
_ON_WHOLES = "bernoulli normal native_dropout eye index_put_ fill_.Tensor allclose"
_VIEWS = "select.int slice.Tensor split.Tensor split_with_sizes.default diagonal.default"
_PRODUCTS = "mm.default addmm.default bmm.default mv.default embedding.default index.Tensor"
_SUMS = "add.Tensor sub.Tensor"  # as of a loss and a penalty on the weights
_UPDATES = "add_.Tensor lerp_.Scalar"  # as of a running average of the weights


@functools.cache
def install() -> None:
    _handle(_NUMBERS, lambda op, args, kwargs: op(_read(args[0])))
    _handle("sum mean nansum", _sum)
    _handle(_DRAWS, functools.partial(_on_wholes, reads_first=False))
    _handle(_ON_WHOLES, _on_wholes)
    _handle(_VIEWS, _view)
    _handle("copy_.default", _copy)
    _handle(f"{_PRODUCTS} {_SUMS}", _with_plain)
    _handle(_UPDATES, _update_plain)
    _handle("t_", _transpose_in_place)
    for name in ("tolist", "numpy", "__format__"):
        _override(name, functools.partial(_call_on_whole, name))
    _override("__reduce_ex__", _pickle)
    DTensor.data = property(Tensor.data.__get__, _set_data)  # type: ignore[assignment,attr-defined]


def _handle(names: str, handler: Callable[..., Any]) -> None:
    """`handler(op, args, kwargs)` runs these ops on our tensors."""

    def dispatch(op: Any, args: Any, kwargs: Any) -> Any:
        tensor = _first_dtensor(args, kwargs)
        is_traced = type(local_tensor(tensor)) not in (Tensor, Window)
        if not is_traced and not tensor.is_meta and meshes.is_ours(tensor):
            return handler(op, args, kwargs)
        return _stock(op, args, kwargs)

    for name in names.split():
        packet, _, overload = name.partition(".")
        for each in [overload] if overload else getattr(aten, packet).overloads():
            op = getattr(getattr(aten, packet), each)
            torch_compat.dtensor_handlers.setdefault(op, dispatch)


def _stock(op: Any, args: Any, kwargs: Any) -> Any:
    """DTensor has no way into its own dispatch but an op without a handler."""
    handlers = torch_compat.dtensor_handlers
    handler = handlers.pop(op, None)
    try:
        return op(*args, **kwargs)
    finally:
        if handler is not None:
            handlers[op] = handler


def _override(name: str, method: Callable[..., Any]) -> None:
    stock = getattr(DTensor, name)

    @functools.wraps(stock)
    def call(self: DTensor, *args: Any, **kwargs: Any) -> Any:
        return (method if meshes.is_ours(self) else stock)(self, *args, **kwargs)

    setattr(DTensor, name, call)


def _first_dtensor(args: Any, kwargs: Any) -> DTensor:
    leaves = torch_compat.tree_leaves((args, kwargs))
    return next(leaf for leaf in leaves if isinstance(leaf, DTensor))


def _is_replicated(tensor: DTensor) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements)


def _whole(tensor: DTensor) -> Tensor:
    with torch.no_grad():
        whole = local_tensor(tensor) if _is_replicated(tensor) else tensor.full_tensor()
    return whole.tensor if isinstance(whole, Window) else whole


def _part(whole: Tensor, like: DTensor) -> DTensor:
    """This rank's part of its own `whole`."""
    placements = [Replicate() if p.is_partial() else p for p in like.placements]
    with torch.no_grad():
        return distribute_tensor(whole, like.device_mesh, placements, src_data_rank=None)


def _write(tensor: DTensor, whole: Tensor) -> None:
    part = _part(whole, tensor).redistribute(placements=tensor.placements)
    with torch.no_grad():
        local_tensor(tensor).copy_(local_tensor(part))


def _read(tensor: DTensor) -> Tensor:
    """The whole, for a number in Python. Programs often ask on one rank, so the ranks first meet
    in a call that can tell."""
    if not _is_replicated(tensor):
        group = meshes.group_of_tensor(tensor)
        try:
            if tensor.is_cpu:
                all_reduce(torch.zeros(1, dtype=torch.float64, device="cpu"), group)
            else:
                group.communicator.wire.compare("reading a sharded tensor", "its value")
        except CommunicationError as error:
            raise type(error)(
                "this value is spread over the ranks, so all of them must read it: call `.item()` "
                f"on every rank, and then log it on one ({error})"
            ) from None
    return _whole(tensor)


def _call_on_whole(name: str, tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
    if name == "__format__" and not args[0]:  # printing must not wait for the other ranks
        return str(tensor)
    return getattr(_read(tensor).detach(), name)(*args, **kwargs)


def _sum(op: Any, args: Any, kwargs: Any) -> Any:
    """DTensor would add up the shards' norms, as if they were parts of a sum."""
    tensor = args[0]
    if isinstance(tensor, DTensor) and any(hasattr(p, "norm_type") for p in tensor.placements):
        tensor = _part(_whole(tensor), tensor)
    return _stock(op, (tensor, *args[1:]), kwargs)


def _on_wholes(op: Any, args: Any, kwargs: Any, reads_first: bool = True) -> Any:
    """Every rank runs the op on whole tensors, and keeps its part. With one seed on all ranks, a
    draw is then the unsharded model's."""
    first = _first_dtensor(args, kwargs)
    if reads_first:
        whole = _whole(first).clone()
    else:
        whole = torch.empty_strided(
            first.shape, first.stride(), dtype=first.dtype, device=first.device
        )

    def unwrap(tensor: DTensor) -> Tensor:
        return whole if tensor is first else _whole(tensor)

    whole_args, whole_kwargs = torch_compat.tree_map_only(DTensor, unwrap, (args, kwargs))
    result = op(*whole_args, **whole_kwargs)
    if result is whole:
        _write(first, whole)
        return first
    return torch_compat.tree_map_only(Tensor, lambda tensor: _part(tensor, first).clone(), result)


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    """DTensor gathers a sharded dimension to cut it. Writes to that copy must reach the shards."""
    source = args[0]
    result = _stock(op, args, kwargs)
    if source.requires_grad and torch.is_grad_enabled():  # autograd forbids writing
        return result

    def write_back(index: int, view: DTensor) -> None:
        whole = _whole(source)
        torch_compat.tree_leaves(op(whole, *args[1:], **kwargs))[index].copy_(_whole(view))
        _write(source, whole)

    for index, view in enumerate(torch_compat.tree_leaves(result)):
        local = local_tensor(view)
        if type(local) is Tensor and not torch_compat.is_alias_of(local, local_tensor(source)):
            copy = torch_compat.wrap_local_tensor(local, view)
            window = Window(local, functools.partial(write_back, index, copy))
            torch_compat.set_local_tensor(view, window, view)
    return result


def _copy(op: Any, args: Any, kwargs: Any) -> Tensor:
    """Between a DTensor and a whole tensor, as in `load_state_dict`."""
    target, source = args[:2]
    if not isinstance(target, DTensor):
        return op(target, _whole(source), *args[2:], **kwargs)
    if not isinstance(source, DTensor):
        source = _part(source.detach().expand(target.shape), target)
    return _stock(op, (target, source, *args[2:]), kwargs)


def _with_plain(op: Any, args: Any, kwargs: Any) -> Tensor:
    """A parameter that meets a plain tensor is gathered, and the result is plain."""
    tensors = [x for x in torch_compat.tree_leaves(args) if isinstance(x, Tensor)]
    sharded = [x for x in tensors if isinstance(x, DTensor)]
    has_plain = any(not isinstance(x, DTensor) and (x.dim() or x.requires_grad) for x in tensors)
    if not has_plain or not all(map(meshes.has_whole_inputs, sharded)):
        return _stock(op, args, kwargs)
    for tensor in sharded:
        if tensor.requires_grad and "_tp_shards_grad" not in vars(tensor):
            vars(tensor)["_tp_shards_grad"] = True
            tensor.register_hook(
                functools.partial(_sharded_grad, tensor.device_mesh, tensor.placements)
            )
    return op(*torch_compat.tree_map_only(DTensor, _whole, args), **kwargs)


def _update_plain(op: Any, args: Any, kwargs: Any) -> Tensor:
    if isinstance(args[0], DTensor) or not (args[0].dim() or args[0].requires_grad):
        return _stock(op, args, kwargs)
    return _with_plain(op, args, kwargs)


def _sharded_grad(mesh: Any, placements: Any, grad: Tensor) -> Tensor:
    if isinstance(grad, DTensor):
        return grad
    placements = [Replicate() if p.is_partial() else p for p in placements]
    return distribute_tensor(grad, mesh, placements, src_data_rank=None)


def _transpose_in_place(op: Any, args: Any, kwargs: Any) -> DTensor:
    """For nn.init.orthogonal_."""
    tensor = args[0]
    transposed = tensor.t()
    torch_compat.set_local_tensor(tensor, local_tensor(transposed), transposed)
    return torch_compat.return_and_correct_aliasing(op, args, kwargs, tensor)


def _set_data(tensor: DTensor, value: Any) -> None:
    if meshes.is_ours(tensor):
        if value.shape != tensor.shape:
            raise ValueError(
                f"a sharded tensor of shape {list(tensor.shape)} cannot take data of shape "
                f"{list(value.shape)}; change the model's shapes before `parallelize`"
            )
        if not isinstance(value, DTensor):
            value = _part(value.detach(), tensor).clone()
        value = value.detach().redistribute(placements=tensor.placements)
        torch_compat.set_local_tensor(tensor, local_tensor(value).detach(), value)
    Tensor.data.__set__(tensor, value)  # type: ignore[attr-defined]


def _pickle(tensor: DTensor, protocol: int) -> Any:
    """Only loading can tell whether the other ranks saved theirs, which may be too late."""
    if not _is_replicated(tensor):
        warnings.warn(
            "tp-layers: this saves only this rank's shards, which no other rank can load. "
            + loading.CURE,
            stacklevel=1,
        )
    return Tensor.__reduce_ex__(tensor, protocol)
