"""What is particular to the routes: the choice, the messages, the memory and the local kernels."""

import os
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tp_layers import SequenceParallelLSTM
from tp_layers.kernels import CommunicationError, RankMismatchError
from tp_layers.kernels.backends.pipeline.backend import PipelineBackend
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.compute import native
from tp_layers.kernels.lstm import transfers, vendor
from tp_layers.kernels.lstm.backward import Gradients
from tp_layers.kernels.runtime.group import Group
from tp_layers.lstm import routes
from tp_layers.recipes.verify.layer_cases import check_lstm
from tp_layers.recipes.verify.setting import Setting

from ranks import on_ranks

EXACT = Setting(dtype=torch.float64)
GATHERED = ("batch", "sequence")


def on_torch_lstm():
    return mock.patch.object(vendor, "is_fastest", lambda *layer: True)


def test_the_choice():
    def route(ranks, steps, batch, width, device="cpu"):
        lstm = SequenceParallelLSTM(width, width, device="meta")
        lstm.group = Group("any", 0, ranks)
        like = mock.Mock(device=torch.device(device), dtype=torch.float32)
        return lstm.route_for(steps, batch, like)

    assert route(2, 256, 64, 256) == route(8, 35, 8, 1024, "cuda") == route(1, 1, 1, 8) == "batch"
    assert route(2, 1024, 1, 64) == route(8, 256, 4, 1024, "cuda") == "sequence"
    assert route(2, 1, 8, 1024) == "units"  # decoding sends far less than the weights
    assert route(8, 4096, 64, 8192, "cuda") == "units"  # too large to gather
    with mock.patch.dict(os.environ, TP_LAYERS_LSTM_ROUTE="sequence"):
        assert route(2, 1, 8, 1024) == "sequence"
        assert SequenceParallelLSTM(2, 2, route="units").route_for(9, 9) == "units"
    with pytest.raises(ValueError, match="route must be one of units, batch, sequence"):
        SequenceParallelLSTM(2, 2, route="fast")


@on_ranks(2)
def test_ranks_that_share_memory_exchange_every_step_sooner():
    chosen = {}
    for backend in ("shm", "pipeline"):
        lstm = SequenceParallelLSTM(256, 256, backend=backend)
        with mock.patch.object(routes, "is_native_faster", lambda *_: True):
            train(lstm, 2, 2)
        chosen[backend] = lstm.route_for(256, 16)
    assert chosen == {"shm": "units", "pipeline": "batch"}


@pytest.mark.parametrize("schedule, deferred", [("wgrad", True), ("off", False)])
@on_ranks(2)
def test_the_recurrent_weights_gradient_waits_until_dx_has_left(schedule, deferred):
    os.environ["TP_LAYERS_SCHEDULE"] = schedule
    events = []
    of_weight = Gradients.of_weight
    start = PipelineBackend.start_reduce_scatter

    def weight_grad(*arguments):
        events.append("weight")
        return of_weight(*arguments)

    def reduce_scatter(self, call, *arguments, **options):
        events.extend([] if call.op.startswith("lstm") else ["dx"])
        return start(self, call, *arguments, **options)

    with (
        mock.patch.object(Gradients, "of_weight", weight_grad),
        mock.patch.object(PipelineBackend, "start_reduce_scatter", reduce_scatter),
    ):
        check_lstm(EXACT._replace(backend="pipeline"), 8, 40, 3, 4, route="units")
    assert events == (["dx", "weight"] if deferred else ["weight", "dx"])


@on_ranks(2)
def test_a_selective_checkpoint_may_keep_the_inputs_projection():
    def call(lstm, *inputs):
        saved = [torch.ops.tp_layers.column_forward.default]
        contexts = lambda: create_selective_checkpoint_contexts(saved)  # noqa: E731
        return checkpoint(lstm, *inputs, use_reentrant=False, context_fn=contexts)

    check_lstm(Setting(dtype=torch.float32), 6, 3, 3, 4, route="units", call=call)


def train(lstm, steps, batch):
    x = torch.randn(lstm.group.shares(steps)[lstm.group.rank], batch, lstm.input_size)
    lstm((x + lstm.group.rank).requires_grad_(), seq_len=steps)[0].sum().backward()


@on_ranks(2)
def test_messages_do_not_grow_with_the_length():
    def messages(route, steps):
        lstm = SequenceParallelLSTM(3, 4, 2, proj_size=3, route=route)  # so the loop is Python's
        with mock.patch.object(native.lib, "publish", wraps=native.lib.publish) as rounds:
            train(lstm, steps, 2)
        return rounds.call_count

    for route in routes.ROUTES:
        assert (messages(route, 4) == messages(route, 40)) == (route in GATHERED)


@on_ranks(2)
def test_each_half_of_a_batch_computes_while_the_others_state_travels():
    events, start = [], PipelineBackend.start_gather

    def gather(self, call, shard, *arguments, **options):
        pending = start(self, call, shard, *arguments, **options)
        if call.op != "lstm_all_gather_matmul":
            return pending
        events.append(f"start {len(shard)}")
        return Pending(lambda: (events.append(f"wait {len(shard)}"), pending.wait()))

    with mock.patch.object(PipelineBackend, "start_gather", gather):
        check_lstm(EXACT._replace(backend="pipeline", chunks=2), 2, 3, 3, 4, route="units")
    turns = ["wait 1", "start 1", "wait 2", "start 2"]
    assert events == ["start 1", "start 2", *turns, *turns, "wait 1", "wait 2"]


@on_ranks(4)
def test_a_rank_saves_its_share_of_the_activations():
    def saved_bytes(lstm):
        sizes = {}

        def pack(tensor):
            sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
            return tensor

        our_kernel = mock.patch.object(vendor, "is_fastest", return_value=False)
        with our_kernel, saved_tensors_hooks(pack, lambda tensor: tensor):
            lstm(torch.randn(256 // lstm.group.size, 8, 8))
        return sum(sizes.values())

    alone = [dist.new_group([rank]) for rank in range(4)][dist.get_rank()]
    whole = saved_bytes(SequenceParallelLSTM(8, 8, 2, group=alone))
    assert whole < 2 * 8.2 * (256 * 8 * 8 * 4)  # x, h, c, tanh c and four gates, for two layers
    for route in routes.ROUTES:
        assert saved_bytes(SequenceParallelLSTM(8, 8, 2, route=route)) < 1.05 * whole / 4


@on_ranks(2)
def test_one_layers_weights_are_held_at_a_time_even_across_modules():
    gathered, held, gather = [], [], transfers.gather_middle

    def now():
        return sum(storage.nbytes() for ref in gathered if (storage := ref()) is not None)

    def recording(transport, shards, wholes):
        if wholes[0].shape[:2] == (4, 6):  # weights, and not states
            gathered.extend(weakref.ref(whole.untyped_storage()) for whole in wholes)
            held.append(now())
        return gather(transport, shards, wholes)

    layer = 4 * 24 * (6 + 6 + 2)
    for route, fused in (("batch", False), ("sequence", False), ("batch", True)):
        first, second = (SequenceParallelLSTM(6, 6, 3, route=route) for _ in range(2))
        with (
            mock.patch.object(transfers, "gather_middle", recording),
            mock.patch.object(vendor, "is_fastest", lambda *_: fused),  # noqa: B023
        ):
            y = second(first(torch.randn(2, 2, 6))[0])[0]
            assert now() == layer
            y.sum().backward()
        # torch.lstm needs all of a layer at once, so the next one's first half comes on top.
        assert now() == 0 and layer <= max(held) <= layer * (1.6 if fused else 1)


@on_ranks(1, 3)
def test_on_the_kernel_that_nn_lstm_calls():
    def twice_and_checkpointed(model, *arguments):
        y, state = checkpoint(model, *arguments, use_reentrant=False)
        torch.autograd.grad(y.sum(), arguments[0], retain_graph=True)
        return y, state

    both = {"num_layers": 2, "bidirectional": True}
    with on_torch_lstm(), mock.patch.object(torch, "lstm", wraps=torch.lstm) as fused:
        check_lstm(Setting(), 6, 3, 4, 7, route="batch", **both)
        assert fused.call_count == 2  # one for each layer, and none in backward
        for route in GATHERED:
            check_lstm(EXACT, 7, 4, 5, 6, [3, 7, 1, 2], route=route, proj_size=3, **both)
            check_lstm(EXACT, 2, 2, 3, 4, route=route, bias=False, frozen=["weight_hh_l0"])
            check_lstm(Setting(), 5, 3, 4, 7, route=route, call=twice_and_checkpointed, **both)


@on_ranks(2)
def test_saved_tensors_may_come_back_with_gaps():
    def hooked(model, *arguments):
        with saved_tensors_hooks(torch.Tensor.detach, lambda t: torch.stack([t, t], -1)[..., 1]):
            return model(*arguments)

    for route in routes.ROUTES:
        check_lstm(Setting(), 4, 2, 3, 6, [4, 2], call=hooked, route=route, proj_size=4)
    with on_torch_lstm():
        check_lstm(Setting(), 4, 2, 3, 6, call=hooked, route="batch")


def test_which_kernel_is_taken():
    cudnn = {"is_available": lambda: True, "version": lambda: 91200}
    with mock.patch.multiple(torch.backends.cudnn.m, **cudnn):
        assert vendor.is_fastest("cuda", torch.float16, False, True, True)
        assert not vendor.is_fastest("cuda", torch.bfloat16, True, False, False)
    assert vendor.is_fastest("npu", torch.float16, True, False, False)
    assert not vendor.is_fastest("npu", torch.float16, True, False, True)
    onednn = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2")
    for intel in (False, True):
        with mock.patch.object(native.lib, "INTEL", intel):
            assert vendor.is_fastest("cpu", torch.float32, True, False, False) == bool(
                intel and onednn
            )
            assert not vendor.is_fastest("cpu", torch.float32, True, True, False)


@on_ranks(2)
def test_ranks_that_disagree_are_told_and_can_go_on():
    rank = dist.get_rank()
    for backend, check in (("shm", "0"), ("pipeline", "1")):
        os.environ["TP_LAYERS_CHECK"] = check
        for route, steps, batch in ((GATHERED[rank], 4, 2), ("batch", 4 - 2 * rank, 2 + 2 * rank)):
            with pytest.raises(RankMismatchError):
                train(SequenceParallelLSTM(3, 4, route=route, backend=backend), steps, batch)
        check_lstm(EXACT._replace(backend=backend), 4, 2, 3, 4, route="batch")


@on_ranks(2, fresh=True)
def test_a_peer_that_never_comes_is_an_error_and_no_hang():
    cases = [(b, r) for b in ("shm", "pipeline", "plain") for r in ("batch", "units")]
    options = [{"backend": b, "route": r, "group": dist.new_group()} for b, r in cases]
    lstms = [SequenceParallelLSTM(3, 4, sequence_parallel=False, **each) for each in options]
    for lstm in lstms:
        lstm(torch.ones(2, 2, 3))
    if dist.get_rank() == 0:
        os.environ["TP_LAYERS_TIMEOUT"] = "0.1"
        for lstm in lstms:
            with pytest.raises(CommunicationError, match="rank 1"):
                lstm(torch.ones(2, 2, 3))
            with pytest.raises(CommunicationError, match="failed earlier"):
                lstm(torch.ones(2, 2, 3))
        del os.environ["TP_LAYERS_TIMEOUT"]
    dist.barrier()
