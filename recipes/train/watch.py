"""What a person sees of a run: progress, metrics.jsonl, TensorBoard and a plot. On rank 0."""

import contextlib
import json
import os
import sys
import time
from typing import Any

from tqdm import tqdm

from tp_layers.recipes.run_folder import RunFolder, write_atomically

Row = dict[str, Any]
_SECONDS_BETWEEN_LINES = 10


class Watcher:
    def __init__(self, run: RunFolder, done: int, steps: int, tensorboard: bool) -> None:
        """Drops the rows after step `done`, which a killed run wrote past its last checkpoint."""
        self._run, self._steps = run, steps
        kept = [row for row in _read_rows(run) if row["step"] <= done]
        write_atomically(run.metrics, "".join(json.dumps(row) + "\n" for row in kept))
        self._file = run.metrics.open("a")
        self._bar = tqdm(initial=done, total=steps, unit="step", dynamic_ncols=True, disable=None)
        self._last_line = -float("inf")
        self._board = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(run.tensorboard, purge_step=done + 1)

    def record(self, row: Row) -> None:
        self._file.write(json.dumps(row) + "\n")
        self._file.flush()
        status = f"loss {row['loss']:.4f}, {row['tokens_per_s']:,.0f} tokens/s"
        if "busiest_expert" in row:
            status += f", busiest expert {row['busiest_expert']:.2f}× the mean"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        line = f"step {row['step']}/{self._steps}: {status}"
        if "val_loss" in row:
            self.say(f"{line}, val_loss {row['val_loss']:.4f}")
        elif self._bar.disable and time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES:
            self.say(line)
            self._last_line = time.monotonic()
        for key, value in row.items() if self._board else ():
            if self._board and isinstance(value, float):
                self._board.add_scalar(key, value, row["step"])

    def say(self, line: str) -> None:
        try:
            self._bar.write(line)
            sys.stdout.flush()
        except BrokenPipeError:  # Ctrl-C ends a `tee` too, and the run has yet to save
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def sync(self) -> None:
        """Before a checkpoint, so that no crash leaves it ahead of the metrics."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._bar.close()
        if self._board:
            self._board.close()
        with contextlib.suppress(OSError):  # a full disk has been reported already
            self._file.close()
            _plot(self._run)


def _read_rows(run: RunFolder) -> list[Row]:
    rows = []
    for line in run.metrics.read_bytes().splitlines() if run.metrics.exists() else []:
        with contextlib.suppress(ValueError, RecursionError):  # the last line may be torn
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and isinstance(row.get("step"), int)]


def _plot(run: RunFolder) -> None:
    from matplotlib.figure import Figure

    figure, rows = Figure(figsize=(7, 4), layout="constrained"), _read_rows(run)
    axes = figure.subplots()
    for key, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o-")):
        points = [row for row in rows if isinstance(row.get(key), float)]
        axes.plot([p["step"] for p in points], [p[key] for p in points], style, label=label, lw=1)
    axes.set(xlabel="step", ylabel="loss (nats a token)", title=run.path.name)
    axes.legend()
    figure.savefig(run.plot, dpi=120)
