"""Refusing ranks that were given different batches.

Each rank computes a part of one batch's result. With different batches the parts still add up, to
a number that is nobody's loss. So every call gathers one fingerprint of its arguments from each
rank. A CPU reads them at once. An accelerator's host reads them two calls later, when they have
long arrived, and at the same call on every rank, so that all ranks raise together.
"""

import weakref
import zlib
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tp_layers.collectives import gather_rows
from tp_layers.dtensor.containers import leaves, names_a_cache
from tp_layers.kernels.capture import is_capturing
from tp_layers.kernels.custom_op import custom_op
from tp_layers.kernels.errors import RankMismatchError
from tp_layers.kernels.runtime.group import Group, group_named

SEED = "the random seed"
HOOKS = "the hooks"
_DELAY = 2  # calls
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size
_MULTIPLIER = 0x5851F42D4C957F2D  # odd. Sums and products wrap around, alike on every device


class _Check(NamedTuple):
    fingerprints: Tensor  # [ranks], on the host
    arrived: Any  # the event after which they are there, on an accelerator
    parts: list[tuple[str, int, Tensor | None]]  # each argument's name, description and checksum


_unread: "weakref.WeakKeyDictionary[object, deque[_Check]]" = weakref.WeakKeyDictionary()


def check(
    arguments: dict[str, Any],
    head_sizes: Collection[int],
    device: torch.device,
    group: Group,
    at_once: bool,
) -> None:
    """All ranks call this together. Key-value caches are left out: each holds its rank's heads."""
    tensors, numbers, lines = [], [], []
    for name, value in leaves(arguments, names_a_cache):
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = torch.from_numpy(value.copy())
        elif isinstance(value, float):
            value = torch.full((), value, dtype=torch.float64, device="cpu")
        # A line holds the name, how many of the numbers and tensors are its, and the rest.
        if _has_comparable_values(name, value, head_sizes):
            tensors.append(value.detach())
            lines.append(f"{name}\t0\t1\t")
        elif isinstance(value, int) and not isinstance(value, bool):
            numbers.append(value % (1 << 62))
            lines.append(f"{name}\t1\t0\t")
        elif isinstance(value, (bool, str)):
            lines.append(f"{name}\t0\t0\t{value!r}")
    anchor = torch.empty(0, device=device)
    compare_batches(anchor, tensors, numbers, "\n".join(lines), at_once, group.name)


def _has_comparable_values(name: str, value: Any, head_sizes: Collection[int]) -> bool:
    if not isinstance(value, Tensor) or type(value) not in (Tensor, nn.Parameter):
        return False
    if value.is_meta or value.is_nested or value.layout != torch.strided:
        return False
    holds_heads = value.dim() >= 4 and value.is_floating_point() and value.shape[-1] in head_sizes
    return not holds_heads or "mask" in name


@custom_op()
def compare_batches(
    anchor: Tensor,
    tensors: Sequence[Tensor],
    numbers: Sequence[int],
    lines: str,
    at_once: bool,
    group: str,
) -> None:
    """`anchor` is on the model's device. An op, so that compiled models run it too."""
    device, ranks = anchor.device, group_named(group)
    if is_capturing(device):
        return
    parts = _parts(tensors, numbers, lines, device)
    described = zlib.crc32(repr([part[:2] for part in parts]).encode())
    fingerprint = torch.full((1,), described, device=device)
    for _, _, checksum in parts:
        if checksum is not None:
            fingerprint = fingerprint * _MULTIPLIER + checksum
    fingerprints, arrived = _to_host(gather_rows(fingerprint, ranks, ranks.size))

    at_once = at_once or arrived is None or ranks.communicator not in _unread
    unread = _unread.setdefault(ranks.communicator, deque())
    unread.append(_Check(fingerprints, arrived, parts))
    while len(unread) > (0 if at_once else _DELAY):
        oldest = unread.popleft()
        if oldest.arrived is not None and not oldest.arrived.query():
            oldest.arrived.synchronize()  # the device has two calls' work left meanwhile
        if len(set(oldest.fingerprints.tolist())) > 1:
            calls_ago = len(unread)
            unread.clear()
            raise _mismatch(oldest, calls_ago, ranks)


def _parts(
    tensors: Sequence[Tensor], numbers: Sequence[int], lines: str, device: torch.device
) -> list[tuple[str, int, Tensor | None]]:
    parts = []
    next_tensor, next_number = iter(tensors).__next__, iter(numbers).__next__
    for line in filter(None, lines.split("\n")):
        name, is_number, is_tensor, description = line.rsplit("\t", 3)
        checksum = None
        if is_number == "1":
            description = str(next_number())
        elif is_tensor == "1":
            tensor = next_tensor()
            description = f"{tensor.dtype} {list(tensor.shape)}"
            checksum = _checksum(tensor)
            if tensor.device != device and tensor.is_cpu:
                description += f" {checksum.item()}"
                checksum = None
            else:
                checksum = checksum.to(device, non_blocking=True)
        parts.append((name, zlib.crc32(description.encode()), checksum))
    return parts


def _checksum(tensor: Tensor) -> Tensor:
    """Of the bits and their positions: the sums of the rows and columns, each with a weight."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    bits = tensor.resolve_neg().view(_INTEGERS[tensor.element_size()])
    if bits.numel() > 1 << 16 and bits.dim() > 1:
        rows = bits.flatten(0, -2)
        bits = torch.cat([rows.sum(0), rows.sum(1)])
    positions = torch.arange(bits.numel(), device=bits.device)
    mixed = bits.flatten() + positions * _MULTIPLIER
    for shift in (32, 29):
        mixed = (mixed ^ (mixed >> shift)) * _MULTIPLIER
    return mixed.sum()


def _to_host(tensor: Tensor) -> tuple[Tensor, Any]:
    """Starts a copy, and gives the event that follows it."""
    if tensor.is_cpu:
        return tensor, None
    on_host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    on_host.copy_(tensor, non_blocking=True)
    return on_host, torch.accelerator.current_stream(tensor.device).record_event()


def _mismatch(check: _Check, calls_ago: int, group: Group) -> RankMismatchError:
    """Every rank has seen the same fingerprints, so all are here, and can compare the parts."""
    own = {
        name[-32:]: zlib.crc32(f"{description} {checksum is None or checksum.item()}".encode())
        for name, description, checksum in check.parts[:32]
    }
    tables = group.communicator.wire.exchange("comparing the ranks' batches", own)
    names = sorted({name for table in tables for name in table})
    differing = [name for name in names if len({table.get(name) for table in tables}) > 1]
    when = f" {calls_ago} calls ago, and every result since is wrong" if calls_ago else ""
    if differing and all(name.startswith(HOOKS) for name in differing):
        return RankMismatchError(
            f"the ranks of one tensor-parallel model had different hooks{when}. A hook is given "
            "whole tensors, which all ranks gather together: register it on every rank"
        )
    if differing == [SEED]:
        return RankMismatchError(
            f"the ranks of one tensor-parallel model had different random seeds{when}. Its dropout "
            "needs the same on all: call torch.manual_seed with one seed on every rank"
        )
    return RankMismatchError(
        f"the ranks of one tensor-parallel model were given different batches{when}: they differ "
        f"in {', '.join(differing) or 'their arguments'}. Give every rank of the mesh the same "
        "batch. A DistributedSampler must count the data-parallel ranks only, and a data loader "
        "must not go through accelerator.prepare, which gives each process its own batch"
    )
