"""Running the `tp-layers` command: as a user does, or quickly, as ranks that torchrun started."""

import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from ranks import CONTEXT

CONTEXT.set_forkserver_preload(["preload", "warm_up"])

COMMAND = [sys.executable, "-P", "-m", "tp_layers"]
SMALL = "--model.layers 2 --model.width 32 --context 16 --batch 4 --warmup 2 "
SMALL += "--sample-tokens 0 --eval-batches 1"
BRIEF = SMALL + " --val-fraction 0.0003"  # of the default corpus: 3 batches to evaluate, not 10


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.err or self.out
        return self.out

    def error(self):
        """The one line that a failure prints."""
        lines = [line for line in self.err.splitlines() if line.startswith("tp-layers: error:")]
        assert self.status == 1 and len(lines) == 1 and "Traceback" not in self.err, self
        return lines[0]


def words(*parts):
    """Strings split at spaces; paths and numbers stay whole, and so does a string in a list."""
    split = (p.split() if isinstance(p, str) else p if isinstance(p, list) else [p] for p in parts)
    return [str(word) for part in split for word in part]


def shell(*parts, **options):
    done = subprocess.run([*COMMAND, *words(*parts)], capture_output=True, text=True, **options)
    return Result(done.returncode, done.stdout, done.stderr)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job:
    def __init__(self, *parts, ranks=1, prepare=None):
        """`prepare` is Python source that each rank runs first.

        With `ranks=None` there is no torchrun: the command starts its own, in a new session.
        """
        self._folder = tempfile.TemporaryDirectory()
        # Hosted here as by torchrun's agent. A rank that came before its host would back off.
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        shared = words(*parts), ranks, self._store.port, self._folder.name, prepare
        self.processes = [
            CONTEXT.Process(target=_rank, args=(rank, *shared)) for rank in range(ranks or 1)
        ]
        for process in self.processes:
            process.start()

    def kill(self):
        for process in self.processes:
            process.kill()
        return self.wait()

    def wait(self):
        for process in self.processes:
            process.join()
        self._store = None
        with self._folder as folder:
            texts = [p.read_text() if p.exists() else "" for p in map(Path(folder).joinpath, "12")]
        return Result(max(process.exitcode for process in self.processes), *texts)


def run(*parts, **options):
    return Job(*parts, **options).wait()


def _rank(rank, arguments, ranks, port, folder, prepare):
    from tp_layers.recipes.cli import main
    from tp_layers.recipes.train import watch

    for descriptor in (1, 2):
        os.dup2(
            os.open(f"{folder}/{descriptor}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor
        )
    if ranks is None:
        os.setsid()
        start = torch.multiprocessing.start_processes
        torch.multiprocessing.start_processes = functools.partial(start, start_method="fork")
    else:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")
    torch.set_num_threads(1)
    watch._plot = lambda run: None  # a third of a short job's time; `shell` draws it
    exec(prepare or "", {})
    sys.argv = ["tp-layers", *arguments]
    main()


def metrics(out, *keys):
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return [row[key] for row in rows for key in keys] if keys else rows
