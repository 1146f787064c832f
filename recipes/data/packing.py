"""Which examples share a row."""

import bisect
from collections import defaultdict
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Rows:
    bounds: np.ndarray  # [examples, 2], row by row
    firsts: np.ndarray  # [rows + 1]: where each row's examples start among them

    @classmethod
    def each(cls, bounds: np.ndarray) -> "Rows":
        return cls(bounds, np.arange(len(bounds) + 1))

    @classmethod
    def packed(cls, bounds: np.ndarray, context: int) -> "Rows":
        """Best fit, longest first: each example goes whole into the fullest row that has room."""
        lengths = bounds[:, 1] - bounds[:, 0] - 1  # its last token is only a label
        row_of = np.empty(len(bounds), np.int64)
        with_room: dict[int, list[int]] = defaultdict(list)  # rows, by the room that they have
        rooms: list[int] = []  # its keys, sorted
        rows = 0
        for example in np.argsort(-lengths, kind="stable"):
            length = int(lengths[example])
            at = bisect.bisect_left(rooms, length)
            if at == len(rooms):
                room = context
                row = rows
                rows += 1
            else:
                room = rooms[at]
                row = with_room[room].pop()
                if not with_room[room]:
                    del rooms[at]
            row_of[example] = row
            if left := room - length:
                if not with_room[left]:
                    bisect.insort(rooms, left)
                with_room[left].append(row)
        order = np.argsort(row_of, kind="stable")
        return cls(bounds[order], row_of[order].searchsorted(np.arange(rows + 1)))

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.bounds[self.firsts[row] : self.firsts[row + 1]]
