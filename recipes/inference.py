"""`tp-layers generate` and `tp-layers eval`."""

import dataclasses
import functools
import itertools
import json
import logging
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tp_layers.recipes.checkpoint.saved_model import SavedModel, open_model
from tp_layers.recipes.checkpoint.unchanged import check_corpus, recipe_of
from tp_layers.recipes.commands import Eval, Generate
from tp_layers.recipes.data.batches import Corpus
from tp_layers.recipes.data.prefixes import indexed_prefix, tokens_of_run
from tp_layers.recipes.data.sources import list_files
from tp_layers.recipes.data.tokenizer import Tokenizer, tokenizer_for
from tp_layers.recipes.errors import UserError, print_warning
from tp_layers.recipes.launch import launch, ranks_of_torchrun
from tp_layers.recipes.memory import check_inference_fits
from tp_layers.recipes.parallel import on_first_rank, start_megatron
from tp_layers.recipes.sampling import Sampling, prompt_ids, sample_tokens


def generate(command: Generate) -> int:
    if command.tokens < 0:
        raise UserError("--tokens cannot be negative")
    if any("\ud800" <= character <= "\udfff" for character in command.prompt + command.system):
        raise UserError("--prompt or --system is not valid UTF-8")
    if command.system and not command.chat:
        raise UserError("--system needs --chat")
    if command.chat and not command.prompt:
        raise UserError("--chat needs the user's message as --prompt")
    saved = open_model(command.model)
    flags = {name: getattr(command, name) for name in vars(Sampling())}
    given = {name: value for name, value in flags.items() if value is not None}
    if problem := Sampling(**given).why_invalid():
        raise UserError(problem)
    sampling = Sampling(**saved.origin.sampling | given)
    if problem := sampling.why_invalid():
        raise UserError(f"{problem} from the model's generation config; pass the flag")
    return _launch(functools.partial(_generate_on_rank, command, sampling), command, saved)


def evaluate(command: Eval) -> int:
    if command.batch < 1 or command.context < 0:
        raise UserError("--batch and --context must be positive")
    if command.data and indexed_prefix(command.data) is None:
        list_files(Path(command.data), command.field)
    saved = open_model(command.model)
    if not command.data and not saved.run:
        raise UserError("only a run has held-out text: pass --data")
    context, positions = command.context, saved.config.positions
    if not context and saved.run and saved.checkpoint:
        context = recipe_of(saved.run, saved.checkpoint).context
    command = dataclasses.replace(command, context=context or min(positions, 1024))
    if saved.config.kind != "lstm" and command.context > positions:
        raise UserError(f"--context {command.context} exceeds the model's {positions} positions")
    return _launch(functools.partial(_evaluate_on_rank, command), command, saved, command.context)


def load_model(saved: SavedModel, device: torch.device, coc_compress: str = "off") -> Any:
    """On all ranks, once Megatron has started: in fp32 on a CPU, and in bf16 elsewhere."""
    from tp_layers.models import patch_megatron
    from tp_layers.models.lm.build import build_model
    from tp_layers.models.lm.language_model import Runtime

    logging.getLogger("tp_layers").setLevel(logging.WARNING)
    compress = None if coc_compress == "off" else coc_compress
    patch_megatron(compress=compress)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    runtime = Runtime(dtype, sequence_parallel=False, compress=compress)
    return build_model(saved.config, runtime, device, saved.weights()).eval()


def _launch(
    job: Callable[..., None], command: Generate | Eval, saved: SavedModel, tokens: int = 1
) -> int:
    tp = command.tp or ranks_of_torchrun() or 1
    if tp < 0:
        raise UserError("--tp cannot be negative")
    if problem := saved.config.why_impossible(tp, pp=1):
        raise UserError(problem)
    check_inference_fits(saved.config, tp, command.device, tokens)
    return launch(functools.partial(_on_rank, job, command.tokenizer, saved), tp, command.device)


def _on_rank(
    job: Callable[..., None], tokenizer: str, own: SavedModel, device: torch.device
) -> None:
    start_megatron(device, dist.get_world_size())
    # Under torchrun, each rank has looked for a live run's newest checkpoint at another moment.
    saved = on_first_rank(lambda: own)
    job(saved, tokenizer_for(tokenizer or saved.tokenizer, saved.config.vocab_size), device)


def _generate_on_rank(
    command: Generate,
    sampling: Sampling,
    saved: SavedModel,
    tokenizer: Tokenizer,
    device: torch.device,
) -> None:
    origin = saved.origin_for(command.tokenizer or saved.tokenizer)
    endings = {*origin.endings, tokenizer.end}
    if command.chat:
        turns = {"system": command.system, "user": command.prompt}
        ids = tokenizer.chat_prompt([{"role": r, "content": t} for r, t in turns.items() if t])
        endings.add(tokenizer.end_of_turn)
    else:
        ids = prompt_ids(tokenizer, command.prompt)
    if dist.get_rank() == 0 and (unapplied := saved.origin.unapplied):
        print_warning(f"generate does not apply the model's {', '.join(unapplied)}")
    model = load_model(saved, device, command.coc_compress)
    new = sample_tokens(
        model, ids, command.tokens, sampling, command.seed, tokenizer.vocab_size, endings
    )
    # An answer is decoded by itself, without the space that may mark its first word.
    shown, before = ("", []) if command.chat else (command.prompt, ids)
    _stream(itertools.chain([shown], tokenizer.decode_stream(before, new), ["\n"]))


def _stream(pieces: Iterable[str]) -> None:
    """Every rank draws them, and the first prints each at once."""
    for piece in pieces:
        try:
            if dist.get_rank() == 0:
                print(piece, end="", flush=True)
        except BrokenPipeError:  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if dist.get_world_size() == 1:  # else the others would wait for this rank
                return


def _evaluate_on_rank(
    command: Eval, saved: SavedModel, tokenizer: Tokenizer, device: torch.device
) -> None:
    from tp_layers.recipes.train import engine

    context = command.context
    with tempfile.TemporaryDirectory(prefix="tp-layers-") as folder:
        data = _corpus_to_score(command, saved, tokenizer, folder)
        lanes = min(command.batch, data.count_sequences(context))
        if dist.get_rank() == 0 and (note := data.note(context)):
            print(note, file=sys.stderr)
        model = load_model(saved, device, command.coc_compress)
        loss, labels = engine.evaluate(model, data.evaluation_batches(lanes, context), 0)
        if not math.isfinite(loss):  # which JSON cannot say
            raise UserError(f"the loss is {loss}, so the model's weights may be damaged")
        bits_per_byte = loss * labels / math.log(2) / max(1, data.count_bytes(tokenizer, context))
    if dist.get_rank() == 0:
        scores = {
            "loss": loss,
            "perplexity": math.exp(min(loss, 700)),
            "bits_per_byte": bits_per_byte,
        }
        print(json.dumps({**scores, "tokens": labels}))


def _corpus_to_score(command: Eval, saved: SavedModel, tokenizer: Tokenizer, folder: str) -> Corpus:
    from tp_layers.recipes.data import corpus

    if not command.data and saved.run and (checkpoint := saved.checkpoint):
        recipe = recipe_of(saved.run, checkpoint)
        whole = tokens_of_run(saved.run, recipe.data)
        on_first_rank(lambda: check_corpus(whole, checkpoint))
        return corpus.open_corpus(whole, tokenizer).split(recipe)[1]
    if prefix := indexed_prefix(command.data):
        on_first_rank(lambda: corpus.digest(prefix))  # refuses a pair that has been edited
        return corpus.open_corpus(prefix, tokenizer)
    corpus.prepare(command.data, f"{folder}/tokens", tokenizer, command.field)
    return corpus.open_corpus(f"{folder}/tokens", tokenizer)
