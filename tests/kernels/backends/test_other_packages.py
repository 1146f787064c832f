"""Backends written against the public names alone."""

from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tp_layers import stats
from tp_layers.kernels import BackendUnavailableError, FallbackWarning
from tp_layers.kernels.backends import Backend, Transport, registry
from tp_layers.recipes.verify.layer_cases import check_lstm, check_mlp
from tp_layers.recipes.verify.op_cases import OPS, check_op
from tp_layers.recipes.verify.setting import Setting

from ranks import on_ranks

SINGLE_OPS = {
    *OPS,
    *("matmul_all_reduce_w8a16", "all_gather_weight_grad", "all_gather", "reduce_scatter"),
    *("all_reduce", "all_to_all", "lstm_all_gather_matmul", "lstm_matmul_reduce_scatter"),
}


class Summing(Transport):
    """Every move is an all-reduce. `faulty` names the one that adds 1."""

    name, faulty = "mine", None

    def why_declined(self, call):
        assert call.op in SINGLE_OPS

    def total(self, move, call, fill):
        whole = torch.zeros(sum(call.splits), call.width, dtype=call.dtype)
        pieces = whole.split(list(call.splits))
        starts = [sum(call.splits[:rank]) for rank in range(self.wire.size)]
        for piece, start in list(zip(pieces, starts, strict=True))[fill[0]]:
            fill[1](piece, start)
        dist.all_reduce(whole, group=self.wire.group)
        whole += move == self.faulty
        return whole, pieces, starts

    def gather(self, call, shard, consume):
        own = slice(self.wire.rank, self.wire.rank + 1)
        _, pieces, starts = self.total("gather", call, (own, lambda piece, _: piece.copy_(shard)))
        for piece, start in zip(pieces, starts, strict=True):
            consume(piece, start)

    def reduce_scatter(self, call, produce, out, bias):
        own = self.total("reduce_scatter", call, (slice(None), produce))[1][self.wire.rank]
        out.copy_(own if bias is None else own + bias)

    def all_reduce(self, call, produce, out, bias):
        whole = self.total("all_reduce", call, (slice(None), produce))[0]
        out.copy_(whole if bias is None else whole + bias)


class OnlyMatmuls(Backend):
    name, faulty = "mine", None
    why_declined, total, gather = Summing.why_declined, Summing.total, Summing.gather
    reduce_scatter, all_reduce = Summing.reduce_scatter, Summing.all_reduce
    start_gather, start_all_reduce = Transport.start_gather, Transport.start_all_reduce
    start_reduce_scatter = Transport.start_reduce_scatter
    all_gather_matmul = Transport.all_gather_matmul
    matmul_reduce_scatter = Transport.matmul_reduce_scatter
    matmul_all_reduce = Transport.matmul_all_reduce


def installed(kind):
    return mock.patch.dict(registry.backends(), {"mine": kind, **registry.backends()}, clear=True)


def backends_used(before):
    return {backend for _, backend in Counter(stats()) - before}


@on_ranks(2)
def test_both_kinds_serve_the_layers():
    for kind, wanted in ((Summing, {"mine"}), (OnlyMatmuls, {"mine", "shm"})):
        at, before = Setting(group=dist.new_group()), Counter(stats())
        with installed(kind):
            for options in ({}, {"sequence_parallel": False}, {"keep_gathered": True}):
                check_mlp(at, (7, 2, 4), 5, **options)
            check_lstm(at, 3, 2, 4, 5)
        assert backends_used(before) == wanted


@on_ranks(2)
def test_a_transport_with_wrong_sums_is_caught_at_first_use():
    for faulty in ("gather", "reduce_scatter", "all_reduce"):
        for declines_matmuls in (False, True):
            members = {"faulty": faulty}
            if declines_matmuls:
                members["why_declined"] = lambda self, call: (
                    "no" if call.op in (*OPS, "matmul_all_reduce_w8a16") else None
                )
            at, before = Setting(group=dist.new_group()), Counter(stats())
            with installed(type("Faulty", (Summing,), members)):
                with pytest.warns(FallbackWarning, match="instead of mine: .* differs"):
                    check_op(at, OPS[0], [2, 2], 3, [4, 4])
                with pytest.raises(BackendUnavailableError, match="differs from the reference"):
                    check_lstm(at._replace(backend="mine"), 3, 2, 4, 5)
            assert backends_used(before) == {"shm"}
