"""`tp-layers generate` and `tp-layers eval`."""

import functools
import json
import logging
import math
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tp_layers.recipes.checkpoint.saved_model import SavedModel, open_model
from tp_layers.recipes.commands import Eval, Generate
from tp_layers.recipes.data.prefixes import indexed_prefix, tokens_of_run
from tp_layers.recipes.data.sources import list_files
from tp_layers.recipes.data.tokenizer import tokenizer_for
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.launch import launch, ranks_of_torchrun
from tp_layers.recipes.parallel import start_megatron
from tp_layers.recipes.recipe import load_recipe
from tp_layers.recipes.sampling import continue_text


def generate(command: Generate) -> int:
    if command.tokens < 0 or not 0 <= command.temperature < math.inf:
        raise UserError("--tokens and --temperature cannot be negative")
    if any("\ud800" <= character <= "\udfff" for character in command.prompt):
        raise UserError("--prompt is not valid UTF-8")
    return _launch(_generate_on_rank, command)


def evaluate(command: Eval) -> int:
    if command.batch < 1 or command.context < 0:
        raise UserError("--batch and --context must be positive")
    if command.data and indexed_prefix(command.data) is None:
        list_files(Path(command.data), command.field)
    return _launch(_evaluate_on_rank, command)


def _launch(job: Callable[..., None], command: Generate | Eval) -> int:
    saved, tp = open_model(command.model), command.tp or ranks_of_torchrun() or 1
    if problem := saved.config.why_impossible(tp, pp=1):
        raise UserError(problem)
    return launch(functools.partial(job, command, saved), tp, command.device)


def load_model(saved: SavedModel, device: torch.device, coc_compress: str = "off") -> Any:
    """On all ranks, in fp32 on a CPU and in bf16 elsewhere."""
    start_megatron(device, dist.get_world_size())
    from tp_layers.models.lm.build import build_model
    from tp_layers.models.lm.language_model import Runtime
    from tp_layers.models.megatron.patch import patch_megatron

    logging.getLogger("tp_layers").setLevel(logging.WARNING)
    compress = None if coc_compress == "off" else coc_compress
    patch_megatron(compress=compress)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    runtime = Runtime(dtype, sequence_parallel=False, compress=compress)
    return build_model(saved.config, runtime, device, saved.weights()).eval()


def _generate_on_rank(command: Generate, saved: SavedModel, device: torch.device) -> None:
    tokenizer = tokenizer_for(command.tokenizer or saved.tokenizer, saved.config.vocab_size)
    options = command.prompt, command.tokens, command.temperature, command.seed
    text = continue_text(load_model(saved, device, command.coc_compress), tokenizer, *options)
    if dist.get_rank() == 0:
        print(text)


def _evaluate_on_rank(command: Eval, saved: SavedModel, device: torch.device) -> None:
    recipe = load_recipe(str(saved.run.recipe)) if saved.run else None
    context = command.context or (recipe.context if recipe else min(saved.config.positions, 1024))
    if saved.config.kind != "lstm" and context > saved.config.positions:
        raise UserError(
            f"--context {context} exceeds the model's {saved.config.positions} positions"
        )
    tokenizer = tokenizer_for(command.tokenizer or saved.tokenizer, saved.config.vocab_size)
    model = load_model(saved, device, command.coc_compress)
    from tp_layers.recipes.data import corpus
    from tp_layers.recipes.train import engine

    with tempfile.TemporaryDirectory(prefix="tp-layers-") as folder:
        if command.data:
            if (prefix := indexed_prefix(command.data)) is None:
                corpus.prepare(command.data, prefix := f"{folder}/tokens", tokenizer, command.field)
            data = corpus.open_corpus(prefix, tokenizer)
        elif recipe and saved.run:
            whole = corpus.open_corpus(tokens_of_run(saved.run, recipe.data), tokenizer)
            data = whole.split(recipe)[1]
        else:
            raise UserError("only a run has held-out text: pass --data")
        lanes = min(command.batch, data.count_sequences(context))
        if dist.get_rank() == 0 and (note := data.note(context)):
            print(note, file=sys.stderr)
        loss, labels = engine.evaluate(model, data.evaluation_batches(lanes, context), 0)
        bits_per_byte = loss * labels / math.log(2) / max(1, data.count_bytes(tokenizer, context))
    if dist.get_rank() == 0:
        scores = {
            "loss": loss,
            "perplexity": math.exp(min(loss, 700)),
            "bits_per_byte": bits_per_byte,
        }
        print(json.dumps({**scores, "tokens": labels}))
