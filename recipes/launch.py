"""Running a job on several ranks: those of torchrun, or local ones that are started here."""

import contextlib
import ctypes
import io
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from tp_layers.kernels import BackendUnavailableError, CommunicationError, settings, torch_compat
from tp_layers.kernels.backends.registry import backend_named
from tp_layers.models.device import DISTRIBUTED_BACKENDS, best_device_type, claim_device
from tp_layers.models.lm.weights import ShapeError
from tp_layers.recipes.errors import UserError, print_error

Job = Callable[[torch.device], int | None]  # returns the exit status
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def ranks_of_torchrun() -> int | None:
    joined = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    return int(os.environ["WORLD_SIZE"]) if joined else None


def default_ranks(device_type: str) -> int:
    """Two, unless torchrun or a lone accelerator says otherwise."""
    on_cpu = "cpu" in (device_type, best_device_type())
    return ranks_of_torchrun() or (2 if on_cpu else min(2, torch.accelerator.device_count()))


def local_ranks(ranks: int) -> int:
    """Those of a job's ranks that run on this host."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if ranks_of_torchrun() else ranks


def choose_device_type(wanted: str) -> str:
    available = best_device_type()
    if wanted not in ("auto", "cpu", available):
        raise UserError(f"torch finds no {wanted} device")
    return available if wanted == "auto" else wanted


def check_backend(name: str) -> None:
    try:
        if forced := name or settings.backend():
            backend_named(forced)
    except ValueError as error:
        raise UserError(str(error)) from None


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def launch(job: Job, ranks: int, device_type: str = "auto", share_devices: bool = False) -> int:
    """Runs `job` on every rank, with the default group set up. Returns the exit status.

    With `share_devices`, ranks take turns on GPUs that are too few: slow, but enough for a check.
    """
    if ranks < 1:
        raise UserError(f"a job needs at least one rank, got {ranks}")
    if (joined := ranks_of_torchrun()) not in (None, ranks):
        raise UserError(f"torchrun started {joined} ranks, but this command needs {ranks}")
    device_type, local = choose_device_type(device_type), local_ranks(ranks)
    shares = device_type == "cpu" or (share_devices and device_type == "cuda")
    if not shares and local > (count := torch.accelerator.device_count()):
        raise UserError(
            f"{local} ranks need as many devices, and there are {count}; try --device cpu"
        )
    if joined:
        return _run_rank(job, device_type, "env://", _print_if_first)
    if sys.platform == "linux":  # local ranks need not listen on the network
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory(prefix="tp-layers-") as folder:
        if ranks == 1:
            return _run_rank(job, device_type, Path(folder, "store").as_uri(), print_error)
        return _supervise(job, ranks, device_type, Path(folder))


def quiet_megatron() -> None:
    """It warns on every rank about each optional package that it lacks."""
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", r".*(all_gather_into_tensor|reduce_scatter_tensor).*")
    warnings.filterwarnings("ignore", r".*nothing was fused")  # one rank is a normal job here
    logging.getLogger("megatron").setLevel(logging.ERROR)


def _run_rank(job: Job, device_type: str, address: str, report: Callable[[str], None]) -> int:
    rank, ranks = int(os.environ.get("RANK", "0")), ranks_of_torchrun() or 1
    try:
        quiet_megatron()
        _keep_freed_memory()
        if isinstance(sys.stdout, io.TextIOWrapper):  # generated text, in any locale
            sys.stdout.reconfigure(errors="replace")
        tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a kill would leak
        device = claim_device(device_type)
        backend = DISTRIBUTED_BACKENDS[device_type]
        dist.init_process_group(backend, address, rank=rank, world_size=ranks)
        status = job(device) or 0
        dist.barrier()
        dist.destroy_process_group()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (UserError, ShapeError, BackendUnavailableError) as error:
        report(str(error))
    except (CommunicationError, OSError) as error:
        report(f"on rank {rank}: {error}")
    except Exception:
        report(f"rank {rank} failed\n{traceback.format_exc().rstrip()}")
    return 1


def _keep_freed_memory() -> None:
    """glibc returns big blocks to the kernel, and the next step pays for every page again."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
        mallopt(-3, 1 << 28)  # M_MMAP_THRESHOLD


def _print_if_first(message: str) -> None:
    count = 1
    with contextlib.suppress(Exception):  # without the store, everyone speaks
        count = torch_compat.default_store().add("tp-layers/errors", 1)
    if count == 1:
        print_error(message)
    if ranks_of_torchrun() != 1:
        time.sleep(0.5)  # this rank may host the store, and its exit makes torchrun end the others


def _local_rank(rank: int, job: Job, ranks: int, device_type: str, folder: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    os.environ.update(LOCAL_WORLD_SIZE=str(ranks))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    def report(message: str) -> None:
        try:
            with (folder / "error").open("x", encoding="utf-8", errors="replace") as file:
                file.write(message)
        except FileExistsError:
            pass  # the first error is the cause, and later ones its effects
        except OSError:
            print_error(message)

    status = _run_rank(job, device_type, (folder / "store").as_uri(), report)
    sys.stdout.flush()
    os._exit(status)  # an orderly shutdown could wait for peers that are gone


def _exit_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)


def _supervise(job: Job, ranks: int, device_type: str, folder: Path) -> int:
    """Passes stop signals on, kills all at a second Ctrl-C or a failure, and reports once."""
    context: Any = torch.multiprocessing.start_processes(
        _local_rank, (job, ranks, device_type, folder), ranks, join=False
    )
    processes, received = context.processes, list[tuple[int, float]]()

    def pass_on(number: int, frame: object) -> None:
        # One stop can arrive twice, as when `timeout` signals both this process and its group.
        received.append((number, time.monotonic()))
        insists = number == signal.SIGINT and received[-1][1] > received[0][1] + 1
        for process in processes:
            if process.is_alive():
                os.kill(process.pid, signal.SIGKILL if insists else number)

    previous = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
    try:
        while not any(p.exitcode for p in processes) and any(p.is_alive() for p in processes):
            multiprocessing.connection.wait([p.sentinel for p in processes if p.is_alive()], 1)
        deadline = time.monotonic() + 2
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        statuses = [process.exitcode or 0 for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.join()
        for number, handler in previous.items():
            signal.signal(number, handler)
    if min(statuses) < 0 and not received:
        name = signal.Signals(-min(statuses)).name
        raise UserError(f"rank {statuses.index(min(statuses))} was killed by {name}")
    if (folder / "error").exists():
        raise UserError((folder / "error").read_text("utf-8"))
    return 128 + received[0][0] if received and any(statuses) else max(statuses)
