"""GPUs of one host: our own kernels, which fuse the GEMM and the transfer tile by tile.

Under TRITON_INTERPRET=1 the same kernels serve CPU ranks, slowly, which is how they are tested.
"""

import contextlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tp_layers.kernels.backends.base import Backend
from tp_layers.kernels.backends.pieces import Consumer
from tp_layers.kernels.backends.triton.peer_memory import GpuMemory, PeerMemory, SharedMemory
from tp_layers.kernels.backends.triton.protocol import MOST_RANKS, MOST_ROWS
from tp_layers.kernels.backends.triton.tiles import machine_of
from tp_layers.kernels.backends.triton.watch import Watch
from tp_layers.kernels.comm.call import LINEAR_OPS, Call, Op
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.compute.gemm import LOW_PRECISION, Weight
from tp_layers.kernels.compute.reduce import WeightGradient
from tp_layers.kernels.errors import BackendUnavailableError

_OLDEST_TRITON = (3, 6)
_TRUE = ("1", "true", "on", "yes", "y")  # as Triton reads its switches; asking would import it


class TritonBackend(Backend):
    name = "triton"
    device_types = ("cuda", "cpu")
    ops = tuple(op for op in LINEAR_OPS if op != Op.MATMUL_ALL_REDUCE_W8A16)
    automatic = False  # it has yet to run on a GPU
    needs_call_agreement = False  # its kernels compare the calls, on CPU ranks as on GPUs

    def __init__(self, wire: Wire, device: torch.device) -> None:
        super().__init__(wire, device)
        if objection := wire.first_objection("setting up Triton", self._why_not_here()):
            raise BackendUnavailableError(objection)
        from tp_layers.kernels.backends.triton import schedules, workspace  # they import Triton

        # The flags come on top, so that a matrix of exactly half the size is one round.
        size = self.workspace_bytes // 8192 * 8192 + 8192
        self._memory: PeerMemory = (
            SharedMemory(wire, size) if device.type == "cpu" else GpuMemory(wire, size, device)
        )
        self._schedules = schedules
        self._workspace = workspace.Workspace(wire, self._memory, machine_of(device))
        self._watch = Watch(wire, self._memory.report)
        if device.type != "cpu":
            self._watch.log_in_background()

    @classmethod
    def why_unavailable(cls) -> str | None:
        return None if importlib.util.find_spec("triton") else "Triton is not installed"

    def why_declined(self, call: Call) -> str | None:
        if call.dtype not in LOW_PRECISION:
            return "its kernels take fp16 and bf16 only"
        if sum(call.splits) > MOST_ROWS:
            return f"its kernels take at most {MOST_ROWS} rows"
        if not self._workspace.room(call):
            return "a row is too wide for the workspace (TP_LAYERS_WORKSPACE_MB sets its size)"
        return None

    def all_gather_matmul(
        self,
        call: Call,
        shard: Tensor,
        weight: Weight,
        out: Tensor,
        bias: Tensor | None,
        on_gathered: Consumer | None,
    ) -> None:
        schedule = self._schedules.all_gather_matmul
        self._run(schedule, call, shard, weight.matrix, out, bias, on_gathered)

    def matmul_reduce_scatter(
        self, call: Call, input: Tensor, weight: Weight, out: Tensor, bias: Tensor | None
    ) -> None:
        self._run(self._schedules.matmul_reduce_scatter, call, input, weight.matrix, out, bias)

    def matmul_all_reduce(
        self, call: Call, input: Tensor, weight: Weight, out: Tensor, bias: Tensor | None
    ) -> None:
        self._run(self._schedules.matmul_all_reduce, call, input, weight.matrix, out, bias)

    def column_backward(
        self,
        call: Call,
        grad_output: Tensor,
        weight: Weight,
        input: Tensor,
        gradient: WeightGradient,
    ) -> Tensor:
        if call.op != Op.COLUMN_BACKWARD:  # nothing is gathered: the weight gradient is local
            return super().column_backward(call, grad_output, weight, input, gradient)
        grad_input = input.new_empty(input.shape)
        schedule = self._schedules.column_backward
        self._run(schedule, call, grad_output, weight.matrix, input, grad_input, gradient)
        return grad_input

    def abandon(self, reason: str) -> None:
        with contextlib.suppress(RuntimeError):  # a GPU that has trapped tells no one
            self._workspace.abandon()

    def _run(self, schedule: Callable[..., None], call: Call, *operands: Any) -> None:
        if error := self._watch.error(call.op):
            raise error
        if not any(call.splits):
            return
        try:
            self._memory.follow()
            schedule(self._workspace, call, *operands)
        except Exception as cause:
            if error := self._watch.error(call.op):
                raise error from cause
            raise

    def _why_not_here(self) -> str | None:
        on_cpu = self.device.type == "cpu"
        interprets = os.environ.get("TRITON_INTERPRET", "").lower() in _TRUE
        if self.wire.size > MOST_RANKS:
            return f"it serves at most {MOST_RANKS} ranks"
        if on_cpu and not interprets:
            return "on a CPU it needs Triton's interpreter (TRITON_INTERPRET=1)"
        if not on_cpu and interprets:
            return "Triton's interpreter cannot reach a GPU's peers (unset TRITON_INTERPRET)"
        if not on_cpu and (torch.version.hip or torch.cuda.get_device_capability() < (8, 0)):
            return "it needs an NVIDIA GPU from Ampere on"
        version = importlib.import_module("triton").__version__
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
            return f"it needs Triton {'.'.join(map(str, _OLDEST_TRITON))} or later, not {version}"
        return None
