"""Choosing by timing, on CPU ranks. The clock is ours, so that no test depends on a speed."""

import contextlib
import functools
import json
import logging
import os
import shutil
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tp_layers import ColumnParallelLinear, functional, stats
from tp_layers.autograd import Plan
from tp_layers.kernels import FallbackWarning, RankMismatchError, errors
from tp_layers.kernels.backends import registry
from tp_layers.kernels.backends.pipeline.backend import PipelineBackend
from tp_layers.kernels.runtime import tuning, tuning_cache
from tp_layers.kernels.runtime.group import group_of
from tp_layers.recipes.verify.layer_cases import check_mlp
from tp_layers.recipes.verify.op_cases import check_op
from tp_layers.recipes.verify.setting import Setting

from ranks import on_ranks


@contextlib.contextmanager
def timing(cache, **seconds):
    """Each candidate takes seconds[its name with underscores], or 1. Yields what was timed."""
    now, timed, fastest = [0.0], [], tuning.fastest

    def with_our_clock(name, runs, device, on_wire, prepare):
        def run(key):
            runs[key]()
            now[0] += seconds.get(key.replace(" ", "_"), 1)

        ours = {key: functools.partial(run, key) for key in runs}
        return fastest(name, ours, device, on_wire, lambda: timed.append(name) or prepare())

    settings = {"TP_LAYERS_TUNE": "1", "TP_LAYERS_SCHEDULE": "off"}  # that has trials of its own
    with (
        mock.patch.dict(os.environ, TP_LAYERS_CACHE_DIR=str(cache), **settings),
        mock.patch.multiple(tuning, fastest=with_our_clock, clock=lambda device: now[0]),
        mock.patch.multiple(tuning, _ROUNDS=1, _REPEATS=1),
    ):
        yield timed


def backend_of(rows=128, group=None):
    before = Counter(stats())
    check_op(Setting(group=group), "matmul_reduce_scatter", [rows, rows], 4, [3, 5])
    (((_, backend), calls),) = (Counter(stats()) - before).items()
    assert calls == 1
    return backend


@on_ranks(2)
def test_all_ranks_take_the_best_by_the_slowest_rank_and_a_later_run_repeats_it(tmp_path):
    own = [{"shm": 0.1, "pipeline_in_2": 0.5}, {"shm": 0.9, "pipeline_in_2": 0.6}][dist.get_rank()]
    with (
        timing(tmp_path, **own) as timed,
        mock.patch.object(logging.getLogger("tp_layers"), "info") as log,
    ):
        assert [backend_of(rows) for rows in (200, 129, 256)] == ["pipeline"] * 3
        assert len(timed) == 1 and log.call_count == (dist.get_rank() == 0)
        assert all("pipeline in 2" in call.args for call in log.call_args_list)
        assert backend_of(127) == "shm" and len(timed) == 1  # small calls go by rule
    with timing(tmp_path, plain=0.01) as timed:
        assert backend_of(200, dist.new_group()) == "pipeline" and not timed
        with mock.patch.object(torch, "__version__", "99"):
            assert backend_of(200, dist.new_group()) == "plain"
        with mock.patch("socket.gethostname", lambda: f"host {dist.get_rank()}"):
            assert backend_of(200, dist.new_group()) == "plain"


@on_ranks(2)
def test_stock_wins_a_near_tie_and_a_cpu_goes_by_rule_unless_asked(tmp_path):
    with timing(tmp_path, shm=0.99) as timed:
        assert backend_of() == "plain"
        for value in ("", "0"):
            os.environ["TP_LAYERS_TUNE"] = value
            assert backend_of(group=dist.new_group()) == "shm" and len(timed) == 1


def test_deterministic_mode_turns_it_off():
    assert tuning.is_on(torch.device("cuda"))
    with mock.patch.object(torch, "are_deterministic_algorithms_enabled", lambda: True):
        assert not tuning.is_on(torch.device("cuda"))


@pytest.mark.parametrize("winner", ["plain_in_4", "pipeline_in_2"])
@on_ranks(2)
def test_timing_leaves_gradients_and_random_state_alone(tmp_path, winner):
    with timing(tmp_path, **{winner: 0.5}) as timed:
        for options in ({}, {"sequence_parallel": False}, {"keep_gathered": True}):
            check_mlp(Setting(dtype=torch.float64), (128, 2, 4), 5, **options)
        assert len(timed) == 8
        weight, main_grad = torch.ones(3, 4, requires_grad=True), torch.full((3, 4), 1000.0)
        sink = mock.Mock(open=lambda: (main_grad, True), close=lambda weight: None)
        x, state = torch.ones(128, 4, requires_grad=True), torch.get_rng_state()
        functional.column(x, weight, None, Plan(group_of(None), True, sink=sink)).sum().backward()
        assert len(timed) == 10 and (main_grad == 1256).all() and (x.grad == 6).all()
        assert torch.equal(torch.get_rng_state(), state)


def faulty(fault):
    """It passes the self-check, which has 512 rows. `fault` strikes rank 1 at 130 rows."""

    def matmul_reduce_scatter(self, call, input, weight, out, bias):
        strikes = call.splits[0] == 130 and self.wire.rank == 1
        if strikes and fault == "raises before it sends":
            raise RuntimeError("planted")
        if strikes and fault == "forgets the bias":
            bias = None
        result = torch.empty_like(out)
        PipelineBackend.matmul_reduce_scatter(self, call, input, weight, result, bias)
        if strikes and fault == "raises":
            raise RuntimeError("planted")
        result[-1, -1] += strikes and fault == "misses by one"
        if not (strikes and fault == "writes nothing"):
            out.copy_(result)

    members = {"name": "mine", "trusted": False, "matmul_reduce_scatter": matmul_reduce_scatter}
    return type("Faulty", (PipelineBackend,), members | {"chunk_counts": lambda *_: [None]})


@pytest.mark.parametrize("one_host", [pytest.param(True, marks=pytest.mark.stress), False])
@on_ranks(2)
def test_a_candidate_that_is_wrong_at_the_calls_own_shape_is_dropped_by_all(tmp_path, one_host):
    if not one_host:
        os.environ["TP_LAYERS_SHM_DIR"] = "/missing"
    faults = ["misses by one", "writes nothing", "forgets the bias", "raises"]
    for fault in [None, *faults, "raises before it sends"]:
        backends = {"mine": faulty(fault), **registry.backends()}
        dropped = pytest.warns(FallbackWarning, match="not using mine for matmul_reduce_scatter")
        errors._warned.clear()
        with (
            mock.patch.dict(registry.backends(), backends, clear=True),
            timing(tmp_path, mine=0.1, pipeline_in_1=0.5),
            dropped if fault else contextlib.nullcontext(),
        ):
            assert backend_of(130, dist.new_group()) == ("pipeline" if fault else "mine"), fault


@pytest.mark.parametrize("compress", [None, "int8"])
@on_ranks(2)
def test_no_right_candidate_is_dropped(tmp_path, compress):
    os.environ["TP_LAYERS_SHM_DIR"] = "/missing"
    with timing(tmp_path) as timed, warnings.catch_warnings():
        warnings.filterwarnings("error", "tp-layers: not using")
        for options in ({}, {"sequence_parallel": False}):
            at = Setting(dtype=torch.bfloat16, compress=compress)
            check_mlp(at, (128, 2, 128), 600, tolerance=0.05, **options)
    assert len(timed) == 6


@on_ranks(2)
def test_layers_whose_shards_are_alike_on_only_one_rank_stay_in_step(tmp_path):
    with timing(tmp_path) as timed, torch.no_grad():
        for features in (8, 9):  # 4 and 4, then 5 and 4
            ColumnParallelLinear(4, features)(torch.ones(128, 4))
        assert len(timed) == 2


@on_ranks(2)
def test_ranks_that_disagree_about_timing_are_told(tmp_path):
    with timing(tmp_path), pytest.raises(RankMismatchError, match="timing on"):
        os.environ["TP_LAYERS_TUNE"] = str(dist.get_rank())
        backend_of()


@on_ranks(2)
def test_a_damaged_or_unwritable_cache_stops_nothing(tmp_path):
    with timing(tmp_path, pipeline_in_1=0.5) as timed:
        backend_of()
        for text in ("", "[]", '{"format": 1, "choice": "gone"}', '{"format": 2, "choice": "shm"}'):
            if dist.get_rank() == 0:
                next(tmp_path.glob("*.json")).write_text(text)
            timed.clear()
            assert backend_of(group=dist.new_group()) == "pipeline" and timed
        if dist.get_rank() == 0:
            (stored,) = tmp_path.iterdir()
            assert json.loads(stored.read_text())["choice"] == "pipeline in 1"
    warns = pytest.warns(FallbackWarning, match="cannot store timed choices")
    with timing("/dev/null/cache"), warns if dist.get_rank() == 0 else contextlib.nullcontext():
        assert backend_of(group=dist.new_group()) == "plain"


def test_a_stored_choice_of_format_1_is_found_and_the_first_one_stands(tmp_path, monkeypatch):
    shutil.copytree(
        Path(__file__).parents[2] / "recipes/stored/choices-1", tmp_path, dirs_exist_ok=True
    )
    monkeypatch.setenv("TP_LAYERS_CACHE_DIR", str(tmp_path))
    key = json.loads(next(tmp_path.iterdir()).read_text())
    del key["format"], key["choice"]
    assert tuning_cache.load(key) == tuning_cache.store(key, "plain") == "plain in 2"
