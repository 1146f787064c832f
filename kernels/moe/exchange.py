"""The all-to-all of a dispatch or a combine.

A row on the wire is a token, in 8 bits if that is asked for, and then its router weights, which
stay exact. The counts are no part of the call, so that they can change without a new choice.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_layers.kernels import open_ops
from tp_layers.kernels.backends.transport import Table, Transport
from tp_layers.kernels.comm import codec
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.runtime.group import Group


def start_exchange(
    group: Group, op: Op, parts: Sequence[Tensor], rows: Table
) -> Pending[list[Tensor]]:
    """`parts` are the tokens and perhaps their weights, with the receivers' rows in turn.

    The result has the same parts, with the senders' rows in turn.
    """
    tokens, *others = parts
    arriving = sum(row[group.rank] for row in rows)
    like = tokens.new_empty(0, tokens.shape[1])

    def work(transport: Transport, call: Call) -> Pending[list[Tensor]]:
        is_packed = call.compress is not None and not transport.stays_exact
        fields = [codec.pack(tokens) if is_packed else tokens, *others]
        layout = [(field.dtype, field.shape[1] * field.itemsize) for field in fields]
        sent = _joined([_viewed(field, torch.int8) for field in fields])
        out = sent.new_empty(arriving, sent.shape[1])

        def unpack(_: object) -> list[Tensor]:
            found = _fields(out, layout)
            if is_packed:
                found[0] = codec.unpack(found[0], like.new_empty(arriving, like.shape[1]))
            return found

        as_bytes = Call(call.op, torch.int8, call.splits, sent.shape[1])
        return transport.start_all_to_all(as_bytes, rows, sent, out).then(unpack)

    details = "".join(f"{other.shape[1]} weights in {other.dtype}" for other in others)
    return open_ops.start(group, op, tokens, [0] * group.size, tokens.shape[1], work, details)


def transposed(rows: Table) -> list[list[int]]:
    """The way back."""
    return [list(column) for column in zip(*rows, strict=True)]


def _viewed(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """With one row or none, even a contiguous matrix may have strides that `view` refuses."""
    return matrix.contiguous().as_strided(matrix.shape, (matrix.shape[1], 1)).view(dtype)


def _joined(fields: list[Tensor]) -> Tensor:
    return torch.cat(fields, 1) if len(fields) > 1 else fields[0]


def _fields(rows: Tensor, layout: list[tuple[torch.dtype, int]]) -> list[Tensor]:
    fields = rows.split([nbytes for _, nbytes in layout], 1)
    if len(fields) > 1:
        fields = tuple(field.clone(memory_format=torch.contiguous_format) for field in fields)
    return [_viewed(field, dtype) for field, (dtype, _) in zip(fields, layout, strict=True)]
