"""Transfers that are started now, and compared with plain PyTorch when they are waited for."""

import torch

from tp_layers.kernels.backends.pieces import CopyInto, copying_from
from tp_layers.kernels.comm.call import Op

KINDS = ("gather", "pieces", "reduce_scatter", "all_reduce", "all_to_all")


class Transfer:
    """It goes by the name of a compressible op, so that the group's `compress` applies."""

    def __init__(self, group, kind, splits, width=64, seed=0, details=""):
        generator = torch.Generator().manual_seed(seed)
        terms = torch.randint(-9, 10, (group.size, sum(splits), width), generator=generator).float()
        own, shards = terms[group.rank], terms[0].split(splits)
        table = [[len(part) for part in shard.tensor_split(group.size)] for shard in shards]
        self.expected = {
            "reduce_scatter": terms.sum(0).split(splits)[group.rank],
            "all_reduce": terms.sum(0),
            "all_to_all": torch.cat([s.tensor_split(group.size)[group.rank] for s in shards]),
        }.get(kind, terms[0])
        self.out = out = torch.full_like(self.expected, torch.nan)
        self.is_rounded = group.compress is not None

        def work(transport, call):
            if kind == "gather":
                return transport.start_gather(call, shards[group.rank], on_whole=CopyInto(out))
            if kind == "pieces":
                return transport.start_gather(call, shards[group.rank], on_piece=CopyInto(out))
            if kind == "all_to_all":
                return transport.start_all_to_all(call, table, shards[group.rank], out)
            return getattr(transport, f"start_{kind}")(call, copying_from(own), out)

        op = Op.ALL_GATHER_WEIGHT_GRAD
        self.pending = group.start(op, own, splits, width, work, details=details or kind)

    def check(self):
        self.pending.wait()
        torch.testing.assert_close(self.out, self.expected, rtol=0, atol=self.is_rounded * 1.0)


def interleave(groups, count, shared, own, longest=300):
    """All ranks start the same transfers, and each waits when and in what order it likes."""
    started = []
    for seed in range(count):
        group = shared.choice(groups)
        most = shared.choice([3, 20, longest])
        splits = [shared.randint(0, most) for _ in range(group.size)]
        if shared.random() < 0.5:
            splits = splits[:1] * group.size
        started.append(Transfer(group, shared.choice(KINDS), splits, seed=seed))
        while started and (own.random() < 0.4 or len(started) > 12):
            started.pop(own.randrange(len(started))).check()
    for transfer in started:
        transfer.check()
