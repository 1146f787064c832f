"""The training loop, on every rank."""

import contextlib
import math
import signal
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tp_layers.kernels.stats import busiest_backend
from tp_layers.models import patch_megatron
from tp_layers.models.lm.build import build_model
from tp_layers.recipes.checkpoint.pruning import prune
from tp_layers.recipes.checkpoint.saved_model import SavedModel
from tp_layers.recipes.checkpoint.shards import Checkpoint, suggesting_an_older_checkpoint
from tp_layers.recipes.data.batches import Corpus
from tp_layers.recipes.data.tokenizer import Tokenizer
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.launch import STOP_SIGNALS
from tp_layers.recipes.recipe import Recipe
from tp_layers.recipes.run_folder import RunFolder
from tp_layers.recipes.sampling import sample_text
from tp_layers.recipes.train.engine import Engine, StepResult, evaluate, runtime_of
from tp_layers.recipes.train.state import restore_state, save_state
from tp_layers.recipes.train.watch import Watcher


class Start(NamedTuple):
    """What rank 0 has settled for all ranks."""

    digest: str  # of the corpus
    source: Checkpoint | SavedModel | None  # to resume from, to fine-tune, or neither


class Trainer:
    def __init__(
        self, recipe: Recipe, run: RunFolder, data: Corpus, start: Start, device: torch.device
    ) -> None:
        self.recipe, self.run, self.device = recipe, run, device
        training, self.held_out = data.split(recipe)
        self.batches = training.training_batches(recipe)
        self._note = data.note(recipe.context)
        runtime = runtime_of(recipe)
        if recipe.use_coc:
            patch_megatron(
                backend=runtime.backend, chunks=runtime.chunks, compress=runtime.compress
            )
        self._corpus, source = start
        if isinstance(source, Checkpoint):
            self.engine = Engine(build_model(recipe.model, runtime, device, None), recipe)
            with suggesting_an_older_checkpoint(run):
                self.done = restore_state(self.engine, source)
        else:
            weights = source.weights() if source else recipe.seed
            self.engine = Engine(build_model(recipe.model, runtime, device, weights), recipe)
            self.done = 0
        self.watcher: Watcher | None = None

    def train(self) -> int:
        """Returns the signal that stopped it early, or 0."""
        recipe, resumed_from, received = self.recipe, self.done, []
        for number in STOP_SIGNALS:
            signal.signal(number, lambda number, _: received.append(number))
        with contextlib.ExitStack() as cleanup:
            if dist.get_rank() == 0:
                self.watcher = Watcher(self.run, self.done, recipe.steps, recipe.tensorboard)
                cleanup.callback(self.watcher.close)
            if self._note:
                self.say(self._note)
            for step in range(self.done + 1, recipe.steps + 1):
                start = time.perf_counter()
                result = self.engine.step(step, self.batches(step), stop=bool(received))
                row = self._row(step, result, time.perf_counter() - start)
                if resumed_from and step == resumed_from + 1:
                    row["resumed_from"] = resumed_from
                if self._is_due(step, recipe.eval_every):
                    row["val_loss"] = self._validate(final=step == recipe.steps)
                _check_finite(row)
                if self.watcher:
                    self.watcher.record(row)
                if result.stop or self._is_due(step, recipe.save_every):
                    self._save(step)
                if result.stop and step < recipe.steps:
                    self.say(f"stopped and saved after step {step}; go on with --resume")
                    return received[0] if received else signal.SIGTERM
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return 0

    def sample(self, tokenizer: Tokenizer) -> str:
        """From a twin without sequence parallelism, since a text grows a token at a time."""
        runtime = runtime_of(self.recipe)._replace(sequence_parallel=False, recompute="none")
        twin = build_model(self.recipe.model, runtime, self.device, None)
        twin.load_state_dict(self.engine.model.state_dict())
        question = self.held_out.question(self.recipe.context)
        return sample_text(twin, tokenizer, question, self.recipe.sample_tokens, self.recipe.seed)

    def say(self, line: str) -> None:
        if self.watcher:
            self.watcher.say(line)

    def _is_due(self, step: int, every: int) -> bool:
        return step == self.recipe.steps or (every > 0 and step % every == 0)

    def _row(self, step: int, result: StepResult, seconds: float) -> dict[str, Any]:
        row: dict[str, Any] = {
            "step": step,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": result.lr,
            "tokens_per_s": self.recipe.batch * self.recipe.context / seconds,
            "counted_tokens": result.labels,
            "backend": busiest_backend(),
        }
        if result.expert_load is not None:
            row["busiest_expert"] = max(map(max, result.expert_load))
            if self._is_due(step, self.recipe.eval_every):
                row["expert_load"] = result.expert_load
        return row

    def _validate(self, final: bool) -> float:
        recipe = self.recipe
        limit = recipe.eval_batches * (10 if final else 1)
        batches = self.held_out.evaluation_batches(recipe.batch, recipe.context, limit)
        return evaluate(self.engine.model, batches, recipe.micro_batch)[0]

    def _save(self, step: int) -> None:
        if self.watcher:
            self.watcher.sync()
        save_state(self.engine, step, self._corpus, self.run)
        if dist.get_rank() == 0:
            prune(self.run, self.recipe.keep)


def _check_finite(row: dict[str, Any]) -> None:
    for key in ("loss", "grad_norm", "val_loss"):
        if not math.isfinite(value := row.get(key) or 0):
            raise UserError(f"{key} is non-finite ({value}) at step {row['step']}; lower --lr")
