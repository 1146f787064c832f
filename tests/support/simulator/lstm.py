"""What an LSTM launches and sends on fake GPUs, forward and backward, as its length grows.

cuDNN stands in as one launch each way. The kernels inside that call are nn.LSTM's too.
"""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch

from tp_layers import SequenceParallelLSTM
from tp_layers.kernels.lstm import cell, vendor

from simulator import fake_gpu
from simulator.timeline import AT_650_W
from simulator.trace import Collective, MemoryPass, Messages

LENGTHS = (64, 512, 4096)
BATCHES = (64, 4)  # one for each route on gathered weights


class Counts(NamedTuple):
    route: str
    launches: int  # the messages among them
    messages: int


class _Cudnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gpu, x, h0, c0, *weights):
        assert len({weight.untyped_storage() for weight in weights}) == 1, "cuDNN would warn"
        ctx.gpu, outputs = gpu, (x.new_empty(*x.shape[:2], len(h0) * h0.shape[2]), h0, c0)
        outputs = tuple(map(torch.empty_like, outputs))
        gpu.launch("cudnn_rnn", MemoryPass(x.nbytes), [x, h0, c0, *weights], outputs)
        ctx.save_for_backward(x, h0, c0, *weights)
        return outputs

    @staticmethod
    def backward(ctx, *grads):
        saved = ctx.saved_tensors
        results = [torch.empty_like(tensor) for tensor in saved]
        ctx.gpu.launch("cudnn_rnn_backward", MemoryPass(saved[0].nbytes), [*saved, *grads], results)
        return None, *results


def _grad(outputs, inputs, grads, retain_graph):
    """autograd's engine wants a real device, and this graph is one node."""
    return outputs[0].node.apply(*grads)[1:]


def _one_after_the_other(shapes, *_):
    sizes = [shape.numel() for shape in shapes]
    return sum(sizes), [sum(sizes[:at]) for at in range(len(sizes))]


def _all_to_all(nccl, out, sent, arriving, leaving, options):
    row = sent.shape[1] * sent.itemsize
    ways = ([(p, n * row) for p, n in enumerate(way) if p and n] for way in (leaving, arriving))
    return nccl._run("all_to_all", Messages(*ways), sent, out, options)


@contextlib.contextmanager
def cudnn_on(machine, ranks):
    with (
        fake_gpu.fake_gpu(machine, ranks) as gpu,
        mock.patch.object(torch, "lstm", lambda x, hx, w, *_: _Cudnn.apply(gpu, x, *hx, *w)),
        mock.patch.object(torch.autograd, "grad", _grad),
        mock.patch.multiple(
            vendor, _cudnn_serves=lambda *_: True, _cudnn_layout=_one_after_the_other
        ),
        mock.patch.multiple(
            fake_gpu._Nccl, alltoall_base=_all_to_all, all_to_all_single=_all_to_all, create=True
        ),
        mock.patch.object(cell, "FUSED_CELL_DEVICES", ()),  # its fake kernel demands biases
    ):
        yield gpu


def passes(gpu, steps, batch, width=1024, **options):
    """The route, and the trace of forward and backward, which has been checked for races."""
    place = {"dtype": torch.bfloat16, "device": fake_gpu.DEVICE}
    lstm = SequenceParallelLSTM(width, width, **options, **place)
    x = torch.empty(lstm.group.shares(steps)[0], batch, width, **place, requires_grad=True)

    def run():
        y, state = lstm(x, seq_len=steps)
        if lstm.route == "units":  # y's node is then the last layer's recurrence alone
            state = [s[-1] for s in state]
        with torch.no_grad():
            y.grad_fn.apply(*map(torch.empty_like, (y, *state)))

    run()  # sets the group up
    return lstm.route_for(steps, batch), gpu.record(run)


def counts(gpu, steps, batch, **options):
    route, trace = passes(gpu, steps, batch, **options)
    messages = sum(isinstance(launch.work, Collective | Messages) for launch in trace.launches)
    return Counts(route, len(trace.launches), messages)


def by_length(batch, lengths=LENGTHS):
    with cudnn_on(AT_650_W, 8) as gpu:
        return [counts(gpu, steps, batch, num_layers=2) for steps in lengths]


def show():
    """Prints the counts. Returns the names of the rows that change with the length."""
    print("\nAn LSTM of 2 × 1,024 on 8 GPUs, forward and backward: launches / messages among them")
    print(f"{'':40}" + "".join(f"{f'T = {steps}':>13}" for steps in LENGTHS) + "   target")
    missed = []
    for batch in BATCHES:
        found = by_length(batch)
        name = f"LSTM, batch {batch}, route {found[0].route}"
        cells = "".join(f"{f'{count.launches} / {count.messages}':>13}" for count in found)
        print(f"{name:40}{cells}   all equal", flush=True)
        if len(set(found)) > 1:
            missed.append(name)
    return missed
