"""The host's side of protocol.py: the two halves, and the rounds that use them."""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from tp_layers.kernels.backends.triton.begin_round import begin_round
from tp_layers.kernels.backends.triton.peer_memory import PeerMemory
from tp_layers.kernels.backends.triton.protocol import ABANDONED, CHECKSUM_BITS, PAGE_BYTES, Word
from tp_layers.kernels.backends.triton.tiles import Machine
from tp_layers.kernels.comm.call import Call
from tp_layers.kernels.comm.rounds import Round, ceil_div
from tp_layers.kernels.comm.wire import Wire


class Half(NamedTuple):
    """A half of this rank's workspace, during one round."""

    number: int  # 0 or 1
    machine: Machine
    rank: int
    spans: Round
    rows: tuple[int, ...]  # each rank's, in this round
    page: Tensor
    data: Tensor  # flat, in the call's dtype
    stride: int
    gathered: Tensor  # `data` as [the round's rows, width], rank after rank

    @property
    def ranks(self) -> int:
        return len(self.spans)

    @property
    def own_rows(self) -> Tensor:
        return self.spans[self.rank].in_buffer(self.gathered)


def stride_of(call: Call) -> int:
    """Rows in the workspace are padded, so that they suit wide loads whatever their width."""
    return max(1, ceil_div(call.width, 16)) * 16


class Workspace:
    def __init__(self, wire: Wire, memory: PeerMemory, machine: Machine) -> None:
        self._wire, self._memory, self._machine = wire, memory, machine
        self._open: set[int] = set()
        self._last = 1
        with torch.inference_mode(False):  # the views are kept, and must stay writable
            # Everything below is indexed by half, and then by rank.
            halves = list(zip(*(whole.view(2, -1) for whole in memory.of_ranks), strict=True))
            self._pages = [[h[:PAGE_BYTES].view(torch.int64) for h in half] for half in halves]
            self._data = {
                dtype: [[h[PAGE_BYTES:].view(dtype) for h in half] for half in halves]
                for dtype in (torch.float16, torch.bfloat16)
            }
            self._stamps = [pages[wire.rank].narrow(0, Word.STAMP, 1) for pages in self._pages]
            self._arrived = [
                [page.narrow(0, Word.ARRIVED + wire.rank, 1) for page in pages]
                for pages in self._pages
            ]
        for pages in self._pages:
            words = [0] * (PAGE_BYTES // 8)
            words[Word.REPORT] = memory.report.data_ptr()
            words[Word.PAGES : Word.PAGES + wire.size] = (page.data_ptr() for page in pages)
            pages[wire.rank].copy_(torch.tensor(words, device="cpu"))  # blocks until it is done
        wire.exchange("setting up peer memory", None)  # no rank signals before all pages are clear

    def room(self, call: Call) -> int:
        """How many rows of each rank fit in a half."""
        return self._data[call.dtype][0][0].numel() // (self._wire.size * stride_of(call))

    def begin(self, call: Call, spans: Round) -> Half:
        """Begins a round in a half that no open round uses. At most two are open at once."""
        index = 1 - self._last if 1 - self._last not in self._open else self._last
        assert index not in self._open
        rank, stride, rows = self._wire.rank, stride_of(call), tuple(span.rows for span in spans)
        page, other_page = self._pages[index][rank], self._pages[1 - index][rank]
        checksum = zlib.crc32(str(call).encode()) % (1 << CHECKSUM_BITS)
        begin_round(page, other_page, not self._open, rank, spans, checksum, self._wire.timeout())
        self._open.add(index)
        self._last = index
        data = self._data[call.dtype][index][rank]
        gathered = data.as_strided((sum(rows), call.width), (stride, 1))
        return Half(index, self._machine, rank, spans, rows, page, data, stride, gathered)

    def send(self, half: Half) -> None:
        """Copy engines take `half.own_rows` to the same place on every peer, beside this stream.

        The flag is a copy too, of the stamp in this rank's page: that needs no multiprocessor,
        and a captured graph sends the stamp of its replay.
        """
        own, data = half.spans[half.rank], self._data[half.data.dtype][half.number]
        rows = slice(own.offset * half.stride, (own.offset + own.rows) * half.stride)
        flags, stamp = self._arrived[half.number], self._stamps[half.number]
        source, batches = half.data[rows], []
        # Every rank then receives from the next rank first, as its kernels expect.
        for peer in reversed(self._wire.peers):
            payload = [(data[peer][rows], source)] if own.rows else []
            batches.append([*payload, (flags[peer], stamp)])
        self._memory.copy_beside(batches)

    def end(self, half: Half) -> None:
        """Says that every kernel that reads this round has been launched."""
        self._memory.join()
        self._open.remove(half.number)

    def abandon(self) -> None:
        """Ends the peers' waits for what this rank will never send. What it has sent stays good."""
        self._memory.join()
        for pages in self._pages:
            for peer in self._wire.peers:
                for flags in (Word.ARRIVED, Word.RELEASED):
                    pages[peer].narrow(0, flags + self._wire.rank, 1).bitwise_or_(ABANDONED)
