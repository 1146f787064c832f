"""Real ranks for tests: a reused pool of processes, with a new process group for every test."""

import contextlib
import functools
import gc
import importlib.util
import inspect
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import pytest

os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)
if sys.platform == "linux":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["preload"])

DIED = "died"
_pool = []


@dataclass
class _Failure:
    traceback: str


def slow(*values):
    """A variant of a test that only --stress runs."""
    return pytest.param(*values, marks=pytest.mark.stress)


def on_ranks(*sizes, fresh=False):
    """Runs the test's body on every rank, once for each size. `fresh` ranks serve it alone."""

    def decorate(body):
        @functools.wraps(body)
        def test(ranks, **arguments):
            results = run_ranks(ranks, body, fresh=fresh, **arguments)
            assert DIED not in results, results

        signature = inspect.signature(body)
        extra = inspect.Parameter("ranks", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = signature.replace(parameters=[extra, *signature.parameters.values()])
        return pytest.mark.parametrize("ranks", sizes)(test)

    return decorate


def run_ranks(size, function, *, fresh=False, timeout=500, **arguments):
    """Each rank's result, or DIED. An exception on any rank fails the test."""
    pool = [] if fresh else _pool
    while len(pool) < size:
        ours, theirs = CONTEXT.Pipe()
        process = CONTEXT.Process(target=_serve, args=(theirs,))
        process.start()
        theirs.close()
        pool.append((process, ours))
    results = {}
    try:
        with tempfile.TemporaryDirectory() as folder:
            task = inspect.getfile(function), function.__name__, arguments
            pending = {pipe: rank for rank, (_, pipe) in enumerate(pool[:size])}
            for pipe, rank in pending.items():
                pipe.send((task, rank, size, Path(folder, "store").as_uri(), not fresh))
            deadline = time.monotonic() + timeout
            while pending and (ready := wait(pending, max(0, deadline - time.monotonic()))):
                for pipe in ready:
                    results[pending.pop(pipe)] = result = _receive(pipe)
                    if isinstance(result, _Failure):
                        deadline = min(deadline, time.monotonic() + 3)
    finally:
        failures = {rank: r for rank, r in results.items() if isinstance(r, _Failure)}
        if fresh or failures or len(results) < size or DIED in results.values():
            _close(pool)
    if failures or pending:
        lines = [f"rank {rank}: {failure.traceback}" for rank, failure in failures.items()]
        pytest.fail("\n".join([*lines, f"still running: {list(pending.values())}"]), pytrace=False)
    return [results[rank] for rank in range(size)]


def close_pool():
    _close(_pool)


def _close(pool):
    while pool:
        process, pipe = pool.pop()
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children():  # Megatron's checkpoint writers
                child.kill()
        process.kill()
        process.join()
        pipe.close()


def _receive(pipe):
    try:
        return pipe.recv()
    except (EOFError, ConnectionResetError):
        return DIED


@functools.cache
def _module(file):
    spec = importlib.util.spec_from_file_location(Path(file).stem, file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(pipe):
    import torch
    import torch.distributed as dist
    from megatron.core import parallel_state

    from tp_layers.kernels import errors
    from tp_layers.models import unpatch_megatron

    environment = dict(os.environ)
    gc.freeze()  # so that collecting after each test is quick
    while (message := _receive(pipe)) != DIED:
        (file, name, arguments), rank, size, address, reused = message
        try:
            torch.set_num_threads(1)
            function = inspect.unwrap(getattr(_module(file), name))
            dist.init_process_group("gloo", address, timedelta(seconds=120), size, rank)
            dist.barrier()
            result = function(**arguments)
            if reused:
                dist.barrier()
                unpatch_megatron()
                parallel_state.destroy_model_parallel()
                parallel_state._EMBEDDING_GLOBAL_RANKS = None  # 0.12 leaves both set
                parallel_state._POSITION_EMBEDDING_GLOBAL_RANKS = None
                dist.destroy_process_group()
                errors._warned.clear()
                logging.getLogger("tp_layers").setLevel(logging.INFO)  # the commands raise it
                os.environ.clear()
                os.environ.update(environment)
                gc.collect()
        except BaseException:
            result = _Failure(traceback.format_exc())
        pipe.send(result)
