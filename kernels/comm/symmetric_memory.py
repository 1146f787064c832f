"""GPU memory that all ranks of a group have mapped, for the backends `cuda`, `peer` and `triton`.

torch's rendezvous and its barrier wait for every rank, and a barrier that the link cannot carry
never ends. So the ranks vote before each step that could strand one of them:

    check the links and the settings, vote, allocate, vote, rendezvous, vote

The memory lies outside torch's caching allocator. It is allocated once and never grows, so it
cannot run out later, at a step's peak, and a captured graph's addresses stay valid.
"""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tp_layers.kernels import torch_compat
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.errors import BackendUnavailableError

# torch's own switches
ALLOW_SHARED_GPU = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"
DISABLE_MULTICAST = "TORCH_SYMM_MEM_DISABLE_MULTICAST"

TOO_LARGE = "the call does not fit the workspace (TP_LAYERS_WORKSPACE_MB sets its size)"
_OP = "setting up symmetric memory"

_Result = TypeVar("_Result")


class SymmetricMemory:
    """`size` bytes on each rank. All ranks construct it together, or all get the same error."""

    def __init__(self, wire: Wire, device: torch.device, size: int, *, barriers: bool) -> None:
        """`barriers` says whether torch's barrier will be used, which needs NVLink."""
        self._group_name = wire.group.group_name
        self._timeout_ms = min(int(1000 * wire.timeout()), 2**31 - 1)
        allocator = torch_compat.symmetric_allocator()
        problem = _why_unreachable(wire, device, barriers) or _why_switched_off(device)
        _vote(wire, problem)
        with torch.inference_mode(False):  # it must stay writable afterwards
            arguments = (size,), (1,), torch.uint8, device, self._group_name
            self._own = _on_all_ranks(wire, "allocate", allocator.empty_strided_p2p, *arguments)
        self._handle = _on_all_ranks(wire, "map", allocator.rendezvous, self._own)
        if barriers:
            self.barrier(0)  # those inside torch's ops have no timeout, so this one goes first
        self._last_stream = torch.cuda.current_stream()

    def of_rank(self, rank: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The start of that rank's memory."""
        with torch.inference_mode(False):
            return self._handle.get_buffer(rank, shape, dtype)

    def barrier(self, channel: int) -> None:
        """A kernel on the current stream, which traps after the timeout. One channel a stream."""
        self._handle.barrier(channel, self._timeout_ms)

    def follow(self) -> None:
        """Orders this call after the previous one, which may have been on another stream."""
        current = torch.cuda.current_stream()
        # A graph cannot wait for work outside it; whoever replays it gives the order.
        if current != self._last_stream and not torch.cuda.is_current_stream_capturing():
            current.wait_stream(self._last_stream)
            self._last_stream = current

    @contextlib.contextmanager
    def as_torchs_workspace(self) -> Iterator[None]:
        """Lends it to torch's fused ops, which would otherwise allocate without a vote."""
        workspaces = torch_compat.symmetric_workspaces()
        theirs = workspaces.get(self._group_name)
        workspaces[self._group_name] = self._own
        try:
            yield
        finally:
            workspaces[self._group_name] = theirs


def why_no_cuda() -> str | None:
    return None if torch.cuda.is_available() else "torch finds no CUDA device"


def may_share_gpus() -> bool:
    return os.environ.get(ALLOW_SHARED_GPU) == "1"


def _vote(wire: Wire, problem: str | None) -> None:
    if objection := wire.first_objection(_OP, problem):
        raise BackendUnavailableError(objection)


def _on_all_ranks(wire: Wire, verb: str, step: Callable[..., _Result], *arguments: Any) -> _Result:
    problem = None
    try:
        result = step(*arguments)
    except RuntimeError as error:
        problem = f"cannot {verb} symmetric memory ({error})"
    _vote(wire, problem)
    return result


def _why_unreachable(wire: Wire, device: torch.device, barriers: bool) -> str | None:
    # Indices differ between processes; a GPU's UUID does not.
    own = torch.cuda.current_device()
    indices = range(torch.cuda.device_count())
    visible = [str(torch.cuda.get_device_properties(index).uuid) for index in indices]
    places = wire.exchange(_OP, [socket.gethostname(), visible[own]])
    if device.index not in (None, own):
        return f"{device} is not the current device; call torch.cuda.set_device"
    for peer in wire.peers:
        host, gpu = places[peer]
        name = wire.name(peer)
        if host != socket.gethostname() or gpu not in visible:
            return f"the GPU of {name} is hidden, or on another host"
        if gpu == visible[own]:
            if not may_share_gpus():
                return f"{name} has the same GPU, which needs {ALLOW_SHARED_GPU}=1"
        elif not torch.cuda.can_device_access_peer(own, visible.index(gpu)):
            return f"no peer access to the GPU of {name}"
        elif barriers and not _has_nvlink(own, visible.index(gpu)):
            return f"no NVLink to the GPU of {name}, and the barrier needs its atomics"
    return None


def _has_nvlink(one: int, other: int) -> bool:
    try:
        links = torch_compat.nvlink_matrix()
    except RuntimeError:  # a build that cannot tell, as for ROCm
        return False
    return links[one][other] > 0


def _why_switched_off(device: torch.device) -> str | None:
    """Hosts on which peer access or multicast is broken are run with NCCL's switch for it off."""
    if os.environ.get("NCCL_P2P_DISABLE", "0") not in ("", "0"):
        return "NCCL_P2P_DISABLE is set"
    if os.environ.get("NCCL_P2P_LEVEL", "").upper() in ("0", "LOC"):
        return "NCCL_P2P_LEVEL forbids peer access"
    allocator = torch_compat.symmetric_allocator()
    # Under the others allocating is a collective, and the barrier may do nothing.
    if (backend := allocator.get_backend(device)) != "CUDA":
        return f"torch's symmetric memory has the backend {backend}, and not CUDA"
    cuda = torch_compat.CUDA_DEVICE_TYPE
    multicast = allocator.has_multicast_support(cuda, torch.cuda.current_device())
    if multicast and os.environ.get("NCCL_NVLS_ENABLE") == "0":
        return f"NCCL_NVLS_ENABLE is 0, but torch would set up multicast; set {DISABLE_MULTICAST}=1"
    return None
