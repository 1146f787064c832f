"""Checks of the instrument, and of what the layers launch. tests/test_simulator.py runs them."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tp_layers import stats
from tp_layers.kernels import coc_ops
from tp_layers.kernels.backends.peer import PeerBackend
from tp_layers.kernels.comm import p2p
from tp_layers.kernels.comm.symmetric_memory import SymmetricMemory

from simulator import blocks, calibration, experts, fake_gpu, lstm, timeline
from simulator.cases import (
    BF16,
    LLAMA_8B,
    Linear,
    async_tp_gain,
    decode,
    decoding,
    four_linears,
    megatron_on,
    settled,
    train,
)
from simulator.fake_gpu import RaceError
from simulator.trace import Barrier, Gemm, MemoryPass, Messages

H100 = timeline.AT_650_W
FC1, FC2 = (True, (4096, 28672)), (False, (14336, 4096))


def passes(gpu, layer, sequence_parallel=True, **options):
    """The traces of the forward and the backward pass."""
    linear = Linear(*layer, 8192, sequence_parallel, options or None)
    linear.forward(), linear.backward()
    return gpu.record(linear.forward), gpu.record(linear.backward)


def seconds(trace, machine=H100):
    return timeline.seconds(trace, machine)


# The instrument.


def check_planted_races_are_found():
    with megatron_on(H100, 4) as gpu:
        for backend, planted in [
            ("plain", mock.patch.object(p2p._Transfer, "order_stream", lambda self: None)),
            ("pipeline", mock.patch.object(p2p._Transfer, "order_stream", lambda self: None)),
            ("peer", mock.patch.object(fake_gpu._CudaStream, "wait_stream", lambda *_: None)),
            ("peer", mock.patch.object(PeerBackend, "_publish", _publish_with_an_early_event)),
        ]:
            passes(gpu, FC1, backend=backend)
            with planted, pytest.raises(RaceError, match="races with"):
                passes(gpu, FC1, backend=backend)
        x = torch.empty(8, 8, **BF16)
        with pytest.raises(RaceError, match="nothing waits for all_reduce"):
            gpu.record(lambda: dist.all_reduce(x, async_op=True))
        gpu.record(lambda: [w := dist.all_reduce(x[:4], async_op=True), x[4:].zero_(), w.wait()])
        with pytest.raises(RaceError, match=r"zero_ .* races with all_reduce"):
            gpu.record(
                lambda: [w := dist.all_reduce(x[:4], async_op=True), x[3:].zero_(), w.wait()]
            )


def _publish_with_an_early_event(backend, boxes, shard):
    event = torch.cuda.current_stream().record_event()
    boxes.outboxes[0].copy_(shard)
    return event


def check_the_rates_are_the_stated_ones():
    with megatron_on(H100, 8) as gpu:
        machine, x = H100.captured(), torch.empty(16384, 16384, **BF16)
        assert 0.95 < 2 * 16384**3 / seconds(gpu.record(lambda: x @ x), machine) / H100.flops < 1
        copying = 2 * x.nbytes / seconds(gpu.record(x.clone), machine)
        assert copying == pytest.approx(H100.memory_bandwidth, rel=0.02)
        gathering = gpu.record(lambda: dist.all_gather_into_tensor(x, x[:2048]))
        arriving = x.nbytes * 7 / 8 / seconds(gathering, machine)
        assert arriving == pytest.approx(H100.link.bandwidth, rel=0.02)
        whole, thin = (
            seconds(gpu.record(lambda n=n: x[:n] @ x[:768].T), machine) for n in (8192, 256)
        )
        assert thin > 1.3 * whole / 32  # its wave is part empty


def check_the_rates_are_the_best_fit_to_the_published_times():
    for machine, table in calibration.PUBLISHED.items():
        best = calibration.misfit(machine, table)
        for factor in (0.85, 1.15):
            moved = [
                machine._replace(**{name: factor * getattr(machine, name)})
                for name in ("flops", "triton_rate", "interference", "copy_start")
            ]
            for name in ("bandwidth", "copy_bandwidth"):
                link = machine.link._replace(**{name: factor * getattr(machine.link, name)})
                moved.append(machine._replace(link=link))
            assert all(calibration.misfit(other, table) > best for other in moved)
    assert all(mean < 0.05 for mean, _ in calibration.errors().values())


def check_a_barrier_waits_for_a_free_sm():
    device = timeline.Device(H100)
    _, multiplied = device.run(Gemm(12 * 128, 11 * 256, 4096, 1, 0), 0)  # one tile on every SM
    assert device.run(Barrier(), 0)[0] == multiplied


def check_one_queue_holds_kernels_back():
    with megatron_on(H100, 8) as gpu:
        x, y = torch.empty(2, 8192, 8192, **BF16)

        def two_transfers_then_a_gemm():
            works = [dist.all_reduce(half, async_op=True) for half in x.chunk(2)]
            y @ y
            works[-1].wait()

        trace = gpu.record(two_transfers_then_a_gemm)
        machine = H100._replace(nccl_sms=0)  # so that only the queue can hold anything back
        assert seconds(trace, machine) > 1.1 * seconds(trace, machine._replace(one_queue=False))


def check_both_sides_are_treated_alike():
    with megatron_on(H100, 8) as gpu:
        for layer in (FC1, FC2):
            for stock, ours in zip(
                passes(gpu, layer), passes(gpu, layer, backend="plain"), strict=True
            ):
                assert ours.names() == stock.names()
                assert seconds(ours, H100.captured()) == seconds(stock, H100.captured())


def check_one_gradient_after_the_other_loses_to_stock():
    with megatron_on(H100, 8) as gpu:
        ours = passes(gpu, FC1, backend="reference")[1]
        assert seconds(ours) > 1.2 * seconds(passes(gpu, FC1)[1])


def check_async_tp_is_near_its_published_gain():
    assert async_tp_gain() == pytest.approx(1.09, abs=0.04)


# Our layers. `gpu.record` checks every trace for races.


def check_no_backend_races():
    for ranks, backends in ((4, ("cuda", "peer", "pipeline", "plain")), (16, ("pipeline",))):
        with megatron_on(H100, ranks) as gpu:
            for backend, layer in itertools.product(backends, (FC1, FC2)):
                chunks = None if backend == "cuda" else 2
                passes(gpu, layer, backend=backend, chunks=chunks)
                passes(gpu, layer, backend=backend, keep_gathered=True)
                passes(gpu, layer, False, backend=backend, chunks=chunks)


def check_calls_on_two_streams_do_not_race_for_the_workspace():
    def on_two_streams(first, second):
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        first.forward()
        with side:
            second.forward()
        main.wait_stream(side)

    with megatron_on(H100, 4) as gpu:
        for backend, layer in itertools.product(("cuda", "peer"), (FC1, FC2)):
            linears = [Linear(*layer, 8192, options={"backend": backend}) for _ in range(2)]
            run = functools.partial(on_two_streams, *linears)
            gpu.record(run)
            with mock.patch.object(SymmetricMemory, "follow"), pytest.raises(RaceError):
                gpu.record(run)


def check_control_messages_and_timings_open_no_nccl_channel():
    with megatron_on(H100, 8, TP_LAYERS_CHECK="1") as gpu:
        for backend in (None, "plain", "peer"):
            passes(gpu, FC1, backend=backend)
        assert gpu.store.messages and not gpu.connected
        passes(gpu, FC1, backend="pipeline")  # its data does travel point to point
        assert gpu.connected == set(range(1, 8))


def check_few_rows_do_not_take_torchs_multicast_kernel():
    with megatron_on(H100, 8) as gpu:
        linear = Linear(*FC1, 2048, options={"backend": "cuda"})
        assert gpu.record(linear.forward).names().count("mm") == 8


def check_pcie_meets_no_barrier_by_default():
    with megatron_on(H100._replace(link=timeline.PCIE), 2) as gpu:
        Linear(*FC1, 8192, options={}).forward()
        assert "all_gather" in gpu.trace.names() and not gpu.symmetric_memories


def check_peers_push_hides_behind_the_weight_gradient():
    with megatron_on(H100, 8) as gpu:
        names = passes(gpu, FC1, backend="peer")[1].names()
    at = names.index("addmm")
    assert names[at - 1 :] == ["barrier", "addmm", *["copy_"] * 8, "barrier", "sum"]


def check_streaming_and_uneven_shards_do_not_race():
    with megatron_on(H100._replace(gpus_per_host=2), 4, TP_LAYERS_WORKSPACE_MB="16") as gpu:
        for layer in (FC1, FC2):
            passes(gpu, layer, backend="pipeline")
        splits, square = [900, 0, 2000, 1196], torch.empty(4096, 4096, **BF16)
        for backend in ("pipeline", "plain"):
            options = {"splits": splits, "backend": backend}
            shard, whole = torch.empty(900, 4096, **BF16), torch.empty_like(square)
            gpu.record(lambda: coc_ops.all_gather_matmul(shard, square, whole, **options))  # noqa: B023
            gpu.record(lambda: coc_ops.matmul_reduce_scatter(whole, square, shard, **options))  # noqa: B023


def check_the_lstm_does_not_race_and_launches_more_for_more_steps_only_by_unit():
    with lstm.cudnn_on(H100, 8) as gpu:
        for batch, route in zip(lstm.BATCHES, ("batch", "sequence"), strict=True):
            short, long = (lstm.counts(gpu, steps, batch) for steps in (64, 4096))
            assert short == long and long.route == route
        options = {"bidirectional": True, "num_layers": 2, "backend": "pipeline"}
        names = lstm.passes(gpu, 9, 9, 20, **options)[1].names()
        assert names.count("cudnn_rnn") == names.count("cudnn_rnn_backward") == 2
    with lstm.cudnn_on(H100, 2) as gpu:
        short, long = (lstm.counts(gpu, n, 4, width=8, route="units", chunks=2) for n in (2, 4))
        assert long.messages - short.messages >= 2 * 2 * 2  # steps, halves and passes
        names = lstm.passes(gpu, 2, 4, 8, route="units")[1].names()
        assert "send_recv" not in names and names.count("reduce_scatter") == 2


def check_a_backward_pass_is_one_gemm_into_main_grad_behind_which_the_tail_hides():
    with megatron_on(H100, 8) as gpu:
        for backend in ("cuda", "peer", "pipeline", "plain"):
            for layer, sharded in ((FC1, True), (FC1, False), (FC2, True)):
                assert passes(gpu, layer, sharded, backend=backend)[1].names().count("addmm") == 1
        column = passes(gpu, FC1, backend="plain")[1]
        assert column.names() == ["all_gather", "mm", "reduce_scatter", "addmm"]
        assert passes(gpu, FC1, False, backend="plain")[1].names() == ["mm", "all_reduce", "addmm"]


def check_no_vendors_output_is_copied():
    with megatron_on(H100, 8) as gpu:
        shard_bytes, real = 1024 * 4096 * 2, fake_gpu._async_tp
        with mock.patch.object(fake_gpu, "_async_tp", wraps=real) as ops:
            traces = [*passes(gpu, FC1, backend="cuda")[:1], *passes(gpu, FC2, backend="cuda")]
        copies = [x.work for t in traces for x in t.launches if x.name in ("copy_", "clone")]
        local = [work.memory_bytes for work in copies if isinstance(work, MemoryPass)]
        assert local == [2 * shard_bytes] * 3  # torch's own: to its workspace, and into gathered δY
        assert traces[1].names()[-1] == "sum"
        asked = [
            c.kwargs.get("return_A", True) for c in ops.call_args_list if "gather" in str(c.args[0])
        ]
        assert asked == [False, False, True, True]


def check_pipeline_crosses_the_network_once_and_sums_in_one_kernel():
    with megatron_on(H100, 16) as gpu:
        for layer in (FC1, FC2):
            trace = passes(gpu, layer, backend="pipeline")[0]
            sends = [
                s for x in trace.launches if isinstance(x.work, Messages) for s in x.work.sends
            ]
            assert [size for peer, size in sends if peer >= 8] == [512 * 4096 * 2]
        others = [x.name for x in trace.launches if not isinstance(x.work, Gemm | Messages)]
        assert others == ["sum", "sum"]  # the other host's term, and this rank's rows


def check_transfers_overlap_with_one_queue():
    slow = H100.link._replace(bandwidth=100e9, copy_bandwidth=100e9)
    balanced = H100._replace(link=slow).captured()
    with megatron_on(balanced, 4) as gpu:
        for layer, backend in itertools.product((FC1, FC2), ("peer", "pipeline", "plain")):
            stock = passes(gpu, layer)[0]
            ours = passes(gpu, layer, backend=backend, chunks=4 if backend == "plain" else None)[0]
            assert seconds(ours, balanced) < 0.9 * seconds(stock, balanced), (layer, backend)


def check_decoding_launches_what_stock_does():
    with megatron_on(H100, 8) as gpu:
        stock, ours = (
            settled(gpu, functools.partial(decode, four_linears(LLAMA_8B, 8, False, patch)))
            for patch in (None, {"backend": "plain"})  # which keeps it in our own layers
        )
    assert ours.names() == stock.names()
    assert timeline.host_seconds(ours, H100) < 2 * timeline.host_seconds(stock, H100)
    assert decoding([H100], LLAMA_8B)[0] > 0.98
    with megatron_on(H100, 8) as gpu:  # a prompt is long enough to gain
        for tokens, ours in ((127 * 8, 0), (128 * 8, 4)):
            linears = four_linears(LLAMA_8B, tokens, options={})
            decode(linears)
            before = sum(stats().values())
            gpu.record(lambda: decode(linears))  # noqa: B023
            assert sum(stats().values()) - before == ours


def check_a_graph_can_be_captured():
    """The fake GPU raises if the host waits meanwhile, and `record` if a stream is not joined."""
    with megatron_on(H100, 4) as gpu:
        linears = four_linears(LLAMA_8B, 8192, options={})[2:]
        gpu.capturing = True
        before_any_call = gpu.record(lambda: train(linears))
        assert "barrier" not in before_any_call.names()  # nothing could be set up, or timed
        gpu.capturing = False
        eager = settled(gpu, lambda: train(linears), repeats=1)
        gpu.capturing = True
        assert (
            gpu.record(lambda: train(linears)).names() == eager.names() != before_any_call.names()
        )
        for tokens in (8000, 16384):  # a size in the timed class, and one beyond it
            others = four_linears(LLAMA_8B, tokens, options={})[2:]
            gpu.record(lambda: train(others))  # noqa: B023


def check_triton_launches_one_kernel_for_each_gemm_and_can_be_captured():
    gather = ["begin_round", "copy_", "pushes"]
    with megatron_on(H100, 8) as gpu:
        forward, backward = passes(gpu, FC1, backend="triton")
        assert forward.names() == [*gather, "gather_matmul"]
        after_gather = ["begin_round", "matmul_scatter", "wait_for_rows", "addmm", "sum_terms"]
        assert backward.names() == gather + after_gather
        forward, backward = passes(gpu, FC2, backend="triton")
        assert forward.names() == ["begin_round", "matmul_scatter", "sum_terms"]
        assert backward.names() == [*gather, "gather_matmul", "addmm"]
        gpu.capturing = True  # any wait of the host now raises
        for layer, sequence_parallel in itertools.product((FC1, FC2), (True, False)):
            traces = passes(gpu, layer, sequence_parallel, backend="triton")
            assert {launch.stream for trace in traces for launch in trace.launches} == {gpu.main}


def check_int8_is_one_pass_each_way_and_does_not_race():
    with megatron_on(H100._replace(gpus_per_host=2), 4) as gpu:
        for backend, layer, sharded in itertools.product(
            ("pipeline", "plain"), (FC1, FC2), (True, False)
        ):
            passes(gpu, layer, sharded, backend=backend, chunks=2, compress="int8")
        gpu.capturing = True
        names = passes(gpu, FC2, backend="plain", compress="int8")[0].names()
        assert names == [
            "mm",
            "clone",
            *["pack", "all_to_all", "unpack"] * 2,
        ]  # within, then across
    with megatron_on(H100, 4) as gpu:
        gpu.capturing = True
        forward, backward = passes(gpu, FC1, backend="plain", compress="int8")
        assert forward.names() == ["pack", "all_gather", "unpack", "mm"]
        reduction = ["pack", "all_to_all", "unpack", "addmm", "unpack"]  # X is unpacked meanwhile
        assert backward.names() == ["pack", "all_gather", "mm", *reduction]


def check_the_schedule_across_layers_does_not_race_and_gains_with_many_queues():
    machine = timeline.AT_650_W._replace(link=timeline.PCIE)
    blocks.traces(machine, 2, LLAMA_8B, ["stretch"], sequence_parallel=False)
    machine = machine._replace(one_queue=False)
    found = blocks.traces(machine, 2, LLAMA_8B, ["off", "stretch"], TP_LAYERS_TUNE="0")
    stock, per_op, ours = (timeline.seconds(trace, machine) for trace in found)
    assert ours < 0.95 * per_op < stock


def check_experts_have_no_race_and_one_wait_of_the_host():
    for one_queue in (True, False):
        machine = H100._replace(one_queue=one_queue, link=timeline.PCIE)
        overlapped, serial = experts.traces(machine, 4, experts.MIXTRAL, TP_LAYERS_CHUNKS="2")
        assert overlapped.names().count("all_to_all") == 2 * serial.names().count("all_to_all") > 0
        assert seconds(overlapped, machine) < seconds(serial, machine)
