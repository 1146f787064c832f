"""Replays a trace on a model of one GPU, its links and its host. Times are in seconds.

A launch starts once the host has issued it and all that it waits for has ended. With one hardware
queue it also starts no earlier than the launch before it, whatever their streams. Kernels are cut
into blocks that take the SMs as those come free, so thin GEMMs leave waves part empty, and kernels
on two streams can fill each other's gaps. A barrier and NCCL are kernels too, and wait for their
SMs. A link carries one transfer at a time.
"""

import functools
import heapq
import math
from collections import defaultdict
from typing import NamedTuple

from simulator.trace import Barrier, Collective, Gemm, MemoryPass, Messages

US = 1e-6


class Link(NamedTuple):
    bandwidth: float  # bytes/s in each direction, as NCCL achieves them
    latency: float  # of NCCL's handshake
    hop: float  # of each step around a ring
    copy_bandwidth: float = 0  # of the copy engines, on NVLink alone


PCIE = Link(22e9, 10 * US, 3 * US)
SLOW_PCIE = PCIE._replace(bandwidth=8e9)  # where many GPUs share the CPUs' lanes
NETWORK = Link(45e9, 20 * US, 2 * US)  # a 400 Gbit/s card for each GPU
ETHERNET = Link(11e9, 30 * US, 5 * US)  # a 100 Gbit/s card for each GPU


class Machine(NamedTuple):
    """A host of H100s."""

    # Fitted to the times in calibration.py, but for the link's latency and hop.
    link: Link
    flops: float  # with every SM on the largest tile
    triton_rate: float  # of a GEMM in Triton on that tile, over cuBLAS's
    interference: float  # a byte on a link costs other kernels this many of memory traffic
    copy_start: float  # of a copy engine, in place of the link's latency
    # From data sheets, or assumed.
    network: Link = NETWORK
    gpus_per_host: int = 8
    one_queue: bool = True  # CUDA_DEVICE_MAX_CONNECTIONS=1, which Megatron demands
    memory_bandwidth: float = 2.4e12
    sms: int = 132
    nccl_sms: int = 16  # taken from other kernels for as long as a transfer lasts
    kernel_start: float = 3 * US
    barrier: float = 4 * US
    # The host. All zero in a captured graph.
    python_call: float = 0.5 * US
    torch_call: float = 1.5 * US
    kernel_launch: float = 8 * US
    nccl_launch: float = 20 * US  # and `message` for each send and receive in a batch
    message: float = 5 * US

    def with_host_time(self, factor):
        names = "python_call", "torch_call", "kernel_launch", "nccl_launch", "message"
        return self._replace(**{name: factor * getattr(self, name) for name in names})

    def captured(self):
        return self.with_host_time(0)


AT_500_W = Machine(Link(273e9, 8 * US, 1 * US, 289e9), 633e12, 0.95, 2.2, 7.1 * US)
AT_650_W = Machine(Link(293e9, 8 * US, 1 * US, 358e9), 695e12, 0.98, 1.9, 10.4 * US)

# cuBLAS's tiles, each with its share of the largest one's rate.
_TILES = {(128, 256): 1.0, (256, 128): 1.0, (128, 128): 0.9, (64, 128): 0.72, (64, 64): 0.55}


def seconds(trace, machine, first=0):
    """Until the host and the device are done with the launches from `first` on."""
    launches = trace.launches[first:]
    issued, host = [], 0.0
    for launch in launches:
        issued.append(host := host + _host_seconds(launch, machine))
    device, starts, ends = Device(machine), {}, {}
    queues = defaultdict(list)
    for index in reversed(range(len(launches))):
        queues[None if machine.one_queue else launches[index].stream].append(index)

    def ready(index):
        waits = (ends.get(i - first, math.inf) for i in launches[index].after if i >= first)
        return max(issued[index], starts.get(index - 1, 0) if machine.one_queue else 0, *waits)

    while heads := [(ready(queue[-1]), queue[-1], queue) for queue in queues.values() if queue]:
        at, index, queue = min(heads)
        starts[index], ends[index] = device.run(launches[queue.pop()].work, at)
    return max([host + _python_seconds(trace, machine), *ends.values()])


def host_seconds(trace, machine):
    """How long the host takes to issue it all."""
    launching = sum(_host_seconds(launch, machine) for launch in trace.launches)
    return launching + _python_seconds(trace, machine)


def _python_seconds(counts, machine):
    return counts.python_calls * machine.python_call + counts.torch_calls * machine.torch_call


def _host_seconds(launch, machine):
    work, own = launch.work, machine.kernel_launch
    if isinstance(work, Collective):
        own = machine.nccl_launch
    elif isinstance(work, Messages) and not work.by_copy_engine:
        own = machine.nccl_launch + machine.message * len(work.sends + work.receives)
    elif hasattr(work, "host_seconds"):
        own = work.host_seconds(machine)
    return own + _python_seconds(launch, machine)


class Device:
    def __init__(self, machine):
        self.machine = machine
        self.sms = [0.0] * machine.sms  # a heap of the times when they come free
        self.links = defaultdict(float)  # likewise, by whether the link leaves the host
        self.owed = 0.0  # memory time that transfers have taken, which the next kernel pays
        self.owed_until = 0.0  # unless it starts after this

    def run(self, work, at):
        """When it starts, and when it ends."""
        machine = self.machine
        match work:
            case Gemm():
                return self._blocks(*_gemm_blocks(work, machine), at)
            case MemoryPass():
                return self._blocks(machine.sms, work.memory_bytes / machine.memory_bandwidth, at)
            case Barrier():
                start = max(at, self.sms[0])
                heapq.heapreplace(self.sms, start + machine.barrier)
                return start, start + machine.barrier
            case Collective():
                # NCCL's rings leave a host through all of its cards at once.
                link, crosses = machine.link, work.ranks > machine.gpus_per_host
                if crosses:
                    cards = machine.gpus_per_host * machine.network.bandwidth
                    link = machine.network._replace(bandwidth=min(link.bandwidth, cards))
                hops = work.laps * (work.ranks - 1)
                size = hops * work.whole_bytes / work.ranks
                latency = link.latency + hops * link.hop
                uses = dict.fromkeys({False, crosses}, (latency, size / link.bandwidth))
                return self._transfer(uses, size, True, at)
            case Messages():
                uses, total = {}, 0
                for crosses, link in ((False, machine.link), (True, machine.network)):
                    size = max(
                        sum(n for peer, n in way if (peer >= machine.gpus_per_host) == crosses)
                        for way in (work.sends, work.receives)
                    )
                    if size and work.by_copy_engine:
                        uses[crosses] = machine.copy_start, size / link.copy_bandwidth
                    elif size:
                        uses[crosses] = link.latency, size / link.bandwidth
                    total += size
                return self._transfer(uses, total, not work.by_copy_engine, at)
            case _:  # our own kernels, which triton_kernels.py models
                return work.run(self, at)

    def _blocks(self, count, each, at):
        start = max(at, self.sms[0])
        if start < self.owed_until:
            each += self.owed * self.machine.sms / max(count, self.machine.sms)
        self.owed = 0.0
        at += self.machine.kernel_start
        # Whole waves at once, then block by block: that is the same, and much quicker.
        until_all_are_free = math.ceil(max(0, max(self.sms) - start) / each)
        waves = max(0, count // len(self.sms) - 1 - until_all_are_free)
        self.sms = [max(free, at) + waves * each for free in self.sms] if waves else self.sms
        for _ in range(count - waves * len(self.sms)):
            heapq.heapreplace(self.sms, end := max(at, self.sms[0]) + each)
        return start, end

    def _transfer(self, uses, size, takes_sms, start):
        """`uses` has (latency, seconds on the wire) for each link. The latency blocks no other."""
        taken = [heapq.heappop(self.sms) for _ in range(self.machine.nccl_sms * takes_sms)]
        start = max([start, *taken])
        for crosses, (latency, wire) in uses.items():
            self.links[crosses] = max(start + latency, self.links[crosses]) + wire
        duration = max(self.links[crosses] for crosses in uses) - start
        for _ in taken:
            heapq.heappush(self.sms, start + duration)
        self.owed += size * self.machine.interference / self.machine.memory_bandwidth
        self.owed_until = start + duration
        return start, start + duration


@functools.cache
def _gemm_blocks(gemm, machine):
    """(blocks, seconds for each), by the tile and the split of k that suit an idle GPU best."""

    def plan(rows, columns, rate, split):
        count = gemm.batch * math.ceil(gemm.m / rows) * math.ceil(gemm.n / columns) * split
        each = 2 * rows * columns * gemm.k / split / (rate * machine.flops / machine.sms)
        partial_sums = 8 * gemm.batch * gemm.m * gemm.n * (split - 1)
        memory = (gemm.memory_bytes + partial_sums) / machine.memory_bandwidth
        waves = math.ceil(count / machine.sms)
        each = max(each * (1 + 0.05 * (split - 1)), memory / waves)
        return waves * each, count, each

    return min(plan(*tile, rate, s) for tile, rate in _TILES.items() for s in (1, 2, 4))[1:]
