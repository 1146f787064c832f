"""`make test-gpu`: the default path and every backend on real GPUs, shared if there are too few.

It needs only torch, Triton and pytest. Each step has its own processes and its own timeout, so one
that hangs or traps costs no other. `--device cpu` rehearses on gloo, with Triton's interpreter and
a stand-in for symmetric memory.
"""

import argparse
import contextlib
import faulthandler
import functools
import os
import sys
import tempfile
import time
from pathlib import Path

import against_cublas
import steps
import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException, start_processes

from tp_layers.models.device import DISTRIBUTED_BACKENDS, claim_device
from tp_layers.recipes.verify.cases import forbid_rounding

import mapped_memory

# name: (the function, its number of ranks or None for --ranks)
STEPS = {
    "default": (steps.default, None),
    **{
        name: (functools.partial(steps.named, name), None)
        for name in ("plain", "pipeline", "cuda", "peer", "triton")
    },
    "triton-stress": (steps.triton_under_stress, None),
    "lost-peer": (steps.lost_peer, 2),
    "int8-kernels": (steps.int8_kernels, 1),
    "megatron": (steps.megatron, None),
    "against-cublas": (against_cublas.print_table, 1),
}
UNAVAILABLE = 77  # a rank's exit status


def run_rank(rank, name, ranks, device_type, folder, timeout):
    faulthandler.dump_traceback_later(0.95 * timeout)  # shows where it hangs
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ["TP_LAYERS_CACHE_DIR"] = str(folder)  # so that the timing runs
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    forbid_rounding()
    device = claim_device(device_type)
    store = (folder / "store").as_uri()
    dist.init_process_group(DISTRIBUTED_BACKENDS[device_type], store, rank=rank, world_size=ranks)
    stands_in = device_type == "cpu" and name in ("cuda", "peer")
    try:
        with mapped_memory.gpus(folder) if stands_in else contextlib.nullcontext():
            STEPS[name][0](device)
    except steps.UnavailableError as reason:
        steps.say(str(reason))
        dist.barrier()
        os._exit(UNAVAILABLE)
    dist.barrier()
    dist.destroy_process_group()


def run_step(name, ranks, device_type, timeout):
    """Returns the verdict."""
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryDirectory(prefix="tp-layers-") as folder:
        arguments = name, ranks, device_type, Path(folder), timeout
        job = start_processes(run_rank, arguments, ranks, join=False)
        try:
            while not job.join(timeout=0.2, grace_period=1):
                if time.monotonic() > deadline:
                    return f"FAILED: timed out after {timeout:.0f} s"
        except (ProcessExitedException, ProcessRaisedException) as error:
            if getattr(error, "exit_code", None) == UNAVAILABLE:
                return "unavailable"
            print(str(error).strip(), flush=True)
            return "FAILED"
        finally:
            for process in job.processes:
                process.kill()
                process.join()
    return "passed"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("steps", nargs="*", help=f"of {', '.join(STEPS)}; one that is named must be available")
    add("--ranks", type=int, default=4)
    add("--timeout", type=float, default=180, help="seconds for each step")
    add("--total", type=float, default=600, help="seconds for all steps")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    options = parser.parse_args()
    if unknown := [name for name in options.steps if name not in STEPS]:
        parser.error(f"unknown step {unknown[0]!r}; choose from {', '.join(STEPS)}")
    if options.ranks < 2:
        parser.error("--ranks must be at least 2; they can share one GPU")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"the torch of {sys.executable} finds no GPU; choose another with PYTHON=")
    return options


def main():
    options = parse_arguments()
    forbid_rounding()
    os.environ.pop("TP_LAYERS_BACKEND", None)
    os.environ.setdefault("TP_LAYERS_TIMEOUT", "120")  # longer than a peer takes to compile
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # as Megatron demands
    if options.device == "cpu":
        os.environ.update(TRITON_INTERPRET="1", TP_LAYERS_TUNE="1", GLOO_SOCKET_IFNAME="lo")

    start, summary, failed = time.monotonic(), [], False
    for name in options.steps or STEPS:
        print(f"== {name}", flush=True)
        began = time.monotonic()
        timeout = min(options.timeout, start + options.total - began)
        verdict = "FAILED: no time was left"
        if timeout > 0:
            verdict = run_step(name, STEPS[name][1] or options.ranks, options.device, timeout)
        summary.append(f"{name:16}{time.monotonic() - began:4.0f} s  {verdict}")
        excused = verdict == "unavailable" and not options.steps
        failed |= verdict != "passed" and not excused
    print("", *summary, sep="\n")
    print(f"test-gpu on {options.device}: {'FAILED' if failed else 'no step failed'}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
