"""`make test-gpu`: every backend on a real GPU, which the ranks share if there are too few.

With `cpu` as its argument it rehearses under Triton's interpreter, at small sizes and without the
steps that only a GPU has.
"""

import functools
import os
import subprocess
import sys
import time

import against_cublas
import on_ranks
import torch

from tp_layers.recipes.errors import UserError
from tp_layers.recipes.launch import launch


def main(device="cuda"):
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"the torch of {sys.executable} finds no GPU; choose another with PYTHON=")
    ranks = 4 if device == "cuda" else 2
    os.environ.setdefault("TP_LAYERS_TIMEOUT", "120")  # longer than a peer takes to compile
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # as Megatron demands
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"

    verify = [sys.executable, "-m", "tp_layers", "verify", "--tp", str(ranks), "--device", device]
    job = functools.partial(launch, device_type=device, share_devices=True)
    steps = {
        "ops, layers, LSTM and a Megatron step": lambda: subprocess.call(verify),
        "random shapes": lambda: job(on_ranks.conformance, ranks),
        "large calls, late ranks and graphs": lambda: job(on_ranks.triton_under_stress, ranks),
        "packing and unpacking int8": lambda: job(on_ranks.int8_kernels, 1),
        "a peer that never comes": lambda: job(on_ranks.lost_peer, 2),
        "against cuBLAS": lambda: job(against_cublas.print_table, 1),
    }
    failed, start = [], time.monotonic()
    for name, step in steps.items():
        print(f"== {name} (at {time.monotonic() - start:.0f} s)", flush=True)
        try:
            status = step()
        except UserError as error:
            print(error, flush=True)
            status = 1
        failed += [name] * bool(status)
    outcome = f"FAILED: {'; '.join(failed)}" if failed else "all passed"
    print(f"test-gpu on {device}, {time.monotonic() - start:.0f} s: {outcome}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
